// The factors of a head decay, made in shared memory beside the scan. q and k stay as they came:
// their lengths join the decays, in the scales of the products. With n the keys' inverse lengths,
//
//   T = diag(n) (I + diag(beta) A)^-1 diag(beta)     U = R T^T
//   O^T = S Q^T + U B^T                               S' = S decay + U diag(to_end) K
#pragma once

#include "cuda/chunked/prepare_head_decay.cuh"
#include "cuda/tile/warpgroup.cuh"

namespace attnkit::cuda::chunked {

/// Raw keys can have any length, so the factors need the range of bf16.
using Fused = __nv_bfloat16;

/// T as the sum of two. A run of equal keys makes its entries cancel, and one bf16 is then too
/// coarse.
using Inverse = Tile[2];

/// One number for each token of a chunk.
struct TokenScales {
  HeadGates gates;
  float to_end[kChunk];            // the decay to the chunk's end
  float key[kChunk];               // to unit length
  float key_from_start[kChunk];    // and decayed from the chunk's start
  float query_from_start[kChunk];  // likewise, with the scale of attention
  alignas(16) float chunk_decay;
};

/// One warp stores a chunk's gates.
__device__ __forceinline__ void store_gates(const HeadGateReader& reader, const Chunk& chunk,
                                            TokenScales& scales) {
  const float2 through = reader.finish(chunk, scales.gates);
  const float whole = __shfl_sync(tile::kWholeWarp, through.y, kWarpLanes - 1);
  reinterpret_cast<float2*>(scales.to_end)[tile::lane_id()] = {ptx::exp2(whole - through.x),
                                                               ptx::exp2(whole - through.y)};
  if (tile::lane_id() == 0) scales.chunk_decay = ptx::exp2(whole);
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

/// A lane's two rows, as factors of a block.
__device__ __forceinline__ Block by_rows(float2 rows) {
  return {{{rows.x, rows.x}, {rows.y, rows.y}, {rows.x, rows.x}, {rows.y, rows.y}}};
}

/// The lane that leads two rows stores what scales them, decayed from the chunk's start.
__device__ __forceinline__ void store_from_start(float* to, float2 rows, const TokenScales& scales,
                                                 int warp) {
  const int token = warp * kBlockSize + tile::pair_row(0);
  if (tile::pair_column(0) != 0) return;
  to[token] = rows.x * ptx::exp2(scales.gates.log2_decay[token]);
  to[token + 8] = rows.y * ptx::exp2(scales.gates.log2_decay[token + 8]);
}

/// Block `column` of the warp's products, scaled by `rows` and decayed. Above the diagonal it can
/// overflow.
__device__ __forceinline__ Block decayed(const Strip<Block>& products, int column, float2 rows,
                                         const TokenScales& scales, int warp) {
  const float* log2_decay = scales.gates.log2_decay;
  return tile::elementwise(
      [](float x, float row, float to, float from) { return x * row * ptx::exp2(to - from); },
      products.blocks[column], by_rows(rows), tile::row_factors(log2_decay + warp * kBlockSize),
      tile::column_factors(log2_decay + column * kBlockSize));
}

/// The inverse lengths of the lane's two keys, whose squares lie on the diagonal.
__device__ __forceinline__ float2 key_scales(const Strip<Block>& products, int warp) {
  const int row = tile::pair_row(0);
  float2 squares = {};
#pragma unroll
  for (int column = 0; column < kBlocks; ++column) {
    const float2 upper = products.blocks[column].pairs[0];
    const float2 lower = products.blocks[column].pairs[3];
    if (column == warp)
      squares = row % 2 == 0 ? float2{upper.x, lower.x} : float2{upper.y, lower.y};
  }
  return {inverse_length(__shfl_sync(tile::kWholeWarp, squares.x, row / 2, 4)),
          inverse_length(__shfl_sync(tile::kWholeWarp, squares.y, row / 2, 4))};
}

/// Likewise for queries. It leaves the tensor cores alone, where it would queue behind wgmma.
__device__ __forceinline__ float2 query_scales(const HeadTiles& queries, int warp) {
  float squares[4] = {};
#pragma unroll
  for (int depth = 0; depth < kKeyDim / kBlockSize; ++depth) {
    const Block x =
        tile::unpack<Fused>(tile::load(queries[depth / kBlocks], warp, depth % kBlocks));
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const float2 two = x.pairs[pair];
      squares[pair] = fmaf(two.x, two.x, fmaf(two.y, two.y, squares[pair]));
    }
  }
  return {inverse_length(sum_lanes(squares[0] + squares[2], 4)),
          inverse_length(sum_lanes(squares[1] + squares[3], 4))};
}

/// A warpgroup makes T and the keys' scales.
__device__ __forceinline__ void make_inverse(const HeadTiles& keys, TokenScales& scales,
                                             Tile& system, Inverse& inverse, int warp) {
  Strip<Block> products;
  start_products(products, keys, keys);
  tile::WarpgroupEngine::wait<0>(products);
  const float2 rows = key_scales(products, warp);
  if (tile::pair_column(0) == 0) {
    float* own = scales.key + warp * kBlockSize;
    own[tile::pair_row(0)] = rows.x;
    own[tile::pair_row(1)] = rows.y;
  }
  sync_preparers();  // and every warp has left the system before
  store_from_start(scales.key_from_start, rows, scales, warp);
  build_system(system, inverse[0], scales.gates.beta, [&](int column) {
    return decayed(products, column, rows, scales, warp) *
           tile::column_factors(scales.key + column * kBlockSize);
  });
  sync_preparers();
  substitute<1>(
      system, scales.gates.beta, warp,
      [&](int /*strip*/, int column) {
        const int distance = column == warp ? tile::pair_row(0) - tile::pair_column(0) : -1;
        const float2 ones = {distance == 0 ? 1.0F : 0, distance == 1 ? 1.0F : 0};
        return Block{{ones, {}, {}, ones}};
      },
      [&](int /*strip*/, int column, const Block& x) {
        const Block exact = x * by_rows(rows);
        const Fragment rounded = tile::pack<Fused>(exact);
        const Block rest = tile::elementwise([](float a, float b) { return a - b; }, exact,
                                             tile::unpack<Fused>(rounded));
        tile::store(inverse[0], warp, column, column > warp ? Fragment{} : rounded);
        tile::store(inverse[1], warp, column, column > warp ? Fragment{} : tile::pack<Fused>(rest));
      });
}

/// Another makes B, for keys of any length, and the queries' scales.
__device__ __forceinline__ void make_attention(const ReadFactors& inputs, float query_scale,
                                               TokenScales& scales, Tile& attention, int warp) {
  Strip<Block> products;
  start_products(products, inputs.queries, inputs.keys);
  const float2 unit = query_scales(inputs.queries, warp);
  const float2 rows = {unit.x * query_scale, unit.y * query_scale};
  store_from_start(scales.query_from_start, rows, scales, warp);
  tile::WarpgroupEngine::wait<0>(products);
#pragma unroll
  for (int column = 0; column < kBlocks; ++column) {
    Fragment packed = {};
    if (column <= warp) {
      const Block block = decayed(products, column, rows, scales, warp);
      packed = tile::pack<Fused>(column == warp ? lower_triangle(block) : block);
    }
    tile::store(attention, warp, column, packed);
  }
}

}  // namespace attnkit::cuda::chunked
