// Warpgroup matrix instructions and register reallocation. They need sm_90a.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/ptx/mma.cuh"

namespace attnkit::cuda::ptx {

/// Describes rows of 128 bytes in the 128-byte swizzle, starting in a 1024-byte aligned tile.
/// Adding n to a descriptor moves its start by 16 n bytes.
__device__ __forceinline__ std::uint64_t wgmma_descriptor(const void* start) {
  constexpr std::uint64_t kUnusedLeadingOffset = std::uint64_t{1} << 16;
  constexpr std::uint64_t kEightRowStride = std::uint64_t{1024 / 16} << 32;
  constexpr std::uint64_t kSwizzle128 = std::uint64_t{1} << 62;
  return ((shared_address(start) & 0x3FFFF) >> 4) | kUnusedLeadingOffset | kEightRowStride |
         kSwizzle128;
}

/// Orders ordinary register accesses before the wgmma that follow.
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits until at most `kPending` committed groups are unfinished.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(kPending) : "memory");
}

/// Keeps the compiler from moving accesses to a register across a fence or a wait.
__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value) : : "memory"); }
__device__ __forceinline__ void pin(std::uint32_t& value) {
  asm volatile("" : "+r"(value) : : "memory");
}

/// d[64x64] = a[64x16] * b[64x16]^T, plus d if `accumulate`; a is in registers.
template <class T>
__device__ __forceinline__ void wgmma_m64n64k16(float2 (&d0)[4], float2 (&d1)[4], float2 (&d2)[4],
                                                float2 (&d3)[4], const std::uint32_t (&a)[4],
                                                std::uint64_t b, bool accumulate) {
#define ATTNKIT_EIGHT(d)                                                                          \
  "+f"((d)[0].x), "+f"((d)[0].y), "+f"((d)[1].x), "+f"((d)[1].y), "+f"((d)[2].x), "+f"((d)[2].y), \
      "+f"((d)[3].x), "+f"((d)[3].y)
#define ATTNKIT_WGMMA(type)                                                           \
  asm volatile(                                                                       \
      "{\n.reg .pred p;\nsetp.ne.b32 p, %37, 0;\n"                                    \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                     \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, " \
      "%17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "  \
      "{%32, %33, %34, %35}, %36, p, 1, 1, 0;\n}"                                     \
      : ATTNKIT_EIGHT(d0), ATTNKIT_EIGHT(d1), ATTNKIT_EIGHT(d2), ATTNKIT_EIGHT(d3)    \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(static_cast<int>(accumulate)))
  if constexpr (std::is_same_v<T, __half>) {
    ATTNKIT_WGMMA("f16");
  } else {
    ATTNKIT_WGMMA("bf16");
  }
#undef ATTNKIT_WGMMA
#undef ATTNKIT_EIGHT
}

/// Every warp of a warpgroup must call these together.
template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(kRegisters));
}

}  // namespace attnkit::cuda::ptx
