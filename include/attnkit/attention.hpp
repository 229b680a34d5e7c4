// Softmax attention over a paged cache, and Inkling's steps before it, for engines that keep their
// own projections and pools. Activations and weights follow the rules of attnkit/ops.hpp.
//
// A pool is a view [pages, kv_heads, page_size, dim] with any page size. Its last axis is
// contiguous and its other strides are free, so it may be token-major, head-major or a part of
// wider rows. It has the activations' type; with fp32 activations it may also have 16 bits.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "attnkit/batch.hpp"
#include "attnkit/context.hpp"
#include "attnkit/tensor.hpp"

namespace attnkit::ops {

/// Two pools of one shape and type, addressed by Batch::kv_pages. They may also be FP8, and then
/// hold value / scale, saturated to 448. Unwritten slots may hold anything.
struct KvCache {
  Tensor keys;
  Tensor values;
  float k_scale = 1;  // only for FP8
  float v_scale = 1;
};

/// The factor 1 + alpha * ln(max(1, (position + 1) / floor)), or `factors`, or else 1.
struct LengthScaling {
  std::optional<std::int64_t> floor;
  float alpha = 0.1F;
  Tensor factors;  // optional [tokens] fp32, contiguous; instead of `floor`
};

/// Everything between Inkling's input projections and its attention:
///   keys   <- k_norm * rms(k + conv(k))        k_history <- k
///   values <- v + conv(v)                      v_history <- v
///   q_output = factor * q_norm * rms(q)        r_output = factor * r
struct InklingPrepareArgs {
  Tensor q;  // [tokens, heads, dim]
  Tensor k;  // [tokens, kv_heads, dim]
  Tensor v;  // [tokens, kv_heads, dim]
  Tensor r;  // optional [tokens, heads, profiles]; needed only if there is scaling

  Tensor k_filter;  // [kv_heads * dim, width]; the last tap meets the current token
  Tensor v_filter;  // likewise
  Tensor q_norm;    // [dim]
  Tensor k_norm;    // [dim]
  float epsilon = 1e-6F;
  LengthScaling scaling;

  /// Two pools of one shape and type, addressed by Batch::conv_pages. Only the width - 1 positions
  /// before a sequence's first new token are read. Inputs are rounded to their type, so cuts do
  /// not matter.
  Tensor k_history;
  Tensor v_history;
  KvCache cache;

  Tensor q_output;  // shaped like q; may be q
  Tensor r_output;  // given with r, and shaped like it; may be r
};

/// What is added to the scaled score of a key at distance d = query position - key position. It
/// is zero from d = extent on. Give `coefficients` with `profiles`, or `table`, or nothing.
struct RelativeBias {
  Tensor coefficients;  // [tokens, heads, profiles]; the bias is their dot product with row d of
  Tensor profiles;      // [extent, profiles], contiguous, of the activations' type
  Tensor table;         // [tokens, heads, extent], of the activations' type or fp32
};

/// Causal attention. The cache already holds the keys and values of the new tokens.
struct PagedAttentionArgs {
  Tensor q;  // [tokens, heads, dim]; head h reads KV head h / (heads / kv_heads)
  KvCache cache;
  float scale = 0;  // of q . k; must be positive
  /// A query sees this many keys, counting its own. Pages wholly before the window of a sequence's
  /// first new token are not read, and their table entries may hold anything.
  std::optional<std::int64_t> window;
  RelativeBias bias;

  Tensor output;       // [tokens, heads, dim]; none of the inputs
  Tensor log_sum_exp;  // optional [tokens, heads] fp32, any strides; -inf in padding rows
};

void inkling_prepare(Context& context, const Batch& batch, const InklingPrepareArgs& args);
void paged_attention(Context& context, const Batch& batch, const PagedAttentionArgs& args);

/// As in attnkit/ops.hpp. Neither grows with the context's length or the bias's extent.
std::size_t workspace_bytes(Context& context, const Batch& batch, const InklingPrepareArgs& args);
std::size_t workspace_bytes(Context& context, const Batch& batch, const PagedAttentionArgs& args);

}  // namespace attnkit::ops
