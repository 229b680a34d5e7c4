// The operations of sparse MLA, under the rules of reference/operations.hpp.
#pragma once

#include "core/sparse_calls.hpp"

namespace attnkit::reference {

void mla_prepare_keys(const MlaKeysCall& call);
void mla_prepare_queries(const MlaQueriesCall& call);
void index_scores(const IndexScoresCall& call);
void top_k(const TopKCall& call);
void select(const SelectCall& call);
void sparse_attention(const SparseAttentionCall& call);
void merge_attention(const MergeCall& call);
void gather_latent(const GatherLatentCall& call);
void dense_attention(const DenseAttentionCall& call);

}  // namespace attnkit::reference
