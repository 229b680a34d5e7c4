// The operations of the Llama and Qwen layers. Their activations and weights are the layer's own,
// so only what its caller gives is checked.
#pragma once

#include "attnkit/attention.hpp"
#include "attnkit/static_manager.hpp"
#include "core/backend.hpp"
#include "core/static_calls.hpp"

namespace attnkit::ops {

struct RotaryHeads {
  Tensor q;  // [tokens, heads, dim]; rotated in place
  Tensor k;  // [tokens, kv_heads, dim]
  Tensor v;  // likewise
  HeadNorm norm = HeadNorm::kNone;
  Tensor q_norm;  // [dim] fp32, if there is a norm
  Tensor k_norm;
  float epsilon = 0;
  RopeLayout input_layout = RopeLayout::kHalfSplit;
  RopeLayout output_layout = RopeLayout::kHalfSplit;
  float scale = 0;  // of q . k
};

/// The tokens are `batch` sequences of equal length. `output` is shaped like q.
void static_attention(Step& step, const RotaryHeads& heads, std::int64_t batch,
                      const StaticLayerIo& io, bool masked_softmax, const Tensor& output);

/// Stores the new keys and values in the cache, and attends. `frequencies` is [dim / 2] fp64.
void rotary_paged_attention(Step& step, const Batch& batch, const RotaryHeads& heads,
                            const Tensor& frequencies, const KvCache& cache,
                            std::optional<std::int64_t> window, const Tensor& output);

}  // namespace attnkit::ops
