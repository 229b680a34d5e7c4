// Attention over listed keys, as the back end sees it.
#pragma once

#include "core/sparse_calls.hpp"
#include "core/step.hpp"
#include "cuda/gpu.hpp"

namespace attnkit::cuda {

/// Loads the kernels on the current device, so that no step has to.
void load_sparse_kernels(const Gpu& gpu);

void run_sparse_attention(Step& step, const Gpu& gpu, const SparseAttentionCall& call);

}  // namespace attnkit::cuda
