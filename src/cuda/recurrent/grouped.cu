// The delta rule in place, for calls with a few tokens a sequence, and heads of size 128.
//
// Such a call is bound by the latency of its tokens' steps, and most of that does not involve the
// state. So each warp stages one token of a group, all at once, and the steps then follow each
// other in registers without a barrier. With tuned.cu's tiles, the results have its bits.
#include <array>

#include "cuda/kernels.hpp"
#include "cuda/launch.hpp"
#include "cuda/recurrent/lookahead.cuh"
#include "cuda/recurrent/register_tile.cuh"
#include "cuda/recurrent/token_feed.cuh"

namespace attnkit::cuda {
namespace {

constexpr int kGroupTokens = kRecurrentThreads / kWarpLanes;

struct GroupedParams {
  FeedParams feed;
  Division division;
  PoolBytes pool;
  int lead = 0;  // as in Prefetches
};

struct Group {
  Token tokens[kGroupTokens];
  float outputs[kGroupTokens][kTunedHeadDim];
  int slots[kGroupTokens];  // that receive the state after each token, or -1
};

// A lane's channels of one row, which lie a warp apart.
class LaneRow {
 public:
  static constexpr int kParts = Token::kWarpsPerHead;

  __device__ LaneRow(const HeadRows& rows, unsigned row, unsigned member) : dtype_(rows.dtype()) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      char* address = rows.address(row, member, channel(part));
      __builtin_assume(__isGlobal(address));
      bits_[part] = load_bits(address, dtype_, 0);
    }
  }

  static __device__ unsigned channel(int part) {
    return part * kWarpLanes + threadIdx.x % kWarpLanes;
  }
  __device__ float operator[](int part) const { return widen(bits_[part], dtype_); }

 private:
  Bits bits_[kParts];
  DType dtype_;
};

// As TokenFeed::stage, by one warp.
__device__ void stage(const FeedParams& feed, int row, int head, int member, Token& token) {
  const DeltaRuleCall& rule = feed.call.rule;
  const LaneRow q(feed.halves[0].q_or_k, row, 0);
  const LaneRow k(feed.halves[1].q_or_k, row, 0);
  const LaneRow v(feed.halves[0].v_or_decay, row, member);
  const LaneRow decays(feed.halves[1].v_or_decay, row, member);
  const LaneRow beta(feed.halves[1].gate_or_beta, row, member);
  ChannelGate gates[LaneRow::kParts];
#pragma unroll
  for (int part = 0; part < LaneRow::kParts; ++part) {
    gates[part].load(rule, head, LaneRow::channel(part));
  }
  Quad q_squares;
  Quad k_squares;
#pragma unroll
  for (int part = 0; part < LaneRow::kParts; ++part) {
    const unsigned channel = LaneRow::channel(part);
    token.q[channel] = q[part];
    token.k[channel] = k[part];
    token.v[channel] = v[part];
    q_squares.at[part] = sum_squares(q[part]);
    k_squares.at[part] = sum_squares(k[part]);
  }
  const auto store_decays = [&](ops::DecayGate gate, bool per_channel) {
    float decay = 0;
#pragma unroll
    for (int part = 0; part < LaneRow::kParts; ++part) {
      if (part == 0 || per_channel) decay = gates[part].decay(rule, gate, decays[part]);
      token.decay[LaneRow::channel(part)] = decay;
    }
  };
  // Without branches between them, KDA's four channels overlap.
  if (rule.per_channel && rule.decay_gate == ops::DecayGate::kSoftplus) {
    store_decays(ops::DecayGate::kSoftplus, true);
  } else {
    store_decays(rule.decay_gate, rule.per_channel);
  }
  if (threadIdx.x % kWarpLanes != 0) return;
  *reinterpret_cast<Quad*>(token.q_squares) = q_squares;
  *reinterpret_cast<Quad*>(token.k_squares) = k_squares;
  token.beta = write_strength(rule, beta[0]);
}

// A token's output is summed over the lanes while the next token's recall is.
template <class Tile>
__device__ void run_group(Tile& state, Group& group, int count) {
  Quad terms;
  int earlier = 0;  // at first the terms are zeros, which the second round overwrites
  const auto sum_output = [&] {
    const float o = state.output(group.tokens[earlier], terms);
    if (state.has_output()) group.outputs[earlier][state.output_value()] = o;
  };
#pragma unroll 1
  for (int i = 0; i < count; earlier = i++) {
    const int slot = group.slots[i];
    Quad u;
    const Quad next = state.update(group.tokens[i], u);
    sum_output();
    terms = next;
    if (slot >= 0) state.save(slot);
  }
  sum_output();
}

template <class Tile>
__global__ void __launch_bounds__(kRecurrentThreads, Tile::kResidentBlocks)
    grouped(const __grid_constant__ GroupedParams params) {
  __shared__ Group group;
  const Division& division = params.division;
  const Sequences& sequences = params.feed.call.rule.sequences;
  const int member = blockIdx.x / Tile::kBlocksPerHead;
  const int first_value = blockIdx.x % Tile::kBlocksPerHead * Tile::kValuesPerBlock;
  const Share share{member, first_value, Tile::kValuesPerBlock};
  const int head = division.head(member);
  const int warp = threadIdx.x / kWarpLanes;
  const int lane = threadIdx.x % kWarpLanes;

  Tile state(params.pool, head, first_value);
  const int lead = threadIdx.x == 0 ? params.lead : 0;
  if (division.sequence() < lead) {
    ptx::prefetch_l2(sequences.offsets + division.sequence());
    Lookahead(sequences, division.sequence())
        .prefetch(params.pool, head, first_value, share.values);
  }
  const Lookahead later(sequences, lead > 0 ? division.sequence() + lead : -1);
  wait_for_earlier_kernels(state.address());

  serve_sequence<true>(sequences, division, share, [&](const Sequence& sequence) {
    state.fetch(sequence.resume_slot, sequence.fresh);
    later.prefetch(params.pool, head, first_value, share.values);
    for (int first = 0; first < sequence.length; first += kGroupTokens) {
      const int count = min(kGroupTokens, sequence.length - first);
      const int row = sequence.begin + first + warp;
      if (warp < count) {
        const int slot = slot_after(sequences, division, sequence, first + warp);
        stage(params.feed, row, head, member, group.tokens[warp]);
        if (lane == 0) group.slots[warp] = slot;
      }
      __syncthreads();
      if (first == 0) state.resume();
      run_group(state, group, count);
      __syncthreads();
#pragma unroll
      for (int at = 0; at < Tile::kValuesPerBlock; at += kWarpLanes) {
        const int value = first_value + at + lane;
        if (warp < count) division.output.store(row, member, value, group.outputs[warp][value]);
      }
    }
  });
}

struct Kernel {
  void (*function)(GroupedParams);
  int blocks_per_head;
};

// The second takes whole heads.
template <bool kKeysLast, bool kWide>
constexpr std::array<Kernel, 2> make_kernels() {
  using Part = RegisterTile<rule_squares(kKeysLast, kWide), kKeysLast, kWide>;
  using Whole = RegisterTile<kWholeHeadSquares, kKeysLast, kWide>;
  return {{{grouped<Part>, Part::kBlocksPerHead}, {grouped<Whole>, Whole::kBlocksPerHead}}};
}

constexpr std::array kKernels = {make_kernels<false, false>(), make_kernels<false, true>(),
                                 make_kernels<true, false>(), make_kernels<true, true>()};

}  // namespace

void load_grouped_kernels() {
  for (const auto& kernels : kKernels) {
    for (const Kernel& kernel : kernels) load(kernel.function);
  }
}

void run_grouped(const Step& step, const Gpu& gpu, const DeltaRuleCall& call) {
  const Kernel& kernel = kKernels[kind_of_pool(call.state)][groups_whole_heads(gpu, call) ? 1 : 0];
  const Division division(call, /*chunked=*/false);
  launch_divided(step, gpu, kernel.function,
                 {division.heads_per_key * kernel.blocks_per_head, kRecurrentThreads}, call,
                 GroupedParams{FeedParams(call), division, PoolBytes(call.state),
                               plan_prefetches(gpu, call, /*chunked=*/false).lead});
}

}  // namespace attnkit::cuda
