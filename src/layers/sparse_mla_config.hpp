#pragma once

#include <cstdint>

#include "attnkit/layer.hpp"
#include "attnkit/rope.hpp"
#include "layers/mla_rope.hpp"
#include "layers/weight_table.hpp"

namespace attnkit {

class ModelConfig;

constexpr const char* kSparseAttention = "deepseek_sparse_attention";

struct SparseMlaSizes {
  std::int64_t hidden = 0;
  std::int64_t heads = 0;
  std::int64_t low_rank = 0;  // of the queries
  std::int64_t latent = 0;
  std::int64_t plain = 0;  // a head's channels that RoPE leaves alone
  std::int64_t rotary = 0;
  std::int64_t value_dim = 0;
  std::int64_t index_heads = 0;
  std::int64_t index_dim = 0;
  std::int64_t top_k = 0;
};

/// One layer of DeepSeek-V3.2 or GLM-5.
struct SparseMlaConfig : SparseMlaSizes {
  bool owns_indexer = true;
  std::int64_t max_positions = 8192;
  float epsilon = 1e-6F;
  MlaRopeSettings rope;
  RopeLayout index_layout = RopeLayout::kHalfSplit;
  Dims fp8_block = {128, 128};

  static SparseMlaConfig read(const ModelConfig& model, int index);

  float softmax_scale() const;
  LayerInfo info(int index) const;
  WeightTable weight_table() const;
};

}  // namespace attnkit
