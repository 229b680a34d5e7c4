#pragma once

namespace attnkit::cuda::ptx {

/// threadIdx.x, read where the call stands.
__device__ __forceinline__ unsigned opaque_thread_id() {
  unsigned id = 0;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(id));
  return id;
}

}  // namespace attnkit::cuda::ptx
