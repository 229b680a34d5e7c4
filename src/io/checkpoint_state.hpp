#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "attnkit/checkpoint.hpp"
#include "attnkit/context.hpp"
#include "io/json.hpp"

namespace attnkit {

/// Where a checkpoint's tensors come from. Threads may share one.
class TensorSource {
 public:
  virtual ~TensorSource() = default;
  virtual std::vector<std::string> names() = 0;
  virtual bool contains(const std::string& name) = 0;
  /// The name is one that it contains.
  virtual Tensor tensor(const std::string& name) = 0;
  /// The file that holds a tensor which it contains, or an empty path if none does.
  virtual std::filesystem::path file_of(const std::string& /*name*/) { return {}; }
};

struct detail::CheckpointState {
  Json config;
  std::unique_ptr<TensorSource> source;
  /// The memory behind a checkpoint in memory that owns its tensors.
  std::vector<Buffer> owned;

  static CheckpointState& of(const Checkpoint& checkpoint);
};

inline const Json& config_of(const Checkpoint& checkpoint) {
  return detail::CheckpointState::of(checkpoint).config;
}

}  // namespace attnkit
