// Folders and files as people have them, whole or damaged.
#include <sys/stat.h>

#include <bit>

#include "io/atomic_file.hpp"
#include "io/safetensors.hpp"
#include "layers/fixtures.hpp"
#include "support/errors.hpp"

namespace attnkit::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;

constexpr const char* kSingle = "model.safetensors";
constexpr const char* kIndex = "model.safetensors.index.json";

std::string file_with(const std::string& header, const std::string& data, std::uint64_t length) {
  const auto prefix = std::bit_cast<std::array<char, 8>>(length);
  return std::string(prefix.begin(), prefix.end()) + header + data;
}

class CheckpointTest : public testing::Test {
 protected:
  CheckpointTest() { folder.write("config.json", config); }

  auto loading() const {
    return [this] { reference_output(Checkpoint::open(folder.path()), input); };
  }

  void expect_same_layer(const fs::path& path) const {
    EXPECT_TRUE(same_values(reference_output(Checkpoint::open(path), input).values(),
                            reference_output(model, input).values()));
  }

  // The layer's tensors alternate between two shards. A third, of another layer, is absent.
  void write_shards() const {
    std::array<Tensors, 2> shards;
    std::string index = R"({"weight_map": {"model.layers.10.linear_attn.A_log": "c.safetensors")";
    int shard = 0;
    for (const auto& [name, tensor] : tensors_of(model)) {
      shard = 1 - shard;
      shards[shard][name] = tensor;
      index += ", \"" + name + (shard == 0 ? R"(": "a.safetensors")" : R"(": "b.safetensors")");
    }
    write_safetensors(folder / "a.safetensors", shards[0]);
    write_safetensors(folder / "b.safetensors", shards[1]);
    folder.write(kIndex, index + "}}");
  }

  // Reads tensor "x" of a file with this entry and eight bytes of data.
  auto reading_entry(const std::string& entry) const {
    const std::string header = R"({"x": )" + entry + "}";
    folder.write(kSingle, file_with(header, "12345678", header.size()));
    return [this] { SafetensorsFile(folder / kSingle).tensor("x"); };
  }

  TemporaryFolder folder;
  std::string config = gdn_config(kOddSizes);
  Checkpoint model = seeded_checkpoint(config);
  Array input = random_input(5, kOddSizes.hidden);
};

TEST_F(CheckpointTest, ReadsASingleFile) {
  write_safetensors(folder / kSingle, tensors_of(model));
  expect_same_layer(folder.path());
  const Checkpoint opened = Checkpoint::open(folder.path());
  EXPECT_EQ(opened.tensor_names(), model.tensor_names());
  EXPECT_THAT([&] { opened.tensor("lm_head"); }, fails_with("no tensor 'lm_head'"));
}

TEST_F(CheckpointTest, OpensOnlyTheShardsOfTheLayer) {
  write_shards();
  expect_same_layer(folder.path());
  fs::remove(folder / "b.safetensors");
  EXPECT_THAT(loading(), fails_with("b.safetensors is missing"));
}

TEST_F(CheckpointTest, ReadsShardsWithoutAnIndexUnlessTheyClash) {
  write_shards();
  fs::remove(folder / kIndex);
  folder.write("._a.safetensors", "a resource fork");
  write_safetensors(folder / "first.safetensors", {{"input", input.tensor()}});
  write_safetensors(folder / "second.safetensors", {{"input", input.tensor()}});
  expect_same_layer(folder.path());
  fs::copy(folder / "a.safetensors", folder / "copy.safetensors");
  EXPECT_THAT(loading(), fails_with("both a.safetensors and copy.safetensors hold"));
}

TEST_F(CheckpointTest, FollowsTheLinksOfAHubSnapshot) {
  write_shards();
  const TemporaryFolder hub;
  const fs::path snapshot = hub / "snapshots/1f2e";
  fs::create_directories(snapshot);
  fs::copy(folder.path(), hub / "blobs");
  for (const std::string& name : folder.list()) {
    fs::create_symlink("../../blobs/" + name, snapshot / name);
  }
  expect_same_layer(snapshot);
  EXPECT_THAT([&] { Checkpoint::open(hub.path()); }, fails_with("is a hub cache"));
  fs::remove(hub / "blobs/a.safetensors");
  EXPECT_THAT([&] { expect_same_layer(snapshot); },
              fails_with("link to ../../blobs/a.safetensors, which is missing"));
}

TEST_F(CheckpointTest, ReadsUnalignedTensorsOfMixedTypes) {
  Tensors tensors = tensors_of(model);
  const std::string name = "model.layers.0.linear_attn.out_proj.weight";
  const Array wide(tensors[name]);
  tensors[name] = wide.tensor();
  bool one_byte = true;
  tensors["a_first_byte"] = Tensor(&one_byte, DType::kBool, {});
  write_safetensors(folder / kSingle, tensors);
  const void* address = SafetensorsFile(folder / kSingle).tensor(name).data();
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(address) % 2, 1U);
  expect_same_layer(folder.path());
}

TEST_F(CheckpointTest, ReadsAConfigAsWindowsAndPythonWriteIt) {
  write_safetensors(folder / kSingle, tensors_of(model));
  const std::string members =
      "\r\n\"limit\": [0.0, Infinity, -Infinity, NaN],\r\n\"rms_norm_eps\": null,"
      "\r\n\"text_config\": null, \"note\": \"NaN \\\" Infinity [\"\r\n";
  folder.write("config.json", "\xEF\xBB\xBF" + with_fields(config, members) + "\r\n");
  expect_same_layer(folder.path());
  EXPECT_EQ(Json::read(folder / "config.json")["note"].string(), "NaN \" Infinity [");
}

TEST_F(CheckpointTest, NamesWhatIsWrongWithAFolder) {
  EXPECT_THAT([&] { Checkpoint::open(folder / "absent"); }, fails_with("absent': No such file"));
  EXPECT_THAT([&] { Checkpoint::open(folder / "config.json"); }, fails_with("it is a file"));
  EXPECT_EQ(describe_layers(Checkpoint::open(folder.path())).size(), 1U);
  EXPECT_THAT(loading(), fails_with("has no weights"));
  folder.write("pytorch_model.bin", "PK");
  EXPECT_THAT(loading(), fails_with("has pytorch_model.bin but no .safetensors file"));
  folder.write("config.json", "{\n\"a\": 1,\n}");
  EXPECT_THAT(loading(), AllOf(fails_with("config.json is not valid JSON"), fails_with("line 3")));
  folder.write("config.json", "[]");
  EXPECT_THAT(loading(), fails_with("config.json must be an object"));
  fs::remove(folder / "config.json");
  EXPECT_THAT(loading(), fails_with("config.json: No such file"));
}

TEST_F(CheckpointTest, NamesWhatIsWrongWithADownload) {
  write_safetensors(folder / kSingle, tensors_of(model));
  const std::string whole = folder.read(kSingle);
  for (const std::size_t kept : {std::size_t{3}, std::size_t{40}, whole.size() - 1}) {
    folder.write(kSingle, whole.substr(0, kept));
    EXPECT_THAT(loading(), fails_with("model.safetensors is cut short")) << kept;
  }
  folder.write(kSingle, "");
  EXPECT_THAT(loading(), fails_with("model.safetensors is empty"));
  folder.write(kSingle, "version https://git-lfs.github.com/spec/v1\noid sha256:0a\nsize 9\n");
  EXPECT_THAT(loading(), fails_with("model.safetensors is a Git LFS pointer"));
  folder.write(kSingle, "<!DOCTYPE html><title>Sign in</title>");
  EXPECT_THAT(loading(), fails_with("model.safetensors is not a safetensors file"));
}

TEST_F(CheckpointTest, RefusesAShardOutsideTheFolder) {
  for (const std::string& path :
       {std::string("../x"), std::string("a/../../x"), (folder / "x").string(), std::string()}) {
    folder.write(kIndex, R"({"weight_map": {"w": )" + Json::quote(path) + "}}");
    EXPECT_THAT(loading(), fails_with("must be a file inside the model's folder")) << path;
  }
}

TEST_F(CheckpointTest, RefusesWhatIsPastTheLimits) {
  folder.write(kSingle, file_with("{}", "", UINT64_MAX));
  EXPECT_THAT(loading(), fails_with("the limit is 100000000"));
  folder.write("config.json", R"({"a": )" + std::string(100'000, '['));
  EXPECT_THAT(loading(), fails_with("nests deeper than the limit of 64"));
  folder.write("config.json", R"({"a": [)" + std::string(Json::kMaxValues, ','));
  EXPECT_THAT(loading(), fails_with("more values than the limit"));
  fs::resize_file(folder / "config.json", Json::kMaxBytes + 1);
  EXPECT_THAT(loading(), fails_with("the limit is 100000000"));
}

// Readers copy a key for each item under it, and a string for each layer that it is refused for.
TEST_F(CheckpointTest, ASmallFileCannotAskForMuchMemory) {
  const std::string long_text(1 << 20, 'x');
  const auto with_offsets = [&](std::size_t count) {
    std::string zeros = "0";
    for (std::size_t i = 1; i < count; ++i) zeros += ",0";
    const std::string header = "{\"" + long_text + R"(": {"data_offsets": [)" + zeros + "]}}";
    folder.write(kSingle, file_with(header, "", header.size()));
    return loading();
  };
  EXPECT_THAT(with_offsets(Json::kMaxItems), fails_with("xx....data_offsets must be [begin, end]"));
  EXPECT_THAT(with_offsets(Json::kMaxItems + 1), fails_with("a list of at most 16384 items"));
  folder.write("config.json",
               R"({"num_hidden_layers": 10000, "model_type": ")" + long_text + "\"}");
  EXPECT_THAT(loading(), fails_with("model_type must be at most 4096 bytes long"));
}

TEST_F(CheckpointTest, ChecksEveryNumberInAHeader) {
  const auto entry = [&](const std::string& shape, const std::string& offsets = "[0, 8]") {
    return reading_entry(R"({"dtype": "F32", "shape": )" + shape + R"(, "data_offsets": )" +
                         offsets + "}");
  };
  EXPECT_NO_THROW(entry("[2]")());
  EXPECT_NO_THROW(entry("[0, 5]", "[8, 8]")());
  EXPECT_THAT(entry("[3]"), fails_with("x.shape must be that of the 8 bytes of f32"));
  EXPECT_THAT(entry("[-2, -1]"), fails_with("x.shape[0] must be an integer from 0"));
  EXPECT_THAT(entry("[4294967296, 4294967296, 0]", "[0, 0]"), fails_with("must be smaller than"));
  EXPECT_THAT(entry("[1, 1, 1, 1, 1, 1, 2]"), fails_with("at most 6 sizes"));
  EXPECT_THAT(entry("[2]", "[8, 0]"), fails_with("data_offsets[1] must be an integer from 8"));
  EXPECT_THAT(entry("[2]", "[0, 18446744073709551615]"), fails_with("data_offsets[1]"));
  EXPECT_THAT(entry("[2]", "[4, 12]"), fails_with("is cut short"));
  EXPECT_THAT(entry("[2]", "[8]"), fails_with("must be [begin, end]"));
  EXPECT_THAT(reading_entry("7"), fails_with("x must be an object, got 7"));
  EXPECT_THAT(reading_entry(R"({"dtype": "F8_E5M2", "shape": [8], "data_offsets": [0, 8]})"),
              AllOf(fails_with("'x' has type F8_E5M2"), fails_with("quantised")));
}

TEST(AtomicFileTest, ReplacesAFileThroughALinkAndLeavesNothingElse) {
  const TemporaryFolder folder;
  folder.write("file", "old and longer");
  fs::create_symlink("file", folder / "link");
  write_file_atomically(folder / "link", "new");
  EXPECT_EQ(folder.read("file"), "new");
  EXPECT_THAT(folder.list(), ElementsAre("file", "link"));
}

TEST(AtomicFileTest, ReplacesOnlyRegularFiles) {
  const TemporaryFolder folder;
  ASSERT_EQ(mkfifo((folder / "pipe").c_str(), 0600), 0);
  const auto writing = [](const fs::path& path) {
    return [=] { write_file_atomically(path, "x"); };
  };
  EXPECT_THAT(writing(folder / "pipe"), fails_with("it is not a regular file"));
  EXPECT_THAT(writing(folder.path()), fails_with("it is a folder"));
  EXPECT_THAT(writing(folder / "absent/file"), fails_with("there is no folder"));
  EXPECT_THAT(folder.list(), ElementsAre("pipe"));
}

}  // namespace
}  // namespace attnkit::test
