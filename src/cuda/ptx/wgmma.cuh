// Warpgroup matrix instructions and register reallocation. They need sm_90a.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/ptx/mma.cuh"

namespace attnkit::cuda::ptx {

/// Describes rows of 128 bytes in the 128-byte swizzle, starting in a 1024-byte aligned tile.
/// Adding n to a descriptor moves its start by 16 n bytes. A `b` that is not transposed may
/// have more than 64 columns, which continue `panel_bytes` further on.
__device__ __forceinline__ std::uint64_t wgmma_descriptor(const void* start, int panel_bytes = 16) {
  const auto leading_offset = static_cast<std::uint64_t>(panel_bytes / 16) << 16;
  constexpr std::uint64_t kEightRowStride = std::uint64_t{1024 / 16} << 32;
  constexpr std::uint64_t kSwizzle128 = std::uint64_t{1} << 62;
  return ((shared_address(start) & 0x3FFFF) >> 4) | leading_offset | kEightRowStride | kSwizzle128;
}

/// Describes 16 columns as plain 8x8 matrices, first along a row and then down.
__device__ __forceinline__ std::uint64_t unswizzled_descriptor(const void* start) {
  constexpr std::uint64_t kStrides = std::uint64_t{128 / 16} << 16 | std::uint64_t{256 / 16} << 32;
  return ((shared_address(start) & 0x3FFFF) >> 4) | kStrides;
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

#define ATTNKIT_EIGHT(d)                                                                          \
  "+f"((d)[0].x), "+f"((d)[0].y), "+f"((d)[1].x), "+f"((d)[1].y), "+f"((d)[2].x), "+f"((d)[2].y), \
      "+f"((d)[3].x), "+f"((d)[3].y)
#define ATTNKIT_FOUR_BLOCKS(d)                                                           \
  ATTNKIT_EIGHT((d)[0].pairs), ATTNKIT_EIGHT((d)[1].pairs), ATTNKIT_EIGHT((d)[2].pairs), \
      ATTNKIT_EIGHT((d)[3].pairs)
#define ATTNKIT_FIRST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define ATTNKIT_FIRST_32 \
  ATTNKIT_FIRST_16       \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define ATTNKIT_FIRST_64                                                                    \
  ATTNKIT_FIRST_32                                                                          \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, " \
  "%49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define ATTNKIT_FIRST_128                                                                    \
  ATTNKIT_FIRST_64                                                                           \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, "  \
  "%81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, "    \
  "%98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, " \
  "%113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define ATTNKIT_FOR_TYPE(instruction)        \
  if constexpr (std::is_same_v<T, __half>) { \
    instruction("f16");                      \
  } else {                                   \
    instruction("bf16");                     \
  }

/// d[64x64] = a[64x16] * b[64x16]^T, plus d if `accumulate`; a is in registers. With `kByRows`, b
/// is [16x64] and not transposed.
template <class T, bool kByRows = false>
__device__ __forceinline__ void wgmma_m64n64k16(float2 (&d0)[4], float2 (&d1)[4], float2 (&d2)[4],
                                                float2 (&d3)[4], const std::uint32_t (&a)[4],
                                                std::uint64_t b, bool accumulate) {
#define ATTNKIT_WGMMA(type)                                                                    \
  asm volatile(                                                                                \
      "{\n.reg .pred p;\nsetp.ne.b32 p, %37, 0;\n"                                             \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {" ATTNKIT_FIRST_32        \
      "}, {%32, %33, %34, %35}, %36, p, 1, 1, %38;\n}"                                         \
      : ATTNKIT_EIGHT(d0), ATTNKIT_EIGHT(d1), ATTNKIT_EIGHT(d2), ATTNKIT_EIGHT(d3)             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(static_cast<int>(accumulate)), \
        "n"(kByRows ? 1 : 0))
  ATTNKIT_FOR_TYPE(ATTNKIT_WGMMA)
#undef ATTNKIT_WGMMA
}

/// d[64x128] = a[64x16] * b[128x16]^T, plus d if `accumulate`; both are in shared memory. A Block
/// has the `pairs` of 16 columns.
template <class T, class Block>
__device__ __forceinline__ void wgmma_m64n128k16(Block (&d)[8], std::uint64_t a, std::uint64_t b,
                                                 bool accumulate) {
#define ATTNKIT_WGMMA(type)                                                              \
  asm volatile(                                                                          \
      "{\n.reg .pred p;\nsetp.ne.b32 p, %66, 0;\n"                                       \
      "wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {" ATTNKIT_FIRST_64 \
      "}, %64, %65, p, 1, 1, 0, 0;\n}"                                                   \
      : ATTNKIT_FOUR_BLOCKS(d), ATTNKIT_FOUR_BLOCKS(d + 4)                               \
      : "l"(a), "l"(b), "r"(static_cast<int>(accumulate)))
  ATTNKIT_FOR_TYPE(ATTNKIT_WGMMA)
#undef ATTNKIT_WGMMA
}

/// The same for d[64xN] and b[Nx16], with N of 32, 64 or 128.
template <class T, class Block, int kBlocks>
__device__ __forceinline__ void wgmma_from_shared(Block (&d)[kBlocks], std::uint64_t a,
                                                  std::uint64_t b, bool accumulate) {
  static_assert(kBlocks == 2 || kBlocks == 4 || kBlocks == 8);
#define ATTNKIT_NARROW_WGMMA(type)                                                      \
  asm volatile(                                                                         \
      "{\n.reg .pred p;\nsetp.ne.b32 p, %18, 0;\n"                                      \
      "wgmma.mma_async.sync.aligned.m64n32k16.f32." type "." type " {" ATTNKIT_FIRST_16 \
      "}, %16, %17, p, 1, 1, 0, 0;\n}"                                                  \
      : ATTNKIT_EIGHT(d[0].pairs), ATTNKIT_EIGHT(d[1].pairs)                            \
      : "l"(a), "l"(b), "r"(static_cast<int>(accumulate)))
#define ATTNKIT_WGMMA(type)                                                             \
  asm volatile(                                                                         \
      "{\n.reg .pred p;\nsetp.ne.b32 p, %34, 0;\n"                                      \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {" ATTNKIT_FIRST_32 \
      "}, %32, %33, p, 1, 1, 0, 0;\n}"                                                  \
      : ATTNKIT_FOUR_BLOCKS(d)                                                          \
      : "l"(a), "l"(b), "r"(static_cast<int>(accumulate)))
  if constexpr (kBlocks == 8) {
    wgmma_m64n128k16<T>(d, a, b, accumulate);
  } else if constexpr (kBlocks == 4) {
    ATTNKIT_FOR_TYPE(ATTNKIT_WGMMA)
  } else {
    ATTNKIT_FOR_TYPE(ATTNKIT_NARROW_WGMMA)
  }
#undef ATTNKIT_WGMMA
#undef ATTNKIT_NARROW_WGMMA
}

/// d[64xN] = a[64x16] * b[16xN], plus d if `accumulate`, for N of 64 to 256; a is in registers.
template <class T, class Block, int kBlocks>
__device__ __forceinline__ void wgmma_by_rows(Block (&d)[kBlocks], const std::uint32_t (&a)[4],
                                              std::uint64_t b, bool accumulate) {
  static_assert(kBlocks == 4 || kBlocks == 8 || kBlocks == 16);
#define ATTNKIT_WIDE_WGMMA(type)                                                          \
  asm volatile(                                                                           \
      "{\n.reg .pred p;\nsetp.ne.b32 p, %133, 0;\n"                                       \
      "wgmma.mma_async.sync.aligned.m64n256k16.f32." type "." type " {" ATTNKIT_FIRST_128 \
      "}, {%128, %129, %130, %131}, %132, p, 1, 1, 1;\n}"                                 \
      : ATTNKIT_FOUR_BLOCKS(d), ATTNKIT_FOUR_BLOCKS(d + 4), ATTNKIT_FOUR_BLOCKS(d + 8),   \
        ATTNKIT_FOUR_BLOCKS(d + 12)                                                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(static_cast<int>(accumulate)))
#define ATTNKIT_WGMMA(type)                                                              \
  asm volatile(                                                                          \
      "{\n.reg .pred p;\nsetp.ne.b32 p, %69, 0;\n"                                       \
      "wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {" ATTNKIT_FIRST_64 \
      "}, {%64, %65, %66, %67}, %68, p, 1, 1, 1;\n}"                                     \
      : ATTNKIT_FOUR_BLOCKS(d), ATTNKIT_FOUR_BLOCKS(d + 4)                               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(static_cast<int>(accumulate)))
  if constexpr (kBlocks == 4) {
    wgmma_m64n64k16<T, true>(d[0].pairs, d[1].pairs, d[2].pairs, d[3].pairs, a, b, accumulate);
  } else if constexpr (kBlocks == 8) {
    ATTNKIT_FOR_TYPE(ATTNKIT_WGMMA)
  } else {
    ATTNKIT_FOR_TYPE(ATTNKIT_WIDE_WGMMA)
  }
#undef ATTNKIT_WGMMA
#undef ATTNKIT_WIDE_WGMMA
}

/// d[64x256] += a[64x16] * b[16x256]; both are in shared memory.
template <class T, class Block>
__device__ __forceinline__ void wgmma_m64n256k16(Block (&d)[16], std::uint64_t a, std::uint64_t b) {
#define ATTNKIT_WGMMA(type)                                                                        \
  asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32." type "." type " {" ATTNKIT_FIRST_128 \
               "}, %128, %129, 1, 1, 1, 0, 1;"                                                     \
               : ATTNKIT_FOUR_BLOCKS(d), ATTNKIT_FOUR_BLOCKS(d + 4), ATTNKIT_FOUR_BLOCKS(d + 8),   \
                 ATTNKIT_FOUR_BLOCKS(d + 12)                                                       \
               : "l"(a), "l"(b))
  ATTNKIT_FOR_TYPE(ATTNKIT_WGMMA)
#undef ATTNKIT_WGMMA
}

#undef ATTNKIT_FOR_TYPE
#undef ATTNKIT_FIRST_128
#undef ATTNKIT_FIRST_64
#undef ATTNKIT_FIRST_32
#undef ATTNKIT_FIRST_16
#undef ATTNKIT_FOUR_BLOCKS
#undef ATTNKIT_EIGHT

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
