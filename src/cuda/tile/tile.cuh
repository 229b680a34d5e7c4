// Matrices as the tensor cores want them: 64x64 tiles in memory, 16x16 blocks across a warp.
#pragma once

#include <cstdint>

#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/opaque.cuh"
#include "cuda/tile/packed.cuh"

namespace attnkit::cuda::tile {

constexpr int kTileSize = 64;
constexpr int kBlockSize = 16;
constexpr int kBlocks = kTileSize / kBlockSize;
constexpr int kRowPieces = kTileSize / kPieceSize;

/// 16-bit values in Hopper's 128-byte swizzle, which also spares ldmatrix all bank conflicts.
/// For wgmma it must start on a 1024-byte boundary.
struct Tile {
  uint4 pieces[kTileSize * kRowPieces];

  __host__ __device__ static constexpr int index(int row, int piece) {
    return row * kRowPieces + (piece ^ (row & (kRowPieces - 1)));
  }
  __device__ uint4& piece(int row, int piece) { return pieces[index(row, piece)]; }
  __device__ const uint4& piece(int row, int piece) const { return pieces[index(row, piece)]; }
};

/// A kernel that loops over a long body defines ATTNKIT_RECOMPUTE_ADDRESSES. Otherwise the compiler
/// hoists dozens of cheap addresses out of the loop, and then spills them.
__device__ __forceinline__ unsigned thread_id() {
#ifdef ATTNKIT_RECOMPUTE_ADDRESSES
  return ptx::opaque_thread_id();
#else
  return threadIdx.x;
#endif
}

__device__ __forceinline__ int lane_id() { return static_cast<int>(thread_id() % 32); }
/// The shuffle tells the compiler that branches on it do not diverge, so a whole warp must call it.
__device__ __forceinline__ int warp_id() {
  const int warp = __shfl_sync(kWholeWarp, static_cast<int>(threadIdx.x / 32), 0);
  __builtin_assume(warp >= 0 && warp < 32);
  return warp;
}

/// A lane holds four pairs of a 16x16 block, each a value and its right-hand neighbour.
__device__ __forceinline__ int pair_row(int pair) { return lane_id() / 4 + 8 * (pair % 2); }
__device__ __forceinline__ int pair_column(int pair) {
  return 2 * (lane_id() % 4) + 8 * (pair / 2);
}

/// An fp32 block: an accumulator.
struct Block {
  float2 pairs[4];
};

/// A 16-bit block: an operand.
struct Fragment {
  std::uint32_t pairs[4];
};

/// A warp's 16 rows of a 64-column matrix.
template <class BlockType>
struct Strip {
  BlockType blocks[kBlocks];
};

template <class T>
__device__ __forceinline__ Fragment pack(const Block& x) {
  return {{pack<T>(x.pairs[0]), pack<T>(x.pairs[1]), pack<T>(x.pairs[2]), pack<T>(x.pairs[3])}};
}

template <class T>
__device__ __forceinline__ Block unpack(const Fragment& x) {
  return {
      {unpack<T>(x.pairs[0]), unpack<T>(x.pairs[1]), unpack<T>(x.pairs[2]), unpack<T>(x.pairs[3])}};
}

template <class T>
__device__ __forceinline__ Strip<Fragment> pack(const Strip<Block>& x) {
  return {{pack<T>(x.blocks[0]), pack<T>(x.blocks[1]), pack<T>(x.blocks[2]), pack<T>(x.blocks[3])}};
}

/// Of 16 floats, those of the lane's two rows.
__device__ __forceinline__ float2 load_rows(const float* values) {
  return {values[pair_row(0)], values[pair_row(1)]};
}

/// A lane's two rows, as factors of a block.
__device__ __forceinline__ Block by_rows(float2 rows) {
  return {{{rows.x, rows.x}, {rows.y, rows.y}, {rows.x, rows.x}, {rows.y, rows.y}}};
}

/// The factors that a lane needs to scale a block's rows, or its columns, by 16 floats.
__device__ __forceinline__ Block row_factors(const float* factors) {
  return by_rows(load_rows(factors));
}

__device__ __forceinline__ Block column_factors(const float* factors) {
  const float2 left = *reinterpret_cast<const float2*>(factors + pair_column(0));
  const float2 right = *reinterpret_cast<const float2*>(factors + pair_column(2));
  return {{left, left, right, right}};
}

/// Applies `function` to the matching values of some blocks.
template <class Function, class... Blocks>
__device__ __forceinline__ Block elementwise(Function function, const Blocks&... blocks) {
  Block result;
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    result.pairs[pair] = {function(blocks.pairs[pair].x...), function(blocks.pairs[pair].y...)};
  }
  return result;
}

__device__ __forceinline__ Block operator*(const Block& x, const Block& y) {
  return elementwise([](float a, float b) { return a * b; }, x, y);
}

/// For each of the lane's two rows, the largest of its values and zero; or perhaps NaN, if one is.
/// Positive floats have the order of their bits, and Hopper compares three integers at a time.
template <int kCount>
__device__ __forceinline__ float2 positive_tops(const Block (&blocks)[kCount]) {
  int tops[4] = {};
#pragma unroll
  for (const Block& block : blocks) {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      tops[pair] = __vimax3_s32(tops[pair], __float_as_int(block.pairs[pair].x),
                                __float_as_int(block.pairs[pair].y));
    }
  }
  return {__int_as_float(max(tops[0], tops[2])), __int_as_float(max(tops[1], tops[3]))};
}

// The row that this lane names to ldmatrix or stmatrix.
__device__ __forceinline__ int piece_index(int row, int column) {
  return Tile::index(row * kBlockSize + lane_id() % 16, 2 * column + lane_id() / 16);
}

/// `row` and `column` count blocks, here and below.
__device__ __forceinline__ Fragment load(const Tile& tile, int row, int column) {
  Fragment x;
  ptx::ldmatrix(x.pairs, &tile.pieces[piece_index(row, column)]);
  return x;
}

// The row that this lane names when the block's four quarters move transposed.
__device__ __forceinline__ int transposed_piece_index(int row, int column) {
  const int lane = lane_id();
  return Tile::index(row * kBlockSize + lane % 8 + 8 * (lane / 16), 2 * column + (lane / 8) % 2);
}

/// The transpose of the tile's block.
__device__ __forceinline__ Fragment load_transposed(const Tile& tile, int row, int column) {
  Fragment x;
  ptx::ldmatrix_trans(x.pairs, &tile.pieces[transposed_piece_index(row, column)]);
  return x;
}

/// These two give the same in other registers. As `b` of `multiply_add`, they then need no moves.
__device__ __forceinline__ Fragment load_right(const Tile& tile, int row, int column) {
  std::uint32_t x[4];
  ptx::ldmatrix(x, &tile.pieces[transposed_piece_index(row, column)]);
  return {{x[0], x[2], x[1], x[3]}};
}

__device__ __forceinline__ Fragment load_right_transposed(const Tile& tile, int row, int column) {
  std::uint32_t x[4];
  ptx::ldmatrix_trans(x, &tile.pieces[piece_index(row, column)]);
  return {{x[0], x[2], x[1], x[3]}};
}

/// `store` for GPUs without stmatrix.
__device__ __forceinline__ void store_pairs(Tile& tile, int row, int column, const Fragment& x) {
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    uint4& piece = tile.piece(row * kBlockSize + pair_row(pair), 2 * column + pair / 2);
    reinterpret_cast<std::uint32_t*>(&piece)[lane_id() % 4] = x.pairs[pair];
  }
}

__device__ __forceinline__ void store(Tile& tile, int row, int column, const Fragment& x) {
#if __CUDA_ARCH__ >= 900
  ptx::stmatrix(&tile.pieces[piece_index(row, column)], x.pairs);
#else
  store_pairs(tile, row, column, x);
#endif
}

/// c += a * b^T.
template <class T>
__device__ __forceinline__ void multiply_add(Block& c, const Fragment& a, const Fragment& b) {
  ptx::mma_m16n8k16<T>(c.pairs[0], c.pairs[1], a.pairs, b.pairs[0], b.pairs[2]);
  ptx::mma_m16n8k16<T>(c.pairs[2], c.pairs[3], a.pairs, b.pairs[1], b.pairs[3]);
}

/// Strip-by-tile products for sm_80 and later. WarpgroupEngine has the same interface, but runs in
/// the background; here `fence`, `commit` and `wait` have nothing to do.
struct WarpEngine {
  /// c = a * b^T, plus c if `accumulate`.
  template <class T>
  __device__ __forceinline__ static void multiply(Strip<Block>& c, const Strip<Fragment>& a,
                                                  const Tile& b, bool accumulate) {
    if (!accumulate) c = {};
#pragma unroll
    for (int depth = 0; depth < kBlocks; ++depth) {
#pragma unroll
      for (int column = 0; column < kBlocks; ++column) {
        multiply_add<T>(c.blocks[column], a.blocks[depth], load_right(b, column, depth));
      }
    }
  }

  template <class... Strips>
  __device__ __forceinline__ static void fence(Strips&... /*operands*/) {}
  __device__ __forceinline__ static void commit() {}
  template <int kPending, class... Strips>
  __device__ __forceinline__ static void wait(Strips&... /*results*/) {}

  /// Makes the tile's block the transpose of `x`.
  __device__ __forceinline__ static void store_transposed(Tile& tile, int row, int column,
                                                          const Fragment& x) {
    store_pairs(tile, row, column,
                {{ptx::movmatrix_trans(x.pairs[0]), ptx::movmatrix_trans(x.pairs[2]),
                  ptx::movmatrix_trans(x.pairs[1]), ptx::movmatrix_trans(x.pairs[3])}});
  }
};

}  // namespace attnkit::cuda::tile
