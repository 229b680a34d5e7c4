// A thread's part of a 128 x 128 recurrent state, in registers.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "core/calls.hpp"
#include "cuda/choice.hpp"
#include "cuda/elements.cuh"
#include "cuda/gates.cuh"
#include "cuda/threads.cuh"

namespace attnkit::cuda {

constexpr int kRecurrentThreads = 2 * kTunedHeadDim;

/// One token of one head, in shared memory. q and k are not yet normalised.
struct alignas(16) Token {
  float q[kTunedHeadDim];
  float k[kTunedHeadDim];
  float v[kTunedHeadDim];
  float decay[kTunedHeadDim];
  float beta[kTunedHeadDim];  // the same in every entry
};

/// A state pool in bytes. A line is a run along its contiguous axis.
struct PoolBytes {
  char* data;
  std::uint64_t slot_stride, head_stride;
  std::uint32_t line_stride;
  DType dtype;

  explicit PoolBytes(const StatePool& pool)
      : data(static_cast<char*>(pool.data)),
        slot_stride(pool.slot_stride * size_of(pool.dtype)),
        head_stride(pool.head_stride * size_of(pool.dtype)),
        line_stride(std::max(pool.value_stride, pool.key_stride) * size_of(pool.dtype)),
        dtype(pool.dtype) {}
};

/// kSquares squares of 4 values by 4 keys, all of the same values. A square is four vectors in
/// either order of the pool, so both orders share the arithmetic. The lanes that hold the other
/// keys of these values are in the same warp.
///
/// The pool's order and whether it is fp32 are fixed when compiling, or the tile would spill.
template <int kSquares, bool kKeysLast, bool kWide>
class StateTile {
 public:
  static constexpr int kSide = 4;
  static constexpr int kKeyLanes = kTunedHeadDim / (kSide * kSquares);
  static constexpr int kValueLanes = kWarpLanes / kKeyLanes;
  static constexpr int kValuesPerBlock = kRecurrentThreads / kKeyLanes * kSide;

  using Line = std::conditional_t<kWide, float4, uint2>;  // one side of a square, as stored
  struct Raw {
    Line lines[kSquares][kSide];
  };

  /// Neighbouring lanes follow the pool's contiguous axis.
  __device__ explicit StateTile(int first_value) {
    const int lane = threadIdx.x % kWarpLanes;
    const int warp = threadIdx.x / kWarpLanes;
    const int value_lane = kKeysLast ? lane / kKeyLanes : lane % kValueLanes;
    value_ = first_value + (warp * kValueLanes + value_lane) * kSide;
    key_lane_ = kKeysLast ? lane % kKeyLanes : lane / kValueLanes;
  }

  /// A fresh sequence loads too: behind a branch, the loads would be issued late.
  __device__ Raw load(const PoolBytes& pool, const Sequence& sequence, int head) const {
    Raw raw;
    visit(pool, sequence.resume_slot, head,
          [&](int square, int line, const Line* from) { raw.lines[square][line] = __ldcs(from); });
    return raw;
  }

  __device__ void resume(const PoolBytes& pool, const Sequence& sequence, Raw raw) {
    if (sequence.fresh) raw = {};
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      for_entries([&](int line, int index) {
        const Line& from = raw.lines[square][line];
        if constexpr (kWide) {
          const float entries[] = {from.x, from.y, from.z, from.w};
          stored(square, line, index) = entries[index];
        } else {
          stored(square, line, index) =
              widen_half(index < 2 ? from.x : from.y, index % 2, pool.dtype);
        }
      });
    }
  }

  __device__ void store(const PoolBytes& pool, int slot, int head) {
    visit(pool, slot, head, [&](int square, int line, Line* to) {
      const auto s = [&](int index) { return stored(square, line, index); };
      if constexpr (kWide) {
        __stcs(to, {s(0), s(1), s(2), s(3)});
      } else {
        __stcs(to, {narrow_pair(s(0), s(1), pool.dtype), narrow_pair(s(2), s(3), pool.dtype)});
      }
    });
  }

  /// S <- S diag(decay), then S += beta (v - S k) k^T.
  __device__ void update(const Token& token) {
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      const Quad decay = quad(token.decay, first_key(square));
      for_entries([&](int value, int key) { state_[square][value][key] *= decay.at[key]; });
    }
    Quad write;
    const float k_scale = multiply(token.k, write);
    const Quad v = quad(token.v, value_);
#pragma unroll
    for (int value = 0; value < kSide; ++value) {
      write.at[value] = token.beta[0] * k_scale * fmaf(-k_scale, write.at[value], v.at[value]);
    }
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      const Quad k = quad(token.k, first_key(square));
      for_entries([&](int value, int key) {
        state_[square][value][key] = fmaf(write.at[value], k.at[key], state_[square][value][key]);
      });
    }
  }

  /// Calls `emit(value, o)` in one thread for each entry of o = S q.
  template <class Emit>
  __device__ void read(const Token& token, const Emit& emit) const {
    Quad o;
    const float q_scale = multiply(token.q, o) * rsqrtf(kTunedHeadDim);
    float mine = o.at[0];
#pragma unroll
    for (int value = 1; value < kSide; ++value) mine = key_lane_ == value ? o.at[value] : mine;
    if (key_lane_ < kSide) emit(value_ + key_lane_, mine * q_scale);
  }

 private:
  static constexpr int kSpacing = kKeysLast ? 1 : kValueLanes;  // of lanes that share values

  struct alignas(16) Quad {
    float at[kSide] = {};
  };

  static __device__ Quad quad(const float* entries, int first) {
    return *reinterpret_cast<const Quad*>(entries + first);
  }

  template <class Body>
  static __device__ void for_entries(const Body& body) {
#pragma unroll
    for (int i = 0; i < kSide * kSide; ++i) body(i / kSide, i % kSide);
  }

  __device__ int first_key(int square) const { return (square * kKeyLanes + key_lane_) * kSide; }

  __device__ float& stored(int square, int line, int index) {
    return kKeysLast ? state_[square][line][index] : state_[square][index][line];
  }

  // Calls `body(square, line, address)` for each of the thread's lines in the pool.
  template <class Body>
  __device__ void visit(const PoolBytes& pool, unsigned slot, unsigned head,
                        const Body& body) const {
    constexpr unsigned kElementBytes = sizeof(Line) / kSide;
    const unsigned value_stride = kKeysLast ? pool.line_stride : kElementBytes;
    const unsigned key_stride = kKeysLast ? kElementBytes : pool.line_stride;
    char* line_start = pool.data + slot * pool.slot_stride + head * pool.head_stride +
                       (value_ * value_stride + first_key(0) * key_stride);
#pragma unroll
    for (int line = 0; line < kSide; ++line, line_start += pool.line_stride) {
      char* address = line_start;
#pragma unroll
      for (int square = 0; square < kSquares; ++square, address += kKeyLanes * kSide * key_stride) {
        body(square, line, reinterpret_cast<Line*>(address));
      }
    }
  }

  // Sets `product` to this thread's entries of S x, and returns what scales x to unit length. The
  // norm rides on the product's shuffles, which spares the block a reduction of its own.
  __device__ float multiply(const float* x, Quad& product) const {
    float squares = 0;
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      const Quad part = quad(x, first_key(square));
      for_entries([&](int value, int key) {
        product.at[value] = fmaf(state_[square][value][key], part.at[key], product.at[value]);
        if (value == 0) squares = fmaf(part.at[key], part.at[key], squares);
      });
    }
#pragma unroll
    for (float& entry : product.at) entry = sum_lanes(entry, kKeyLanes, kSpacing);
    return inverse_length(sum_lanes(squares, kKeyLanes, kSpacing));
  }

  float state_[kSquares][kSide][kSide];  // [square][value][key]
  int value_;                            // the first of this thread's
  int key_lane_;
};

}  // namespace attnkit::cuda
