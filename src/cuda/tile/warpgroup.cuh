#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "cuda/tile/tile.cuh"

namespace attnkit::cuda::tile {

/// ptx::pin for every register of some Blocks or Fragments.
template <class BlockType, int kCount>
__device__ __forceinline__ void pin(BlockType (&blocks)[kCount]) {
  // Over indices, since with a loop over the range ptxas serialises attention's products.
#pragma unroll
  for (int block = 0; block < kCount; ++block) {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      if constexpr (std::is_same_v<BlockType, Block>) {
        ptx::pin(blocks[block].pairs[pair].x);
        ptx::pin(blocks[block].pairs[pair].y);
      } else {
        ptx::pin(blocks[block].pairs[pair]);
      }
    }
  }
}

/// WarpEngine on Hopper's wgmma. The four warps of a warpgroup call it together, on one tile.
struct WarpgroupEngine {
  /// Starts the product. Nothing may touch `c` or change `a` until a `wait` covers it.
  template <class T>
  __device__ __forceinline__ static void multiply(Strip<Block>& c, const Strip<Fragment>& a,
                                                  const Tile& b, bool accumulate) {
    const std::uint64_t descriptor = ptx::wgmma_descriptor(&b);
#pragma unroll
    for (int depth = 0; depth < kBlocks; ++depth) {
      ptx::wgmma_m64n64k16<T>(c.blocks[0].pairs, c.blocks[1].pairs, c.blocks[2].pairs,
                              c.blocks[3].pairs, a.blocks[depth].pairs,
                              descriptor + depth * (kBlockSize / kPieceSize),
                              accumulate || depth > 0);
    }
  }

  /// Starts c += a * b, which WarpEngine lacks.
  template <class T>
  __device__ __forceinline__ static void add_product_by_rows(Strip<Block>& c,
                                                             const Strip<Fragment>& a,
                                                             const Tile& b) {
    const std::uint64_t descriptor = ptx::wgmma_descriptor(&b, sizeof(Tile));
#pragma unroll
    for (int depth = 0; depth < kBlocks; ++depth) {
      ptx::wgmma_by_rows<T>(c.blocks, a.blocks[depth].pairs,
                            descriptor + depth * (kBlockSize * kRowPieces), true);
    }
  }

  /// Goes between ordinary writes to `operands` and the products that use them.
  template <class... Strips>
  __device__ __forceinline__ static void fence(Strips&... operands) {
    (pin(operands.blocks), ...);
    ptx::wgmma_fence();
  }

  /// Closes a group of products.
  __device__ __forceinline__ static void commit() { ptx::wgmma_commit(); }

  /// Waits for all but the latest `kPending` groups, which makes `results` readable.
  template <int kPending, class... Strips>
  __device__ __forceinline__ static void wait(Strips&... results) {
    ptx::wgmma_wait<kPending>();
    (pin(results.blocks), ...);
  }

  __device__ __forceinline__ static void store_transposed(Tile& tile, int row, int column,
                                                          const Fragment& x) {
    ptx::stmatrix_trans(&tile.pieces[transposed_piece_index(row, column)], x.pairs[0], x.pairs[1],
                        x.pairs[2], x.pairs[3]);
  }
};

}  // namespace attnkit::cuda::tile
