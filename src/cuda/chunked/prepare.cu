// Everything that does not depend on the state, for all chunks at once. Memory traffic bounds it,
// so mma.sync serves Hopper too.
#include "cuda/chunked/launch.cuh"
#include "cuda/chunked/prepare_task.cuh"
#include "cuda/threads.cuh"

namespace attnkit::cuda::chunked {
namespace {

__host__ __device__ int blocks_per_chunk(const Plan& plan) {
  return plan.read_heads * plan.parts + value_tasks(plan);
}

template <class T, bool kPerChannel>
__global__ void __launch_bounds__(kPrepareThreads, 3) prepare(const __grid_constant__ Plan plan) {
  extern __shared__ uint4 shared[];
  const unsigned thread = threadIdx.x;
  __builtin_assume(thread < kPrepareThreads);
  // The kernel before is the recurrent one, which serves other sequences. Only a spare block waits
  // for it, on behalf of later kernels.
  if (blockIdx.x + 1 == gridDim.x) return wait_for_earlier_kernels();
  let_next_kernel_start();
  const int block = static_cast<int>(blockIdx.x);
  // Backwards, so that the chunks that the scan needs first are still in L2.
  const Chunk chunk = find_chunk(plan, plan.chunks - 1 - block / blocks_per_chunk(plan));
  if (chunk.length <= 0) return;
  prepare_task<T, kPerChannel>(plan, chunk, block % blocks_per_chunk(plan), shared);
}

struct Instance {
  template <class T, bool kPerChannel>
  Kernel operator()(T /*type*/, std::bool_constant<kPerChannel> /*decay*/) const {
    return prepare<T, kPerChannel>;
  }
};

}  // namespace

void load_prepare() { load_instances(prepare_bytes(kMaxGroup), Instance{}); }

void launch_prepare(const Step& step, const Gpu& gpu, const Plan& plan) {
  const Grid grid{std::int64_t{plan.chunks} * blocks_per_chunk(plan) + 1, kPrepareThreads,
                  prepare_bytes(plan.group)};
  launch_instance(step, gpu, plan, grid, Instance{});
}

}  // namespace attnkit::cuda::chunked
