// The delta rule or the mixer on a ring, for heads of size 128: decode steps, drafts, and any other
// sequence that is not chunked. Without a ring, it also runs the tails of checkpoints.
//
// A block takes a whole head, so it alone touches that head's ring. It loads the state into
// registers, replays the ring there, and runs the tokens. Most decode steps then write only a row
// of the ring, so reading the state bounds a large batch. Two blocks cannot keep enough of it in
// flight, so each also prefetches for a block that will start soon.
#include <array>
#include <cstddef>

#include "cuda/kernels.hpp"
#include "cuda/launch.hpp"
#include "cuda/recurrent/lookahead.cuh"
#include "cuda/recurrent/register_tile.cuh"
#include "cuda/recurrent/share.cuh"
#include "cuda/recurrent/token_feed.cuh"

namespace attnkit::cuda {
namespace {

struct DeferredParams {
  FeedParams feed;
  Division division;
  PoolBytes pool;
  int heads_per_block = 1;
  bool clustered = false;
  int lead = 0;  // in sequences: most of those that the GPU serves at once, or 0 for no prefetches
};

constexpr int kBlocksPerSm = 2;

// The tokens that are staged together. Nothing that staging needs stays in registers afterwards.
struct Group {
  static constexpr int kTokens = 4;

  Token tokens[kTokens];
  float norm_factors[kTokens][kTunedHeadDim];
  float outputs[kTokens][kTunedHeadDim];
  bool restarts[kTokens];  // the token does not follow the one before
};

__device__ int tokens_from(const Sequence& sequence, int first) {
  return min(Group::kTokens, sequence.length - first);
}

// Stages the tokens from `first` on, and ends with a barrier that also publishes the ring's copy.
// `meanwhile` runs while they arrive. With `syncs`, the blocks of a cluster all read the q and k
// history before one replaces it.
template <bool kMixer, class Meanwhile>
__device__ void stage_group(const DeferredParams& params, const Sequence& sequence, int member,
                            bool syncs, int first, Group& group, const Meanwhile& meanwhile) {
  asm volatile("" : "+r"(member));  // or the feed's addresses would outlive it
  const int count = tokens_from(sequence, first);
  TokenFeed<kMixer, Group::kTokens> feed(params.feed, params.division.head(member), member);
  feed.load(sequence.begin + first, count);
  feed.resume(sequence, meanwhile);
  if (!kMixer) meanwhile();
  // The later block has its tokens there, if the sequences are equally long.
  // A mixer has no registers to spare for this.
  const int later = params.lead * min(sequence.length, kMaxDrafts);
  const int rows_left = params.feed.call.rule.sequences.rows - sequence.begin - sequence.length;
  if (!kMixer && later > 0 && later <= rows_left) feed.prefetch_tokens(later, count);

  const Lineage lineage(params.feed.call.rule.sequences, sequence);
  if (const int t = first + static_cast<int>(threadIdx.x); t < first + count) {
    group.restarts[t - first] = t == 0 || lineage.parent(t) != t - 1;
  }
  const bool with_qk = member + 1 == params.division.heads_per_key;
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    const int t = first + i;
    if (kMixer && t > 0 && (i == 0 || lineage.parent(t) != t - 1)) {
      feed.branch(sequence, lineage, t);
    }
    const float factor = feed.stage(group.tokens[i]);
    if (i + 1 < count) feed.next();
    if (kMixer && feed.first_half()) group.norm_factors[i][threadIdx.x] = factor;
    if (kMixer && sequence.speculative) feed.store_draft(sequence, t, with_qk);
  }
  ptx::wait_for_copies();
  __syncthreads();
  if (!kMixer || sequence.speculative || first + count < sequence.length) return;
  if (syncs) {
    arrive_in_cluster();
    wait_for_cluster();
  }
  feed.store_history(sequence, sequence.length - 1, with_qk);
}

// What all threads of a block know. In shared memory it takes none of their registers.
struct Task {
  Sequence sequence;
  RingStep plan;
  HeadRing ring;
};

// Stages the first tokens while the state and the ring arrive, and replaces the ring's header.
template <bool kMixer, class Tile>
__device__ void start(const DeferredParams& params, const Sequence& sequence, int member,
                      bool syncs, Tile& state, Group& group, Task& task) {
  const DeltaRuleCall& rule = params.feed.call.rule;
  const int head = params.division.head(member);
  const HeadRing ring(rule.ring, sequence.slot, head);
  const Quad header = rule.ring.exists() ? quad(ring.header(), 0) : Quad{};
  stage_group<kMixer>(params, sequence, member, syncs, 0, group, [&] {
    const RingHeader stored =
        RingHeader::from(header.at[0], header.at[1], header.at[2], rule.ring.rows);
    ring.fetch(rule.ring, sequence.fresh ? 0 : stored.pending);
    state.fetch(sequence.slot, sequence.fresh);  // last, or the other loads would queue behind it
    if (threadIdx.x != 0) return;
    const bool saves = saves_checkpoints(rule.sequences, params.division.sequence(), sequence);
    task = {sequence, rule.ring.exists() ? RingStep(stored, sequence, head, saves) : RingStep(),
            ring};
  });
  if (threadIdx.x == 0 && rule.ring.exists())
    task.plan.after.store(rule.ring, task.sequence.slot, head);
}

// Makes `state` what token `t` follows.
template <class Tile>
__device__ void restart(const DeltaRuleCall& rule, const Task& task, int t, Tile& state) {
  const RingStep& plan = task.plan;
  DraftSet ancestors = 0;
  if (t > 0) {
    const Lineage lineage(rule.sequences, task.sequence);
    ancestors = lineage.path(lineage.parent(t));
    state.fetch(task.sequence.slot, false);
    __syncthreads();  // for the ancestors' entries
  }
  state.resume();
  HeadRing::replay(rule, state, t == 0 ? plan.pending : plan.first_entry, ancestors);
  if (t == 0 && plan.folds_first) {
    state.save(task.sequence.slot);
    __syncthreads();  // the drafts replace entries that slower warps still replay
  }
}

template <class Tile, bool kMixer>
__device__ void step_through(const DeferredParams& params, const Sequence& own, int member,
                             bool syncs, Lookahead later) {
  __shared__ Group group;
  alignas(Task) __shared__ std::byte task_bytes[sizeof(Task)];
  auto& task = *reinterpret_cast<Task*>(task_bytes);
  const Division& division = params.division;
  const MixerCall& call = params.feed.call;
  const Sequences& sequences = call.rule.sequences;
  Tile state(params.pool, division.head(member));
  start<kMixer>(params, own, member, syncs, state, group, task);
  later.prefetch(params.pool, call.rule.ring, division.head(member));
  const Sequence& sequence = task.sequence;
  const RingStep& plan = task.plan;

  for (int first = 0; first < sequence.length; first += Group::kTokens) {
    const int count = tokens_from(sequence, first);
    if (first > 0) {
      __syncthreads();
      stage_group<kMixer>(params, sequence, member, syncs, first, group, [] {});
    }
    Cursor output(division.output, member, state.output_value());
    output.advance(sequence.begin + first);
#pragma unroll 1
    for (int i = 0; i < count; ++i, output.advance(1)) {
      const int t = first + i;
      if (group.restarts[i]) restart(call.rule, task, t, state);
      Quad u;
      const float o = state.output(group.tokens[i], state.update(group.tokens[i], u));
      if (kMixer && state.has_output()) group.outputs[i][state.output_value()] = o;
      if (!kMixer && state.has_output() && !division.tails) output.store(o);
      if (plan.appends) {
        task.ring.append(call.rule.ring, plan.first_entry + t, group.tokens[i], state, u);
      } else {
        if (t + 1 == sequence.length) state.save(sequence.slot);
        save_checkpoints(sequences, division, sequence, t, [&](int slot) { state.save(slot); });
      }
    }
    if constexpr (kMixer) {
      __syncthreads();
      if (division.tails) continue;
      const unsigned channel = threadIdx.x % kTunedHeadDim;
#pragma unroll 1
      for (int i = threadIdx.x / kTunedHeadDim; i < count; i += kRecurrentThreads / kTunedHeadDim) {
        division.output.store(
            sequence.begin + first + i, member, channel,
            normed(group.outputs[i], group.norm_factors[i][channel], call.norm.epsilon));
      }
    }
  }
}

template <class Tile, bool kMixer>
__device__ void serve_head(const DeferredParams& params, int member, bool syncs) {
  const bool looks = threadIdx.x == 0 && params.lead > 0;
  const Lookahead later(params.feed.call.rule.sequences,
                        looks ? params.division.sequence() + params.lead : -1);
  serve_sequence<false>(params.feed.call.rule.sequences, params.division,
                        {member, 0, kTunedHeadDim}, [&](const Sequence& sequence) {
                          step_through<Tile, kMixer>(params, sequence, member, syncs, later);
                        });
}

template <class Tile, bool kMixer>
__global__ void __launch_bounds__(kRecurrentThreads, kBlocksPerSm)
    deferred(const __grid_constant__ DeferredParams params) {
  if (threadIdx.x == 0 && params.division.sequence() < params.lead) {
    const DeltaRuleCall& rule = params.feed.call.rule;
    Lookahead(rule.sequences, params.division.sequence())
        .prefetch(params.pool, rule.ring,
                  params.division.head(blockIdx.x * params.heads_per_block));
  }
  wait_for_earlier_kernels();
  if constexpr (kMixer) {
    const int end = (blockIdx.x + 1) * params.heads_per_block;
#pragma unroll 1
    for (int member = end - params.heads_per_block; member < end; ++member) {
      serve_head<Tile, true>(params, member, params.clustered && member + 1 == end);
      __syncthreads();
    }
  } else {
    serve_head<Tile, false>(params, blockIdx.x, false);
  }
}

template <bool kKeysLast, bool kWide>
using HeadTile = RegisterTile<kWholeHeadSquares, kKeysLast, kWide>;

template <bool kMixer>
constexpr std::array kKernels = {
    deferred<HeadTile<false, false>, kMixer>, deferred<HeadTile<false, true>, kMixer>,
    deferred<HeadTile<true, false>, kMixer>, deferred<HeadTile<true, true>, kMixer>};

template <bool kMixer>
void launch_deferred(const Step& step, const Gpu& gpu, DeferredParams params, int blocks) {
  DeltaRuleCall& rule = params.feed.call.rule;
  if (params.division.tails) rule.ring = {};
  params.heads_per_block = params.division.heads_per_key / blocks;
  params.clustered = kMixer && blocks > 1;
  if (gpu.hopper() && rule.ring.exists() && Lookahead::suits(params.pool)) {
    const int resident = kBlocksPerSm * gpu.multiprocessors;
    params.lead = std::max(resident * 3 / 4 / (blocks * rule.key_heads), 1);
  }
  const Grid grid{blocks, kRecurrentThreads, ring_copy_bytes(rule.ring), kMixer ? blocks : 1};
  launch_divided(step, gpu, kKernels<kMixer>[kind_of_pool(rule.state)], grid, rule, params);
}

}  // namespace

void load_deferred_kernels() {
  for (const auto kernel : kKernels<false>) load(kernel, kMaxRingCopyBytes);
  for (const auto kernel : kKernels<true>) load(kernel, kMaxRingCopyBytes);
}

void run_deferred(const Step& step, const Gpu& gpu, const DeltaRuleCall& call, RuleRoute route) {
  const Division division(call, route.chunked, route.tails);
  launch_deferred<false>(step, gpu, {FeedParams(call), division, PoolBytes(call.state)},
                         division.heads_per_key);
}

void run_deferred(const Step& step, const Gpu& gpu, const MixerCall& call, MixerRoute route) {
  const Division division(call.rule, route.chunked, route.tails);
  launch_deferred<true>(step, gpu, {FeedParams(call), division, PoolBytes(call.rule.state)},
                        route.cluster_blocks);
}

}  // namespace attnkit::cuda
