// Turns a chunk's token-to-token products into its write factors. With A and B the decayed products
// of keys and of queries with earlier keys, and K' the keys decayed to the chunk's end:
//
//   [P; Z] = [B; K'^T] (I + diag(beta) A)^-1 diag(beta)
//
// Only the 16x16 diagonal blocks are inverted, in fp32. The rest is block substitution, in which
// rows never meet, so each warp solves its own. Every operand is bounded, so fp16 holds it.
#pragma once

#include "cuda/chunked/prepare_inputs.cuh"

namespace attnkit::cuda::chunked {

/// Zeroes what lies above the diagonal.
__device__ __forceinline__ Block lower_triangle(Block x) {
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    const int distance = tile::pair_row(pair) - tile::pair_column(pair);
    x.pairs[pair] = {distance >= 0 ? x.pairs[pair].x : 0, distance >= 1 ? x.pairs[pair].y : 0};
  }
  return x;
}

/// Puts (I - n)^-1 in the warp's diagonal block of the system, by forward substitution with one
/// column per lane. Only the strictly lower triangle of `n` is read.
__device__ __forceinline__ void invert_diagonal_block(PrepareTiles& tiles, const Block& n) {
  constexpr int kStride = 24;  // keeps the stores below free of bank conflicts
  const int warp = tile::warp_id();
  auto* scratch = reinterpret_cast<float*>(&tiles.attention().piece(warp * kBlockSize, 0));
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    *reinterpret_cast<float2*>(scratch + tile::pair_row(pair) * kStride + tile::pair_column(pair)) =
        n.pairs[pair];
  }
  __syncwarp();
  const int column = tile::lane_id() % kBlockSize;
  float x[kBlockSize];
#pragma unroll
  for (int row = 0; row < kBlockSize; ++row) {
    x[row] = row == column ? 1 : 0;
#pragma unroll
    for (int first = 0; first < row; first += 4) {
      const float4 four = *reinterpret_cast<const float4*>(scratch + row * kStride + first);
      const float entries[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i < row) x[row] = fmaf(entries[i], x[first + i], x[row]);
      }
    }
  }
  const int half = tile::lane_id() / kBlockSize;
#pragma unroll
  for (int row = 0; row < kBlockSize / 2; ++row) {
    uint4& piece = tiles.system().piece(warp * kBlockSize + row + half * (kBlockSize / 2),
                                        2 * warp + column / kPieceSize);
    reinterpret_cast<__half*>(&piece)[column % kPieceSize] =
        __float2half(half != 0 ? x[row + kBlockSize / 2] : x[row]);
  }
}

/// Stores the warp's rows of the system: -diag(beta) A left of the diagonal, and the inverse on it.
/// `key_products(j)` is block j of the warp's rows of A.
template <class KeyProducts>
__device__ __forceinline__ void build_system(PrepareTiles& tiles, const float* beta,
                                             KeyProducts key_products) {
  const int warp = tile::warp_id();
  const Block strength = tile::row_factors(beta + warp * kBlockSize);
  Block diagonal = {};
#pragma unroll
  for (int column = 0; column < kBlocks; ++column) {
    if (column > warp) break;
    diagonal =
        tile::elementwise([](float a, float b) { return -a * b; }, key_products(column), strength);
    if (column < warp) tile::store(tiles.system(), warp, column, tile::pack<__half>(diagonal));
  }
  invert_diagonal_block(tiles, diagonal);
}

/// Solves `kStrips` strips from the right. `right_side(strip, j)` gives a block, and is zero past
/// block `last`; `emit(strip, j, block)` takes the result.
template <int kStrips, class RightSide, class Emit>
__device__ __forceinline__ void substitute(const Tile& system, const float* beta, int last,
                                           RightSide right_side, Emit emit) {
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
      const Fragment coupling = tile::load_transposed(system, row, column);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        tile::multiply_add<__half>(sums[strip], solved[strip][row], coupling);
      }
    }
    const Fragment inverse = tile::load_transposed(system, column, column);
    const Block strength = tile::column_factors(beta + column * kBlockSize);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      Block result = {};
      tile::multiply_add<__half>(result, tile::pack<__half>(sums[strip]), inverse);
      solved[strip][column] = tile::pack<__half>(result);
      emit(strip, column, result * strength);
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

/// Needs the whole system in place. `query_products(j)` is block j of the warp's rows of B, and
/// `key_decay(c, j)` is what decays tokens block j of channels block c to the chunk's end.
template <class T, class QueryProducts, class KeyDecay>
__device__ __forceinline__ void write_write_factors(PrepareTiles& tiles, const float* beta,
                                                    QueryProducts query_products,
                                                    KeyDecay key_decay, WriteFactors& factors) {
  const int warp = tile::warp_id();
  substitute<1>(
      tiles.system(), beta, warp, [&](int /*strip*/, int column) { return query_products(column); },
      [&](int /*strip*/, int column, const Block& x) {
        tile::store(tiles.attention(), warp, column, tile::pack<T>(x));
      });
  copy_rows<kBlockSize>(factors.attention, tiles.attention(), warp * kBlockSize);

  constexpr int kStrips = kKeyDim / kBlockSize / kBlocks;
  const int key_tile = warp * kStrips / kBlocks;
  const int first = warp * kStrips % kBlocks;
  substitute<kStrips>(
      tiles.system(), beta, kBlocks - 1,
      [&](int strip, int column) {
        const Fragment keys = tile::load_transposed(tiles.keys[key_tile], column, first + strip);
        return tile::unpack<__half>(keys) * key_decay(warp * kStrips + strip, column);
      },
      [&](int strip, int column, const Block& x) {
        tile::store(tiles.queries[key_tile], first + strip, column, tile::pack<T>(x));
      });
  copy_rows<kStrips * kBlockSize>(factors.update[key_tile], tiles.queries[key_tile],
                                  first * kBlockSize);
}

}  // namespace attnkit::cuda::chunked
