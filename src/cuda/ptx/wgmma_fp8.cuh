// Warpgroup products of FP8 (E4M3) values. They need sm_90a.
#pragma once

#include <cstdint>

#include "cuda/ptx/wgmma.cuh"

namespace attnkit::cuda::ptx {

#define ATTNKIT_EIGHT(c, i)                                                           \
  c(d[i]), c(d[(i) + 1]), c(d[(i) + 2]), c(d[(i) + 3]), c(d[(i) + 4]), c(d[(i) + 5]), \
      c(d[(i) + 6]), c(d[(i) + 7])
#define ATTNKIT_WGMMA(constraint)                                                                  \
  asm volatile(                                                                                    \
      "wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 "                                      \
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, "     \
      "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "                         \
      "{%32, %33, %34, %35}, %36, %37, 1, 1;"                                                      \
      : ATTNKIT_EIGHT(constraint, 0), ATTNKIT_EIGHT(constraint, 8), ATTNKIT_EIGHT(constraint, 16), \
        ATTNKIT_EIGHT(constraint, 24)                                                              \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(kAccumulate ? 1 : 0))

/// d[64x64] = a[64x32] * b[64x32]^T, plus d if `kAccumulate`; a is in registers. Lane 4r + c of a
/// warp holds columns 8j + 2c and the next: in d[4j] and d[4j + 1] for the warp's row r, and in the
/// two after them for row r + 8. The sums keep only about 14 bits.
template <bool kAccumulate>
__device__ __forceinline__ void wgmma_fp8_m64n64k32(float (&d)[32], const std::uint32_t (&a)[4],
                                                    std::uint64_t b) {
  if constexpr (kAccumulate) {  // NOLINT(bugprone-branch-clone): the constraints differ
    ATTNKIT_WGMMA("+f");
  } else {
    ATTNKIT_WGMMA("=f");
  }
}

#undef ATTNKIT_WGMMA
#undef ATTNKIT_EIGHT

}  // namespace attnkit::cuda::ptx
