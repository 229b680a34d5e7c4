// Which row tiles Hopper's prefill cuts, and how. None of this needs a GPU.
#include <gmock/gmock.h>

#include <algorithm>
#include <cstdint>
#include <tuple>
#include <utility>
#include <vector>

#include "cuda/attention/cuts.hpp"

namespace attnkit::cuda::attention {
namespace {

constexpr int kBlocks = 132;

struct HostBatch {
  std::vector<PagedSequence> sequences;

  template <class Value>
  std::int64_t sum(const Value& value) const {
    std::int64_t total = 0;
    for (const PagedSequence& sequence : sequences) total += value(sequence);
    return total;
  }

  template <class Value>
  int max(const Value& value) const {
    int most = 0;
    for (const PagedSequence& sequence : sequences) most = std::max(most, value(sequence));
    return most;
  }
};

// For sequences of {new tokens, cached tokens} in a global layer of Inkling, where 16 tokens make
// eight row tiles.
std::tuple<int, int, int> cuts_of(const std::vector<std::pair<int, int>>& lengths,
                                  int window = PagedAttentionCall::kNoWindow) {
  HostBatch batch;
  for (const auto& [length, past] : lengths) batch.sequences.push_back({0, length, past});
  Plan plan{.call = {.kv_heads = 8}, .group = 8, .decode_length = 8, .cut_blocks = kBlocks};
  plan.call.window = window;
  const Cuts cuts = choose_cuts(plan, batch);
  return {cuts.first, cuts.count, cuts.pieces};
}

constexpr std::tuple kWhole(0, 0, 1);

TEST(AttentionCuts, FillTheLastWave) {
  EXPECT_EQ(cuts_of({{16, 8192}}), std::tuple(0, 8, 16));
  EXPECT_EQ(cuts_of({{384, 8192}}), std::tuple(132, 60, 2));
  EXPECT_EQ(cuts_of({{256, 8192}}), kWhole);
  EXPECT_EQ(cuts_of({}), kWhole);
}

TEST(AttentionCuts, NeedEnoughCachedKeysInSight) {
  EXPECT_EQ(cuts_of({{16, 768}}), std::tuple(0, 8, 3));
  EXPECT_EQ(cuts_of({{16, 767}}), kWhole);
  EXPECT_EQ(cuts_of({{16, 8192}}, 512), kWhole);
  EXPECT_EQ(cuts_of({{1, 32000}, {192, 600}}), kWhole);
}

TEST(AttentionCuts, FollowTheLongCachesWhereverTheyLie) {
  EXPECT_EQ(cuts_of({{16, 100000}, {256, 0}}), std::tuple(0, 8, 16));
  EXPECT_EQ(cuts_of({{256, 0}, {1, 5}, {16, 100000}, {99, 900}}), std::tuple(0, 8, 16));
  EXPECT_EQ(cuts_of({{16, 100000}, {224, 0}, {16, 100000}}), std::tuple(0, 16, 8));
}

TEST(AttentionCuts, TakeEveryRowTileThatExceedsABlocksShare) {
  EXPECT_EQ(cuts_of({{16, 100000}, {16, 49000}}), std::tuple(0, 16, 16));
  EXPECT_EQ(cuts_of({{16, 100000}, {16, 5000}}), std::tuple(0, 8, 16));
  EXPECT_EQ(cuts_of({{16, 100000}, {160, 16000}}), std::tuple(0, 88, 4));
}

TEST(AttentionCuts, TicketsNameEveryPieceOnceAndFitTheWorkspace) {
  for (const int key_tiles : {6, 64, 1 << 23}) {
    for (int end = 0; end < 500; ++end) {
      const Cuts cuts = cut_last_wave(end, key_tiles, key_tiles, kBlocks);
      ASSERT_LE(cuts.count * cuts.pieces, kMaxCutWaves * kBlocks);
      int ticket = 0;
      for (int tile = 0; tile < end + 3; ++tile) {
        const bool is_cut = tile >= end - cuts.count && tile < end;
        for (int piece = 0; piece < (is_cut ? cuts.pieces : 1); ++piece) {
          const Cuts::Place place = cuts.place(ticket++);
          ASSERT_EQ(std::pair(place.row_tile, place.piece), std::pair(tile, is_cut ? piece : -1));
        }
      }
    }
  }
}

TEST(AttentionCuts, PiecesAreWholeTilesThatCoverTheKeysOnce) {
  for (const Range keys : {Range{0, 16}, {0, 256}, {32, 1016}, {4000, 9017}}) {
    const int pieces = count_pieces(keys, {.pieces = 7});
    int next = keys.begin;
    for (int piece = 0; piece < pieces; ++piece) {
      const Range part = piece_of(keys, piece, pieces);
      EXPECT_EQ(part.begin, std::exchange(next, part.end));
      EXPECT_GT(part.size(), 0);
      EXPECT_TRUE(piece + 1 == pieces || part.size() % kHopperKeys == 0);
    }
    EXPECT_EQ(next, keys.end);
  }
}

}  // namespace
}  // namespace attnkit::cuda::attention
