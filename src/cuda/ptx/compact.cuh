// Predicated steps of a stream compaction. The compiler spends twice as many instructions on each.
#pragma once

#include <cstdint>

namespace attnkit::cuda::ptx {

/// 1 if `value` is at least `threshold`, or else 0.
__device__ __forceinline__ float reaches(float value, float threshold) {
  float result = 0;
  asm("set.ge.f32.f32 %0, %1, %2;" : "=f"(result) : "f"(value), "f"(threshold));
  return result;
}

/// If `value` is at least `threshold`, stores it and `tag` at the shared address `to`, and moves
/// that on by `kStep` bytes.
template <int kStep>
__device__ __forceinline__ void append_if_reaches(std::uint32_t& to, float value, float threshold,
                                                  int tag) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ge.f32 p, %1, %2;\n@p st.shared.v2.b32 [%0], {%1, %3};\n"
      "@p add.u32 %0, %0, %4;\n}"
      : "+r"(to)
      : "f"(value), "f"(threshold), "r"(tag), "n"(kStep)
      : "memory");
}

}  // namespace attnkit::cuda::ptx
