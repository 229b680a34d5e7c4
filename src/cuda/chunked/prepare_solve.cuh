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
/// column per lane. Only the strictly lower triangle of `n` is read. It uses the warp's rows of
/// `spare`.
__device__ __forceinline__ void invert_diagonal_block(Tile& system, Tile& spare, const Block& n) {
  constexpr int kStride = 24;  // keeps the stores below free of bank conflicts
  const int warp = prepare_warp();
  auto* scratch = reinterpret_cast<float*>(&spare.piece(warp * kBlockSize, 0));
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
    uint4& piece = system.piece(warp * kBlockSize + row + half * (kBlockSize / 2),
                                2 * warp + column / kPieceSize);
    reinterpret_cast<__half*>(&piece)[column % kPieceSize] =
        __float2half(half != 0 ? x[row + kBlockSize / 2] : x[row]);
  }
}

/// Stores the warp's rows of the system: -diag(beta) A left of the diagonal, and the inverse on it.
/// `key_products(j)` is block j of the warp's rows of A.
template <class KeyProducts>
__device__ __forceinline__ void build_system(Tile& system, Tile& spare, const float* beta,
                                             KeyProducts key_products) {
  const int warp = prepare_warp();
  const Block strength = tile::row_factors(beta + warp * kBlockSize);
  Block diagonal = {};
#pragma unroll
  for (int column = 0; column < kBlocks; ++column) {
    if (column > warp) break;
    diagonal =
        tile::elementwise([](float a, float b) { return -a * b; }, key_products(column), strength);
    if (column < warp) tile::store(system, warp, column, tile::pack<__half>(diagonal));
  }
  invert_diagonal_block(system, spare, diagonal);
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

/// The warp's rows of P. Like all below, it needs the whole system in place. `query_products(j)` is
/// block j of the warp's rows of B.
template <class T, class QueryProducts>
__device__ __forceinline__ void solve_attention(const Tile& system, const float* beta,
                                                QueryProducts query_products, Tile& attention) {
  const int warp = prepare_warp();
  substitute<1>(
      system, beta, warp, [&](int /*strip*/, int column) { return query_products(column); },
      [&](int /*strip*/, int column, const Block& x) {
        tile::store(attention, warp, column, tile::pack<T>(x));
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
      system, beta, kBlocks - 1,
      [&](int strip, int column) {
        const Fragment own = tile::load_transposed(keys[key_tile], column, first + strip);
        return tile::unpack<Key>(own) * key_scale(channels + strip, column);
      },
      [&](int strip, int column, const Block& x) {
        tile::store(update[key_tile], first + strip, column, tile::pack<T>(x));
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
