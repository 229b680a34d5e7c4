// Updates on their way from a ring to a state. core/ring.hpp says what they are.
#if defined(ATTNKIT_CPU_DELTA_RING_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNKIT_CPU_DELTA_RING_INL
#undef ATTNKIT_CPU_DELTA_RING_INL
#else
#define ATTNKIT_CPU_DELTA_RING_INL
#endif

#include "core/ring.hpp"
#include "cpu/delta_state-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {

/// Holds up to kFoldPeriod of one head's updates, padded like the state.
class RingUpdates {
 public:
  RingUpdates(Arena& arena, const DeltaRuleCall& call)
      : call_(call),
        shape_(call),
        u_(arena, kFoldPeriod, shape_.values),
        k_(arena, kFoldPeriod, shape_.keys),
        decay_(arena, kFoldPeriod, shape_.keys) {}

  void start(int slot, int head) {
    slot_ = slot;
    head_ = head;
    count_ = 0;
  }

  /// So that their misses overlap, instead of following each other.
  void prefetch_entries(int count) const {
    for (int index = 0; index < count; ++index) {
      prefetch_row(floats_at(ring() + RingEntry(call_, slot_, head_, index).u), call_.ring.width);
    }
  }

  /// Takes up the first `pending` entries, which must fit.
  void hold(int pending) {
    for (int index = 0; index < pending; ++index) add(index);
  }

  /// Applies the first `pending` entries to `state`, and then the drafts in `path` that follow
  /// them.
  void replay(int pending, DraftSet path, const WorkingState& state) {
    for (int index = 0; index < pending || path != 0; ++index) {
      if (index < pending || contains(path, 0)) add(index);
      if (index >= pending) path >>= 1;
      if (count_ == kFoldPeriod) flush(state);
    }
    if (count_ > 0) flush(state);
  }

  void append(int index, const float* u, const float* k, const float* decay) const {
    const RingEntry entry(call_, slot_, head_, index);
    std::copy_n(u, call_.value_dim, ring() + entry.u);
    std::copy_n(k, call_.key_dim, ring() + entry.k);
    std::copy_n(decay, entry.decays, ring() + entry.decay);
  }

  /// Applies what is held to kRowBlock value channels, with keys along the lanes.
  HWY_INLINE void apply_to_rows(Vec (&s)[kRowBlock], int value, int key) const {
    for (int j = 0; j < count_; ++j) {
      const Vec k = load(k_[j] + key);
      const Vec decay = load(decay_[j] + key);
      for (int r = 0; r < kRowBlock; ++r) {
        s[r] = hn::MulAdd(k, splat(u_[j][value + r]), hn::Mul(decay, s[r]));
      }
    }
  }

  /// Likewise to one key channel of a strip, with values along the lanes.
  HWY_INLINE void apply_to_strip(Vec (&s)[kTileVectors], int value, int key) const {
    for (int j = 0; j < count_; ++j) {
      const Vec k = splat(k_[j][key]);
      const Vec decay = splat(decay_[j][key]);
      for (int c = 0; c < kTileVectors; ++c) {
        s[c] = hn::MulAdd(k, load(u_[j] + value + c * kLanes), hn::Mul(decay, s[c]));
      }
    }
  }

 private:
  float* ring() const { return static_cast<float*>(call_.ring.data); }

  void add(int index) {
    const RingEntry entry(call_, slot_, head_, index);
    load_row(floats_at(ring() + entry.u), call_.value_dim, u_[count_], shape_.values);
    load_row(floats_at(ring() + entry.k), call_.key_dim, k_[count_], shape_.keys);
    if (entry.decay_stride == 1) {
      load_row(floats_at(ring() + entry.decay), call_.key_dim, decay_[count_], shape_.keys);
    } else {
      std::fill_n(decay_[count_], shape_.keys, ring()[entry.decay]);
    }
    ++count_;
  }

  HWY_NOINLINE void flush(const WorkingState& state) {
    const Matrix matrix = state.matrix();
    if (state.keys_last()) {
      for (int value = 0; value < shape_.values; value += kRowBlock) {
        for (int key = 0; key < shape_.keys; key += kLanes) {
          Vec s[kRowBlock];
          for (int r = 0; r < kRowBlock; ++r) s[r] = load(matrix[value + r] + key);
          apply_to_rows(s, value, key);
          for (int r = 0; r < kRowBlock; ++r) store(s[r], matrix[value + r] + key);
        }
      }
    } else {
      for (int key = 0; key < shape_.keys; ++key) {
        for (int value = 0; value < shape_.values; value += kStripValues) {
          Vec s[kTileVectors];
          for (int c = 0; c < kTileVectors; ++c) s[c] = load(matrix[key] + value + c * kLanes);
          apply_to_strip(s, value, key);
          for (int c = 0; c < kTileVectors; ++c) store(s[c], matrix[key] + value + c * kLanes);
        }
      }
    }
    count_ = 0;
  }

  const DeltaRuleCall& call_;
  HeadShape shape_;
  Matrix u_;
  Matrix k_;
  Matrix decay_;
  int count_ = 0;
  int slot_ = 0;
  int head_ = 0;
};

}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
