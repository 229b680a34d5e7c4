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

constexpr std::uint32_t kExponentShift = 120;
constexpr std::uint32_t kBothHalves = 0x10001;

/// What `widen_bytes` multiplies by, as two bf16 values. It starts as that of scale 1.
struct Multiplier {
  std::uint32_t pair = ((127 + kExponentShift) << 7) * kBothHalves;

  __device__ __forceinline__ std::uint32_t times(std::uint32_t values) const {
    using tile::same_bits;
    return same_bits<std::uint32_t>(
        __hmul2(same_bits<__nv_bfloat162>(values), same_bits<__nv_bfloat162>(pair)));
  }
};

/// The multipliers of four scales, which come as the bits of floats.
class ExactScales {
 public:
  /// Whether all are powers of two that 2^120 does not take past bf16's range.
  __device__ __forceinline__ static bool hold(const uint4& scales) {
    constexpr std::uint32_t kSignAndMantissa = 0x807FFFFF;
    return ((scales.x | scales.y | scales.z | scales.w) & kSignAndMantissa) == 0 &&
           min(__vimin3_u32(scales.x, scales.y, scales.z), scales.w) != 0 &&
           max(__vimax3_u32(scales.x, scales.y, scales.z), scales.w) < (255 - kExponentShift) << 23;
  }

  __device__ __forceinline__ explicit ExactScales(const uint4& scales)
      : pairs_{pair_of(scales.x, scales.y), pair_of(scales.z, scales.w)} {}

  __device__ __forceinline__ Multiplier operator()(int index) const {
    const auto pair = tile::same_bits<__nv_bfloat162>(pairs_[index / 2]);
    return {tile::same_bits<std::uint32_t>(index % 2 == 0 ? __low2bfloat162(pair)
                                                          : __high2bfloat162(pair))};
  }

 private:
  __device__ __forceinline__ static std::uint32_t pair_of(std::uint32_t low, std::uint32_t high) {
    return __byte_perm(low, high, 0x7632) + (kExponentShift << 7) * kBothHalves;
  }

  std::uint32_t pairs_[2];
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
