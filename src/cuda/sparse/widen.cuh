// FP8 to 16 bits at the rate that attention needs. The hardware converts only to fp16. For bf16
// the bits move into place, where they mean 2^-120 times the value, and a product mends that.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/fp8.cuh"
#include "cuda/ptx/permute.cuh"
#include "cuda/tile/packed.cuh"

namespace attnkit::cuda::sparse {

template <class T>
constexpr bool kIsBf16 = std::is_same_v<T, __nv_bfloat16>;

/// What `widen_bytes` multiplies by, as two bf16 values. It starts as that of scale 1.
class Multiplier {
 public:
  /// The scale must be one that it `holds`.
  __device__ __forceinline__ static Multiplier of(float scale) {
    Multiplier multiplier;
    multiplier.pair_ = __byte_perm(__float_as_uint(scale) + (kShift << 23), 0, 0x3232);
    return multiplier;
  }

  /// The powers of two that 2^120 does not take past bf16's range.
  __device__ __forceinline__ static bool holds(float scale) {
    const std::uint32_t bits = __float_as_uint(scale);
    return __funnelshift_r(bits, bits, 23) - 1 < 254 - kShift;
  }

  __device__ __forceinline__ std::uint32_t times(std::uint32_t pair) const {
    using tile::same_bits;
    return same_bits<std::uint32_t>(
        __hmul2(same_bits<__nv_bfloat162>(pair), same_bits<__nv_bfloat162>(pair_)));
  }

 private:
  static constexpr std::uint32_t kShift = 120;

  std::uint32_t pair_ = ((127 + kShift) << 7) * 0x10001;
};

/// Two of a word's bytes. In bf16 NaN comes out finite, so the word must meet a NanWatch. fp16
/// takes no multiplier.
template <class T, int kLow, int kHigh>
__device__ __forceinline__ std::uint32_t widen_bytes(std::uint32_t word,
                                                     Multiplier multiplier = {}) {
  if constexpr (kIsBf16<T>) {
    return multiplier.times((ptx::extend_bytes<kLow, kHigh>(word) << 4) & 0x87F087F0U);
  } else {
    return tile::same_bits<std::uint32_t>(
        widen_fp8_pair(static_cast<std::uint16_t>(__byte_perm(word, 0, kLow | kHigh << 4))));
  }
}

template <class T>
__device__ __forceinline__ uint4 widen_words(std::uint32_t first, std::uint32_t second,
                                             Multiplier multiplier = {}) {
  return {widen_bytes<T, 0, 1>(first, multiplier), widen_bytes<T, 2, 3>(first, multiplier),
          widen_bytes<T, 0, 1>(second, multiplier), widen_bytes<T, 2, 3>(second, multiplier)};
}

/// Notices the NaNs that `widen_bytes` loses.
template <class T>
class NanWatch {
 public:
  // Adding one flips a byte's sign only if its other bits are all set.
  __device__ __forceinline__ void see(std::uint32_t word) {
    if constexpr (kIsBf16<T>) flips_ |= (word + 0x01010101U) ^ word;
  }

  __device__ __forceinline__ bool saw_nan() const { return (flips_ & 0x80808080U) != 0; }

 private:
  std::uint32_t flips_ = 0;
};

}  // namespace attnkit::cuda::sparse
