// The operations of sparse MLA as parts of a larger step.
#pragma once

#include "attnkit/sparse_mla.hpp"
#include "core/backend.hpp"

namespace attnkit::ops {

void mla_prepare_keys(Step& step, const Batch& batch, const MlaPrepareKeysArgs& args);
void mla_prepare_queries(Step& step, const Batch& batch, const MlaPrepareQueriesArgs& args);
void index_scores(Step& step, const Batch& batch, const IndexScoresArgs& args);
void top_k(Step& step, const TopKArgs& args);
void select(Step& step, const Batch& batch, const SelectArgs& args);

/// Only the caller's lists are checked: those that the step selects do not exist while it plans.
enum class ListSource : std::uint8_t { kStep, kCaller };

/// Without a batch the indices are slots.
void sparse_attention(Step& step, const Batch* batch, const SparseAttentionArgs& args,
                      ListSource source = ListSource::kStep);
void merge_attention(Step& step, const MergeAttentionArgs& args);

/// The most positions that a live sequence of this batch has in a pool [pages, page_size, row].
std::int64_t context_bound(Step& step, const Batch& batch, std::int64_t rows, const Tensor& pool);

/// `input` is [tokens, heads, inputs] and `output` [tokens, heads, outputs].
void head_linear(Step& step, const Tensor& input, const PackedMatrix& weight, const Tensor& output);

/// `output` is [sequences, context_bound, latent + rotary], and its first two axes could be one.
void gather_latent(Step& step, const Batch& batch, std::int64_t rows, const LatentCache& cache,
                   std::int64_t rotary, const Tensor& output);

/// The first two axes of the keys and values could be one, as from `gather_latent`.
struct DenseAttentionArgs {
  Tensor q;           // [tokens, heads, dim]
  Tensor q_rotary;    // [tokens, heads, rotary]
  Tensor keys;        // [sequences, context_bound, heads, dim]
  Tensor key_rotary;  // [sequences, context_bound, rotary]
  Tensor values;      // [sequences, context_bound, heads, value_dim]
  float scale = 0;
  Tensor output;  // [tokens, heads, value_dim]
};

void dense_attention(Step& step, const Batch& batch, const DenseAttentionArgs& args);

}  // namespace attnkit::ops
