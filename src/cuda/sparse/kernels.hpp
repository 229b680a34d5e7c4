// The kernels of sparse attention, as host code sees them. Each `load` serves the `launch` after
// it.
#pragma once

#include "core/step.hpp"
#include "cuda/gpu.hpp"
#include "cuda/sparse/plan.hpp"

namespace attnkit::cuda::sparse {

void load_general();
void launch_general(const Step& step, const Gpu& gpu, const SparseAttentionCall& call);

/// Fills the plan's offsets and counts. One of the two below must follow it directly, since they
/// read their queries before they wait for it.
void load_lists();
void launch_lists(const Step& step, const Gpu& gpu, const Plan& plan);

void load_narrow();
void launch_narrow(const Step& step, const Gpu& gpu, const Plan& plan);

void load_wide();
void launch_wide(const Step& step, const Gpu& gpu, const Plan& plan);

/// Follows either of them, for the rows whose lists are cut, if any.
void load_join();
void launch_join(const Step& step, const Gpu& gpu, const Plan& plan);

}  // namespace attnkit::cuda::sparse
