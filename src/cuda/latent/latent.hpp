// The operations of sparse MLA around selection and sparse attention, as the back end sees them.
#pragma once

#include "core/sparse_calls.hpp"
#include "core/step.hpp"
#include "cuda/gpu.hpp"

namespace attnkit::cuda {

/// Loads the kernels on the current device, so that no step has to.
void load_latent_kernels(const Gpu& gpu);

void run_mla_prepare_keys(Step& step, const Gpu& gpu, const MlaKeysCall& call);
void run_mla_prepare_queries(Step& step, const Gpu& gpu, const MlaQueriesCall& call);
void run_merge_attention(Step& step, const Gpu& gpu, const MergeCall& call);
void run_gather_latent(Step& step, const Gpu& gpu, const GatherLatentCall& call);
void run_dense_attention(Step& step, const Gpu& gpu, const DenseAttentionCall& call);

}  // namespace attnkit::cuda
