#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "attnkit/tensor.hpp"

namespace attnkit {

namespace detail {
struct CheckpointState;
}

/// A model's config.json and its named tensors. Copies share them, and threads may too.
class Checkpoint {
 public:
  /// Opens a Hugging Face folder. A safetensors file is mapped when one of its tensors is asked
  /// for, so the shards of other layers may be absent.
  static Checkpoint open(const std::filesystem::path& folder);
  /// Wraps CPU tensors that the caller keeps alive until the layers are loaded.
  static Checkpoint from_memory(const std::string& config_json,
                                std::map<std::string, Tensor> tensors);

  std::vector<std::string> tensor_names() const;
  bool contains(const std::string& name) const;
  /// A read-only view that lives as long as the checkpoint. Its data need not be aligned.
  Tensor tensor(const std::string& name) const;

 private:
  friend struct detail::CheckpointState;
  explicit Checkpoint(std::shared_ptr<detail::CheckpointState> state);

  std::shared_ptr<detail::CheckpointState> state_;
};

}  // namespace attnkit
