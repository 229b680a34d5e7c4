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

template <class T, bool kPerChannel>
__global__ void __launch_bounds__(kPrepareThreads, 4) prepare(const __grid_constant__ Plan plan) {
  extern __shared__ uint4 shared[];
  wait_for_earlier_kernels();
  // Backwards, so that the chunks that the scan needs first are still in L2.
  const int block = static_cast<int>(gridDim.x - 1 - blockIdx.x);
  const int head = block % plan.read_heads;
  const Chunk chunk = find_chunk(plan, block / plan.read_heads);
  if (chunk.length <= 0) return;

  auto* tiles = reinterpret_cast<PrepareTiles*>(shared);
  if constexpr (kPerChannel) {
    prepare_channel_decay<T>(plan, chunk, head, *tiles,
                             *reinterpret_cast<ChannelGates*>(tiles + 1));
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
  const Grid grid{std::int64_t{plan.chunks} * plan.read_heads, kPrepareThreads,
                  shared_bytes(plan.group)};
  launch_instance(step, gpu, plan, grid, Instance{});
}

}  // namespace attnkit::cuda::chunked
