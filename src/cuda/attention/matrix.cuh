// Rows of queries, keys or values in shared memory, and how they get there and back. Each row may
// lie anywhere in global memory: a lane names one, and its warp moves them together.
#pragma once

#include <cstdint>

#include "cuda/fp8.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/threads.cuh"
#include "cuda/tile/tile.cuh"

namespace attnkit::cuda::attention {

using tile::Block;
using tile::Fragment;
using tile::kBlockSize;

/// Panels of 64 columns, each a column of tiles.
template <int kRows, int kDim>
struct Matrix {
  static constexpr int kPanels = kDim / tile::kTileSize;
  static constexpr int kPieces = kDim / tile::kPieceSize;  // in a row

  tile::Tile tiles[kPanels][kRows / tile::kTileSize];

  __device__ __forceinline__ uint4& piece(int row, int piece) {
    auto* panel = reinterpret_cast<uint4*>(tiles[piece / tile::kRowPieces]);
    return panel[tile::Tile::index(row, piece % tile::kRowPieces)];
  }

  /// `row` and `column` count blocks, and the block lies in the first 64 rows.
  __device__ __forceinline__ Fragment load(int row, int column) const {
    return tile::load(tiles[column / tile::kBlocks][0], row, column % tile::kBlocks);
  }
  __device__ __forceinline__ Fragment load_transposed(int row, int column) const {
    return tile::load_transposed(tiles[column / tile::kBlocks][0], row, column % tile::kBlocks);
  }
};

/// Shares `kCount` rows of `kPieces` pieces among a warp: `visit(row, piece)`.
template <int kCount, int kPieces, class Visit>
__device__ __forceinline__ void for_own_pieces(Visit visit) {
  constexpr int kRowsAtOnce = kWarpLanes / kPieces;
  static_assert(kCount % kRowsAtOnce == 0);
#pragma unroll 8
  for (int row = 0; row < kCount; row += kRowsAtOnce) {
    visit(row + tile::lane_id() / kPieces, tile::lane_id() % kPieces);
  }
}

/// The same in two rounds, since the compiler cannot tell that the stores leave the loads alone.
template <int kCount, int kPieces, class Load, class Store>
__device__ __forceinline__ void load_then_store(const Load& load, const Store& store) {
  decltype(load(0, 0)) pieces[kCount * kPieces / kWarpLanes];
  for_own_pieces<kCount, kPieces>(
      [&, next = pieces](int row, int piece) mutable { *next++ = load(row, piece); });
  for_own_pieces<kCount, kPieces>(
      [&, next = pieces](int row, int piece) mutable { store(row, piece, *next++); });
}

template <class Pointer>
__device__ __forceinline__ Pointer* pointer_of_lane(Pointer* own, int lane) {
  return reinterpret_cast<Pointer*>(
      __shfl_sync(tile::kWholeWarp, reinterpret_cast<std::uintptr_t>(own), lane));
}

/// Starts copying `kCount` rows to `place(row, piece)`. Lane i names row i, or null for zeros.
template <int kCount, int kPieces, class Place>
__device__ __forceinline__ void gather_pieces(const void* own, const Place& place) {
  for_own_pieces<kCount, kPieces>([&](int row, int piece) {
    const uint4* from = pointer_of_lane(static_cast<const uint4*>(own), row);
    ptx::copy_async(place(row, piece), from + piece, from != nullptr);
  });
}

/// Starts copying `kCount` rows of 16-bit values. Lane i names row `first + i`, or null for zeros.
template <int kCount, int kRows, int kDim>
__device__ __forceinline__ void gather_rows(Matrix<kRows, kDim>& to, int first, const void* own) {
  gather_pieces<kCount, Matrix<kRows, kDim>::kPieces>(
      own, [&](int row, int piece) { return &to.piece(first + row, piece); });
}

// Sixteen FP8 values wait in one of the two pieces that they will fill. The choice spreads a row
// over all banks.
__device__ __forceinline__ int fp8_landing(int source_piece) {
  return 2 * source_piece + source_piece / 4;
}

/// The same for rows of FP8. Once a thread's copies have landed, it calls `widen_fp8_rows`.
template <int kCount, int kRows, int kDim>
__device__ __forceinline__ void gather_fp8_rows(Matrix<kRows, kDim>& to, int first,
                                                const void* own) {
  gather_pieces<kCount, Matrix<kRows, kDim>::kPieces / 2>(
      own, [&](int row, int piece) { return &to.piece(first + row, fp8_landing(piece)); });
}

/// In place. A thread touches only what it copied itself, so it needs no barrier before.
template <class T, int kCount, int kRows, int kDim>
__device__ __forceinline__ void widen_fp8_rows(Matrix<kRows, kDim>& rows, int first) {
  constexpr int kPieces = Matrix<kRows, kDim>::kPieces / 2;
  constexpr int kBatch = kCount < kBlockSize ? kCount : kBlockSize;
#pragma unroll 1
  for (int batch = first; batch < first + kCount; batch += kBatch) {
    load_then_store<kBatch, kPieces>(
        [&](int row, int piece) { return rows.piece(batch + row, fp8_landing(piece)); },
        [&](int row, int piece, uint4 raw) {
          const int landing = fp8_landing(piece);
          if (landing % 2 != 0) raw = {raw.z, raw.w, raw.x, raw.y};
          rows.piece(batch + row, landing) = widen_fp8<T>(raw.x, raw.y);
          rows.piece(batch + row, landing ^ 1) = widen_fp8<T>(raw.z, raw.w);
        });
  }
}

/// Writes a warp's 16 rows to global memory in whole lines, by way of the rows of `scratch` from
/// `first` on. Lane i names the destination of row i, or null for none.
template <class T, int kRows, int kDim>
__device__ __forceinline__ void scatter_rows(const Block (&blocks)[kDim / kBlockSize],
                                             Matrix<kRows, kDim>& scratch, int first, void* own) {
#pragma unroll
  for (int block = 0; block < kDim / kBlockSize; ++block) {
    tile::store(scratch.tiles[block / tile::kBlocks][first / tile::kTileSize],
                first % tile::kTileSize / kBlockSize, block % tile::kBlocks,
                tile::pack<T>(blocks[block]));
  }
  __syncwarp();
  struct Move {
    uint4 values;
    uint4* row;
  };
  load_then_store<kBlockSize, Matrix<kRows, kDim>::kPieces>(
      [&](int row, int piece) {
        return Move{scratch.piece(first + row, piece),
                    pointer_of_lane(static_cast<uint4*>(own), row)};
      },
      [&](int /*row*/, int piece, const Move& move) {
        ptx::store_if(move.row != nullptr, move.row + piece, move.values);
      });
}

}  // namespace attnkit::cuda::attention
