// Brings one head's tokens from global to shared memory.
//
// Each thread serves one channel: the block's first half of q, v and the output gate, its second
// half of k, the decay and beta. The inputs are a few percent of the state's bytes, so they are
// loaded an element at a time and may have any layout.
#pragma once

#include "cuda/conv_window.cuh"
#include "cuda/recurrent/share.cuh"
#include "cuda/recurrent/state_tile.cuh"

namespace attnkit::cuda {

struct FeedParams {
  struct Half {
    HeadRows q_or_k, v_or_decay, gate_or_beta;
  };

  MixerCall call;  // for the delta rule alone, only `rule`
  Half halves[2];

  explicit FeedParams(const DeltaRuleCall& rule) : call{rule} {
    const int members = rule.value_heads / rule.key_heads;
    const HeadRows beta(rule.beta, members, false);
    halves[0] = {{rule.q, 1, true}, {rule.v, members, true}, beta};  // its beta goes unused
    halves[1] = {{rule.k, 1, true}, {rule.decay, members, rule.per_channel}, beta};
  }

  explicit FeedParams(const MixerCall& mixer) : FeedParams(mixer.rule) {
    call = mixer;
    halves[0].gate_or_beta = {mixer.norm.gate, mixer.rule.value_heads / mixer.rule.key_heads, true};
  }
};

/// With kMixer, q, k and v are convolved on the way.
template <bool kMixer>
class TokenFeed {
  using Window = ConvWindow<kTunedConvWidth>;

 public:
  /// What a thread loads once per sequence.
  struct Setup {
    Window qk_window, v_window;
    Window::History qk_history, v_history;
  };

  /// What it loads per token.
  struct Inputs {
    Bits q_or_k, v_or_decay, gate_or_beta;
  };

  __device__ TokenFeed(const FeedParams& params, int head, int member)
      : call_(params.call),
        rows_(params.halves[first_half() ? 0 : 1]),
        head_(head),
        member_(member) {}

  __device__ Setup load_setup(const Sequence& sequence) {
    Setup setup;
    if (!first_half()) decay_gate_.load(call_.rule, head_, channel());
    if constexpr (kMixer) {
      setup.qk_window.load_filter(qk_conv(), qk_channel());
      setup.qk_history = Window::load_history(qk_conv(), sequence, qk_channel());
      if (first_half()) {
        setup.v_window.load_filter(call_.v_conv, v_channel());
        setup.v_history = Window::load_history(call_.v_conv, sequence, v_channel());
        norm_weight_ = call_.norm.weight[channel()];
      }
    }
    return setup;
  }

  __device__ Inputs load(int row) const {
    return {rows_.q_or_k.load(row, 0, channel()), rows_.v_or_decay.load(row, member_, channel()),
            rows_.gate_or_beta.load(row, member_, channel())};
  }

  /// Call it once, before the first `stage`.
  __device__ void start(Setup setup) const {
    if constexpr (kMixer) {
      setup.qk_window.resume(qk_conv(), setup.qk_history);
      qk_window() = setup.qk_window;
      if (first_half()) {
        setup.v_window.resume(call_.v_conv, setup.v_history);
        v_window() = setup.v_window;
      }
    }
  }

  /// In the first half of a mixer, returns the output norm's weight times its gate.
  __device__ float stage(const Inputs& inputs, Token& token) const {
    float q_or_k = widen(inputs.q_or_k, call_.rule.q.dtype);
    const float v_or_decay = widen(inputs.v_or_decay, rows_.v_or_decay.dtype());
    const float gate_or_beta = widen(inputs.gate_or_beta, rows_.gate_or_beta.dtype());
    if constexpr (kMixer) q_or_k = convolve(qk_window(), qk_conv(), q_or_k);
    (first_half() ? token.q : token.k)[channel()] = q_or_k;
    if (first_half()) {
      token.v[channel()] = kMixer ? convolve(v_window(), call_.v_conv, v_or_decay) : v_or_decay;
      return norm_weight_ * activate(gate_or_beta, call_.norm.activation);
    }
    token.beta[channel()] = write_strength(call_.rule, gate_or_beta);
    token.decay[channel()] = decay_gate_.decay(call_.rule, v_or_decay);
    return 0;
  }

  /// The history of q and k belongs to all members of the key head, so only one may store it.
  __device__ void store_history(const Sequence& sequence, int token, bool with_qk) const {
    if (with_qk) qk_window().store_history(qk_conv(), sequence, token, qk_channel());
    if (first_half()) v_window().store_history(call_.v_conv, sequence, token, v_channel());
  }

  static __device__ bool first_half() { return threadIdx.x < kTunedHeadDim; }

 private:
  // The state leaves no registers for the windows.
  static __device__ Window& window(int index) {
    __shared__ Window windows[3 * kTunedHeadDim];
    return windows[index];
  }
  static __device__ Window& qk_window() { return window(threadIdx.x); }
  static __device__ Window& v_window() { return window(kRecurrentThreads + threadIdx.x); }

  static __device__ float convolve(Window& window, const ConvPart& conv, float input) {
    return window.convolve(conv, round_to(input, conv.history.dtype));
  }

  static __device__ int channel() { return threadIdx.x % kTunedHeadDim; }
  static __device__ int qk_channel() { return key_head() * kTunedHeadDim + channel(); }
  __device__ int v_channel() const { return head_ * kTunedHeadDim + channel(); }
  __device__ const ConvPart& qk_conv() const { return first_half() ? call_.q_conv : call_.k_conv; }

  const MixerCall& call_;
  const FeedParams::Half& rows_;
  int head_;
  int member_;
  ChannelGate decay_gate_;
  float norm_weight_ = 0;
};

}  // namespace attnkit::cuda
