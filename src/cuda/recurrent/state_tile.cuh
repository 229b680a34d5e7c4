// A thread's part of a 128 x 128 recurrent state. It lies in shared memory and passes through
// registers a square at a time: a whole tile there would spill, and every spilled load is waited
// for.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "core/calls.hpp"
#include "cuda/choice.hpp"
#include "cuda/elements.cuh"
#include "cuda/gates.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/threads.cuh"

namespace attnkit::cuda {

constexpr int kRecurrentThreads = 2 * kTunedHeadDim;

/// One token of one head, in shared memory. q and k are not yet normalised.
struct alignas(16) Token {
  static constexpr int kWarpsPerHead = kTunedHeadDim / kWarpLanes;

  float q[kTunedHeadDim];
  float k[kTunedHeadDim];
  float v[kTunedHeadDim];
  float decay[kTunedHeadDim];
  float q_squares[kWarpsPerHead];  // summed over each warp's channels
  float k_squares[kWarpsPerHead];
  float beta;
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
/// keys of these values are in the same warp. kWide says that the pool is fp32.
template <int kSquares, bool kKeysLast, bool kWide>
class StateTile {
 public:
  static constexpr int kSide = 4;
  static constexpr int kKeyLanes = kTunedHeadDim / (kSide * kSquares);
  static constexpr int kValueLanes = kWarpLanes / kKeyLanes;
  static constexpr int kValuesPerBlock = kRecurrentThreads / kKeyLanes * kSide;
  static constexpr int kBlocksPerHead = kTunedHeadDim / kValuesPerBlock;
  /// How many blocks' registers should fit on a multiprocessor. With three, a mixer spills.
  static constexpr int kResidentBlocks = kSquares == 1 ? 4 : 2;

  using Line = std::conditional_t<kWide, float4, uint2>;  // one side of a square, as stored
  /// The dynamic shared memory that a block needs.
  static constexpr int kSharedBytes = kRecurrentThreads * kSquares * kSide * sizeof(float4);

  /// Neighbouring lanes follow the pool's contiguous axis.
  __device__ StateTile(const PoolBytes& pool, unsigned head, int first_value) : pool_(pool) {
    const int lane = threadIdx.x % kWarpLanes;
    const int warp = threadIdx.x / kWarpLanes;
    const int value_lane = kKeysLast ? lane / kKeyLanes : lane % kValueLanes;
    value_ = first_value + (warp * kValueLanes + value_lane) * kSide;
    key_lane_ = kKeysLast ? lane % kKeyLanes : lane / kValueLanes;
    const unsigned value_stride = kKeysLast ? pool.line_stride : kElementBytes;
    first_line_ =
        pool.data + head * pool.head_stride + (value_ * value_stride + first_key(0) * key_stride());
  }

  __device__ std::uintptr_t address() const {
    return reinterpret_cast<std::uintptr_t>(first_line_);
  }

  /// Whether `step` gives this thread an entry, and which.
  __device__ bool has_output() const { return key_lane_ < kSide; }
  __device__ int output_value() const { return value_ + key_lane_; }

  /// Starts to bring the tile into L2.
  __device__ void prefetch(int slot) const {
    visit(slot, [](int /*square*/, int /*line*/, const Line* from) { ptx::prefetch_l2(from); });
  }

  /// Starts to copy the tile to shared memory.
  __device__ void fetch(int slot) const {
    visit(slot, [&](int square, int line, const Line* from) {
      __pipeline_memcpy_async(held(square, line), from, sizeof(Line));
    });
    __pipeline_commit();
  }

  /// Takes up what was fetched, or zeros if `fresh`.
  __device__ void resume(bool fresh) const {
    __pipeline_wait_prior(0);
    if (kWide && !fresh) return;
#pragma unroll 4
    for (int i = 0; i < kSquares * kSide; ++i) {
      float4* line = held(i / kSide, i % kSide);
      const auto pairs = fresh ? uint2{} : *reinterpret_cast<const uint2*>(line);
      *line = {widen_half(pairs.x, 0, pool_.dtype), widen_half(pairs.x, 1, pool_.dtype),
               widen_half(pairs.y, 0, pool_.dtype), widen_half(pairs.y, 1, pool_.dtype)};
    }
  }

  /// S <- S diag(decay), then S += beta (v - S k) k^T. It stores S in `slot` unless that is
  /// negative, holds it for another token unless `last`, and returns an entry of o = S q.
  __device__ float step(const Token& token, int slot, bool last) const {
    Quad write;
#pragma unroll 2
    for (int square = 0; square < kSquares; ++square) {
      decayed(token, square).multiply_add(quad(token.k, first_key(square)), write);
    }
    const float k_scale = unit_scale(token.k_squares);
    const Quad v = quad(token.v, value_);
#pragma unroll
    for (int value = 0; value < kSide; ++value) {
      const float recalled = sum_lanes(write.at[value], kKeyLanes, kSpacing);
      write.at[value] = token.beta * k_scale * fmaf(-k_scale, recalled, v.at[value]);
    }

    Quad part;
#pragma unroll 1
    for (int square = 0; square < kSquares; ++square) {
      Square s = decayed(token, square);
      const Quad k = quad(token.k, first_key(square));
      for_entries([&](int value, int key) {
        s.at(value, key) = fmaf(write.at[value], k.at[key], s.at(value, key));
      });
      if (slot >= 0) store(s, slot, square);
#pragma unroll
      for (int line = 0; line < kSide; ++line) {
        if (!last) *held(square, line) = s.line(line);
      }
      s.multiply_add(quad(token.q, first_key(square)), part);
    }
    const float q_scale = unit_scale(token.q_squares) * rsqrtf(kTunedHeadDim);
    // The first two steps also deal the four sums out to four lanes, which saves shuffles.
    const float low = add_across(part.at[0], part.at[1], 1);
    const float high = add_across(part.at[2], part.at[3], 1);
    return q_scale * sum_lanes(add_across(low, high, 2), kKeyLanes / kSide, kSide * kSpacing);
  }

 private:
  static constexpr unsigned kElementBytes = sizeof(Line) / kSide;
  static constexpr int kSpacing = kKeysLast ? 1 : kValueLanes;  // of lanes that share values

  struct alignas(16) Quad {
    float at[kSide] = {};
  };

  struct Square {
    Quad lines[kSide];

    __device__ float& at(int value, int key) {
      return kKeysLast ? lines[value].at[key] : lines[key].at[value];
    }
    __device__ float4 line(int index) const {
      const auto& x = lines[index].at;
      return {x[0], x[1], x[2], x[3]};
    }
    // Adds this square's terms of S x.
    __device__ void multiply_add(const Quad& x, Quad& sums) {
      for_entries([&](int value, int key) {
        sums.at[value] = fmaf(at(value, key), x.at[key], sums.at[value]);
      });
    }
  };

  static __device__ Quad quad(const float* entries, int first) {
    return *reinterpret_cast<const Quad*>(entries + first);
  }

  template <class Body>
  static __device__ void for_entries(const Body& body) {
#pragma unroll
    for (int i = 0; i < kSide * kSide; ++i) body(i / kSide, i % kSide);
  }

  __device__ unsigned key_stride() const { return kKeysLast ? kElementBytes : pool_.line_stride; }
  __device__ int first_key(int square) const { return (square * kKeyLanes + key_lane_) * kSide; }

  // Each thread touches only its own lines.
  static __device__ float4* held(int square, int line) {
    extern __shared__ float4 held_lines[];
    return held_lines + (square * kSide + line) * kRecurrentThreads + threadIdx.x;
  }

  __device__ Square decayed(const Token& token, int square) const {
    Square s;
#pragma unroll
    for (int line = 0; line < kSide; ++line) {
      const float4 x = *held(square, line);
      s.lines[line] = {{x.x, x.y, x.z, x.w}};
    }
    const Quad decay = quad(token.decay, first_key(square));
    for_entries([&](int value, int key) { s.at(value, key) *= decay.at[key]; });
    return s;
  }

  __device__ Line* in_pool(unsigned slot, unsigned square, unsigned line) const {
    return reinterpret_cast<Line*>(
        first_line_ + slot * pool_.slot_stride +
        (line * pool_.line_stride + square * kKeyLanes * kSide * key_stride()));
  }

  // Calls `body(square, line, address)` for each of the thread's lines in the pool.
  template <class Body>
  __device__ void visit(int slot, const Body& body) const {
#pragma unroll
    for (int i = 0; i < kSquares * kSide; ++i) {
      body(i % kSquares, i / kSquares, in_pool(slot, i % kSquares, i / kSquares));
    }
  }

  __device__ void store(const Square& s, int slot, int square) const {
#pragma unroll
    for (int line = 0; line < kSide; ++line) {
      const float4 x = s.line(line);
      if constexpr (kWide) {
        __stwb(in_pool(slot, square, line), x);
      } else {
        __stwb(in_pool(slot, square, line),
               {narrow_pair(x.x, x.y, pool_.dtype), narrow_pair(x.z, x.w, pool_.dtype)});
      }
    }
  }

  static __device__ float unit_scale(const float* squares) {
    static_assert(Token::kWarpsPerHead == kSide);
    const Quad parts = quad(squares, 0);
    return inverse_length((parts.at[0] + parts.at[1]) + (parts.at[2] + parts.at[3]));
  }

  // Of two key lanes that differ in `bit`, the lower gets the sum of their `first`, and the higher
  // that of their `second`.
  __device__ float add_across(float first, float second, int bit) const {
    const bool higher = (key_lane_ & bit) != 0;
    return (higher ? second : first) +
           __shfl_xor_sync(~0U, higher ? first : second, bit * kSpacing);
  }

  const PoolBytes& pool_;
  char* first_line_;  // in slot 0
  int value_;         // the first of this thread's
  int key_lane_;
};

}  // namespace attnkit::cuda
