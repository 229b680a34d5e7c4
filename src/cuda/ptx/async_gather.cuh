// More forms of `copy_async`, for rows that are gathered. Each writes zeros without reading if not
// `wanted`.
#pragma once

#include <cstdint>

#include "cuda/ptx/async_copy.cuh"

namespace attnkit::cuda::ptx {

/// Copies 4 aligned bytes.
__device__ __forceinline__ void copy_word_async(void* to, const void* from, bool wanted) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
               :
               : "r"(shared_address(to)), "l"(from), "r"(wanted ? 4 : 0)
               : "memory");
}

/// How L2 treats what a copy reads: as usual, or as the first thing to evict.
__device__ __forceinline__ std::uint64_t l2_policy(bool evict_first) {
  std::uint64_t policy = 0;
  if (evict_first) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

/// Hides how a shared address was formed. The whole warp must call it. `copy_async_with` needs it:
/// ptxas 13.0 encodes an illegal instruction if it can move part of the address to a uniform
/// register.
__device__ __forceinline__ std::uint32_t opaque_address(const void* pointer) {
  return __shfl_sync(~0U, shared_address(pointer), static_cast<int>(threadIdx.x % 32));
}

/// Copies 16 aligned bytes under an `l2_policy`, to an offset from an `opaque_address`.
__device__ __forceinline__ void copy_async_with(std::uint64_t policy, std::uint32_t to,
                                                const void* from, bool wanted) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;"
               :
               : "r"(to), "l"(from), "r"(wanted ? 16 : 0), "l"(policy)
               : "memory");
}

}  // namespace attnkit::cuda::ptx
