// The scalar functions of the delta-rule layers, to fp32 accuracy.
#pragma once

#include <cmath>
#include <numbers>

#include "core/calls.hpp"
#include "cuda/ptx/approximate.cuh"
#include "cuda/ptx/async_copy.cuh"

namespace attnkit::cuda {

// The math library's functions branch, and take several times as long as these.

__device__ __forceinline__ float quick_exp(float x) {
  return ptx::exp2(std::numbers::log2e_v<float> * x);
}

__device__ __forceinline__ float sigmoid(float x) { return ptx::reciprocal(1 + quick_exp(-x)); }

/// max(x, 0) + log(1 + y) with y = exp(-|x|). The logarithm is the series of 2 atanh(y / (2 + y)),
/// which keeps its relative accuracy however small y is.
__device__ __forceinline__ float softplus(float x) {
  constexpr int kLastPower = 13;  // the ratio is at most 1/3
  const float y = quick_exp(-fabsf(x));
  const float ratio = y * ptx::reciprocal(2 + y);
  float series = 2.0F / kLastPower;
#pragma unroll
  for (int power = kLastPower - 2; power > 0; power -= 2) {
    series = fmaf(series, ratio * ratio, 2.0F / power);
  }
  return fmaf(series, ratio, fmaxf(x, 0));
}

/// exp(x) for x <= 0. The error of a slow decay compounds over many tokens, so near 0 a Taylor
/// series replaces the instruction, which may be two ulps off.
__device__ __forceinline__ float decay_factor(float x) {
  const float series =
      1 + x * (1 + x * (0.5F + x * (1.0F / 6 + x * (1.0F / 24 + x * (1.0F / 120)))));
  return x > -0.125F ? series : quick_exp(x);
}

/// Without a branch, so that the compiler can interleave neighbouring channels.
__device__ __forceinline__ float silu_if(bool applies, float x) {
  return x * sigmoid(applies ? x : INFINITY);
}

__device__ __forceinline__ float activate(float gate, ops::GateActivation activation) {
  const float share = sigmoid(gate);
  return activation == ops::GateActivation::kSilu ? gate * share : share;
}

/// One entry of the output norm. The selection keeps padding zero whatever its gate holds.
__device__ __forceinline__ float normalize(float x, float scale) { return x == 0 ? 0 : x * scale; }

__device__ __forceinline__ float inverse_rms(float squares, int dim, float epsilon) {
  return rsqrtf(squares / static_cast<float>(dim) + epsilon);
}

/// What scales a query or key to unit length, given its sum of squares.
__device__ __forceinline__ float inverse_length(float squares) {
  return ptx::reciprocal_sqrt(squares + static_cast<float>(kL2NormEpsilon));
}

__device__ __forceinline__ float write_strength(const DeltaRuleCall& call, float beta) {
  return call.beta_sigmoid ? sigmoid(beta) : beta;
}

/// The weights that turn one channel's `decay` input into the factor on its state.
struct ChannelGate {
  float a_log = 0;
  float dt_bias = 0;

  static __device__ void prefetch(const DeltaRuleCall& call, int head, int channel) {
    if (call.decay_gate == ops::DecayGate::kIdentity) return;
    ptx::prefetch_l2(call.a_log + head);
    ptx::prefetch_l2(call.dt_bias + (call.per_channel ? head * call.key_dim + channel : head));
  }

  __device__ void load(const DeltaRuleCall& call, int head, int channel) {
    if (call.decay_gate == ops::DecayGate::kIdentity) return;
    a_log = call.a_log[head];
    dt_bias = call.dt_bias[call.per_channel ? head * call.key_dim + channel : head];
  }

  __device__ float decay(const DeltaRuleCall& call, float input) const {
    return decay(call, call.decay_gate, input);
  }

  /// For a caller that has branched on the call's gate.
  __device__ float decay(const DeltaRuleCall& call, ops::DecayGate gate, float input) const {
    const float x = input + dt_bias;
    if (gate == ops::DecayGate::kIdentity) return decay_factor(x);
    const float rate = quick_exp(a_log);
    return decay_factor(gate == ops::DecayGate::kSoftplus ? -rate * softplus(x)
                                                          : call.lower_bound * sigmoid(rate * x));
  }
};

}  // namespace attnkit::cuda
