// The kernels that score and select, as host code sees them. Each `load` serves the launches after
// it.
#pragma once

#include "core/step.hpp"
#include "cuda/gpu.hpp"
#include "cuda/select/plan.hpp"

namespace attnkit::cuda::selection {

void load_hopper_scores();
void launch_hopper_scores(const Step& step, const Gpu& gpu, const ScorePlan& plan);

void load_portable_scores();
void launch_portable_scores(const Step& step, const Gpu& gpu, const ScorePlan& plan);

void load_general_scores();
void launch_general_scores(const Step& step, const Gpu& gpu, const ScorePlan& plan);
/// Writes -inf wherever a scorer writes nothing.
void launch_mask_scores(const Step& step, const Gpu& gpu, const IndexScoresCall& call);

void load_top_k(const Gpu& gpu);
void launch_top_k(const Step& step, const Gpu& gpu, const TopKPlan& plan);

}  // namespace attnkit::cuda::selection
