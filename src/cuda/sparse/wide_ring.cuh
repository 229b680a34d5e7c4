// What the warpgroups of the wide kernel share: a ring of three stages. Through it pass each work's
// queries and then its tiles of keys, which have the same shape.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/sparse/plan.hpp"
#include "cuda/tile/tile.cuh"

namespace attnkit::cuda::sparse {

constexpr int kWarpgroupWarps = 4;
constexpr int kWarpgroup = 32 * kWarpgroupWarps;
constexpr int kSummers = 2;  // warpgroups; they come first in the block
constexpr int kSummerThreads = kSummers * kWarpgroup;
constexpr int kLatentPanels = kLatent / tile::kTileSize;
constexpr int kPanels = kLatentPanels + 1;
constexpr int kStages = 3;
static_assert(kWideHeads == tile::kTileSize && kListTile == tile::kTileSize);

/// Hardware barriers, after the one of __syncthreads.
constexpr int kSummerBarrier = 1;
constexpr int kScorerBarrier = 2;

struct Stage {
  tile::Tile panels[kPanels];

  /// Once the keys are scored, their weights take the place of their rotary values.
  __device__ __forceinline__ tile::Tile& weights() { return panels[kLatentPanels]; }
};

/// Comes with a stage of queries. Work past the last one ends the block.
struct Task {
  int work;
  int keys;
};

struct Ring {
  Stage stages[kStages];
  // The scorer's registers hold all the queries but these.
  tile::Tile rotary_queries;
  uint4 last_queries[kWideHeads / 8][2][8];  // the last 16 latent values, as 8x8 matrices
  /// For each head: with keys, the factor for the sums so far; with queries, the one that completes
  /// the previous work.
  float factors[kStages][kWideHeads];
  Task tasks[kStages];
  ptx::Barrier filled[kStages];
  ptx::Barrier scored[kStages];
};

struct Cursor {
  int stage = 0;
  int lap = 0;

  __device__ __forceinline__ int previous() const { return stage == 0 ? kStages - 1 : stage - 1; }
  __device__ __forceinline__ int next() const { return stage == kStages - 1 ? 0 : stage + 1; }
  __device__ __forceinline__ void advance() {
    if (++stage < kStages) return;
    stage = 0;
    ++lap;
  }
};

/// A thread widens 16 bytes of FP8 into the same piece of two neighbouring panels, so with such a
/// cache the latent values lie in another order. Pieces are counted along a row.
template <bool kFp8>
__device__ __forceinline__ constexpr int natural_piece(int staged) {
  return kFp8 ? staged / 16 * 16 + staged % 8 * 2 + staged % 16 / 8 : staged;
}

/// Piece 8 * panel + lane of a row, for `lane` below 8.
template <bool kFp8>
__device__ __forceinline__ uint4& latent_piece(tile::Tile* panels, int row, int panel,
                                               unsigned lane) {
  if constexpr (kFp8) return panels[panel / 2 * 2 + lane % 2].piece(row, panel % 2 * 4 + lane / 2);
  return panels[panel].piece(row, lane);
}

}  // namespace attnkit::cuda::sparse
