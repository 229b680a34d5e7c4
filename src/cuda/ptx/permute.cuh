#pragma once

#include <cstdint>

namespace attnkit::cuda::ptx {

/// Two of a word's bytes, each sign-extended to 16 bits. __byte_perm cannot extend.
template <int kLow, int kHigh>
__device__ __forceinline__ std::uint32_t extend_bytes(std::uint32_t word) {
  constexpr int kSelector = (kLow * 0x11 | 0x80) | (kHigh * 0x11 | 0x80) << 8;
  std::uint32_t pair = 0;
  asm("prmt.b32 %0, %1, %1, %2;" : "=r"(pair) : "r"(word), "n"(kSelector));
  return pair;
}

}  // namespace attnkit::cuda::ptx
