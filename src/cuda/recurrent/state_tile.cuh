// A thread's part of a 128 x 128 recurrent state, in registers.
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
  static constexpr int kBlocksPerHead = kTunedHeadDim / kValuesPerBlock;
  /// How many blocks' registers should fit on a multiprocessor.
  static constexpr int kResidentBlocks = 4 - kSquares / 2;

  using Line = std::conditional_t<kWide, float4, uint2>;  // one side of a square, as stored
  /// The dynamic shared memory that a block needs.
  static constexpr int kSharedBytes = kRecurrentThreads * kSquares * kSide * sizeof(Line);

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

  /// Whether `read` gives this thread an entry, and which.
  __device__ bool has_output() const { return key_lane_ < kSide; }
  __device__ int output_value() const { return value_ + key_lane_; }

  /// Starts to bring the tile into L2.
  __device__ void prefetch(int slot) const {
    visit(slot, [](int /*square*/, int /*line*/, const Line* from) { ptx::prefetch_l2(from); });
  }

  /// Starts to copy the tile to shared memory. Loads into registers would share a scoreboard with
  /// the token's, which could then not be staged in the meantime.
  __device__ void fetch(int slot) const {
    visit(slot, [&](int square, int line, const Line* from) {
      __pipeline_memcpy_async(fetched(square, line), from, sizeof(Line));
    });
    __pipeline_commit();
  }

  /// Takes up what was fetched.
  __device__ void resume() {
    __pipeline_wait_prior(0);
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      for_entries([&](int line, int index) {
        const Line from = *fetched(square, line);
        if constexpr (kWide) {
          const float entries[] = {from.x, from.y, from.z, from.w};
          stored(square, line, index) = entries[index];
        } else {
          stored(square, line, index) =
              widen_half(index < 2 ? from.x : from.y, index % 2, pool_.dtype);
        }
      });
    }
  }

  __device__ void clear() {
#pragma unroll
    for (auto& square : state_) for_entries([&](int value, int key) { square[value][key] = 0; });
  }

  __device__ void store(int slot) {
    visit(slot, [&](int square, int line, Line* to) {
      const auto s = [&](int index) { return stored(square, line, index); };
      if constexpr (kWide) {
        __stwb(to, {s(0), s(1), s(2), s(3)});
      } else {
        __stwb(to, {narrow_pair(s(0), s(1), pool_.dtype), narrow_pair(s(2), s(3), pool_.dtype)});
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
    const float k_scale = unit_scale(token.k_squares);
    Quad write = multiply(token.k);
    const Quad v = quad(token.v, value_);
#pragma unroll
    for (int value = 0; value < kSide; ++value) {
      const float recalled = sum_lanes(write.at[value], kKeyLanes, kSpacing);
      write.at[value] = token.beta * k_scale * fmaf(-k_scale, recalled, v.at[value]);
    }
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      const Quad k = quad(token.k, first_key(square));
      for_entries([&](int value, int key) {
        state_[square][value][key] = fmaf(write.at[value], k.at[key], state_[square][value][key]);
      });
    }
  }

  /// An entry of o = S q.
  __device__ float read(const Token& token) const {
    const float q_scale = unit_scale(token.q_squares) * rsqrtf(kTunedHeadDim);
    const Quad part = multiply(token.q);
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

  // Each thread reads only what it copied itself.
  static __device__ Line* fetched(int square, int line) {
    extern __shared__ float4 fetched_lines[];
    return reinterpret_cast<Line*>(fetched_lines) + (square * kSide + line) * kRecurrentThreads +
           threadIdx.x;
  }

  __device__ float& stored(int square, int line, int index) {
    return kKeysLast ? state_[square][line][index] : state_[square][index][line];
  }

  // Calls `body(square, line, address)` for each of the thread's lines in the pool.
  template <class Body>
  __device__ void visit(unsigned slot, const Body& body) const {
    char* line_start = first_line_ + slot * pool_.slot_stride;
#pragma unroll
    for (int line = 0; line < kSide; ++line, line_start += pool_.line_stride) {
      char* address = line_start;
#pragma unroll
      for (int square = 0; square < kSquares;
           ++square, address += kKeyLanes * kSide * key_stride()) {
        body(square, line, reinterpret_cast<Line*>(address));
      }
    }
  }

  static __device__ float unit_scale(const float* squares) {
    static_assert(Token::kWarpsPerHead == kSide);
    const Quad parts = quad(squares, 0);
    return inverse_length((parts.at[0] + parts.at[1]) + (parts.at[2] + parts.at[3]));
  }

  // This thread's terms of S x.
  __device__ Quad multiply(const float* x) const {
    Quad product;
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      const Quad part = quad(x, first_key(square));
      for_entries([&](int value, int key) {
        product.at[value] = fmaf(state_[square][value][key], part.at[key], product.at[value]);
      });
    }
    return product;
  }

  // Of two key lanes that differ in `bit`, the lower gets the sum of their `first`, and the higher
  // that of their `second`.
  __device__ float add_across(float first, float second, int bit) const {
    const bool higher = (key_lane_ & bit) != 0;
    return (higher ? second : first) +
           __shfl_xor_sync(~0U, higher ? first : second, bit * kSpacing);
  }

  const PoolBytes& pool_;
  char* first_line_;                     // in slot 0
  float state_[kSquares][kSide][kSide];  // [square][value][key]
  int value_;                            // the first of this thread's
  int key_lane_;
};

}  // namespace attnkit::cuda
