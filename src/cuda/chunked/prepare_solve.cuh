// Turns a chunk's token-to-token products into its write factors. With A and B the decayed products
// of keys and of queries with earlier keys, and K' the keys decayed to the chunk's end:
//
//   [P; Z] = [B; K'^T] (I + diag(beta) A)^-1 diag(beta)
//
// Only the 8x8 diagonal blocks are inverted, in fp32. The rest is block substitution, in which
// rows never meet, so each warp solves its own. Every operand is bounded, so fp16 holds it.
#pragma once

#include "cuda/chunked/prepare_inputs.cuh"

namespace attnkit::cuda::chunked {

/// Names a warp's diagonal block, whose column is not known at compile time.
constexpr int kOnDiagonal = -1;

/// Block `warp`, without an index that would put the strip in local memory.
__device__ __forceinline__ Block diagonal_of(const Strip<Block>& strip, int warp) {
  Block diagonal = strip.blocks[0];
#pragma unroll
  for (int column = 1; column < kBlocks; ++column) {
    if (column == warp) diagonal = strip.blocks[column];
  }
  return diagonal;
}

/// Zeroes what lies above the diagonal.
__device__ __forceinline__ Block lower_triangle(Block x) {
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    const int distance = tile::pair_row(pair) - tile::pair_column(pair);
    x.pairs[pair] = {distance >= 0 ? x.pairs[pair].x : 0, distance >= 1 ? x.pairs[pair].y : 0};
  }
  return x;
}

/// (I - n)^-1 of an 8x8 matrix, of which each lane has one pair. Only the strictly lower triangle
/// of `n` is read.
__device__ __forceinline__ float2 invert_quarter(float2 n) {
  constexpr int kRowLanes = 4;
  const int distance = tile::pair_row(0) - tile::pair_column(0);
  const float2 lower = {distance > 0 ? n.x : 0, distance > 1 ? n.y : 0};
  // Below its diagonal the inverse is y = n + n y, and row k of y is final by step k.
  float2 y = lower;
#pragma unroll
  for (int k = 1; k < 7; ++k) {
    const float weight =
        __shfl_sync(tile::kWholeWarp, k % 2 == 0 ? lower.x : lower.y, k / 2, kRowLanes);
    const int above = k * kRowLanes + tile::lane_id() % kRowLanes;
    y = {fmaf(weight, __shfl_sync(tile::kWholeWarp, y.x, above), y.x),
         fmaf(weight, __shfl_sync(tile::kWholeWarp, y.y, above), y.y)};
  }
  return {distance == 0 ? 1 : y.x, distance == 1 ? 1 : y.y};
}

__device__ __forceinline__ float2 multiply_quarters(float2 left, float2 right) {
  float2 product = {};
  float2 unused = {};
  ptx::mma_m16n8k8(product, unused, tile::pack<__half>(left), 0,
                   ptx::movmatrix_trans(tile::pack<__half>(right)));
  return product;
}

/// The same for a block.
__device__ __forceinline__ Block invert_block(const Block& n) {
  const float2 first = invert_quarter(n.pairs[0]);
  const float2 second = invert_quarter(n.pairs[3]);
  return {{first, multiply_quarters(multiply_quarters(second, n.pairs[1]), first), {}, second}};
}

/// Stores the warp's rows of the system I - N: N left of the diagonal, and on it the inverse, which
/// it also returns. `block_of(j)` is block j of those rows of N.
template <class BlockOf>
__device__ __forceinline__ Block store_system(Tile& system, int warp, BlockOf block_of) {
  const Block inverse = invert_block(block_of(kOnDiagonal));
#pragma unroll
  for (int column = 0; column < kBlocks - 1; ++column) {
    if (column < warp) tile::store(system, warp, column, tile::pack<__half>(block_of(column)));
  }
  tile::store(system, warp, warp, tile::pack<__half>(inverse));
  return inverse;
}

/// The same for N = -diag(beta) A, given the blocks of A.
template <class KeyProducts>
__device__ __forceinline__ void build_system(Tile& system, const float* beta,
                                             KeyProducts key_products) {
  const int warp = prepare_warp();
  const Block strength = tile::row_factors(beta + warp * kBlockSize);
  store_system(system, warp, [&](int column) {
    return tile::elementwise([](float a, float b) { return -a * b; }, key_products(column),
                             strength);
  });
}

/// Solves `kStrips` strips from the right. `right_side(strip, j)` gives a block, and is zero past
/// block `last`; `emit(strip, j, block)` takes the result.
template <int kStrips, class RightSide, class Emit>
__device__ __forceinline__ void substitute(const Tile& system, int last, RightSide right_side,
                                           Emit emit) {
  Fragment solved[kStrips][kBlocks];
#pragma unroll
  for (int column = kBlocks - 1; column >= 0; --column) {
    if (column > last) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) emit(strip, column, Block{});
      continue;
    }
    Block sums[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) sums[strip] = right_side(strip, column);
#pragma unroll
    for (int row = kBlocks - 1; row > column; --row) {
      if (row > last) continue;
      const Fragment coupling = tile::load_right_transposed(system, row, column);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        tile::multiply_add<__half>(sums[strip], solved[strip][row], coupling);
      }
    }
    const Fragment inverse = tile::load_right_transposed(system, column, column);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      Block result = {};
      tile::multiply_add<__half>(result, tile::pack<__half>(sums[strip]), inverse);
      solved[strip][column] = tile::pack<__half>(result);
      emit(strip, column, result);
    }
  }
}

/// The warp copies `kRows` of its own rows, which are contiguous.
template <int kRows>
__device__ __forceinline__ void copy_rows(Tile& to, const Tile& from, int first_row) {
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kRows * kRowPieces; i += 32) {
    const int index = first_row * kRowPieces + i + tile::lane_id();
    to.pieces[index] = from.pieces[index];
  }
}

/// The warp's rows of P. Like all below, it needs the whole system in place. `query_products(j)` is
/// block j of the warp's rows of B.
template <class T, class QueryProducts>
__device__ __forceinline__ void solve_attention(const Tile& system, const float* beta,
                                                QueryProducts query_products, Tile& attention) {
  const int warp = prepare_warp();
  substitute<1>(
      system, warp, [&](int /*strip*/, int column) { return query_products(column); },
      [&](int /*strip*/, int column, const Block& x) {
        const Block strength = tile::column_factors(beta + column * kBlockSize);
        tile::store(attention, warp, column,
                    column > warp ? Fragment{} : tile::pack<T>(x * strength));
      });
}

/// The blocks of channels that each warp has of Z.
constexpr int kUpdateStrips = kKeyDim / kBlockSize / kBlocks;

/// The warp's rows of Z. `key_scale(c, j)` turns tokens block j of channels block c of the keys
/// into K'.
template <class T, class Key, class KeyScale>
__device__ __forceinline__ void solve_update(const Tile& system, const float* beta,
                                             const HeadTiles& keys, KeyScale key_scale,
                                             HeadTiles& update) {
  const int channels = prepare_warp() * kUpdateStrips;
  const int key_tile = channels / kBlocks;
  const int first = channels % kBlocks;
  substitute<kUpdateStrips>(
      system, kBlocks - 1,
      [&](int strip, int column) {
        const Fragment own = tile::load_transposed(keys[key_tile], column, first + strip);
        return tile::unpack<Key>(own) * key_scale(channels + strip, column);
      },
      [&](int strip, int column, const Block& x) {
        const Block strength = tile::column_factors(beta + column * kBlockSize);
        tile::store(update[key_tile], first + strip, column, tile::pack<T>(x * strength));
      });
}

template <class T, class QueryProducts, class KeyScale>
__device__ __forceinline__ void write_write_factors(PrepareTiles& tiles, const float* beta,
                                                    QueryProducts query_products,
                                                    KeyScale key_scale, WriteFactors& factors) {
  const int warp = prepare_warp();
  solve_attention<T>(tiles.system(), beta, query_products, tiles.attention());
  copy_rows<kBlockSize>(factors.attention, tiles.attention(), warp * kBlockSize);
  solve_update<T, __half>(tiles.system(), beta, tiles.keys, key_scale, tiles.queries);
  const int channels = warp * kUpdateStrips;
  copy_rows<kUpdateStrips * kBlockSize>(factors.update[channels / kBlocks],
                                        tiles.queries[channels / kBlocks],
                                        channels % kBlocks * kBlockSize);
}

}  // namespace attnkit::cuda::chunked
