// The operations between a sparse MLA layer's projections, for engines that keep their own
// projections and pools. Activations and weights follow the rules of attnkit/ops.hpp.
//
// Both caches are addressed by Batch::kv_pages, with any page size. Unwritten slots may hold
// anything. Here Batch::max_context is binding: a longer context is an error on the CPU, and makes
// its sequence padding on a GPU.
#pragma once

#include <cstddef>

#include "attnkit/batch.hpp"
#include "attnkit/context.hpp"
#include "attnkit/rope.hpp"
#include "attnkit/tensor.hpp"

namespace attnkit::ops {

/// One row per token, the latent values and then the rotary ones. Its type names the format:
///   the activations'  [pages, page_size, latent + rotary]; with fp32 it may also have 16 bits
///   FP8               the same shape, holding value / scale
///   uint8             [pages, page_size, 656], vLLM's fp8_ds_mla: 512 FP8 values, an fp32 scale
///                     for each 128 of them, and 64 bf16 rotary values
struct LatentCache {
  Tensor rows;      // the last axis is contiguous
  float scale = 1;  // only for FP8
};

// The indexer's cache is a tensor whose pages are each contiguous:
//   uint8             [pages, page_size, index_dim + 4], as in vLLM: a page holds its tokens' FP8
//                     values, and after them an fp32 scale for each token
//   the activations'  [pages, page_size, index_dim], not quantised
// index_dim is a multiple of 4, up to 128.

/// At position p, pair i turns by the fp32 product p * frequencies[i], and grows by `amplitude`.
/// Attention's pairs are interleaved. The indexer turns the first `rotary` channels of each head.
struct MlaRope {
  Tensor frequencies;  // [rotary / 2]
  float amplitude = 1;
  RopeLayout index_layout = RopeLayout::kHalfSplit;
};

/// Everything between the projections of the input and those of the low-rank query:
///   cache       <- [latent_norm * rms(latent), rope(rotary)]
///   index_cache <- rope(layer_norm(index_key))
///   low_rank_q   = low_rank_q_norm * rms(low_rank_q)
struct MlaPrepareKeysArgs {
  Tensor latent;       // [tokens, latent]
  Tensor latent_norm;  // [latent]
  Tensor rotary;       // [tokens, rotary]
  float epsilon = 1e-6F;
  MlaRope rope;
  LatentCache cache;

  /// Give all four or none. The layer norm's epsilon is always 1e-6.
  Tensor index_key;         // [tokens, index_dim]
  Tensor index_norm_scale;  // [index_dim]
  Tensor index_norm_bias;   // [index_dim]
  Tensor index_cache;

  /// Give both or neither.
  Tensor low_rank_q;       // [tokens, rank]; updated in place
  Tensor low_rank_q_norm;  // [rank]
};

/// What the indexer scores keys with.
struct IndexQueries {
  /// [tokens, index_heads, index_dim]: FP8 for a quantised cache, or else of the cache's type.
  Tensor q;
  Tensor weights;  // [tokens, index_heads] fp32, last axis contiguous; they include q's scales
};

/// Turns the queries, and quantises those of the indexer. Padding rows get zeros.
struct MlaPrepareQueriesArgs {
  Tensor q_rotary;  // [tokens, heads, rotary]; turned in place
  MlaRope rope;

  /// Give all or none. The output's weights are index_weights / sqrt(index_heads * index_dim),
  /// times each head's scale if it is FP8.
  Tensor index_q;        // [tokens, index_heads, index_dim]
  Tensor index_weights;  // [tokens, index_heads], last axis contiguous
  IndexQueries index_output;

  /// Give both or neither, for attention with FP8 queries.
  Tensor q_latent;    // [tokens, heads, latent]
  Tensor fp8_output;  // [tokens, heads, latent + rotary]: [q_latent, turned q_rotary] / q_scale
  float q_scale = 1;
};

/// score(t, s) = sum over heads g of weights[t, g] * max(0, q[t, g] . key s), for each position s
/// from 0 to that of row t. The cache already holds the new tokens.
struct IndexScoresArgs {
  IndexQueries queries;
  Tensor cache;
  /// [tokens, columns] fp32, last axis contiguous, with a column for each position of the longest
  /// context. What a row does not see is -inf.
  Tensor scores;
};

/// The exact k largest of each row. Ties go to the lower position, -0 equals +0, and NaN counts as
/// -inf. The list is in rising order of position, followed by -1 if the row has fewer than k.
struct TopKArgs {
  Tensor scores;   // [rows, columns] fp32, last axis contiguous
  Tensor lengths;  // optional [rows] int32: the columns that count, clamped on a GPU
  Tensor indices;  // [rows, k] int32, last axis contiguous
};

/// `top_k` of `index_scores`, a few rows at a time. A padding row's list is all -1.
struct SelectArgs {
  IndexQueries queries;
  Tensor cache;
  Tensor indices;  // [tokens, k] int32, last axis contiguous
};

/// Attention in the latent space over each row's listed keys:
///   logit(s) = scale * (q_latent . latent s + q_rotary . rotary s)
///   output   = sum over s of softmax(logit)[s] * latent s
struct SparseAttentionArgs {
  /// These two have the output's type. With an FP8 cache they may be FP8, holding q / q_scale.
  Tensor q_latent;  // [tokens, heads, latent]
  Tensor q_rotary;  // [tokens, heads, rotary]
  float q_scale = 1;
  LatentCache cache;
  /// [tokens, k] int32, last axis contiguous: positions in the row's sequence, in any order.
  /// Negative entries are skipped. One past the context is an error on the CPU, and is skipped on a
  /// GPU. A row without keys gives zeros and a log-sum-exp of -inf, as does a padding row.
  Tensor indices;
  float scale = 0;  // must be positive

  Tensor output;       // [tokens, heads, latent]; none of the inputs
  Tensor log_sum_exp;  // optional [tokens, heads] fp32, any strides; the natural logarithm
};

/// Joins the results of attention over disjoint sets of keys. A part whose log-sum-exp is -inf is
/// not read.
struct MergeAttentionArgs {
  Tensor parts;              // [parts, tokens, heads, dim]
  Tensor parts_log_sum_exp;  // [parts, tokens, heads] fp32, any strides
  Tensor output;             // [tokens, heads, dim], of any floating type; none of the inputs
  Tensor log_sum_exp;        // optional [tokens, heads] fp32, any strides
};

void mla_prepare_keys(Context& context, const Batch& batch, const MlaPrepareKeysArgs& args);
void mla_prepare_queries(Context& context, const Batch& batch, const MlaPrepareQueriesArgs& args);
void index_scores(Context& context, const Batch& batch, const IndexScoresArgs& args);
void top_k(Context& context, const TopKArgs& args);
/// It uses as much of the context's workspace as helps; the result does not depend on how much.
void select(Context& context, const Batch& batch, const SelectArgs& args);
void sparse_attention(Context& context, const Batch& batch, const SparseAttentionArgs& args);
/// Without a batch the indices are slots of the cache: page * page_size + index in the page.
void sparse_attention(Context& context, const SparseAttentionArgs& args);
void merge_attention(Context& context, const MergeAttentionArgs& args);

/// As in attnkit/ops.hpp. For `select` it is the least that serves.
std::size_t workspace_bytes(Context& context, const Batch& batch, const MlaPrepareKeysArgs& args);
std::size_t workspace_bytes(Context& context, const Batch& batch,
                            const MlaPrepareQueriesArgs& args);
std::size_t workspace_bytes(Context& context, const Batch& batch, const IndexScoresArgs& args);
std::size_t workspace_bytes(Context& context, const TopKArgs& args);
std::size_t workspace_bytes(Context& context, const Batch& batch, const SelectArgs& args);
std::size_t workspace_bytes(Context& context, const Batch& batch, const SparseAttentionArgs& args);
std::size_t workspace_bytes(Context& context, const SparseAttentionArgs& args);
std::size_t workspace_bytes(Context& context, const MergeAttentionArgs& args);

}  // namespace attnkit::ops
