// Which attention kernels take a call, and how they divide it. None of this needs a GPU.
#include <gmock/gmock.h>

#include <climits>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "cuda/attention/choice.hpp"
#include "cuda/attention/kernels.hpp"

namespace attnkit::cuda::attention {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr Gpu kH100{.compute_capability = 90, .multiprocessors = 132};
constexpr Gpu kA100{.compute_capability = 80, .multiprocessors = 108};

Rows rows_of(int heads, int dim) { return Rows::contiguous(nullptr, DType::kBF16, heads, dim); }

PagedPool pool_of(int page_size) {
  return {nullptr, std::int64_t{page_size} * 2048, 256, 2048, DType::kBF16};
}

// A global layer of Inkling.
PagedAttentionCall attention_call(int sequences, int length, int page_size = 16) {
  return {
      .sequences = {.count = sequences, .rows = sequences * length, .max_length = length},
      .heads = 64,
      .kv_heads = 8,
      .dim = 128,
      .q = rows_of(64, 128),
      .output = rows_of(64, 128),
      .cache = {{.page_size = page_size, .pool_pages = 9}, pool_of(page_size), pool_of(page_size)},
      .scale = 1.0F / 128,
      .bias = {BiasPart::Kind::kCoefficients, 1024, 16, rows_of(64, 16)}};
}

PagedAttentionCall lone_call(int length, int context) {
  PagedAttentionCall call = attention_call(1, length);
  call.sequences.live_rows = length;
  call.sequences.max_context = context;
  return call;
}

class AttentionChoice : public testing::Test {
 protected:
  Route route(const PagedAttentionCall& call, const Gpu& gpu = kH100) {
    log_.clear();
    return choose_route(gpu, call, log_);
  }

  // Each kernel's name, followed by its reason if it declined.
  std::vector<std::string> verdicts() const {
    std::vector<std::string> lines;
    for (const auto& [kernel, reason] : log_.choices()) {
      lines.push_back(reason == nullptr ? kernel : concat(kernel, ": ", reason));
    }
    return lines;
  }

  KernelLog log_;
};

TEST_F(AttentionChoice, DecodeTakesEverySequenceIfAllAreSaidToBeShort) {
  const Route drafts = route(attention_call(32, 8));
  EXPECT_FALSE(drafts.prefill);
  EXPECT_EQ(drafts.decode_length, INT_MAX);
  EXPECT_THAT(verdicts(), ElementsAre("cuda_attention_decode"));
}

TEST(AttentionTeams, MergeOnlyFewRowsOfManyPieces) {
  const auto teams = [](int sequences, int kv_heads, int context, const Gpu& gpu = kH100) {
    Plan plan{.call = attention_call(sequences, 1),
              .group = 8,
              .decode_length = INT_MAX,
              .decode_blocks = kDecodeBlocksPerSm * gpu.multiprocessors};
    plan.call.kv_heads = kv_heads;
    plan.call.sequences.max_context = context;
    const Teams chosen = choose_teams(gpu, plan);
    return std::pair(chosen.tiles, chosen.rows);
  };
  const std::pair none(0, 0);
  EXPECT_EQ(teams(1, 1, 8192), std::pair(1, 8));
  EXPECT_EQ(teams(1, 8, 131072), std::pair(8, 8));
  EXPECT_EQ(teams(1, 8, 4100), none);
  EXPECT_EQ(teams(1, 1, 1024), none);
  EXPECT_EQ(teams(32, 8, 131072), none);
  EXPECT_EQ(teams(0, 8, 131072), none);
  Gpu invariant = kH100;
  invariant.batch_invariant = true;
  EXPECT_EQ(teams(1, 1, 8192, invariant), none);
  Plan beside_a_prefill{
      .call = attention_call(1, 1), .group = 8, .decode_length = 8, .decode_blocks = 396};
  beside_a_prefill.call.sequences.max_context = 131072;
  EXPECT_EQ(choose_teams(kH100, beside_a_prefill).tiles, 0);
}

TEST_F(AttentionChoice, ABatchThatMayBeMixedIsDividedByLength) {
  EXPECT_EQ(route(attention_call(2, 9)).decode_length, 8);
  EXPECT_THAT(verdicts(),
              ElementsAre("cuda_attention_decode", "cuda_attention_prefill_hopper_tma"));
  EXPECT_EQ(route(attention_call(1, 9)).decode_length, 0);
  EXPECT_THAT(verdicts(), ElementsAre("cuda_attention_prefill_hopper_tma"));
}

TEST_F(AttentionChoice, AFewTokensOfALoneSequenceAreAPrefill) {
  const auto prefills = [&](int length, int context, const Gpu& gpu = kH100) {
    return route(lone_call(length, context), gpu).prefill;
  };
  Gpu invariant = kH100;
  invariant.batch_invariant = true;
  EXPECT_TRUE(prefills(8, 8));
  EXPECT_FALSE(prefills(8, 8, invariant));
  EXPECT_FALSE(prefills(8, 1000, kA100));
  EXPECT_TRUE(prefills(2, 1000));
  EXPECT_FALSE(prefills(1, 1000));
  EXPECT_TRUE(prefills(5, 500));
  EXPECT_FALSE(prefills(4, 500));
  EXPECT_FALSE(prefills(1, 8));
}

TEST_F(AttentionChoice, AShortChunkOfALongContextHasItsKeysDivided) {
  const auto cuts = [&](const PagedAttentionCall& call, const Gpu& gpu = kH100) {
    return route(call, gpu).cuts;
  };
  EXPECT_TRUE(cuts(lone_call(32, 100000)));
  EXPECT_THAT(verdicts(),
              ElementsAre("cuda_attention_prefill_hopper_tma", "cuda_attention_prefill_join"));
  EXPECT_FALSE(cuts(lone_call(32, 500)));
  EXPECT_FALSE(cuts(lone_call(2000, 2000)));
  PagedAttentionCall local = lone_call(32, 100000);
  local.window = 512;
  EXPECT_FALSE(cuts(local));
  Gpu invariant = kH100;
  invariant.batch_invariant = true;
  EXPECT_FALSE(cuts(lone_call(32, 100000), invariant));

  EXPECT_FALSE(route(lone_call(24, 100000), kA100).prefill);
  EXPECT_TRUE(route(lone_call(256, 100000), kA100).prefill);
  EXPECT_TRUE(route(lone_call(24, 500), kA100).prefill);
  local = lone_call(24, 100000);
  local.window = 512;
  EXPECT_TRUE(route(local, kA100).prefill);
  EXPECT_FALSE(cuts(lone_call(256, 100000), kA100));
}

TEST_F(AttentionChoice, OtherGpusAndThePortableOptionUseMmaSync) {
  for (const Gpu& gpu :
       {kA100, Gpu{.compute_capability = 90, .portable = true}, Gpu{.compute_capability = 120}}) {
    route(attention_call(1, 500), gpu);
    EXPECT_THAT(verdicts(), ElementsAre("cuda_attention_prefill_portable"));
  }
}

TEST_F(AttentionChoice, TmaBoxesCrossNeitherAPageNorAShortTilesEnd) {
  for (const auto& [page_size, box_rows] :
       std::map<int, int>{{1, 0}, {7, 0}, {12, 0}, {8, 8}, {48, 16}, {128, 32}, {512, 32}}) {
    EXPECT_EQ(route(attention_call(1, 500, page_size)).box_rows, box_rows) << page_size;
  }
}

TEST_F(AttentionChoice, TmaServesASingleKvHead) {
  PagedAttentionCall call = attention_call(1, 500, 128);
  call.kv_heads = 1;
  call.cache.keys.head_stride = call.cache.values.head_stride = 0;
  EXPECT_EQ(route(call).box_rows, 32);
}

TEST_F(AttentionChoice, Fp8IsGatheredButStaysOnTensorCores) {
  PagedAttentionCall call = attention_call(1, 500);
  call.cache.keys.dtype = call.cache.values.dtype = DType::kF8E4M3;
  EXPECT_EQ(route(call).box_rows, 0);
  EXPECT_THAT(verdicts(), ElementsAre(HasSubstr("FP8"), "cuda_attention_prefill_hopper_gather"));
}

TEST_F(AttentionChoice, TheGeneralKernelTakesTheRestAndSaysWhy) {
  using Change = void (*)(PagedAttentionCall&);
  const std::vector<std::pair<const char*, Change>> cases = {
      {"fp32", [](PagedAttentionCall& call) { call.q.dtype = DType::kF32; }},
      {"head size", [](PagedAttentionCall& call) { call.dim = 96; }},
      {"16-byte", [](PagedAttentionCall& call) { call.output.token_stride += 4; }},
      {"16-byte", [](PagedAttentionCall& call) { call.bias.rows.group_stride += 1; }},
      {"pool", [](PagedAttentionCall& call) { call.cache.values.head_stride += 4; }},
      {"profiles", [](PagedAttentionCall& call) { call.bias.profiles = 24; }},
      {"scale", [](PagedAttentionCall& call) { call.scale = 1e-30F; }},
      {"2^30", [](PagedAttentionCall& call) { call.sequences.rows = 1 << 25; }}};
  for (const auto& [reason, change] : cases) {
    PagedAttentionCall call = attention_call(2, 500);
    change(call);
    const Route general = route(call);
    EXPECT_FALSE(general.decode || general.prefill);
    EXPECT_THAT(verdicts(), ElementsAre(HasSubstr(reason), "cuda_attention_general"));
  }
}

TEST_F(AttentionChoice, PrepareUsesVectorsUnlessSomethingForbidsThem) {
  InklingPrepareCall released{.heads = 64, .kv_heads = 8, .dim = 128, .width = 4};
  released.q = released.k = released.v = released.q_output = rows_of(64, 128);
  released.k_history = released.v_history = pool_of(4);
  released.cache.keys = released.cache.values = pool_of(16);
  EXPECT_EQ(choose_prepare(released, log_), Access::kVector);

  using Change = void (*)(InklingPrepareCall&);
  const std::vector<std::pair<const char*, Change>> cases = {
      {"wider", [](InklingPrepareCall& call) { call.width = 5; }},
      {"512 bytes", [](InklingPrepareCall& call) { call.dim = 264; }},
      {"16 bits", [](InklingPrepareCall& call) { call.q.dtype = DType::kF32; }},
      {"16-byte", [](InklingPrepareCall& call) { call.dim = 36; }},
      {"pool", [](InklingPrepareCall& call) { call.v_history.token_stride += 2; }}};
  for (const auto& [reason, change] : cases) {
    InklingPrepareCall call = released;
    change(call);
    log_.clear();
    EXPECT_EQ(choose_prepare(call, log_), Access::kScalar);
    EXPECT_THAT(verdicts(), ElementsAre(HasSubstr(reason), "cuda_inkling_prepare_general"));
  }
}

TEST(AttentionPlan, SpreadRowsFillTheTileWithEachWarpsPositionsEightApart) {
  for (const int group : {4, 8}) {
    std::set<int> rows;
    for (int slot = 0; slot < kPrefillRows; ++slot) {
      const int row = spread_row(slot, group);
      rows.insert(row);
      EXPECT_EQ(row / group % 8, slot / 16);
      if (slot % 16 >= 8) {
        EXPECT_EQ(row, spread_row(slot - 8, group) + 8 * group);
      }
    }
    EXPECT_EQ(rows.size(), kPrefillRows);
    EXPECT_EQ(*rows.rbegin(), kPrefillRows - 1);
  }
}

TEST(AttentionPlan, AReleasedWindowTakesFourTilesAndAShortOne) {
  Plan plan{.call = attention_call(1, 8192), .group = 4};
  plan.call.window = 512;
  for (int token = 512; token < 8192; token += kPrefillRows / plan.group) {
    const Range keys = plan.hopper_keys({.sequence = {0, 8192}, .first_row = token * plan.group});
    EXPECT_EQ(keys.size(), 4 * kHopperKeys + kHopperShortKeys);
    EXPECT_FALSE(is_short_tile(keys.begin + 3 * kHopperKeys, keys.end));
    EXPECT_TRUE(is_short_tile(keys.begin + 4 * kHopperKeys, keys.end));
  }
}

TEST(AttentionPlan, PrefillTilesHoldEachQueryOnceAndReachItsKeys) {
  // The last sequence's keys are too many for its heads to go side by side.
  const std::vector<std::int32_t> offsets = {0, 130, 131, 131, 176};
  const std::vector<std::int32_t> contexts = {140, 7, 3, 90000};
  Plan plan{.call = attention_call(4, 130), .group = 3, .decode_length = 1};
  plan.call.sequences = {offsets.data(), contexts.data(), 4, 176, 176, 130, 90000, 1 << 20};
  plan.call.window = 50000;

  std::map<std::pair<int, int>, int> visits;
  int tiles = 0;
  for (int index = 0; index < 4; ++index) {
    for (int work = 0; work < plan.prefill_work(plan.call.sequences.at(index)); ++work, ++tiles) {
      const RowTile tile = plan.prefill_tile(index, work);
      const Range keys = plan.prefill_keys(tile);
      ASSERT_EQ(plan.hopper_keys(tile).begin, keys.begin - keys.begin % kHopperAlignment);
      for (int row = 0; row < kPrefillRows; ++row) {
        const Query query = plan.query(tile, row);
        if (!query.real) continue;
        ++visits[{query.token, query.head}];
        ASSERT_EQ(query.head / plan.group, tile.kv_head);
        ASSERT_TRUE(keys.contains(query.position));
        ASSERT_TRUE(keys.contains(plan.call.first_key(query.position)));
      }
    }
  }
  EXPECT_EQ(visits.size(), (130 + 45) * 24);
  EXPECT_THAT(visits, testing::Each(testing::Pair(testing::_, 1)));
  EXPECT_LE(tiles, max_prefill_work(plan));
}

}  // namespace
}  // namespace attnkit::cuda::attention
