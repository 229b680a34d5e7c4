// The scalar functions of the delta-rule layers, to fp32 accuracy.
#pragma once

#include "core/calls.hpp"

namespace attnkit::cuda {

__device__ __forceinline__ float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

__device__ __forceinline__ float silu(float x) { return x * sigmoid(x); }

__device__ __forceinline__ float activate(float gate, ops::GateActivation activation) {
  return (activation == ops::GateActivation::kSilu ? gate : 1) * sigmoid(gate);
}

/// One entry of the output norm. The selection keeps padding zero whatever its gate holds.
__device__ __forceinline__ float normalize(float x, float scale) { return x == 0 ? 0 : x * scale; }

__device__ __forceinline__ float inverse_rms(float squares, int dim, float epsilon) {
  return rsqrtf(squares / static_cast<float>(dim) + epsilon);
}

/// What scales a query or key to unit length, given its sum of squares.
__device__ __forceinline__ float inverse_length(float squares) {
  return rsqrtf(squares + static_cast<float>(kL2NormEpsilon));
}

__device__ __forceinline__ float write_strength(const DeltaRuleCall& call, float beta) {
  return call.beta_sigmoid ? sigmoid(beta) : beta;
}

/// The weights that turn one channel's `decay` input into the factor on its state.
struct ChannelGate {
  float a_log = 0;
  float dt_bias = 0;

  __device__ void load(const DeltaRuleCall& call, int head, int channel) {
    if (call.decay_gate == ops::DecayGate::kIdentity) return;
    a_log = call.a_log[head];
    dt_bias = call.dt_bias[call.per_channel ? head * call.key_dim + channel : head];
  }

  __device__ float decay(const DeltaRuleCall& call, float input) const {
    constexpr float kLinearFrom = 20;  // where softplus(x) equals x in fp32
    const float x = input + dt_bias;
    float log_decay = x;
    if (call.decay_gate == ops::DecayGate::kSoftplus) {
      log_decay = -expf(a_log) * (x > kLinearFrom ? x : log1pf(expf(x)));
    } else if (call.decay_gate == ops::DecayGate::kBounded) {
      log_decay = call.lower_bound * sigmoid(expf(a_log) * x);
    }
    // The error of a slow decay compounds over many tokens, and expf may be two ulps off.
    return log_decay > -0.5F ? 1 + expm1f(log_decay) : expf(log_decay);
  }
};

}  // namespace attnkit::cuda
