// The attention layers' operations, as the back end sees them.
#pragma once

#include "core/static_calls.hpp"
#include "core/step.hpp"
#include "cuda/gpu.hpp"

namespace attnkit::cuda {

/// Loads the kernels on the current device, so that no step has to.
void load_attention_kernels(const Gpu& gpu);

void run_inkling_prepare(Step& step, const Gpu& gpu, const InklingPrepareCall& call);
void run_paged_attention(Step& step, const Gpu& gpu, const PagedAttentionCall& call);
void run_rotate(Step& step, const Gpu& gpu, const RotateCall& call);
void run_masked_attention(Step& step, const Gpu& gpu, const MaskedAttentionCall& call);

}  // namespace attnkit::cuda
