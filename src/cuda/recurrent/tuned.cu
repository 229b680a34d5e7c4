// The delta rule, token by token, for heads of size 128; with kMixer, also the convolution before
// it and the gated norm after it.
//
//   S <- S diag(decay)      S += beta (v - S k) k^T      o = S q
//
// A block holds its share of S in registers for a whole sequence, so a decode step reads and writes
// the state once, and that bounds a large batch. A small one is bound by two dependent loads: the
// batch's metadata, then everything else at once.
#include <array>

#include "cuda/kernels.hpp"
#include "cuda/launch.hpp"
#include "cuda/recurrent/share.cuh"
#include "cuda/recurrent/state_tile.cuh"
#include "cuda/recurrent/token_feed.cuh"
#include "cuda/status.hpp"

namespace attnkit::cuda {
namespace {

constexpr int kQuarterHead = 1;  // in squares per thread
constexpr int kWholeHead = 4;

struct RecurrentParams {
  FeedParams feed;
  Division division;
  PoolBytes pool;
  int heads_per_block = 1;
  bool clustered = false;
};

// The gated norm of one head's output `o`, by the first half of the block.
__device__ float normed(const float* o, float factor, float epsilon) {
  float squares = 0;
#pragma unroll
  for (int first = 0; first < kTunedHeadDim; first += kWarpLanes) {
    const float entry = o[first + threadIdx.x % kWarpLanes];
    squares = fmaf(entry, entry, squares);
  }
  const float scale = inverse_rms(sum_lanes(squares, kWarpLanes), kTunedHeadDim, epsilon);
  return normalize(o[threadIdx.x], scale * factor);
}

template <class Tile, bool kMixer>
__device__ void step_through(const RecurrentParams& params, const Share& share,
                             const Sequence& sequence, int member) {
  __shared__ Token tokens[2];  // one is staged while slower warps still read the other
  __shared__ float outputs[kTunedHeadDim];
  const Division& division = params.division;
  const MixerCall& call = params.feed.call;
  const int head = division.head(member);
  const bool last_member = member + 1 == division.heads_per_key;
  // Every block of the cluster has to read the q and k history before the last one replaces it.
  const bool syncs = kMixer && params.clustered && member + 1 == share.first_member + share.members;

  Tile state(share.first_value);
  const auto raw_state = state.load(params.pool, sequence, head);
  TokenFeed<kMixer> feed(params.feed, head, member);
  const auto setup = feed.load_setup(sequence);
  auto inputs = feed.load(sequence.begin);
  feed.start(setup);
  float factor = feed.stage(inputs, tokens[0]);
  __syncthreads();
  if (syncs) arrive_in_cluster();
  state.resume(params.pool, sequence, raw_state);
  if (syncs) wait_for_cluster();

  for (int t = 0;; ++t) {
    const bool last = t + 1 == sequence.length;
    const int row = sequence.begin + t;
    const int slot = slot_after(call.rule.sequences, division, sequence, t);
    const auto write = [&](unsigned value, float y) {
      division.output.store(row, member, value, y);
    };
    if (!last) inputs = feed.load(row + 1);
    state.update(tokens[t % 2]);
    if (slot >= 0) state.store(params.pool, slot, head);
    if constexpr (kMixer) {
      state.read(tokens[t % 2], [&](int value, float o) { outputs[value] = o; });
      __syncthreads();
      if (feed.first_half()) write(threadIdx.x, normed(outputs, factor, call.norm.epsilon));
      if (last || sequence.speculative) feed.store_history(sequence, t, last_member);
    } else {
      state.read(tokens[t % 2], write);
    }
    if (last) return;
    factor = feed.stage(inputs, tokens[(t + 1) % 2]);
    __syncthreads();
  }
}

template <class Tile, bool kMixer>
__global__ void __launch_bounds__(kRecurrentThreads, Tile::kValuesPerBlock == 128  ? 2
                                                     : Tile::kValuesPerBlock == 64 ? 3
                                                                                   : 4)
    recurrent(const __grid_constant__ RecurrentParams params) {
  constexpr int kValues = Tile::kValuesPerBlock;
  constexpr unsigned kBlocksPerHead = kTunedHeadDim / kValues;
  static_assert(!kMixer || kBlocksPerHead == 1, "the norm needs the whole head");
  const int members = kMixer ? params.heads_per_block : 1;
  const int first_value = blockIdx.x % kBlocksPerHead * kValues;
  const int first_member = blockIdx.x / kBlocksPerHead * members;
  const Share share{first_member, members, first_value, kValues};
  serve_sequence(params.feed.call.rule.sequences, params.division, share,
                 [&](const Sequence& sequence) {
#pragma unroll 1
                   for (int i = 0; i < members; ++i) {
                     step_through<Tile, kMixer>(params, share, sequence, share.first_member + i);
                   }
                 });
}

using Kernel = void (*)(RecurrentParams);

// Indexed by whether the pool is fp32.
template <int kSquares, bool kKeysLast, bool kMixer>
constexpr std::array<Kernel, 2> kKernels = {
    recurrent<StateTile<kSquares, kKeysLast, false>, kMixer>,
    recurrent<StateTile<kSquares, kKeysLast, true>, kMixer>};

template <bool kMixer>
Kernel whole_head_kernel(const StatePool& pool) {
  const bool wide = pool.dtype == DType::kF32;
  return pool.key_stride == 1 ? kKernels<kWholeHead, true, kMixer>[wide]
                              : kKernels<kWholeHead, false, kMixer>[wide];
}

}  // namespace

void load_recurrent_kernels() {
  for (const bool wide : {false, true}) {
    load(kKernels<kQuarterHead, true, false>[wide], kKernels<kWholeHead, true, false>[wide],
         kKernels<kWholeHead, false, false>[wide], kKernels<kWholeHead, true, true>[wide],
         kKernels<kWholeHead, false, true>[wide]);
  }
}

int compiled_capability() {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kKernels<kWholeHead, true, true>[0]),
        "find code for this GPU (see ATTNKIT_CUDA_ARCHITECTURES)");
  return attributes.ptxVersion;
}

void run_recurrent(const Step& step, const Gpu& gpu, const DeltaRuleCall& call, RuleRoute route) {
  const bool split = route.recurrent == RecurrentKernel::kSplitHead;
  const Kernel kernel = split ? kKernels<kQuarterHead, true, false>[call.state.dtype == DType::kF32]
                              : whole_head_kernel<false>(call.state);
  const Division division(call, route.chunked);
  const int blocks = division.heads_per_key * (split ? kWholeHead / kQuarterHead : 1);
  launch_divided(step, gpu, kernel, {blocks, kRecurrentThreads}, call,
                 RecurrentParams{FeedParams(call), division, PoolBytes(call.state)});
}

void run_recurrent(const Step& step, const Gpu& gpu, const MixerCall& call, MixerRoute route) {
  const Division division(call.rule, route.chunked);
  const int blocks = route.cluster_blocks;
  launch_divided(step, gpu, whole_head_kernel<true>(call.rule.state),
                 {blocks, kRecurrentThreads, blocks}, call.rule,
                 RecurrentParams{FeedParams(call), division, PoolBytes(call.rule.state),
                                 division.heads_per_key / blocks, blocks > 1});
}

}  // namespace attnkit::cuda
