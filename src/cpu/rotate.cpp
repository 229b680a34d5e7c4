// The q/k norm, RoPE and the storing of keys and values. A task takes one token.
#include "core/static_calls.hpp"
#include "cpu/dispatch.hpp"
#include "cpu/kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/rotate.cpp"
#include <cmath>

#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "cpu/math-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {
namespace {

using HeadBuffer = std::array<float, kMaxHeadDim>;

class TokenRotation {
 public:
  TokenRotation(const RotateCall& call, std::int64_t position)
      : call_(call), pairs_(call.dim / 2), padded_(round_up(call.dim, kLanes)) {
    if (!call.paged) {
      load_row(row_of(call.cos, position, 0), pairs_, cos_.data(), round_up(pairs_, kLanes));
      load_row(row_of(call.sin, position, 0), pairs_, sin_.data(), round_up(pairs_, kLanes));
      return;
    }
    for (int pair = 0; pair < pairs_; ++pair) {
      const double angle = static_cast<double>(position) * call.frequencies[pair];
      cos_[pair] = static_cast<float>(std::cos(angle));
      sin_[pair] = static_cast<float>(std::sin(angle));
    }
  }

  /// The finished head, valid until the next call.
  const float* finish(Elements from, const float* gain) {
    load_row(from, call_.dim, head_.data(), padded_);
    if (call_.norm == HeadNorm::kBeforeRope) normalize(gain);
    call_.input_layout == RopeLayout::kHalfSplit ? turn<RopeLayout::kHalfSplit>()
                                                 : turn<RopeLayout::kInterleaved>();
    if (call_.norm == HeadNorm::kAfterRope) normalize(gain);
    if (call_.input_layout == call_.output_layout) return head_.data();
    for (int pair = 0; pair < pairs_; ++pair) {
      for (int member = 0; member < 2; ++member) {
        reordered_[rope_channel(call_.output_layout, call_.dim, pair, member)] =
            head_[rope_channel(call_.input_layout, call_.dim, pair, member)];
      }
    }
    std::fill(reordered_.begin() + call_.dim, reordered_.begin() + padded_, 0.0F);
    return reordered_.data();
  }

 private:
  void normalize(const float* gain) {
    const float mean =
        hn::GetLane(dot(head_.data(), head_.data(), padded_)) / static_cast<float>(call_.dim);
    const float scale = 1 / std::sqrt(mean + call_.epsilon);
    for (int i = 0; i < call_.dim; ++i) head_[i] *= scale * gain[i];
  }

  template <RopeLayout kLayout>
  void turn() {
    for (int pair = 0; pair < pairs_; ++pair) {
      float& a = head_[rope_channel(kLayout, 2 * pairs_, pair, 0)];
      float& b = head_[rope_channel(kLayout, 2 * pairs_, pair, 1)];
      const float turned = a * cos_[pair] - b * sin_[pair];
      b = a * sin_[pair] + b * cos_[pair];
      a = turned;
    }
  }

  const RotateCall& call_;
  int pairs_;
  int padded_;
  HeadBuffer cos_, sin_, head_, reordered_;
};

void store_head(const float* head, int dim, const StridedPool& pool, PageSlot slot, int kv_head) {
  const Elements place = Elements{pool.data, pool.dtype} + pool.offset(slot, kv_head);
  if (pool.channel_stride == 1) {
    store_row(head, dim, place);
    return;
  }
  place.visit([&]<class T>(T* to) HWY_ATTR {
    std::array<T, kMaxHeadDim> narrowed;
    store_row(head, dim, {narrowed.data(), pool.dtype});
    for (int i = 0; i < dim; ++i) to[i * pool.channel_stride] = narrowed[i];
  });
}

void rotate_token(const RotateCall& call, int row) {
  const RotateCall::Place place = call.place(row);
  if (!place.live) return;
  TokenRotation rotation(call, place.position);
  for (int head = 0; head < call.heads; ++head) {
    const Elements query = row_of(call.q, row, head);
    store_row(rotation.finish(query, call.q_norm), call.dim, query);
  }
  if (!place.slot.valid()) return;
  HeadBuffer value;
  for (int head = 0; head < call.kv_heads; ++head) {
    store_head(rotation.finish(row_of(call.k, row, head), call.k_norm), call.dim, call.keys,
               place.slot, head);
    load_row(row_of(call.v, row, head), call.dim, value.data(), round_up(call.dim, kLanes));
    store_head(value.data(), call.dim, call.values, place.slot, head);
  }
}

}  // namespace
}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attnkit::cpu {

void rotate(const Machine& machine, Step& step, const RotateCall& call) {
  constexpr int kGrain = 4;
  step.log.ran("cpu_rotate");
  if (step.planning) return;
  const auto kernel = ATTNKIT_FOR_TARGET(machine.target, rotate_token);
  machine.threads.parallel_for(call.rows, kGrain, [&](std::int64_t row, int /*thread*/) {
    kernel(call, static_cast<int>(row));
  });
}

}  // namespace attnkit::cpu
#endif
