// How Hopper's prefill divides the keys of row tiles that would leave SMs idle. Only the device
// knows the lengths, so it chooses. Nothing here needs CUDA.
#pragma once

#include <climits>

#include "cuda/attention/plan.hpp"

namespace attnkit::cuda::attention {

/// The pieces leave their results where the decode's blocks left theirs.
constexpr int kMaxCutWaves = kDecodeBlocksPerSm;
/// Starting a piece, and storing and joining its result, take as long as this many tiles of keys.
constexpr int kPieceCost = 3;
/// With fewer, no cut makes up for that.
constexpr int kLeastCutTiles = 2 * kPieceCost;

/// `count` row tiles from `first` on are each cut into at most `pieces` ranges of keys.
struct Cuts {
  int first = INT_MAX;
  int count = 0;
  int pieces = 1;

  struct Place {
    int row_tile;
    int piece = -1;  // if the row tile is cut
  };

  /// What a ticket stands for. A piece's partial result is number `ticket - first`.
  ATTNKIT_HOST_DEVICE Place place(int ticket) const {
    if (__builtin_expect(ticket < first, 1)) return {ticket};
    const int cut = (ticket - first) / pieces;
    if (cut >= count) return {ticket - count * (pieces - 1)};
    return {first + cut, ticket - first - cut * pieces};
  }
};

/// What a block attends to in one go.
struct PrefillTask {
  RowTile rows;
  Range keys;        // its tiles count from the start of this range
  int partial = -1;  // which partial result it leaves, if its row tile is cut
};

/// How many pieces a cut row tile with these keys has, so that none is empty.
ATTNKIT_HOST_DEVICE int count_pieces(Range keys, const Cuts& cuts) {
  const int tiles = ceil_div(keys.size(), kHopperKeys);
  return tiles < cuts.pieces ? tiles : cuts.pieces;
}

ATTNKIT_HOST_DEVICE Range piece_of(Range keys, int piece, int pieces) {
  const int tiles = ceil_div(keys.size(), kHopperKeys);
  const auto start = [&](int at) { return keys.begin + tiles * at / pieces * kHopperKeys; };
  return {start(piece), piece + 1 == pieces ? keys.end : start(piece + 1)};
}

/// Cuts the last wave of `row_tiles`, each with `key_tiles`, so that the busiest block ends first.
ATTNKIT_HOST_DEVICE Cuts cut_last_wave(Range row_tiles, int key_tiles, int blocks) {
  constexpr int kJoinedPerTile = 16;  // joining so many pieces takes as long as one tile
  const int last = row_tiles.size() % blocks;
  int most = key_tiles / 2 < blocks ? key_tiles / 2 : blocks;
  while (most * most > kJoinedPerTile * key_tiles) most -= ceil_div(most, 8);
  Cuts best;
  int least = key_tiles;
  for (int waves = 1; last > 0 && most > 1 && waves <= kMaxCutWaves; ++waves) {
    const int pieces = waves * blocks / last < most ? waves * blocks / last : most;
    const int time = waves * (ceil_div(key_tiles, pieces) + kPieceCost);
    if (time >= least) continue;
    best = {row_tiles.end - last, last, pieces};
    least = time;
  }
  return best;
}

/// Only the sequences with the longest caches are worth cutting, and any that lie between them.
/// `batch.sum(f)` and `batch.max(f)` combine `f(index, sequence)`, which is not negative.
template <class Batch>
ATTNKIT_HOST_DEVICE Cuts choose_cuts(const Plan& plan, const Batch& batch) {
  const auto cached_tiles = [&](int /*index*/, const PagedSequence& sequence) {
    if (!plan.is_prefilled(sequence)) return 0;
    return (sequence.past - plan.keys(sequence).begin) / kHopperKeys;
  };
  const int longest = batch.max(cached_tiles);
  if (longest < kLeastCutTiles) return {};
  const auto if_long = [&](const PagedSequence& sequence, int value) {
    return 2 * cached_tiles(0, sequence) >= longest ? value : 0;
  };
  const auto row_tiles_before = [&](int end) {
    return batch.sum([&](int index, const PagedSequence& sequence) {
      return index < end ? plan.prefill_work(sequence) : 0;
    });
  };
  const int count = plan.call.sequences.count;
  const int first = count - batch.max([&](int index, const PagedSequence& sequence) {
    return if_long(sequence, count - index);
  });
  const int end = batch.max(
      [&](int index, const PagedSequence& sequence) { return if_long(sequence, index + 1); });
  return cut_last_wave({row_tiles_before(first), row_tiles_before(end)}, longest, plan.cut_blocks);
}

}  // namespace attnkit::cuda::attention
