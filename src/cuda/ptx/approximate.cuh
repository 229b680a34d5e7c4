// Single-instruction transcendentals, good to about 2^-22. They flush subnormals to zero.
#pragma once

#include <numbers>

namespace attnkit::cuda {

// To and from the instructions' base of 2.
constexpr float kLog2E = std::numbers::log2e_v<float>;
constexpr float kLn2 = std::numbers::ln2_v<float>;

}  // namespace attnkit::cuda

namespace attnkit::cuda::ptx {

__device__ __forceinline__ float exp2(float x) {
  float result = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// Near 1 the error is absolute, not relative.
__device__ __forceinline__ float log2(float x) {
  float result = 0;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ __forceinline__ float reciprocal(float x) {
  float result = 0;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ __forceinline__ float reciprocal_sqrt(float x) {
  float result = 0;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

}  // namespace attnkit::cuda::ptx
