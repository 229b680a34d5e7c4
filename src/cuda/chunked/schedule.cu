// Lists the chunked sequences, the long ones first, for kernels whose blocks take one after
// another. The last are then short, and the batch's decodes cost those kernels nothing.
#include "cuda/chunked/chunks.cuh"
#include "cuda/launch.hpp"
#include "cuda/threads.cuh"

namespace attnkit::cuda::chunked {
namespace {

constexpr int kThreads = 512;

/// Sequences whose chunk counts have the same highest bit are close enough in length.
constexpr int kClasses = 32;

using Count = unsigned long long;  // NOLINT(google-runtime-int): what atomicAdd takes

__global__ void __launch_bounds__(kThreads) write_schedule(const __grid_constant__ Plan plan) {
  __shared__ int ranks[kClasses];
  __shared__ Count places[kClasses];
  const Sequences& sequences = plan.call.rule.sequences;
  const Schedule& schedule = plan.schedule;
  const int thread = static_cast<int>(threadIdx.x);
  const auto for_each_sequence = [&](auto visit) {
    for (int index = thread; index < sequences.count; index += kThreads) {
      const int chunks = chunks_of(sequences.at(index));
      if (chunks > 0) visit(index, chunks, __clz(chunks));
    }
  };

  // As in the prepare kernel, only the recurrent kernel can still be running.
  if (thread < kClasses) ranks[thread] = 0, places[thread] = 0;
  __syncthreads();
  for_each_sequence([&](int /*index*/, int chunks, int kind) {
    atomicAdd(&ranks[kind], 1);
    atomicAdd(&places[kind], static_cast<Count>(chunks));
  });
  __syncthreads();
  if (thread == 0) {
    int rank = 0;
    Count place = 0;
    for (int kind = 0; kind < kClasses; ++kind) {
      const int next_rank = rank + ranks[kind];
      const Count next_place = place + places[kind];
      ranks[kind] = rank, places[kind] = place;
      rank = next_rank, place = next_place;
    }
    *schedule.counts = {rank, static_cast<int>(min(place, static_cast<Count>(plan.chunks)))};
  }
  __syncthreads();
  for_each_sequence([&](int index, int chunks, int kind) {
    const Count place = atomicAdd(&places[kind], static_cast<Count>(chunks));
    // Only offsets that are out of order give more chunks than there is room for.
    const int room = place < plan.chunks ? plan.chunks - static_cast<int>(place) : 0;
    schedule.sequences[atomicAdd(&ranks[kind], 1)] = chunks <= room ? index : -1;
    if (schedule.chunks == nullptr) return;
    for (int position = 0; position < min(chunks, room); ++position) {
      schedule.chunks[place + position] = {index, position};
    }
  });
  if (schedule.prepared != nullptr) {
    for (int i = thread; i < plan.chunks * plan.read_heads; i += kThreads) schedule.prepared[i] = 0;
  }
  wait_for_earlier_kernels();
}

}  // namespace

void load_schedule() { load(write_schedule); }

void launch_schedule(const Step& step, const Gpu& gpu, const Plan& plan) {
  launch(step, gpu, write_schedule, {1, kThreads}, plan);
}

}  // namespace attnkit::cuda::chunked
