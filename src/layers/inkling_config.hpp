#pragma once

#include <cstdint>
#include <optional>

#include "attnkit/layer.hpp"

namespace attnkit {

class ModelConfig;

constexpr const char* kInklingGlobal = "hybrid";
constexpr const char* kInklingLocal = "hybrid_sliding";

/// One Inkling layer, with the sizes of its own kind.
struct InklingConfig {
  std::int64_t hidden = 0;
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t dim = 0;
  std::int64_t profiles = 0;
  std::int64_t extent = 0;  // of the bias, and on a local layer of the window too
  std::int64_t conv_width = 0;
  bool local = false;
  std::optional<std::int64_t> scaling_floor;  // only on a global layer
  float scaling_alpha = 0.1F;
  float epsilon = 1e-6F;
  bool input_bias = false;
  bool output_bias = false;

  static InklingConfig read(const ModelConfig& model, int index);

  std::optional<std::int64_t> window() const {
    return local ? std::optional(extent) : std::nullopt;
  }
  LayerInfo info(int index) const;
  /// The same with one rank's heads.
  InklingConfig share(int ranks) const;
  CacheSpec cache_spec(const CacheOptions& options, DType working_type) const;
};

}  // namespace attnkit
