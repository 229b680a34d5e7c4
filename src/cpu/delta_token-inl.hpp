// The delta rule for one token, on a state of any type and either order. With a = e^g:
//
//   u = beta (v - S'(a k))      o = S'(a q) + (k . q) u      S = diag(a) S + k u'
//
// Both products come from one read, and the update finds those lines still in L1, so memory sees
// one read and one write of the state.
#if defined(ATTNKIT_CPU_DELTA_TOKEN_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNKIT_CPU_DELTA_TOKEN_INL
#undef ATTNKIT_CPU_DELTA_TOKEN_INL
#else
#define ATTNKIT_CPU_DELTA_TOKEN_INL
#endif

#include "cpu/delta_ring-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {

class TokenStep {
 public:
  /// How far a step prefetches. The first rows are left to the caller, who knows them sooner.
  static constexpr int kRowsAhead = 2 * kRowBlock;

  TokenStep(const Chunk& chunk, int token)
      : shape_(chunk.shape),
        k_(chunk.k[token]),
        v_(chunk.v[token]),
        decay_(chunk.decay[token]),
        output_(chunk.output[token]),
        beta_(chunk.beta[token]),
        k_dot_q_(hn::GetLane(dot(k_, chunk.q[token], shape_.keys))) {
    for (int i = 0; i < shape_.keys; i += kLanes) {
      store(hn::Mul(load(decay_ + i), load(k_ + i)), &decayed_k_[i]);
      store(hn::Mul(load(decay_ + i), load(chunk.q[token] + i)), &decayed_q_[i]);
    }
  }

  /// Both states have the padded shape and one type, and may be the same.
  void apply(Elements old_state, Elements new_state, std::int64_t stride, bool keys_last) {
    old_state.visit([&]<class T>(const T* from) {
      run<Pass::kUpdate>(from, static_cast<T*>(new_state.data), stride, keys_last, nullptr);
    });
  }

  void apply(const WorkingState& state) {
    const Elements data = floats_at(state.matrix().data);
    apply(data, data, state.matrix().stride, state.keys_last());
  }

  /// Finds u and the output from a state that lacks `updates`, and leaves it as it is.
  void peek(const PoolState& state, const RingUpdates& updates) {
    state.data.visit([&]<class T>(const T* from) {
      run<Pass::kPeek>(from, static_cast<T*>(state.data.data), state.stride, state.keys_last,
                       &updates);
    });
  }

  /// Applies `updates` and then the token. The state is fp32, since it holds the result in between.
  void fold(const PoolState& state, const RingUpdates& updates) {
    auto* data = static_cast<float*>(state.data.data);
    run<Pass::kFold>(data, data, state.stride, state.keys_last, &updates);
  }

  void append(const RingUpdates& ring, int index) const {
    ring.append(index, u_.data(), k_, decay_);
  }

 private:
  enum class Pass : std::uint8_t { kUpdate, kPeek, kFold };

  template <Pass kPass, class T>
  void run(const T* from, T* to, std::int64_t stride, bool keys_last, const RingUpdates* updates) {
    if (keys_last) {
      for (int value = 0; value < shape_.values; value += kRowBlock) {
        update_rows<kPass>(from + value * stride, to + value * stride, stride, value, updates);
      }
    } else {
      for (int value = 0; value < shape_.values; value += kStripValues) {
        update_strip<kPass>(from + value, to + value, stride, value, updates);
      }
    }
  }

  // kRowBlock value channels, with keys along the lanes.
  template <Pass kPass, class T>
  void update_rows(const T* from, T* to, std::int64_t stride, int value,
                   const RingUpdates* updates) {
    const int keys = shape_.keys;
    Vec with_k[kRowBlock];
    Vec with_q[kRowBlock];
    for (int r = 0; r < kRowBlock; ++r) with_k[r] = with_q[r] = zero();
    for (int i = 0; i < keys; i += kLanes) {
      Vec s[kRowBlock];
      for (int r = 0; r < kRowBlock; ++r) {
        // Memory serves one run faster than several rows, and a pool's rows seldom have gaps.
        prefetch_into_l1(from + kRowsAhead * stride + i * kRowBlock + r * kLanes);
        s[r] = load(from + r * stride + i);
      }
      if constexpr (kPass != Pass::kUpdate) updates->apply_to_rows(s, value, i);
      for (int r = 0; r < kRowBlock; ++r) {
        if constexpr (kPass == Pass::kFold) store(s[r], to + r * stride + i);
        with_k[r] = hn::MulAdd(s[r], load(&decayed_k_[i]), with_k[r]);
        with_q[r] = hn::MulAdd(s[r], load(&decayed_q_[i]), with_q[r]);
      }
    }
    Vec u[kRowBlock];
    for (int r = 0; r < kRowBlock; ++r) {
      u[r] = hn::Mul(splat(beta_), hn::Sub(splat(v_[value + r]), total(with_k[r])));
      output_[value + r] = hn::GetLane(hn::MulAdd(splat(k_dot_q_), u[r], total(with_q[r])));
      u_[value + r] = hn::GetLane(u[r]);
    }
    if constexpr (kPass == Pass::kPeek) return;
    for (int i = 0; i < keys; i += kLanes) {
      const Vec k = load(k_ + i);
      const Vec decay = load(decay_ + i);
      for (int r = 0; r < kRowBlock; ++r) {
        const std::int64_t at = r * stride + i;
        store(hn::MulAdd(k, u[r], hn::Mul(decay, load(from + at))), to + at);
      }
    }
  }

  // kStripValues value channels, which lie along the lanes.
  template <Pass kPass, class T>
  void update_strip(const T* from, T* to, std::int64_t stride, int value,
                    const RingUpdates* updates) {
    const int keys = shape_.keys;
    Vec with_k[kTileVectors];
    Vec with_q[kTileVectors];
    for (int c = 0; c < kTileVectors; ++c) with_k[c] = with_q[c] = zero();
    for (int key = 0; key < keys; ++key) {
      Vec s[kTileVectors];
      for (int c = 0; c < kTileVectors; ++c) {
        prefetch(from + key * stride + kStripValues + c * kLanes);
        s[c] = load(from + key * stride + c * kLanes);
      }
      if constexpr (kPass != Pass::kUpdate) updates->apply_to_strip(s, value, key);
      for (int c = 0; c < kTileVectors; ++c) {
        if constexpr (kPass == Pass::kFold) store(s[c], to + key * stride + c * kLanes);
        with_k[c] = hn::MulAdd(s[c], splat(decayed_k_[key]), with_k[c]);
        with_q[c] = hn::MulAdd(s[c], splat(decayed_q_[key]), with_q[c]);
      }
    }
    Vec u[kTileVectors];
    for (int c = 0; c < kTileVectors; ++c) {
      const int at = value + c * kLanes;
      u[c] = hn::Mul(splat(beta_), hn::Sub(load(v_ + at), with_k[c]));
      store(hn::MulAdd(splat(k_dot_q_), u[c], with_q[c]), output_ + at);
      store(u[c], &u_[at]);
    }
    if constexpr (kPass == Pass::kPeek) return;
    for (int key = 0; key < keys; ++key) {
      const Vec k = splat(k_[key]);
      const Vec decay = splat(decay_[key]);
      for (int c = 0; c < kTileVectors; ++c) {
        const std::int64_t at = key * stride + c * kLanes;
        store(hn::MulAdd(k, u[c], hn::Mul(decay, load(from + at))), to + at);
      }
    }
  }

  HWY_ALIGN std::array<float, kMaxHeadDim> decayed_k_;
  HWY_ALIGN std::array<float, kMaxHeadDim> decayed_q_;
  HWY_ALIGN std::array<float, kMaxHeadDim> u_;
  HeadShape shape_;
  const float* k_;
  const float* v_;
  const float* decay_;
  float* output_;
  float beta_;
  float k_dot_q_;
};

}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
