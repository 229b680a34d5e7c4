// The projection of a few tokens, which is bound by reading the weights.
#pragma once

#include "attnkit/tensor.hpp"
#include "core/step.hpp"
#include "cuda/gpu.hpp"

namespace attnkit::cuda {

void load_skinny_linear();

/// For calls that `skinny_linear_declines` lets through. `weights` is a contiguous
/// [outputs, inputs] that no kernel writes; `bias` may be undefined.
void run_skinny_linear(const Step& step, const Gpu& gpu, const Tensor& input, const Tensor& weights,
                       const Tensor& bias, const Tensor& output);

}  // namespace attnkit::cuda
