// How threads meet: within a warp, within a cluster, and across launches.
#pragma once

#include <cstdint>

namespace attnkit::cuda {

constexpr int kWarpLanes = 32;

/// The sum over `lanes` lanes that lie `spacing` apart, both powers of two. The whole warp must
/// call it.
template <class T>
__device__ __forceinline__ T sum_lanes(T value, int lanes, int spacing = 1) {
#pragma unroll
  for (int distance = 1; distance < kWarpLanes; distance *= 2) {
    if (distance < lanes) value += __shfl_xor_sync(~0U, value, distance * spacing);
  }
  return value;
}

/// Likewise the largest, over neighbouring lanes.
__device__ __forceinline__ float max_lanes(float value, int lanes) {
#pragma unroll
  for (int distance = 1; distance < kWarpLanes; distance *= 2) {
    if (distance < lanes) value = fmaxf(value, __shfl_xor_sync(~0U, value, distance));
  }
  return value;
}

/// The stream's next kernel may start once every block has called this or ended.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

/// Returns once the stream's earlier kernels have finished, and only then lets the next one start.
/// As long as one of its blocks calls this, the next kernel can overlap this one but none earlier.
__device__ __forceinline__ void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
  let_next_kernel_start();
}

/// The same, with `address` worked out while the earlier kernels still run. The compiler would put
/// that off until after a wait that did not depend on it. It must not be zero.
__device__ __forceinline__ void wait_for_earlier_kernels(std::uintptr_t address) {
  if (address != 0) wait_for_earlier_kernels();
}

/// The two halves of a barrier over all threads of a cluster. It publishes no writes.
__device__ __forceinline__ void arrive_in_cluster() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_arrive_relaxed();
#endif
}

__device__ __forceinline__ void wait_for_cluster() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_wait();
#endif
}

}  // namespace attnkit::cuda
