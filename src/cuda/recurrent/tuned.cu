// The delta rule, token by token, for heads of size 128; with kMixer, also the convolution before
// it and the gated norm after it.
//
//   S <- S diag(decay)      S += beta (v - S k) k^T      o = S q
//
// A block holds its share of S on the chip for a whole sequence, so a decode step reads and writes
// the state once, and that bounds a large batch. A small one is bound by two dependent loads: the
// batch's metadata, then everything else at once.
#include <array>

#include "cuda/kernels.hpp"
#include "cuda/launch.hpp"
#include "cuda/recurrent/lookahead.cuh"
#include "cuda/recurrent/share.cuh"
#include "cuda/recurrent/state_tile.cuh"
#include "cuda/recurrent/token_feed.cuh"
#include "cuda/status.hpp"

namespace attnkit::cuda {
namespace {

struct RecurrentParams {
  FeedParams feed;
  Division division;
  PoolBytes pool;
  Prefetches prefetches;
  int heads_per_block = 1;
  bool clustered = false;
};

// With `syncs`, the blocks of a cluster all read the q and k history before one replaces it.
template <class Tile, bool kMixer>
__device__ void serve_head(const RecurrentParams& params, const Share& share, bool syncs) {
  __shared__ Token tokens[2];  // one is staged while slower warps still read the other
  __shared__ float outputs[kTunedHeadDim];
  const Division& division = params.division;
  const MixerCall& call = params.feed.call;
  const Sequences& sequences = call.rule.sequences;
  const int head = division.head(share.member);

  TokenFeed<kMixer> feed(params.feed, head, share.member);
  Tile state(params.pool, head, share.first_value);
  Cursor output(division.output, share.member, kMixer ? threadIdx.x : state.output_value());
  if (division.sequence() < params.prefetches.early_sequences) {
    if (threadIdx.x == 0) ptx::prefetch_l2(sequences.offsets + division.sequence());
    if (const int slot = peek_slot(sequences, division.sequence()); slot >= 0) {
      state.prefetch(slot);
      feed.prefetch(slot);
    }
  }
  const int lead = params.prefetches.lead;
  const Lookahead later(sequences, threadIdx.x == 0 && lead > 0 ? division.sequence() + lead : -1);
  wait_for_earlier_kernels(feed.addresses() | state.address() | output.address());

  serve_sequence<true>(sequences, division, share, [&](const Sequence& sequence) {
    // A fresh sequence fetches too: the compiler would move a branch behind the token's loads. A
    // mixer's state goes last, so that the token is convolved while it arrives.
    const auto fetch = [&] { state.fetch(sequence.resume_slot); };
    if (!kMixer) fetch();
    feed.load(sequence.begin);
    feed.resume(sequence, fetch);
    output.advance(sequence.begin);
    later.prefetch(params.pool, head, share.first_value, share.values);

    for (int t = 0; t < sequence.length; ++t, output.advance(1)) {
      const bool last = t + 1 == sequence.length;
      const int slot = slot_after(sequences, division, sequence, t);
      const float factor = feed.stage(tokens[t % 2]);
      if (!last) feed.load(1);
      __syncthreads();
      if (t == 0) {
        if (syncs) arrive_in_cluster();
        state.resume(sequence.fresh);
        if (syncs) wait_for_cluster();
      }
      const float o = state.step(tokens[t % 2], slot, !last || sequences.checkpoint_columns > 0);
      save_checkpoints(sequences, division, sequence, t, [&](int to) { state.save(to); });
      if constexpr (kMixer) {
        if (state.has_output()) outputs[state.output_value()] = o;
        __syncthreads();
        if (feed.first_half()) output.store(normed(outputs, factor, call.norm.epsilon));
        if (last || sequence.speculative) {
          feed.store_history(sequence, t, share.member + 1 == division.heads_per_key);
        }
      } else if (state.has_output()) {
        output.store(o);
      }
    }
  });
}

template <class Tile>
__global__ void __launch_bounds__(kRecurrentThreads, Tile::kResidentBlocks)
    recurrent(const __grid_constant__ RecurrentParams params) {
  const int member = blockIdx.x / Tile::kBlocksPerHead;
  const int first_value = blockIdx.x % Tile::kBlocksPerHead * Tile::kValuesPerBlock;
  serve_head<Tile, false>(params, {member, first_value, Tile::kValuesPerBlock}, false);
}

template <class Tile>
__global__ void __launch_bounds__(kRecurrentThreads, Tile::kResidentBlocks)
    recurrent_mixer(const __grid_constant__ RecurrentParams params) {
  static_assert(Tile::kBlocksPerHead == 1, "the norm needs the whole head");
  const int end = (blockIdx.x + 1) * params.heads_per_block;
#pragma unroll 1
  for (int member = end - params.heads_per_block; member < end; ++member) {
    serve_head<Tile, true>(params, {member, 0, kTunedHeadDim},
                           params.clustered && member + 1 == end);
  }
}

// The kernels for one order and width of the pool. They do not depend on the batch, so neither do a
// sequence's results.
struct PoolKernels {
  struct Kernel {
    void (*function)(RecurrentParams);
    int blocks_per_head;
    int shared_bytes;
  };

  Kernel rule, mixer;
};

template <bool kKeysLast, bool kWide>
constexpr PoolKernels make_kernels() {
  using RuleTile = StateTile<rule_squares(kKeysLast, kWide), kKeysLast, kWide>;
  using MixerTile = StateTile<kWholeHeadSquares, kKeysLast, kWide>;
  return {{recurrent<RuleTile>, RuleTile::kBlocksPerHead, RuleTile::kSharedBytes},
          {recurrent_mixer<MixerTile>, MixerTile::kBlocksPerHead, MixerTile::kSharedBytes}};
}

constexpr std::array<PoolKernels, 4> kKernels = {
    make_kernels<false, false>(), make_kernels<false, true>(), make_kernels<true, false>(),
    make_kernels<true, true>()};

const PoolKernels& kernels_for(const StatePool& pool) { return kKernels[kind_of_pool(pool)]; }

}  // namespace

void load_recurrent_kernels() {
  for (const PoolKernels& kernels : kKernels) {
    for (const auto& kernel : {kernels.rule, kernels.mixer})
      load(kernel.function, kernel.shared_bytes);
  }
}

int compiled_capability() {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kKernels[0].mixer.function),
        "find code for this GPU (see ATTNKIT_CUDA_ARCHITECTURES)");
  return attributes.ptxVersion;
}

void run_recurrent(const Step& step, const Gpu& gpu, const DeltaRuleCall& call, RuleRoute route) {
  const auto& kernel = kernels_for(call.state).rule;
  const Division division(call, route.chunked);
  const int blocks = division.heads_per_key * kernel.blocks_per_head;
  launch_divided(step, gpu, kernel.function, {blocks, kRecurrentThreads, kernel.shared_bytes}, call,
                 RecurrentParams{FeedParams(call), division, PoolBytes(call.state),
                                 plan_prefetches(gpu, call, route.chunked)});
}

void run_recurrent(const Step& step, const Gpu& gpu, const MixerCall& call, MixerRoute route) {
  const Division division(call.rule, route.chunked);
  const auto& kernel = kernels_for(call.rule.state).mixer;
  const int blocks = route.cluster_blocks;
  launch_divided(step, gpu, kernel.function,
                 {blocks, kRecurrentThreads, kernel.shared_bytes, blocks}, call.rule,
                 RecurrentParams{FeedParams(call), division, PoolBytes(call.rule.state),
                                 plan_prefetches(gpu, call.rule, route.chunked),
                                 division.heads_per_key / blocks, blocks > 1});
}

}  // namespace attnkit::cuda
