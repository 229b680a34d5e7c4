// The indexer's scores and the choice of keys, as the back end sees them.
#pragma once

#include "core/sparse_calls.hpp"
#include "core/step.hpp"
#include "cuda/gpu.hpp"

namespace attnkit::cuda {

/// Loads the kernels on the current device, so that no step has to.
void load_select_kernels(const Gpu& gpu);

void run_index_scores(Step& step, const Gpu& gpu, const IndexScoresCall& call);
void run_top_k(Step& step, const Gpu& gpu, const TopKCall& call);
void run_select(Step& step, const Gpu& gpu, const SelectCall& call);

}  // namespace attnkit::cuda
