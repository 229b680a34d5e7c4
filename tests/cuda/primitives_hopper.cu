#include "cuda/primitives_product.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/tile/warpgroup.cuh"

namespace attnkit::cuda::testing {
namespace {

constexpr int kThreads = 128;

__global__ void copy_kernel(const float4* from, float4* to, int rounds) {
  __shared__ float4 staged[2 * kThreads];
  __shared__ ptx::Barrier filled;
  const int thread = static_cast<int>(threadIdx.x);
  if (thread == 0) filled.init(kThreads + 1);
  __syncthreads();
  for (int round = 0; round < rounds; ++round, from += 2 * kThreads, to += 2 * kThreads) {
    if (thread == 0) {
      filled.arrive_expecting(sizeof(staged) / 2);
      ptx::copy_bulk(staged, from, sizeof(staged) / 2, filled);
    }
    ptx::copy_async(staged + kThreads + thread, from + kThreads + thread, thread < kThreads - 1);
    filled.arrive_after_copies();
    filled.wait(round);
    // Read what other warps copied, so that only the barrier makes it visible.
    for (int i = kThreads - 1 - thread; i < 2 * kThreads; i += kThreads) to[i] = staged[i];
    __syncthreads();
  }
}

__global__ void __cluster_dims__(2) swap_kernel(float* values) {
  __shared__ float mailbox[kThreads];
  __shared__ ptx::Barrier delivered;
  if (threadIdx.x == 0) delivered.init(1);
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
  float& own = values[blockIdx.x * kThreads + threadIdx.x];
  if (threadIdx.x == 0) delivered.arrive_expecting(sizeof(mailbox));
  ptx::send(&mailbox[kThreads - 1 - threadIdx.x], own, delivered, 1 - blockIdx.x);
  delivered.wait(0);
  own = mailbox[threadIdx.x];
}

}  // namespace

void multiply_with_warpgroup(const ProductArgs& args) {
  launch_product<tile::WarpgroupEngine>(args);
}

void copy_through_barrier(const float* from, float* to, int rounds) {
  copy_kernel<<<1, kThreads>>>(reinterpret_cast<const float4*>(from), reinterpret_cast<float4*>(to),
                               rounds);
  check(cudaGetLastError(), "launch a copy");
}

void reverse_through_cluster(float* values) {
  swap_kernel<<<2, kThreads>>>(values);
  check(cudaGetLastError(), "launch a cluster");
}

}  // namespace attnkit::cuda::testing
