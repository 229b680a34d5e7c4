// How the threads of a block divide a 128 x 128 recurrent state, and the arithmetic of a token,
// wherever the state is held.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/calls.hpp"
#include "cuda/choice.hpp"
#include "cuda/elements.cuh"
#include "cuda/gates.cuh"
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

/// Kernels come in fours: for values last and then keys last, each for 16 bits and then fp32.
inline int kind_of_pool(const StatePool& pool) {
  return (pool.key_stride == 1 ? 2 : 0) + (pool.dtype == DType::kF32 ? 1 : 0);
}

constexpr int kSide = 4;

struct alignas(16) Quad {
  float at[kSide] = {};
};

__device__ __forceinline__ Quad quad(const float* entries, int first) {
  return *reinterpret_cast<const Quad*>(entries + first);
}

/// 4 values by 4 keys. That is four vectors in either order of the pool, so both orders share the
/// arithmetic.
template <bool kKeysLast>
struct StateSquare {
  Quad lines[kSide];

  __device__ float4 line(int index) const {
    const auto& x = lines[index].at;
    return {x[0], x[1], x[2], x[3]};
  }
  __device__ void set_line(int index, const float4& x) { lines[index] = {{x.x, x.y, x.z, x.w}}; }

  __device__ void decay(const Quad& factors) {
    for_entries([&](int value, int key) { at(value, key) *= factors.at[key]; });
  }
  __device__ void add_product(const Quad& u, const Quad& k) {
    for_entries(
        [&](int value, int key) { at(value, key) = fmaf(u.at[value], k.at[key], at(value, key)); });
  }
  /// Adds this square's terms of S x.
  __device__ void multiply_add(const Quad& x, Quad& sums) {
    for_entries([&](int value, int key) {
      sums.at[value] = fmaf(at(value, key), x.at[key], sums.at[value]);
    });
  }

 private:
  __device__ float& at(int value, int key) {
    return kKeysLast ? lines[value].at[key] : lines[key].at[value];
  }

  template <class Body>
  static __device__ void for_entries(const Body& body) {
#pragma unroll
    for (int i = 0; i < kSide * kSide; ++i) body(i / kSide, i % kSide);
  }
};

/// A line of a 16-bit pool.
__device__ __forceinline__ float4 widen_line(uint2 pairs, DType dtype) {
  return {widen_half(pairs.x, 0, dtype), widen_half(pairs.x, 1, dtype),
          widen_half(pairs.y, 0, dtype), widen_half(pairs.y, 1, dtype)};
}

constexpr int kWholeHeadSquares = 4;

/// For the delta rule in place. 16 KB of state per block is fastest, but in [key, value] order its
/// lines would be too short. Kernels with the same tile give the same bits.
constexpr int rule_squares(bool keys_last, bool wide) {
  return keys_last ? (wide ? 1 : 2) : kWholeHeadSquares;
}

/// A thread has kSquares squares, all of the same values. The lanes that hold the other keys of
/// these values are in the same warp.
template <int kSquares, bool kKeysLast>
class TileLayout {
 public:
  using Square = StateSquare<kKeysLast>;

  static constexpr int kKeyLanes = kTunedHeadDim / (kSide * kSquares);
  static constexpr int kValueLanes = kWarpLanes / kKeyLanes;
  static constexpr int kValuesPerBlock = kRecurrentThreads / kKeyLanes * kSide;
  static constexpr int kBlocksPerHead = kTunedHeadDim / kValuesPerBlock;
  /// How many blocks' registers should fit on a multiprocessor. With three, a mixer spills.
  static constexpr int kResidentBlocks = kSquares == 1 ? 4 : 2;

  /// Neighbouring lanes follow the pool's contiguous axis.
  __device__ TileLayout(const PoolBytes& pool, unsigned head, int first_value,
                        unsigned element_bytes)
      : pool_(pool) {
    const int lane = threadIdx.x % kWarpLanes;
    const int warp = threadIdx.x / kWarpLanes;
    const int value_lane = kKeysLast ? lane / kKeyLanes : lane % kValueLanes;
    value_ = first_value + (warp * kValueLanes + value_lane) * kSide;
    key_lane_ = kKeysLast ? lane % kKeyLanes : lane / kValueLanes;
    const unsigned value_stride = kKeysLast ? pool.line_stride : element_bytes;
    const unsigned key_stride = kKeysLast ? element_bytes : pool.line_stride;
    first_line_ =
        pool.data + head * pool.head_stride + (value_ * value_stride + first_key(0) * key_stride);
  }

  __device__ std::uintptr_t address() const {
    return reinterpret_cast<std::uintptr_t>(first_line_);
  }
  __device__ DType dtype() const { return pool_.dtype; }
  __device__ int first_value() const { return value_; }
  __device__ int first_key(int square) const { return (square * kKeyLanes + key_lane_) * kSide; }

  /// Whether `output` gives this thread an entry, and which.
  __device__ bool has_output() const { return key_lane_ < kSide; }
  __device__ int output_value() const { return value_ + key_lane_; }

  /// A thread's lines in one slot.
  struct Lines {
    char* first;
    unsigned stride;
    DType dtype;

    /// `Line` is float4 for an fp32 pool, and uint2 for the others.
    template <class Line>
    __device__ Line* at(unsigned square, unsigned line) const {
      const unsigned keys = square * kKeyLanes * kSide;
      char* row = first + std::uint64_t{stride} * (kKeysLast ? line : keys + line);
      __builtin_assume(__isGlobal(row));
      return reinterpret_cast<Line*>(row) + (kKeysLast ? keys / kSide : 0);
    }

    /// With kEvictsFirst, L2 gives up these lines before those that were prefetched.
    template <bool kWide, bool kEvictsFirst = false>
    __device__ void store(const Square& s, int square) const {
#pragma unroll
      for (int line = 0; line < kSide; ++line) {
        const float4 x = s.line(line);
        if constexpr (kWide) {
          kEvictsFirst ? __stcs(at<float4>(square, line), x) : __stwb(at<float4>(square, line), x);
        } else {
          __stwb(at<uint2>(square, line),
                 {narrow_pair(x.x, x.y, dtype), narrow_pair(x.z, x.w, dtype)});
        }
      }
    }
  };

  __device__ Lines lines(unsigned slot) const {
    return {first_line_ + slot * pool_.slot_stride, pool_.line_stride, pool_.dtype};
  }

  /// From this thread's terms of S k, the u of S += u k^T, for the k that is not normalised.
  __device__ Quad write_of(const Token& token, Quad terms) const {
    const float k_scale = unit_scale(token.k_squares);
    const Quad v = quad(token.v, value_);
#pragma unroll
    for (int value = 0; value < kSide; ++value) {
      const float recalled = sum_lanes(terms.at[value], kKeyLanes, kSpacing);
      terms.at[value] = token.beta * k_scale * fmaf(-k_scale, recalled, v.at[value]);
    }
    return terms;
  }

  /// From this thread's terms of S q, an entry of the output.
  __device__ float output(const Token& token, const Quad& terms) const {
    const float q_scale = unit_scale(token.q_squares) * rsqrtf(kTunedHeadDim);
    // The first two steps also deal the four sums out to four lanes, which saves shuffles.
    const float low = add_across(terms.at[0], terms.at[1], 1);
    const float high = add_across(terms.at[2], terms.at[3], 1);
    return q_scale * sum_lanes(add_across(low, high, 2), kKeyLanes / kSide, kSide * kSpacing);
  }

 private:
  static constexpr int kSpacing = kKeysLast ? 1 : kValueLanes;  // of lanes that share values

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
