// How Hopper's prefill divides the keys of row tiles that would leave SMs idle. Only the device
// knows the lengths, so it chooses. Nothing here needs CUDA.
#pragma once

#include <climits>
#include <cstdint>

#include "cuda/attention/plan.hpp"

namespace attnkit::cuda::attention {

/// The pieces leave their results where the decode's blocks left theirs.
constexpr int kMaxCutWaves = kDecodeBlocksPerSm;
/// Starting a piece, and storing and joining its result, take as long as this many tiles of keys.
constexpr int kPieceCost = 3;
/// With fewer, no cut makes up for that.
constexpr int kLeastCutTiles = 2 * kPieceCost;

/// The tiles of cached keys that all of a sequence's row tiles see; 0 if it has no row tiles.
ATTNKIT_HOST_DEVICE int cached_tiles(const Plan& plan, const PagedSequence& sequence) {
  if (!plan.is_prefilled(sequence)) return 0;
  return (sequence.past - plan.keys(sequence).begin) / kHopperKeys;
}

/// The row tiles of the *long* sequences are numbered before the others. The last `count` of them,
/// from `first` on, are each cut into at most `pieces` ranges of keys.
struct Cuts {
  int first = 0;
  int count = 0;
  int pieces = 1;
  int long_tiles = INT_MAX;  // a sequence with so many cached tiles is long

  struct Place {
    int row_tile;
    int piece = -1;  // if the row tile is cut
  };

  /// What a ticket stands for. A piece's partial result is number `ticket - first`.
  ATTNKIT_HOST_DEVICE Place place(int ticket) const {
    if (__builtin_expect(count == 0 || ticket < first, 1)) return {ticket};
    const int cut = (ticket - first) / pieces;
    if (cut >= count) return {ticket - count * (pieces - 1)};
    return {first + cut, ticket - first - cut * pieces};
  }

  /// A sequence's row tiles if it is long, or with `of_long` false if it is not.
  ATTNKIT_HOST_DEVICE int work(const Plan& plan, const PagedSequence& sequence,
                               bool of_long) const {
    return (cached_tiles(plan, sequence) >= long_tiles) == of_long ? plan.prefill_work(sequence)
                                                                   : 0;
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

/// Cuts the last wave of `row_tiles` so that the busiest block ends first. `longest` and `mean`
/// count their tiles of keys.
ATTNKIT_HOST_DEVICE Cuts cut_last_wave(int row_tiles, int longest, int mean, int blocks) {
  constexpr int kJoinedPerTile = 16;  // joining so many pieces takes as long as one tile
  const int last = row_tiles % blocks;
  int most = longest / 2 < blocks ? longest / 2 : blocks;
  while (most * most > kJoinedPerTile * longest) most -= ceil_div(most, 8);
  Cuts best;
  int least = longest;
  for (int waves = 1; last > 0 && most > 1 && waves <= kMaxCutWaves; ++waves) {
    const int pieces = waves * blocks / last < most ? waves * blocks / last : most;
    const int in_turn = waves * (ceil_div(mean, pieces) + kPieceCost);
    const int slowest = ceil_div(longest, pieces) + kPieceCost;
    const int time = in_turn > slowest ? in_turn : slowest;
    if (time >= least) continue;
    best = {row_tiles - last, last, pieces};
    least = time;
  }
  return best;
}

/// `batch.sum(f)` and `batch.max(f)` combine `f(sequence)`, which is not negative.
template <class Batch>
ATTNKIT_HOST_DEVICE Cuts choose_cuts(const Plan& plan, const Batch& batch) {
  const int longest = batch.max([&](const PagedSequence& s) { return cached_tiles(plan, s); });
  if (longest < kLeastCutTiles) return {};
  const auto steps = [&](const Cuts& cuts) {
    return batch.sum([&](const PagedSequence& s) {
      return std::int64_t{cuts.work(plan, s, true)} * cached_tiles(plan, s);
    });
  };
  // A row tile is long if it alone exceeds a block's share of the work, or half the longest.
  const std::int64_t share = steps({.long_tiles = 0}) / plan.cut_blocks;
  const int bound = share < longest / 2 ? static_cast<int>(share) + 1 : longest / 2;
  const Cuts kinds{.long_tiles = bound > kLeastCutTiles ? bound : kLeastCutTiles};
  const std::int64_t row_tiles =
      batch.sum([&](const PagedSequence& s) { return kinds.work(plan, s, true); });
  Cuts cuts = cut_last_wave(static_cast<int>(row_tiles), longest,
                            static_cast<int>(steps(kinds) / row_tiles), plan.cut_blocks);
  if (cuts.count > 0) cuts.long_tiles = kinds.long_tiles;
  return cuts;
}

}  // namespace attnkit::cuda::attention
