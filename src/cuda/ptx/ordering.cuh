// Hands data from one block to another through a counter in global memory.
#pragma once

namespace attnkit::cuda::ptx {

/// Adds one, after the writes of this thread and of those that it has met at a barrier.
__device__ __forceinline__ void count_and_release(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" : : "l"(counter) : "memory");
}

__device__ __forceinline__ int load_and_acquire(const int* counter) {
  int value = 0;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

/// Lets TMA see the global memory that this thread has acquired. It needs sm_90.
__device__ __forceinline__ void fence_async_proxy_global() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

}  // namespace attnkit::cuda::ptx
