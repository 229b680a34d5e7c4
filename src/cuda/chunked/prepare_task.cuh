// One task of a team of preparers: one chunk of one key head (head decay) or value head (channel
// decay), which becomes the factors of factors.cuh.
#pragma once

#include "cuda/chunked/prepare_channel_decay.cuh"
#include "cuda/chunked/prepare_head_decay.cuh"

namespace attnkit::cuda::chunked {

/// As many as a team's tiles hold.
constexpr int kValueTaskHeads = 3;

/// A task with a head decay is long enough already, so its mixer's values get tasks of their own.
/// They are numbered after the read heads.
__host__ __device__ inline int value_tasks(const Plan& plan) {
  const DeltaRuleCall& rule = plan.call.rule;
  return plan.mixer && !rule.per_channel ? ceil_div(rule.value_heads, kValueTaskHeads) : 0;
}

template <class T>
__device__ __forceinline__ void prepare_values(const Plan& plan, const Chunk& chunk, int task,
                                               HeadTiles* raw) {
  static_assert(kValueTaskHeads * sizeof(HeadTiles) <= sizeof(PrepareTiles));
  const DeltaRuleCall& rule = plan.call.rule;
  const int first = task * kValueTaskHeads;
  const int heads = min(kValueTaskHeads, rule.value_heads - first);
#pragma unroll 1
  for (int i = 0; i < heads; ++i)
    OwnRows<T>(chunk, rule.v, first + i, rule.value_dim).fetch(raw[i]);
#pragma unroll 1
  for (int i = 0; i < heads; ++i) convolve_values<T>(plan, chunk, first + i, raw[i]);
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
    prepare_values<T>(plan, chunk, task - plan.read_heads, static_cast<HeadTiles*>(shared));
  } else {
    prepare_head_decay<T>(plan, chunk, task, *tiles, reinterpret_cast<HeadGates*>(tiles + 1));
  }
}

}  // namespace attnkit::cuda::chunked
