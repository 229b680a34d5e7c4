// Brings one head's tokens from global to shared memory.
//
// Each thread serves one channel: the block's first half of q, v and the output gate, its second
// half of k, the decay and beta. The inputs are a few percent of the state's bytes, so they are
// loaded an element at a time and may have any layout.
#pragma once

#include "cuda/conv_window.cuh"
#include "cuda/recurrent/share.cuh"
#include "cuda/recurrent/tile_layout.cuh"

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

/// Over a warp. The square is never fused with the sum, so all kernels get the same bits.
__device__ __forceinline__ float sum_squares(float value) {
  return sum_lanes(__fmul_rn(value, value), kWarpLanes);
}

/// With kMixer, q, k and v are convolved on the way. It loads up to kDepth tokens at once.
template <bool kMixer, int kDepth = 1>
class TokenFeed {
  using Window = ConvWindow<kTunedConvWidth>;

 public:
  /// It starts at row 0, and touches no global memory yet.
  __device__ TokenFeed(const FeedParams& params, int head, unsigned member)
      : call_(params.call),
        head_(head),
        q_or_k_{{half(params).q_or_k, 0, channel()}},
        v_or_decay_{{half(params).v_or_decay, member, channel()}},
        gate_or_beta_{{half(params).gate_or_beta, member, channel()}} {}

  __device__ std::uintptr_t addresses() const {
    return q_or_k_.cursor.address() | v_or_decay_.cursor.address() | gate_or_beta_.cursor.address();
  }

  /// Starts to bring what `resume` loads into L2.
  __device__ void prefetch(int slot) const {
    if (!first_half()) ChannelGate::prefetch(call_.rule, head_, channel());
    if constexpr (kMixer) {
      Window::prefetch(qk_conv(), slot, qk_channel());
      if (first_half()) Window::prefetch(call_.v_conv, slot, v_channel());
    }
  }

  /// Moves on by a number of rows, and loads `count` tokens from there.
  __device__ void load(unsigned rows, int count = 1) {
    q_or_k_.load(rows, count);
    v_or_decay_.load(rows, count);
    gate_or_beta_.load(rows, count);
  }

  /// Starts to bring `count` tokens into L2, which begin that many `rows` after the loaded ones.
  __device__ void prefetch_tokens(int rows, int count) const {
    const int token = threadIdx.x % kWarpLanes;
    if (token >= count) return;
    ptx::prefetch_l2(q_or_k_.cursor.in_row(rows + token));
    ptx::prefetch_l2(v_or_decay_.cursor.in_row(rows + token));
    ptx::prefetch_l2(gate_or_beta_.cursor.in_row(rows + token));
  }

  /// Moves on to the next of the loaded tokens.
  __device__ void next() {
    q_or_k_.next();
    v_or_decay_.next();
    gate_or_beta_.next();
  }

  /// Loads the weights and the history, and a mixer calls `meanwhile` before it waits for them.
  /// Call it once, before the first `stage`.
  template <class Meanwhile>
  __device__ void resume(const Sequence& sequence, const Meanwhile& meanwhile) {
    if (!first_half()) decay_gate_.load(call_.rule, head_, channel());
    if constexpr (kMixer) {
      qk_window_.load_filter(qk_conv(), qk_channel());
      const Window::History qk_history = Window::load_history(qk_conv(), sequence, qk_channel());
      Window::History v_history;
      if (first_half()) {
        norm_weight_ = call_.norm.weight[channel()];
        v_window_.load_filter(call_.v_conv, v_channel());
        v_history = Window::load_history(call_.v_conv, sequence, v_channel());
      }
      meanwhile();
      qk_window_.resume(qk_conv(), qk_history);
      v_window_.resume(call_.v_conv, v_history);
    }
  }

  /// Writes the loaded token. In the first half of a mixer, returns the output norm's weight times
  /// its gate.
  __device__ float stage(Token& token) {
    float q_or_k = q_or_k_.value();
    const float v_or_decay = v_or_decay_.value();
    const float gate_or_beta = gate_or_beta_.value();
    if constexpr (kMixer) q_or_k = convolve(qk_window_, qk_conv(), q_or_k);
    (first_half() ? token.q : token.k)[channel()] = q_or_k;
    const float squares = sum_squares(q_or_k);
    if (channel() % kWarpLanes == 0) {
      (first_half() ? token.q_squares : token.k_squares)[channel() / kWarpLanes] = squares;
    }
    if (first_half()) {
      token.v[channel()] = kMixer ? convolve(v_window_, call_.v_conv, v_or_decay) : v_or_decay;
      return norm_weight_ * activate(gate_or_beta, call_.norm.activation);
    }
    const float beta = write_strength(call_.rule, gate_or_beta);
    if (channel() == 0) token.beta = beta;
    token.decay[channel()] = decay_gate_.decay(call_.rule, v_or_decay);
    return 0;
  }

  /// Call it before `stage` for a token whose parent was not the last one staged.
  __device__ void branch(const Sequence& sequence, const Lineage& lineage, int token) {
    if constexpr (kMixer) {
      qk_window_.branch(qk_conv(), sequence, lineage, token, qk_channel(),
                        [&](int earlier) { return q_or_k_.value_in_row(earlier - token); });
      if (!first_half()) return;
      v_window_.branch(call_.v_conv, sequence, lineage, token, v_channel(),
                       [&](int earlier) { return v_or_decay_.value_in_row(earlier - token); });
    }
  }

  /// The history of q and k belongs to all members of the key head, so only one may store it.
  __device__ void store_history(const Sequence& sequence, int token, bool with_qk) const {
    if (with_qk) qk_window_.store_history(qk_conv(), sequence, token, qk_channel());
    if (first_half()) v_window_.store_history(call_.v_conv, sequence, token, v_channel());
  }

  __device__ void store_draft(const Sequence& sequence, int token, bool with_qk) const {
    if (with_qk) qk_window_.store_draft(qk_conv(), sequence, token, qk_channel());
    if (first_half()) v_window_.store_draft(call_.v_conv, sequence, token, v_channel());
  }

  static __device__ bool first_half() { return threadIdx.x < kTunedHeadDim; }

 private:
  struct Input {
    Cursor cursor;
    Bits bits[kDepth] = {};

    __device__ void load(unsigned rows, int count) {
      cursor.advance(rows);
      bits[0] = cursor.load();
      if (count == 1) return;
#pragma unroll
      for (int i = 1; i < kDepth; ++i) {
        if (i < count) bits[i] = load_bits(cursor.in_row(i), cursor.dtype(), 0);
      }
    }
    __device__ void next() {
      cursor.advance(1);
#pragma unroll
      for (int i = 1; i < kDepth; ++i) bits[i - 1] = bits[i];
    }
    __device__ float value() const { return widen(bits[0], cursor.dtype()); }
    __device__ float value_in_row(int row) const {
      return load_float(cursor.in_row(row), cursor.dtype(), 0);
    }
  };

  static __device__ const FeedParams::Half& half(const FeedParams& params) {
    return params.halves[first_half() ? 0 : 1];
  }

  static __device__ float convolve(Window& window, const ConvPart& conv, float input) {
    return window.convolve(conv, round_to(input, conv.history.dtype));
  }

  static __device__ unsigned channel() { return threadIdx.x % kTunedHeadDim; }
  static __device__ int qk_channel() { return key_head() * kTunedHeadDim + channel(); }
  __device__ int v_channel() const { return head_ * kTunedHeadDim + channel(); }
  __device__ const ConvPart& qk_conv() const { return first_half() ? call_.q_conv : call_.k_conv; }

  const MixerCall& call_;
  int head_;
  Input q_or_k_, v_or_decay_, gate_or_beta_;
  Window qk_window_{}, v_window_{};
  ChannelGate decay_gate_;
  float norm_weight_ = 0;
};

/// The gated norm of one head's output `o`, by either half of the block.
__device__ __forceinline__ float normed(const float* o, float factor, float epsilon) {
  float squares = 0;
#pragma unroll
  for (int first = 0; first < kTunedHeadDim; first += kWarpLanes) {
    const float entry = o[first + threadIdx.x % kWarpLanes];
    squares = fmaf(entry, entry, squares);
  }
  const float scale = inverse_rms(sum_lanes(squares, kWarpLanes), kTunedHeadDim, epsilon);
  return normalize(o[threadIdx.x % kTunedHeadDim], scale * factor);
}

}  // namespace attnkit::cuda
