#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstddef>
#include <type_traits>

#include "cuda/chunked/plan.hpp"
#include "cuda/status.hpp"

namespace attnkit::cuda::chunked {

/// Every chunked kernel exists for two activation types and two kinds of decay.
using Kernel = void (*)(Plan);

/// `instance(T{}, std::bool_constant<per_channel>{})` names a kernel.
template <class Instance>
Kernel select_kernel(DType dtype, bool per_channel, Instance instance) {
  const auto for_type = [&](auto value) -> Kernel {
    return per_channel ? instance(value, std::true_type{}) : instance(value, std::false_type{});
  };
  return dtype == DType::kF16 ? for_type(__half{}) : for_type(__nv_bfloat16{});
}

template <class Instance>
void load_kernels(std::size_t shared_bytes, Instance instance) {
  for (const DType dtype : {DType::kBF16, DType::kF16}) {
    for (const bool per_channel : {false, true}) {
      check(cudaFuncSetAttribute(select_kernel(dtype, per_channel, instance),
                                 cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 static_cast<int>(shared_bytes)),
            "load a chunked delta-rule kernel");
    }
  }
}

struct LaunchShape {
  dim3 grid;
  int threads = 0;
  std::size_t shared_bytes = 0;
  bool overlap_previous = false;  // programmatic dependent launch; the kernel must wait itself
};

template <class Instance>
void launch_kernel(const Plan& plan, const LaunchShape& shape, void* stream, Instance instance) {
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = shape.grid;
  config.blockDim = shape.threads;
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream);
  config.attrs = &overlap;
  config.numAttrs = shape.overlap_previous ? 1 : 0;
  const DeltaRuleCall& rule = plan.call.rule;
  check(cudaLaunchKernelEx(&config, select_kernel(rule.q.dtype, rule.per_channel, instance), plan),
        "launch a chunked delta-rule kernel");
}

}  // namespace attnkit::cuda::chunked
