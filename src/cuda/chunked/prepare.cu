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

// Backwards, so that the chunks that the scan needs first are still in L2.
__device__ __forceinline__ Chunk chunk_from_end(const Plan& plan, int later) {
  const int number = plan.chunks - 1 - later;
  Schedule::Entry entry{0, -1};
  if (plan.lanes == 0) {
    // The kernel before is the recurrent one, which serves other sequences.
    let_next_kernel_start();
    entry.index = last_passing(plan.call.rule.sequences.count,
                               [&](int index) { return plan.first_chunk(index) <= number; });
  } else {
    wait_for_earlier_kernels();
    const int place = plan.schedule.counts->chunks - 1 - later;
    if (place >= 0) entry = plan.schedule.chunks[place];
  }
  // Only here, where its load joins those of the sequence.
  const int first = plan.first_chunk(entry.index);
  return chunk_at(plan, entry.index, plan.lanes == 0 ? number - first : entry.position);
}

template <class T, bool kPerChannel>
__global__ void __launch_bounds__(kPrepareThreads, 3) prepare(const __grid_constant__ Plan plan) {
  extern __shared__ uint4 shared[];
  const unsigned thread = threadIdx.x;
  __builtin_assume(thread < kPrepareThreads);
  // A spare block waits on behalf of later kernels.
  if (blockIdx.x + 1 == gridDim.x) return wait_for_earlier_kernels();
  const int block = static_cast<int>(blockIdx.x);
  const Chunk chunk = chunk_from_end(plan, block / blocks_per_chunk(plan));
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
