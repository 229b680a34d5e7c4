#pragma once

#include "core/indexed_copy.hpp"
#include "core/step.hpp"
#include "cuda/gpu.hpp"

namespace attnkit::cuda {

void load_indexed_copy();
void run_indexed_copy(const Step& step, const Gpu& gpu, const IndexedCopyCall& call);

}  // namespace attnkit::cuda
