// Rotary position embedding: at position p, pair i of a head turns by p * theta^(-2i / head_dim).
#pragma once

#include <cstdint>
#include <optional>

#include "attnkit/tensor.hpp"

namespace attnkit {

enum class RopeLayout : std::uint8_t {
  kHalfSplit,    // pair i is channels (i, i + head_dim / 2), as at Hugging Face
  kInterleaved,  // pair i is channels (2i, 2i + 1), as in Meta's own checkpoints
};

/// Slows the low frequencies by `factor`. The fields are those of a config's "llama3" type.
struct Llama3Scaling {
  double factor = 8;
  double low_freq_factor = 1;
  double high_freq_factor = 4;
  std::int64_t original_max_positions = 8192;
};

struct Rope {
  double theta = 10000;
  std::optional<Llama3Scaling> llama3;
};

/// Copies CPU tensors [heads * head_dim, ...] and reorders each head's rows from the other layout
/// into `layout`. It suits q and k weights, their biases and their norm gains.
void convert_rope_layout(const Tensor& to, const Tensor& from, std::int64_t head_dim,
                         RopeLayout layout);

}  // namespace attnkit
