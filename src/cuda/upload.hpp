#pragma once

#include <cstdint>
#include <span>

#include "core/step.hpp"
#include "cuda/gpu.hpp"

namespace attnkit::cuda {

void load_upload_kernels();
void run_upload(const Step& step, const Gpu& gpu, std::int32_t* to,
                std::span<const std::int32_t> values);

}  // namespace attnkit::cuda
