// One decay per head (GDN). It leaves the sum over channels, so a block forms K K^T and Q K^T once
// and scales them for each value head of its key head.
#pragma once

#include "cuda/chunked/prepare_solve.cuh"

namespace attnkit::cuda::chunked {

struct HeadGates {
  float beta[kChunk];
  float log2_decay[kChunk];  // summed from the chunk's start through each token
};

/// One warp reads one head's gates, two tokens a lane.
template <class T>
__device__ __forceinline__ void read_head_gates(const DeltaRuleCall& rule, const Chunk& chunk,
                                                int head, HeadGates& gates, WriteFactors& factors) {
  // Below this exp2 gives zero anyway, and a larger sum would cost later tokens their digits.
  constexpr float kUnderflow = -128;
  const int token = 2 * tile::lane_id();
  const float bias = has_gate_weights(rule) ? rule.dt_bias[head] : 0;
  const float rate = decay_rate(rule, head);
  float decay[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const bool present = token + i < chunk.length;
    const int row = chunk.begin + (present ? token + i : 0);
    decay[i] =
        load_scalar<T>(rule.decay.data, rule.decay.dtype, rule.decay.offset(row, head)) + bias;
    const float beta = read_write_strength<T>(rule, row, head);
    gates.beta[token + i] = present ? beta : 0;
  }
  with_decay_gate(rule, rate, [&](auto gate) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float value = token + i < chunk.length ? gate(decay[i]) : 0;
      decay[i] = value < kUnderflow ? kUnderflow : value;
    }
  });
  float through = decay[0] + decay[1];
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const float earlier = __shfl_up_sync(tile::kWholeWarp, through, step);
    if (tile::lane_id() >= step) through += earlier;
  }
  const float before = __shfl_up_sync(tile::kWholeWarp, through, 1);
  const float2 sums = {decay[0] + (tile::lane_id() > 0 ? before : 0), through};
  *reinterpret_cast<float2*>(gates.log2_decay + token) = sums;
  *reinterpret_cast<float2*>(factors.decay + token) = {ptx::exp2(sums.x), ptx::exp2(sums.y)};
}

template <class T>
__device__ __forceinline__ void prepare_head_decay(const Plan& plan, const Chunk& chunk,
                                                   int key_head, PrepareTiles& tiles,
                                                   HeadGates* all_gates) {
  const DeltaRuleCall& rule = plan.call.rule;
  const int warp = tile::warp_id();
  const int group = plan.group;
  const InputReader<T, false> inputs(plan, chunk, key_head, tiles);
  WriteFactors* factors =
      plan.write + std::int64_t{chunk.number} * rule.value_heads + key_head * group;
  for (int member = warp; member < group; member += kBlocks) {
    read_head_gates<T>(rule, chunk, key_head * group + member, all_gates[member], factors[member]);
  }
  inputs.finish();
  __syncthreads();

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
    if (member > 0) __syncthreads();
    build_system(tiles, gates.beta, [&](int column) { return decayed(key_products, column); });
    __syncthreads();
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
