// Every chunked kernel exists for two activation types and two kinds of decay. An `instance`,
// called with T{} and std::bool_constant<per_channel>{}, names one.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "cuda/chunked/plan.hpp"
#include "cuda/launch.hpp"

namespace attnkit::cuda::chunked {

using Kernel = void (*)(Plan);

template <class Instance>
Kernel select_kernel(DType dtype, bool per_channel, Instance instance) {
  const auto for_type = [&](auto value) -> Kernel {
    return per_channel ? instance(value, std::true_type{}) : instance(value, std::false_type{});
  };
  return dtype == DType::kF16 ? for_type(__half{}) : for_type(__nv_bfloat16{});
}

template <class Instance>
void load_instances(int shared_bytes, Instance instance) {
  for (const DType dtype : {DType::kBF16, DType::kF16}) {
    for (const bool per_channel : {false, true}) {
      load(select_kernel(dtype, per_channel, instance), shared_bytes);
    }
  }
}

template <class Instance>
void launch_instance(const Step& step, const Gpu& gpu, const Plan& plan, const Grid& grid,
                     Instance instance) {
  const DeltaRuleCall& rule = plan.call.rule;
  launch(step, gpu, select_kernel(rule.q.dtype, rule.per_channel, instance), grid, plan);
}

}  // namespace attnkit::cuda::chunked
