// The CPU back end's operations for sparse MLA, under the rules of cpu/kernels.hpp.
#pragma once

#include "core/sparse_calls.hpp"
#include "cpu/kernels.hpp"

namespace attnkit::cpu {

void head_linear(const Machine& machine, Step& step, const HeadLinearCall& call);
void mla_prepare_keys(const Machine& machine, Step& step, const MlaKeysCall& call);
void mla_prepare_queries(const Machine& machine, Step& step, const MlaQueriesCall& call);
void index_scores(const Machine& machine, Step& step, const IndexScoresCall& call);
void top_k(const Machine& machine, Step& step, const TopKCall& call);
void select(const Machine& machine, Step& step, const SelectCall& call);
void sparse_attention(const Machine& machine, Step& step, const SparseAttentionCall& call);
void merge_attention(const Machine& machine, Step& step, const MergeCall& call);
void gather_latent(const Machine& machine, Step& step, const GatherLatentCall& call);
void dense_attention(const Machine& machine, Step& step, const DenseAttentionCall& call);

}  // namespace attnkit::cpu
