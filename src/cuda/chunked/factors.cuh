// What the prepare kernel leaves in the workspace for the scan. With S the state entering a chunk,
// as [value channels, key channels], and V the chunk's values:
//
//   R  = V^T - S K^T          what the entering state fails to predict
//   O^T = S Q^T + R P^T
//   S' = S diag(decay) + R Z^T
//
// The tiles are stored swizzled, so one bulk copy makes them operands.
#pragma once

#include "cuda/chunked/plan.hpp"
#include "cuda/tile/tile.cuh"

namespace attnkit::cuda::chunked {

using tile::Block;
using tile::Fragment;
using tile::kBlocks;
using tile::kBlockSize;
using tile::kPieceSize;
using tile::kRowPieces;
using tile::kTileSize;
using tile::Piece;
using tile::Strip;
using tile::Tile;

constexpr int kKeyTiles = kKeyDim / kTileSize;

/// With a channel decay, these include the decay from the chunk's start to each token.
struct ReadFactors {
  Tile keys[kKeyTiles];     // K: [tokens, key channels]
  Tile queries[kKeyTiles];  // Q: likewise
};

struct WriteFactors {
  Tile update[kKeyTiles];  // Z: [key channels, tokens]
  Tile attention;          // P: [tokens, tokens], lower triangular
  /// A channel decay: over the whole chunk, per channel. A head decay: from the chunk's start
  /// through each token, which the scan applies to S K^T and S Q^T.
  float decay[kKeyDim];
};

static_assert(kChunk == kTileSize && kSlab == kTileSize && sizeof(Tile) == kTileBytes);
static_assert(sizeof(ReadFactors) == kReadFactorBytes && sizeof(WriteFactors) == kWriteFactorBytes);

}  // namespace attnkit::cuda::chunked
