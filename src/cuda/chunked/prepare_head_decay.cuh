// One decay per head (GDN). It leaves the sum over channels, so a team forms K K^T and Q K^T once
// and scales them for each value head of its key head.
#pragma once

#include "cuda/chunked/head_gates.cuh"

namespace attnkit::cuda::chunked {

template <class T>
__device__ __forceinline__ void prepare_head_decay(const Plan& plan, const Chunk& chunk, int task,
                                                   PrepareTiles& tiles, HeadGates* all_gates) {
  const DeltaRuleCall& rule = plan.call.rule;
  const int warp = prepare_warp();
  const int group = plan.group / plan.parts;
  const InputReader<T, false> inputs(plan, chunk, task / plan.parts, tiles, task % plan.parts == 0);
  WriteFactors* factors = plan.write + std::int64_t{chunk.number} * rule.value_heads + task * group;
  HeadGateReader reader(rule, task * group + min(warp, group - 1));
  if (warp < group) reader.fetch(chunk);
  inputs.finish();
  const auto store_gates = [&](const HeadGateReader& fetched, int member) {
    const float2 sums = fetched.finish(chunk, all_gates[member]);
    reinterpret_cast<float2*>(factors[member].decay)[tile::lane_id()] = {ptx::exp2(sums.x),
                                                                         ptx::exp2(sums.y)};
  };
  if (warp < group) store_gates(reader, warp);
  for (int member = warp + kBlocks; member < group; member += kBlocks) {
    HeadGateReader later(rule, task * group + member);
    later.fetch(chunk);
    store_gates(later, member);
  }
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
      const Fragment earlier = tile::load_right(keys, column, depth % kBlocks);
      tile::multiply_add<__half>(key_products.blocks[column], own_keys, earlier);
      tile::multiply_add<__half>(query_products.blocks[column], own_queries, earlier);
    }
  }

  const Block key_diagonal = diagonal_of(key_products, warp);
  const Block query_diagonal = diagonal_of(query_products, warp);

#pragma unroll 1
  for (int member = 0; member < group; ++member) {
    const HeadGates& gates = all_gates[member];
    const RowDecays decays(gates, warp);
    if (member > 0) sync_preparers();
    build_system(tiles.system(), gates.beta, [&](int column) {
      return decays.apply(column == kOnDiagonal ? key_diagonal : key_products.blocks[column],
                          column, gates);
    });
    sync_preparers();
    write_write_factors<T>(
        tiles, gates.beta,
        [&](int column) {
          if (column == warp || column == kBlocks - 1) {
            return decays.apply(query_diagonal, kOnDiagonal, gates);
          }
          return decays.apply(query_products.blocks[column], column, gates);
        },
        [&](int /*channels*/, int column) {
          const float after = ptx::exp2(gates.log2_decay[kChunk - 1] -
                                        gates.log2_decay[(column + 1) * kBlockSize - 1]);
          return tile::column_factors(gates.to_block_end + column * kBlockSize) *
                 tile::by_rows({after, after});
        },
        factors[member]);
  }
}

}  // namespace attnkit::cuda::chunked
