// The delta rule or the mixer on a ring, for heads of size 128: decode steps, drafts, and any other
// sequence that is not chunked. Without a ring, it also runs the tails of checkpoints.
//
// A block takes a whole head, so it alone touches that head's ring. It loads the state into
// registers, replays the ring there, and runs the tokens. Most decode steps then write only a row
// of the ring, so reading the state bounds a large batch.
#include <array>
#include <cstddef>

#include "core/ring.hpp"
#include "cuda/kernels.hpp"
#include "cuda/launch.hpp"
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
};

// One head's ring, and its copy in shared memory.
class HeadRing {
 public:
  __device__ HeadRing(const DeltaRuleCall& call, int slot, int head)
      : call_(call),
        header_(static_cast<float*>(call.ring.data) + call.ring.offset(slot, head, 0)) {}

  __device__ Quad load_header() const { return call_.ring.exists() ? quad(header_, 0) : Quad{}; }

  __device__ void fetch(int entries) const {
#pragma unroll 1
    for (int i = threadIdx.x * kSide; i < entries * width(); i += kRecurrentThreads * kSide) {
      ptx::copy_async(copy() + i, header_ + width() + i);
    }
  }

  /// Applies the first `pending` entries, and then the drafts in `path` that follow them.
  template <class Tile>
  __device__ void replay(Tile& state, int pending, DraftSet path) const {
#pragma unroll 1
    for (int next = 0; next < pending || path != 0; ++next) {
      int entry = next;
      if (next >= pending) {
        entry = pending + __ffsll(path) - 1;
        path &= path - 1;
      }
      state.replay(copy() + entry * width(), call_.per_channel ? 1 : 0);
    }
  }

  template <class Tile>
  __device__ void append(int entry, const Token& token, const Tile& state, const Quad& u) const {
    const auto store = [&](int column, const Quad& x) {
      *reinterpret_cast<Quad*>(copy() + entry * width() + column) = x;
      *reinterpret_cast<Quad*>(header_ + (1 + entry) * width() + column) = x;
    };
    if (state.first_key(0) == 0) store(state.first_value(), u);
    const int column = threadIdx.x * kSide;
    if (kTunedHeadDim + column >= width()) return;
    store(kTunedHeadDim + column, column < kTunedHeadDim
                                      ? quad(token.k, column)
                                      : quad(token.decay, column - kTunedHeadDim));
  }

 private:
  static __device__ float* copy() {
    extern __shared__ float4 ring_copy[];
    return reinterpret_cast<float*>(ring_copy);
  }

  __device__ int width() const { return call_.ring.width; }

  const DeltaRuleCall& call_;
  float* header_;
};

// The tokens that are staged together. Nothing that staging needs stays in registers afterwards.
struct Group {
  static constexpr int kTokens = 4;

  Token tokens[kTokens];
  float norm_factors[kTokens][kTunedHeadDim];
  float outputs[kTokens][kTunedHeadDim];
};

// Stages `count` tokens from `first` on, and ends with a barrier that also publishes the ring's
// copy. With `syncs`, the blocks of a cluster all read the q and k history before one replaces it.
template <bool kMixer>
__device__ void stage_group(const DeferredParams& params, const Sequence& sequence, int member,
                            bool syncs, int first, int count, Group& group) {
  asm volatile("" : "+r"(member));  // or the feed's addresses would outlive it
  TokenFeed<kMixer> feed(params.feed, params.division.head(member), member);
  feed.load(sequence.begin + first);
  feed.prefetch_rows(count - 1);
  feed.resume(sequence, [] {});

  const Lineage lineage(params.feed.call.rule.sequences, sequence);
  const bool with_qk = member + 1 == params.division.heads_per_key;
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    const int t = first + i;
    if (kMixer && t > 0 && (i == 0 || lineage.parent(t) != t - 1)) {
      feed.branch(sequence, lineage, t);
    }
    const float factor = feed.stage(group.tokens[i]);
    if (i + 1 < count) feed.load(1);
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
};

// Starts to load the state and the ring, and replaces the ring's header.
template <class Tile>
__device__ void start(const DeferredParams& params, const Sequence& sequence, int head, Tile& state,
                      Task& task) {
  const DeltaRuleCall& rule = params.feed.call.rule;
  const HeadRing ring(rule, sequence.slot, head);
  const Quad header = ring.load_header();
  state.fetch(sequence.slot, sequence.fresh);
  RingStep plan;
  if (rule.ring.exists()) {
    plan = {RingHeader::from(header.at[0], header.at[1], header.at[2], rule.ring.rows), sequence,
            head, saves_checkpoints(rule.sequences, params.division.sequence(), sequence)};
  }
  ring.fetch(plan.pending);
  if (threadIdx.x == 0) task = {sequence, plan};
  __syncthreads();
  if (threadIdx.x == 0 && rule.ring.exists()) plan.after.store(rule.ring, sequence.slot, head);
}

template <class Tile, bool kMixer>
__device__ void step_through(const DeferredParams& params, const Sequence& own, int member,
                             bool syncs) {
  __shared__ Group group;
  alignas(Task) __shared__ std::byte task_bytes[sizeof(Task)];
  auto& task = *reinterpret_cast<Task*>(task_bytes);
  const Division& division = params.division;
  const MixerCall& call = params.feed.call;
  const Sequences& sequences = call.rule.sequences;
  Tile state(params.pool, division.head(member));
  start(params, own, division.head(member), state, task);
  const Sequence& sequence = task.sequence;
  const RingStep& plan = task.plan;

  for (int first = 0; first < sequence.length; first += Group::kTokens) {
    const int count = min(Group::kTokens, sequence.length - first);
    if (first > 0) __syncthreads();
    stage_group<kMixer>(params, sequence, member, syncs, first, count, group);
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const int t = first + i;
      const Lineage lineage(sequences, sequence);
      const HeadRing ring(call.rule, sequence.slot, division.head(member));
      if (t == 0 || lineage.parent(t) != t - 1) {
        if (t > 0) {
          state.fetch(sequence.slot, false);
          __syncthreads();  // for the ancestors' entries
        }
        state.resume();
        ring.replay(state, t == 0 ? plan.pending : plan.first_entry,
                    t == 0 ? 0 : lineage.path(lineage.parent(t)));
      }
      if (t == 0 && plan.folds_first) {
        state.save(sequence.slot);
        __syncthreads();  // the drafts replace entries that slower warps still replay
      }
      Quad u;
      const float o = state.step(group.tokens[i], u);
      if (kMixer && state.has_output()) group.outputs[i][state.output_value()] = o;
      if (!kMixer && state.has_output() && !division.tails) {
        division.output.store(sequence.begin + t, member, state.output_value(), o);
      }
      if (plan.appends) {
        ring.append(plan.first_entry + t, group.tokens[i], state, u);
      } else {
        if (t + 1 == sequence.length) state.save(sequence.slot);
        save_checkpoints(sequences, division, sequence, t, [&](int slot) { state.save(slot); });
      }
    }
    if constexpr (kMixer) {
      __syncthreads();
      if (threadIdx.x >= kTunedHeadDim || division.tails) continue;
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        division.output.store(
            sequence.begin + first + i, member, threadIdx.x,
            normed(group.outputs[i], group.norm_factors[i][threadIdx.x], call.norm.epsilon));
      }
    }
  }
}

template <class Tile, bool kMixer>
__device__ void serve_head(const DeferredParams& params, int member, bool syncs) {
  serve_sequence<false>(params.feed.call.rule.sequences, params.division,
                        {member, 0, kTunedHeadDim}, [&](const Sequence& sequence) {
                          step_through<Tile, kMixer>(params, sequence, member, syncs);
                        });
}

template <class Tile, bool kMixer>
__global__ void __launch_bounds__(kRecurrentThreads, 2)
    deferred(const __grid_constant__ DeferredParams params) {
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

template <bool kMixer>
constexpr std::array kKernels = {
    deferred<RegisterTile<false, false>, kMixer>, deferred<RegisterTile<false, true>, kMixer>,
    deferred<RegisterTile<true, false>, kMixer>, deferred<RegisterTile<true, true>, kMixer>};

template <bool kMixer>
void launch_deferred(const Step& step, const Gpu& gpu, DeferredParams params, int blocks) {
  DeltaRuleCall& rule = params.feed.call.rule;
  if (params.division.tails) rule.ring = {};
  params.heads_per_block = params.division.heads_per_key / blocks;
  params.clustered = kMixer && blocks > 1;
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
