// The factors of a head decay, made in shared memory beside the scan. q and k stay as they came:
// their lengths join the decays, in the scales of the products. With n the keys' inverse lengths,
//
//   T = diag(n beta) (I + A diag(beta))^-1           U = R T^T
//   O^T = S Q^T + U B^T                               S' = S decay + U diag(to_end) K
#pragma once

#include "cuda/chunked/head_gates.cuh"
#include "cuda/tile/warpgroup.cuh"

namespace attnkit::cuda::chunked {

/// Raw keys can have any length, so the factors need the range of bf16.
using Fused = __nv_bfloat16;

/// T as the sum of two. A run of equal keys makes its entries cancel, and one bf16 is then too
/// coarse.
using Inverse = Tile[2];

struct ChunkGates : HeadGates {
  float to_end[kChunk];  // the decay to the chunk's end
  alignas(16) float chunk_decay;
};

/// What the lengths of q and k give, for each token of a chunk.
struct TokenScales {
  float write[kChunk];               // n beta
  float write_to_block_end[kChunk];  // and decayed
  float key_from_start[kChunk];      // n, decayed from the chunk's start
  float query_from_start[kChunk];    // likewise, with the scale of attention
};

/// One warp stores a chunk's gates.
__device__ __forceinline__ void store_gates(const HeadGateReader& reader, const Chunk& chunk,
                                            ChunkGates& gates) {
  const float2 through = reader.finish(chunk, gates);
  const float whole = __shfl_sync(tile::kWholeWarp, through.y, kWarpLanes - 1);
  reinterpret_cast<float2*>(gates.to_end)[tile::lane_id()] = {ptx::exp2(whole - through.x),
                                                              ptx::exp2(whole - through.y)};
  if (tile::lane_id() == 0) gates.chunk_decay = ptx::exp2(whole);
}

/// Starts the warpgroup's `rows` times the transposed `columns`.
__device__ __forceinline__ void start_products(Strip<Block>& products, const HeadTiles& rows,
                                               const HeadTiles& columns) {
  const std::uint64_t first_rows = ptx::wgmma_descriptor(rows);
  const std::uint64_t first_columns = ptx::wgmma_descriptor(columns);
  ptx::wgmma_fence();
#pragma unroll
  for (int depth = 0; depth < kKeyDim / kBlockSize; ++depth) {
    const int offset = depth / kBlocks * static_cast<int>(sizeof(Tile) / sizeof(uint4)) +
                       depth % kBlocks * (kBlockSize / kPieceSize);
    ptx::wgmma_from_shared<Fused>(products.blocks, first_rows + offset, first_columns + offset,
                                  depth > 0);
  }
  ptx::wgmma_commit();
}

__device__ __forceinline__ void store_rows(float* tokens, int warp, float2 rows) {
  if (tile::pair_column(0) != 0) return;
  tokens[warp * kBlockSize + tile::pair_row(0)] = rows.x;
  tokens[warp * kBlockSize + tile::pair_row(1)] = rows.y;
}

__device__ __forceinline__ float2 times(float2 x, float2 y) { return {x.x * y.x, x.y * y.y}; }

/// The inverse lengths of the lane's two keys, whose squares lie on the diagonal of `products`.
__device__ __forceinline__ float2 key_scales(const Block& products) {
  const int row = tile::pair_row(0);
  const auto of = [&](float2 pair) {
    return inverse_length(
        __shfl_sync(tile::kWholeWarp, row % 2 == 0 ? pair.x : pair.y, row / 2, 4));
  };
  return {of(products.pairs[0]), of(products.pairs[3])};
}

/// Likewise for queries. It leaves the tensor cores alone, where it would queue behind wgmma.
__device__ __forceinline__ float2 query_scales(const HeadTiles& queries, int warp) {
  float squares[4] = {};
#pragma unroll 1
  for (const Tile& half : queries) {
#pragma unroll
    for (int depth = 0; depth < kBlocks; ++depth) {
      const Block x = tile::unpack<Fused>(tile::load(half, warp, depth));
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const float2 two = x.pairs[pair];
        squares[pair] = fmaf(two.x, two.x, fmaf(two.y, two.y, squares[pair]));
      }
    }
  }
  return {inverse_length(sum_lanes(squares[0] + squares[2], 4)),
          inverse_length(sum_lanes(squares[1] + squares[3], 4))};
}

/// Stores the warp's rows of T, given the inverse of its diagonal block and the rows' scales. The
/// middle warps take all the steps of the last, some on zeros, which leaves no branch to wait at.
__device__ __forceinline__ void solve_inverse(const Tile& system, const Block& diagonal,
                                              float2 rows, Inverse& inverse, int warp) {
  constexpr int kLeft = kBlocks - 1;
  Fragment parts[kBlocks][2];  // the diagonal's come last
  const auto split = [&](int index, const Block& x) {
    const Block exact = x * tile::by_rows(rows);
    parts[index][0] = tile::pack<Fused>(exact);
    parts[index][1] = tile::pack<Fused>(tile::elementwise(
        [](float a, float b) { return a - b; }, exact, tile::unpack<Fused>(parts[index][0])));
  };
  const auto store = [&](int index, int column) {
    tile::store(inverse[0], warp, column, parts[index][0]);
    tile::store(inverse[1], warp, column, parts[index][1]);
  };
  split(kLeft, diagonal);
  if (warp == 0) return store(kLeft, 0);
  const Fragment own = tile::pack<__half>(diagonal);
  substitute<1>(
      system, kLeft - 1,
      [&](int /*strip*/, int column) {
        Block product = {};
        tile::multiply_add<__half>(product, column < warp ? own : Fragment{},
                                   tile::load_right_transposed(system, warp, column));
        return product;
      },
      [&](int /*strip*/, int column, const Block& x) {
        if (column < kLeft) split(column, x);
      });
  // The stores come last, since no load can overtake them.
#pragma unroll
  for (int index = 0; index < kBlocks; ++index) store(index, index < kLeft ? index : warp);
}

/// Nothing later puts anything but zeros above the diagonal of the system, T or B.
__device__ __forceinline__ void clear_upper_blocks(Tile& factor, int warp) {
#pragma unroll 1
  for (int column = warp + 1; column < kBlocks; ++column) tile::store(factor, warp, column, {});
}

/// A warpgroup makes T and the keys' scales.
__device__ __forceinline__ void make_inverse(const HeadTiles& keys, const HeadGates& gates,
                                             TokenScales& scales, Tile& system, Inverse& inverse,
                                             int warp) {
  Strip<Block> products;
  start_products(products, keys, keys);
  const RowDecays decays(gates, warp);
  const float2 beta = tile::load_rows(gates.beta + warp * kBlockSize);
  const float2 to_block_end = tile::load_rows(gates.to_block_end + warp * kBlockSize);
  tile::WarpgroupEngine::wait<0>(products);
  const Block own = diagonal_of(products, warp);
  const float2 unit = key_scales(own);
  const float2 write = times(unit, beta);
  store_rows(scales.write, warp, write);
  store_rows(scales.write_to_block_end, warp, times(write, to_block_end));
  store_rows(scales.key_from_start, warp, times(unit, decays.from_start()));
  sync_preparers();  // and every warp has left the system before
  const Block diagonal = store_system(system, warp, [&](int column) {
    const Block rows = decays.from(column, {-unit.x, -unit.y});
    if (column == kOnDiagonal) {
      return own * rows * tile::column_factors(scales.write + warp * kBlockSize);
    }
    return products.blocks[column] * rows *
           tile::column_factors(scales.write_to_block_end + column * kBlockSize);
  });
  sync_preparers();
  solve_inverse(system, diagonal, write, inverse, warp);
}

/// Another makes B, for keys of any length, and the queries' scales.
__device__ __forceinline__ void make_attention(const ReadFactors& inputs, float query_scale,
                                               const HeadGates& gates, TokenScales& scales,
                                               Tile& attention, int warp) {
  Strip<Block> products;
  start_products(products, inputs.queries, inputs.keys);
  const float2 rows = times(query_scales(inputs.queries, warp), {query_scale, query_scale});
  const RowDecays decays(gates, warp);
  store_rows(scales.query_from_start, warp, times(rows, decays.from_start()));
  tile::WarpgroupEngine::wait<0>(products);
  const Block own = decays.apply(diagonal_of(products, warp), kOnDiagonal, gates, rows);
  Fragment left[kBlocks - 1];
#pragma unroll
  for (int column = 0; column < kBlocks - 1; ++column) {
    left[column] = tile::pack<Fused>(decays.apply(products.blocks[column], column, gates, rows));
  }
  tile::store(attention, warp, warp, tile::pack<Fused>(own));
#pragma unroll
  for (int column = 0; column < kBlocks - 1; ++column) {
    if (column < warp) tile::store(attention, warp, column, left[column]);
  }
}

}  // namespace attnkit::cuda::chunked
