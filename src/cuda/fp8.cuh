// Caches that hold FP8 (E4M3). Every such value is exact in fp16 and in bf16.
#pragma once

#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

#include "cuda/elements.cuh"
#include "cuda/tile/packed.cuh"

namespace attnkit::cuda {

__device__ __forceinline__ __half2 widen_fp8_pair(std::uint16_t pair) {
#if __CUDA_ARCH__ >= 890
  return __nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3);
#else
  // Read as fp16, the same exponent and mantissa mean 1/256 of the value. Only NaN needs more.
  const std::uint32_t bytes = __byte_perm(pair, 0, 0x1404);
  const std::uint32_t magnitudes = bytes & 0x7F007F00U;
  const std::uint32_t nans = (magnitudes + 0x01000100U) & 0x80008000U;
  const std::uint32_t bits = (bytes & 0x80008000U) | (magnitudes | nans) >> 1;
  return __hmul2(tile::same_bits<__half2>(bits), __float2half2_rn(256));
#endif
}

/// Eight FP8 values as a piece of T.
template <class T>
__device__ __forceinline__ uint4 widen_fp8(std::uint32_t first, std::uint32_t second) {
  const auto widen_pair = [](std::uint32_t pair) {
    const __half2 halves = widen_fp8_pair(static_cast<std::uint16_t>(pair));
    if constexpr (std::is_same_v<T, __half>) {
      return tile::same_bits<std::uint32_t>(halves);
    } else {
      return tile::pack<T>(__half22float2(halves));
    }
  };
  return {widen_pair(first), widen_pair(first >> 16), widen_pair(second), widen_pair(second >> 16)};
}

// Before sm_89 the conversion is a long routine.
#if __CUDA_ARCH__ >= 890
#define ATTNKIT_FP8_INLINING __forceinline__
#else
#define ATTNKIT_FP8_INLINING __noinline__ inline
#endif
/// Saturates to 448.
__device__ ATTNKIT_FP8_INLINING std::uint16_t narrow_fp8_pair(float first, float second) {
  return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, __NV_E4M3);
}
#undef ATTNKIT_FP8_INLINING

/// One element of a pool of any type.
__device__ __forceinline__ float load_cached(void* data, DType dtype, std::int64_t offset) {
  if (dtype != DType::kF8E4M3) return load_float(data, dtype, offset);
  return __low2float(widen_fp8_pair(static_cast<const std::uint8_t*>(data)[offset]));
}

}  // namespace attnkit::cuda
