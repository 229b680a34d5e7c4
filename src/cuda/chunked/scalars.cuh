// Gates and single elements, for 16-bit activations.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "core/calls.hpp"
#include "cuda/gates.cuh"
#include "cuda/ptx/approximate.cuh"

namespace attnkit::cuda::chunked {

/// Calls `function` with a value of the C++ type of `dtype`.
template <class Function>
__device__ __forceinline__ void with_type(DType dtype, Function function) {
  if (dtype == DType::kF32) {
    function(float{});
  } else if (dtype == DType::kBF16) {
    function(__nv_bfloat16{});
  } else {
    function(__half{});
  }
}

/// The base-2 logarithm of the decay. `x` includes dt_bias, and `rate` is exp(a_log).
template <ops::DecayGate kGate>
__device__ __forceinline__ float log2_decay(float x, float rate, float lower_bound) {
  if constexpr (kGate == ops::DecayGate::kIdentity) {
    return kLog2E * x;
  } else if constexpr (kGate == ops::DecayGate::kBounded) {
    return kLog2E * lower_bound * sigmoid(rate * x);
  } else {
    const float y = kLog2E * x;
    const float small = ptx::exp2(-fabsf(y));
    // The logarithm's absolute error would swamp slow decays, which two series terms give well.
    const float tail =
        small < 1.0F / 256 ? small * fmaf(small, -kLog2E / 2, kLog2E) : ptx::log2(1 + small);
    return -rate * (fmaxf(y, 0) + tail);
  }
}

/// Calls `function` with a function from x to log2_decay, so that a loop branches only once.
template <class Function>
__device__ __forceinline__ void with_decay_gate(const DeltaRuleCall& rule, float rate,
                                                Function function) {
  using ops::DecayGate;
  const float bound = rule.lower_bound;
  if (rule.decay_gate == DecayGate::kSoftplus) {
    function([=](float x) { return log2_decay<DecayGate::kSoftplus>(x, rate, bound); });
  } else if (rule.decay_gate == DecayGate::kBounded) {
    function([=](float x) { return log2_decay<DecayGate::kBounded>(x, rate, bound); });
  } else {
    function([=](float x) { return log2_decay<DecayGate::kIdentity>(x, rate, bound); });
  }
}

__device__ __forceinline__ bool has_gate_weights(const DeltaRuleCall& rule) {
  return rule.decay_gate != ops::DecayGate::kIdentity;
}

/// Apart from `decay_rate`, so that other loads can start before this one is waited for.
__device__ __forceinline__ float load_a_log(const DeltaRuleCall& rule, int head) {
  return has_gate_weights(rule) ? rule.a_log[head] : 0;
}

__device__ __forceinline__ float decay_rate(float a_log) { return quick_exp(a_log); }

}  // namespace attnkit::cuda::chunked
