#pragma once

#include "cuda/ptx/mma.cuh"

namespace attnkit::cuda::ptx {

/// threadIdx.x, read where the call stands.
__device__ __forceinline__ unsigned opaque_thread_id() {
  unsigned id = 0;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(id));
  return id;
}

/// Accesses to shared memory that keep their order, however short of registers the compiler is.
__device__ __forceinline__ uint4 load_here(const uint4& from) {
  uint4 x;
  asm volatile("ld.volatile.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "r"(shared_address(&from))
               : "memory");
  return x;
}

__device__ __forceinline__ void store_here(uint4& to, const uint4& x) {
  asm volatile("st.volatile.shared.v4.b32 [%4], {%0, %1, %2, %3};"
               :
               : "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "r"(shared_address(&to))
               : "memory");
}

}  // namespace attnkit::cuda::ptx
