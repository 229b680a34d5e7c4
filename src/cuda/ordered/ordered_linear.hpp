// Projections for the batch-invariant mode. Every output is summed over the inputs in order, by one
// instruction, so its bits depend on neither the number of tokens nor the tiles nor the layout.
// cuBLASLt promises none of that.
#pragma once

#include "attnkit/tensor.hpp"
#include "core/step.hpp"
#include "cuda/gpu.hpp"

namespace attnkit::cuda {

void load_ordered_linear(const Gpu& gpu);

/// `input` is [tokens, heads, inputs], `output` [tokens, heads, outputs] and `weights` a contiguous
/// [heads, outputs, inputs], all of one type. `bias` is [outputs], or undefined.
void run_ordered_linear(const Step& step, const Gpu& gpu, const Tensor& input,
                        const Tensor& weights, const Tensor& bias, const Tensor& output);

}  // namespace attnkit::cuda
