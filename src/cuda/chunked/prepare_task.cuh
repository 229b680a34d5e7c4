// One task of a team of preparers: one chunk of one key head (head decay) or value head (channel
// decay), which becomes the factors of factors.cuh.
#pragma once

#include "cuda/chunked/prepare_channel_decay.cuh"
#include "cuda/chunked/prepare_head_decay.cuh"

namespace attnkit::cuda::chunked {

/// A task with a head decay is long enough already, so its mixer's values get tasks of their own.
/// They are numbered after the read heads.
__host__ __device__ inline bool has_value_tasks(const Plan& plan) {
  return plan.mixer && !plan.call.rule.per_channel;
}

/// The shared memory of a team.
__host__ __device__ constexpr int prepare_bytes(int group) {
  const std::size_t head_gates = group * sizeof(HeadGates);
  return static_cast<int>(sizeof(PrepareTiles) +
                          (head_gates > sizeof(ChannelGates) ? head_gates : sizeof(ChannelGates)));
}

template <class T, bool kPerChannel>
__device__ __forceinline__ void prepare_task(const Plan& plan, const Chunk& chunk, int task,
                                             void* shared) {
  auto* tiles = static_cast<PrepareTiles*>(shared);
  if constexpr (kPerChannel) {
    prepare_channel_decay<T>(plan, chunk, task, *tiles,
                             *reinterpret_cast<ChannelGates*>(tiles + 1));
  } else if (plan.mixer && task >= plan.read_heads) {
    const DeltaRuleCall& rule = plan.call.rule;
    const int value_head = task - plan.read_heads;
    OwnRows<T>(chunk, rule.v, value_head, rule.value_dim).fetch(tiles->spare);
    convolve_values<T>(plan, chunk, value_head, tiles->spare);
  } else {
    prepare_head_decay<T>(plan, chunk, task, *tiles, reinterpret_cast<HeadGates*>(tiles + 1));
  }
}

}  // namespace attnkit::cuda::chunked
