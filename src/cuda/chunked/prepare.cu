// The first chunked kernel: everything that does not depend on the state, for all chunks at once.
// A block takes one chunk of one key head (head decay) or value head (channel decay), and writes
// the factors of factors.cuh. Memory traffic bounds it, so mma.sync serves Hopper too.
#include <algorithm>

#include "cuda/chunked/launch.cuh"
#include "cuda/chunked/prepare_channel_decay.cuh"
#include "cuda/chunked/prepare_head_decay.cuh"
#include "cuda/threads.cuh"

namespace attnkit::cuda::chunked {
namespace {

__device__ __forceinline__ Chunk find_chunk(const Plan& plan, int number) {
  const Sequences& sequences = plan.call.rule.sequences;
  int index = 0;
  for (int end = sequences.count; end - index > 1;) {
    const int middle = (index + end) / 2;
    if (plan.first_chunk(middle) <= number) {
      index = middle;
    } else {
      end = middle;
    }
  }
  Chunk chunk{sequences.at(index), number};
  const int position = number - plan.first_chunk(index);
  if (is_chunked(chunk.sequence) && position >= 0) {
    chunk.begin = chunk.sequence.begin + position * kChunk;
    chunk.length = min(kChunk, chunk.sequence.length - position * kChunk);
  }
  return chunk;
}

// A block with a head decay is long enough already, so its mixer's values get blocks of their own.
__host__ __device__ int blocks_per_chunk(const Plan& plan) {
  const DeltaRuleCall& rule = plan.call.rule;
  return plan.read_heads + (plan.mixer && !rule.per_channel ? rule.value_heads : 0);
}

template <class T, bool kPerChannel>
__global__ void __launch_bounds__(kPrepareThreads, kPerChannel ? 4 : 3)
    prepare(const __grid_constant__ Plan plan) {
  extern __shared__ uint4 shared[];
  // The kernel before is the recurrent one, which serves other sequences. Only a spare block waits
  // for it, on behalf of later kernels.
  if (blockIdx.x + 1 == gridDim.x) return wait_for_earlier_kernels();
  let_next_kernel_start();
  const int block = static_cast<int>(blockIdx.x);
  const int head = block % blocks_per_chunk(plan);
  // Backwards, so that the chunks that the scan needs first are still in L2.
  const Chunk chunk = find_chunk(plan, plan.chunks - 1 - block / blocks_per_chunk(plan));
  if (chunk.length <= 0) return;

  auto* tiles = reinterpret_cast<PrepareTiles*>(shared);
  if constexpr (kPerChannel) {
    prepare_channel_decay<T>(plan, chunk, head, *tiles,
                             *reinterpret_cast<ChannelGates*>(tiles + 1));
  } else if (head >= plan.read_heads) {
    const DeltaRuleCall& rule = plan.call.rule;
    const int value_head = head - plan.read_heads;
    OwnRows<T>(chunk, rule.v, value_head, rule.value_dim).fetch(tiles->spare);
    convolve_values<T>(plan, chunk, value_head, tiles->spare);
  } else {
    prepare_head_decay<T>(plan, chunk, head, *tiles, reinterpret_cast<HeadGates*>(tiles + 1));
  }
}

struct Instance {
  template <class T, bool kPerChannel>
  Kernel operator()(T /*type*/, std::bool_constant<kPerChannel> /*decay*/) const {
    return prepare<T, kPerChannel>;
  }
};

constexpr int shared_bytes(int group) {
  return static_cast<int>(sizeof(PrepareTiles) +
                          std::max(sizeof(ChannelGates), group * sizeof(HeadGates)));
}

}  // namespace

void load_prepare() { load_instances(shared_bytes(kMaxGroup), Instance{}); }

void launch_prepare(const Step& step, const Gpu& gpu, const Plan& plan) {
  const Grid grid{std::int64_t{plan.chunks} * blocks_per_chunk(plan) + 1, kPrepareThreads,
                  shared_bytes(plan.group)};
  launch_instance(step, gpu, plan, grid, Instance{});
}

}  // namespace attnkit::cuda::chunked
