// One decay per head (GDN). It leaves the sum over channels, so a team forms K K^T and Q K^T once
// and scales them for each value head of its key head.
#pragma once

#include "cuda/chunked/prepare_solve.cuh"
#include "cuda/elements.cuh"

namespace attnkit::cuda::chunked {

struct HeadGates {
  float beta[kChunk];
  float log2_decay[kChunk];  // summed from the chunk's start through each token
};

/// One warp reads one head's gates, two tokens a lane.
class HeadGateReader {
 public:
  __device__ __forceinline__ HeadGateReader(const DeltaRuleCall& rule, int head)
      : rule_(rule),
        first_decay_(start_of(rule.decay, head)),
        first_beta_(start_of(rule.beta, head)),
        bias_(has_gate_weights(rule) ? rule.dt_bias[head] : 0),
        rate_(decay_rate(rule, head)) {}

  /// Starts the loads.
  __device__ __forceinline__ void fetch(const Chunk& chunk) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = chunk.begin + min(2 * tile::lane_id() + i, chunk.length - 1);
      decay_[i] = load_bits(first_decay_, rule_.decay.dtype, row * rule_.decay.token_stride);
      beta_[i] = load_bits(first_beta_, rule_.beta.dtype, row * rule_.beta.token_stride);
    }
  }

  /// Returns the lane's share of `gates.log2_decay`.
  __device__ __forceinline__ float2 finish(const Chunk& chunk, HeadGates& gates) const {
    // Below this exp2 gives zero anyway, and a larger sum would cost later tokens their digits.
    constexpr float kUnderflow = -128;
    const int token = 2 * tile::lane_id();
    float decay[2] = {};
    with_decay_gate(rule_, rate_, [&](auto gate) {
#pragma unroll
      for (int i = 0; i < 2; ++i) decay[i] = gate(widen(decay_[i], rule_.decay.dtype) + bias_);
    });
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool present = token + i < chunk.length;
      const float beta = write_strength(rule_, widen(beta_[i], rule_.beta.dtype));
      gates.beta[token + i] = present ? beta : 0;
      decay[i] = !present ? 0 : decay[i] < kUnderflow ? kUnderflow : decay[i];
    }
    float through = decay[0] + decay[1];
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const float earlier = __shfl_up_sync(tile::kWholeWarp, through, step);
      if (tile::lane_id() >= step) through += earlier;
    }
    const float before = __shfl_up_sync(tile::kWholeWarp, through, 1);
    const float2 sums = {decay[0] + (tile::lane_id() > 0 ? before : 0), through};
    *reinterpret_cast<float2*>(gates.log2_decay + token) = sums;
    return sums;
  }

 private:
  __device__ static char* start_of(const Rows& rows, int head) {
    return address_of(rows.data, rows.dtype, rows.offset(0, head));
  }

  const DeltaRuleCall& rule_;
  char* first_decay_;
  char* first_beta_;
  float bias_;
  float rate_;
  Bits decay_[2] = {};
  Bits beta_[2] = {};
};

template <class T>
__device__ __forceinline__ void prepare_head_decay(const Plan& plan, const Chunk& chunk, int task,
                                                   PrepareTiles& tiles, HeadGates* all_gates) {
  const DeltaRuleCall& rule = plan.call.rule;
  const int warp = prepare_warp();
  const int group = plan.group / plan.parts;
  const InputReader<T, false> inputs(plan, chunk, task / plan.parts, tiles, task % plan.parts == 0);
  WriteFactors* factors = plan.write + std::int64_t{chunk.number} * rule.value_heads + task * group;
  for (int member = warp; member < group; member += kBlocks) {
    HeadGateReader gates(rule, task * group + member);
    gates.fetch(chunk);
    const float2 sums = gates.finish(chunk, all_gates[member]);
    reinterpret_cast<float2*>(factors[member].decay)[tile::lane_id()] = {ptx::exp2(sums.x),
                                                                         ptx::exp2(sums.y)};
  }
  inputs.finish();
  sync_preparers();

  // Blocks right of the diagonal go unused, but skipping them would cost more than it saves.
  Strip<Block> key_products = {};
  Strip<Block> query_products = {};
#pragma unroll
  for (int depth = 0; depth < kKeyDim / kBlockSize; ++depth) {
    const Tile& keys = tiles.keys[depth / kBlocks];
    const Fragment own_keys = tile::load(keys, warp, depth % kBlocks);
    const Fragment own_queries = tile::load(tiles.queries[depth / kBlocks], warp, depth % kBlocks);
#pragma unroll
    for (int column = 0; column < kBlocks; ++column) {
      const Fragment earlier = tile::load(keys, column, depth % kBlocks);
      tile::multiply_add<__half>(key_products.blocks[column], own_keys, earlier);
      tile::multiply_add<__half>(query_products.blocks[column], own_queries, earlier);
    }
  }

#pragma unroll 1
  for (int member = 0; member < group; ++member) {
    const HeadGates& gates = all_gates[member];
    // Above the diagonal this can overflow. Those entries are replaced or never read.
    const auto decayed = [&](const Strip<Block>& products, int column) {
      return tile::elementwise(
          [](float x, float to, float from) { return x * ptx::exp2(to - from); },
          products.blocks[column], tile::row_factors(gates.log2_decay + warp * kBlockSize),
          tile::column_factors(gates.log2_decay + column * kBlockSize));
    };
    if (member > 0) sync_preparers();
    build_system(tiles.system(), tiles.attention(), gates.beta,
                 [&](int column) { return decayed(key_products, column); });
    sync_preparers();
    write_write_factors<T>(
        tiles, gates.beta,
        [&](int column) {
          const Block block = decayed(query_products, column);
          return column == warp ? lower_triangle(block) : block;
        },
        [&](int /*channels*/, int column) {
          const float end = gates.log2_decay[kChunk - 1];
          return tile::elementwise([&](float from) { return ptx::exp2(end - from); },
                                   tile::column_factors(gates.log2_decay + column * kBlockSize));
        },
        factors[member]);
  }
}

}  // namespace attnkit::cuda::chunked
