#include "attnkit/checkpoint.hpp"

#include <algorithm>
#include <mutex>
#include <optional>
#include <system_error>
#include <utility>

#include "core/fail.hpp"
#include "io/checkpoint_state.hpp"
#include "io/safetensors.hpp"
#include "io/shard_index.hpp"

namespace attnkit {
namespace {

namespace fs = std::filesystem;
using State = detail::CheckpointState;

constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

// True for a broken link too, so that opening it reports the link.
bool is_listed(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

template <class Map>
std::vector<std::string> keys_of(const Map& map) {
  std::vector<std::string> keys;
  keys.reserve(map.size());
  for (const auto& entry : map) keys.push_back(entry.first);
  return keys;
}

class MemorySource final : public TensorSource {
 public:
  explicit MemorySource(std::map<std::string, Tensor> tensors) : tensors_(std::move(tensors)) {}

  std::vector<std::string> names() override { return keys_of(tensors_); }
  bool contains(const std::string& name) override { return tensors_.contains(name); }
  Tensor tensor(const std::string& name) override { return tensors_.at(name); }

 private:
  std::map<std::string, Tensor> tensors_;
};

// Looks at the weights only when asked, so a folder with just a config can be described.
class FolderSource final : public TensorSource {
 public:
  explicit FolderSource(fs::path folder) : folder_(std::move(folder)) {}

  std::vector<std::string> names() override {
    const std::scoped_lock lock(mutex_);
    return keys_of(index());
  }

  bool contains(const std::string& name) override {
    const std::scoped_lock lock(mutex_);
    return index().contains(name);
  }

  Tensor tensor(const std::string& name) override {
    const std::scoped_lock lock(mutex_);
    const std::string& file_name = index().at(name);
    if (clashes_.contains(name)) {
      fail(ErrorKind::kFile, folder_.string(), ": both ", clashes_[name], " hold '", name,
           "', and there is no ", kIndexFile, " to choose between them");
    }
    if (!files_.contains(file_name) && !is_listed(folder_ / file_name)) {
      fail(ErrorKind::kFile, "the shard ", (folder_ / file_name).string(), " is missing; ",
           kIndexFile, " says that it holds '", name, "'");
    }
    return file(file_name).tensor(name);
  }

  fs::path file_of(const std::string& name) override {
    const std::scoped_lock lock(mutex_);
    return folder_ / index().at(name);
  }

 private:
  const SafetensorsFile& file(const std::string& name) {
    return files_.try_emplace(name, folder_ / name).first->second;
  }

  // In the order of preference of transformers.
  const ShardIndex& index() {
    if (index_) return *index_;
    if (is_listed(folder_ / kSingleFile)) return index_.emplace(index_headers({kSingleFile}));
    if (is_listed(folder_ / kIndexFile)) {
      return index_.emplace(read_shard_index(Json::read(folder_ / kIndexFile)));
    }
    return index_.emplace(index_headers(find_loose_files()));
  }

  ShardIndex index_headers(const std::vector<std::string>& file_names) {
    ShardIndex index;
    for (const std::string& file_name : file_names) {
      for (const std::string& name : file(file_name).names()) {
        const auto [entry, added] = index.emplace(name, file_name);
        if (!added) clashes_[name] = concat(entry->second, " and ", file_name);
      }
    }
    return index;
  }

  std::vector<std::string> find_loose_files() const {
    std::vector<std::string> found;
    std::string other_format;
    std::error_code error;
    for (fs::directory_iterator entry(folder_, error), end; entry != end; entry.increment(error)) {
      const std::string name = entry->path().filename().string();
      const fs::path extension = entry->path().extension();
      if (name.starts_with('.')) continue;  // such as the ._ files that macOS leaves
      if (extension == ".safetensors") found.push_back(name);
      for (const char* other : {".bin", ".pt", ".pth", ".gguf"}) {
        if (extension == other) other_format = name;
      }
    }
    if (error) fail(ErrorKind::kFile, "cannot list ", folder_.string(), ": ", error.message());
    if (found.empty() && other_format.empty()) {
      fail(ErrorKind::kFile, folder_.string(), " has no weights; expected ", kSingleFile, " or ",
           kIndexFile);
    }
    if (found.empty()) {
      fail(ErrorKind::kFile, folder_.string(), " has ", other_format,
           " but no .safetensors file, the only format that is read; download or save the model "
           "in that format");
    }
    std::ranges::sort(found);
    return found;
  }

  fs::path folder_;
  std::mutex mutex_;
  std::optional<ShardIndex> index_;
  // Reported only when asked for, as inputs and outputs may lie beside the shards.
  std::map<std::string, std::string> clashes_;
  std::map<std::string, SafetensorsFile> files_;
};

}  // namespace

State& State::of(const Checkpoint& checkpoint) {
  require(checkpoint.state_ != nullptr, "the checkpoint was moved from");
  return *checkpoint.state_;
}

Checkpoint::Checkpoint(std::shared_ptr<State> state) : state_(std::move(state)) {}

Checkpoint Checkpoint::open(const fs::path& folder) {
  std::error_code error;
  if (!fs::is_directory(folder, error)) {
    fail(ErrorKind::kFile, "cannot open the model '", folder.string(),
         "': ", error ? error.message() : "it is a file",
         "; expected a local folder with config.json and safetensors files");
  }
  if (!is_listed(folder / "config.json") && is_listed(folder / "snapshots")) {
    fail(ErrorKind::kFile, folder.string(), " is a hub cache; name one of the folders in ",
         (folder / "snapshots").string());
  }
  // Absolute, because the working directory may change before a shard is opened.
  return Checkpoint(
      std::make_shared<State>(State{Json::read(folder / "config.json"),
                                    std::make_unique<FolderSource>(fs::absolute(folder, error))}));
}

Checkpoint Checkpoint::from_memory(const std::string& config_json,
                                   std::map<std::string, Tensor> tensors) {
  for (const auto& [name, tensor] : tensors) {
    require(tensor.defined() && (tensor.data() != nullptr || tensor.numel() == 0), "tensor '", name,
            "' has no data");
    require(tensor.device() == Device{}, "tensor '", name, "' must be on the cpu, but is on ",
            tensor.device());
  }
  return Checkpoint(std::make_shared<State>(State{
      Json::parse(config_json, "the config"), std::make_unique<MemorySource>(std::move(tensors))}));
}

std::vector<std::string> Checkpoint::tensor_names() const {
  return State::of(*this).source->names();
}

bool Checkpoint::contains(const std::string& name) const {
  return State::of(*this).source->contains(name);
}

Tensor Checkpoint::tensor(const std::string& name) const {
  require(contains(name), "the checkpoint has no tensor '", name, "'");
  return State::of(*this).source->tensor(name);
}

}  // namespace attnkit
