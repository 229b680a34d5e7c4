// Moves the fused kernel's rows. TMA takes whole chunks. A sequence's last few rows go through the
// threads, because those after them belong to another.
#pragma once

#include <cuda.h>

#include "cuda/chunked/fused_factors.cuh"

namespace attnkit::cuda::chunked {

struct HeadPlace {
  int member;
  int group;

  HeadPlace() = default;
  __device__ HeadPlace(const Rows& rows, int head)
      : member(head % rows.heads_per_group), group(head / rows.heads_per_group) {}
};

/// One head of q, k, v or the output.
class MappedRows {
 public:
  __device__ MappedRows(const Rows& rows, const CUtensorMap& map, HeadPlace head, int dim)
      : rows_(rows), map_(map), head_(head), dim_(dim) {}

  // For one thread.

  /// The thread must yet arrive at `loaded`.
  __device__ __forceinline__ void load_whole(int first_row, HeadTiles& tiles,
                                             ptx::Barrier& loaded) const {
    loaded.expect(sizeof(tiles));
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i)
      ptx::copy_box(&tiles[i], &map_, corner(i, first_row), loaded);
  }

  __device__ __forceinline__ void store_whole(int first_row, const HeadTiles& tiles) const {
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i) ptx::store_box(&map_, corner(i, first_row), &tiles[i]);
  }

  // For a warpgroup.

  /// Starts the copies, with zeros past the end.
  __device__ __forceinline__ void load_part(const Chunk& chunk, HeadTiles& tiles) const {
    for_each_piece(chunk, tiles, [](uint4& piece, const Fused* at, bool present) {
      ptx::copy_async(&piece, at, present);
    });
  }

  __device__ __forceinline__ void store_part(const Chunk& chunk, HeadTiles& tiles) const {
    for_each_piece(chunk, tiles, [](const uint4& piece, Fused* at, bool present) {
      ptx::store_if(present, at, piece);
    });
  }

 private:
  __device__ int4 corner(int tile, int first_row) const {
    return {tile * kTileSize, first_row, head_.member, head_.group};
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_piece(const Chunk& chunk, HeadTiles& tiles,
                                                 const Visit& visit) const {
    const int piece = thread_piece();
    Fused* first = static_cast<Fused*>(rows_.data) + head_.group * rows_.group_stride +
                   head_.member * rows_.head_stride + piece * kPieceSize;
#pragma unroll 1
    for (int row = prepare_thread() / kHeadPieces; row < kChunk;
         row += kPrepareThreads / kHeadPieces) {
      visit(piece_of(tiles, row, piece), first + (chunk.begin + row) * rows_.token_stride,
            row < chunk.length && piece * kPieceSize < dim_);
    }
  }

  const Rows& rows_;
  const CUtensorMap& map_;
  HeadPlace head_;
  int dim_;
};

}  // namespace attnkit::cuda::chunked
