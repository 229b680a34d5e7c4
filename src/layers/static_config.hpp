#pragma once

#include <cstdint>
#include <optional>

#include "attnkit/layer.hpp"
#include "attnkit/rope.hpp"
#include "layers/weight_table.hpp"

namespace attnkit {

class ModelConfig;

constexpr const char* kSlidingAttention = "sliding_attention";

/// One attention layer of Llama, Qwen2 or Qwen3.
struct StaticConfig {
  std::int64_t hidden = 0;
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t dim = 0;
  std::optional<std::int64_t> window;
  Rope rope;
  std::int64_t max_positions = 0;
  bool head_norm = false;
  float epsilon = 1e-6F;
  bool input_bias = false;
  bool output_bias = false;

  /// Throws kUnsupported for a model of another family.
  static StaticConfig read(const ModelConfig& model, int index);

  LayerInfo info(int index) const;
  WeightTable weight_table() const;
  /// The same with one rank's heads.
  StaticConfig share(int ranks) const;
};

}  // namespace attnkit
