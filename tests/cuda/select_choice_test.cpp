// Which kernels score and select, and how they divide the work. None of this needs a GPU.
#include <gmock/gmock.h>

#include <climits>
#include <string>
#include <vector>

#include "cuda/select/choice.hpp"

namespace attnkit::cuda::selection {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;

constexpr Gpu kH100{90, 132, std::size_t{227} << 10};
constexpr Gpu kA100{80, 108, std::size_t{163} << 10};
constexpr Gpu kA10{86, 72, std::size_t{99} << 10};
constexpr int kK = 2048;

Indexer indexer_of(int heads, int dim = 128, DType dtype = DType::kF8E4M3, int page_size = 64) {
  const bool quantised = dtype == DType::kF8E4M3;
  const int key_bytes = dim * static_cast<int>(size_of(dtype));
  return {.queries = {heads, dim, Rows::contiguous(nullptr, dtype, heads, dim)},
          .cache = {nullptr, std::int64_t{page_size} * (key_bytes + (quantised ? 4 : 0)), key_bytes,
                    page_size, dim, quantised ? DType::kU8 : dtype}};
}

// Each kernel's name, followed by its reason if it declined.
std::vector<std::string> verdicts(const Indexer& indexer, const Gpu& gpu = kH100) {
  KernelLog log;
  choose_scorer(gpu, indexer, log);
  std::vector<std::string> lines;
  for (const auto& [kernel, reason] : log.choices()) {
    lines.push_back(reason == nullptr ? kernel : concat(kernel, ": ", reason));
  }
  return lines;
}

TEST(SelectChoice, TheReleasedSizesUseTensorCores) {
  Gpu portable = kH100;
  portable.portable = true;
  for (const Indexer& indexer : {indexer_of(64), indexer_of(32)}) {
    EXPECT_THAT(verdicts(indexer), ElementsAre("cuda_index_scores_hopper"));
    EXPECT_THAT(verdicts(indexer, kA100), ElementsAre("cuda_index_scores_portable"));
    EXPECT_THAT(verdicts(indexer, portable), ElementsAre("cuda_index_scores_portable"));
  }
}

TEST(SelectChoice, AScorerSaysWhyItDeclines) {
  const auto portable_because = [](const char* reason) {
    return ElementsAre(HasSubstr(reason), "cuda_index_scores_portable");
  };
  const auto general_because = [](const char* reason) {
    return ElementsAre(HasSubstr("hopper: "), HasSubstr(reason), "cuda_index_scores_general");
  };
  EXPECT_THAT(verdicts(indexer_of(65)), portable_because("64 heads"));
  EXPECT_THAT(verdicts(indexer_of(64, 64)), portable_because("not 128"));
  EXPECT_THAT(verdicts(indexer_of(64, 128, DType::kBF16)), portable_because("not quantised"));
  EXPECT_THAT(verdicts(indexer_of(64, 128, DType::kF32)), general_because("fp32"));
  EXPECT_THAT(verdicts(indexer_of(64, 24)), general_because("multiple of 16"));
  Indexer unaligned = indexer_of(64);
  unaligned.queries.q.token_stride += 4;
  EXPECT_THAT(verdicts(unaligned), general_because("16-byte"));
}

TEST(SelectChoice, ThePageSizeDecidesHowKeysAreFetched) {
  const auto access = [](int page_size) {
    const ScorePlan plan =
        plan_scores(Scorer::kHopper, indexer_of(64, 128, DType::kF8E4M3, page_size));
    return std::pair(plan.aligned_keys, plan.whole_runs);
  };
  EXPECT_THAT(access(64), FieldsAre(true, true));
  EXPECT_THAT(access(16), FieldsAre(true, false));
  EXPECT_THAT(access(13), FieldsAre(false, false));
}

TEST(SelectChoice, DividerIsExact) {
  for (const int divisor : {1, 2, 3, 7, 13, 64, 641, 65537, (1 << 30) - 1, 1 << 30}) {
    const int last = INT_MAX / divisor * divisor;
    for (const int value : {0, divisor - 1, divisor, last - 1, last, INT_MAX}) {
      EXPECT_EQ(Divider(divisor).divide(value), value / divisor) << value << " / " << divisor;
    }
  }
}

TEST(SelectChoice, OnlyFewLongRowsOnHopperShareACluster) {
  EXPECT_EQ(choose_top_k(kH100, 1, 1 << 17, kK).row_blocks, kMaxRowBlocks);
  EXPECT_EQ(choose_top_k(kH100, 32, 1 << 17, kK).row_blocks, 2);
  EXPECT_EQ(choose_top_k(kH100, 1, 1 << 13, kK).row_blocks, 1);
  EXPECT_EQ(choose_top_k(kA100, 1, 1 << 17, kK).row_blocks, 1);
  EXPECT_THAT(choose_top_k(kH100, 132, 1 << 17, kK), FieldsAre(true, 1, testing::Ge(3 * kK)));
  EXPECT_THAT(choose_top_k(kH100, 512, 1 << 17, kK), FieldsAre(false, 1, testing::Ge(3 * kK)));
}

TEST(SelectChoice, CandidatesFitInSharedMemoryForAnyK) {
  for (const Gpu& gpu : {kH100, kA100, kA10}) {
    for (const int k : {1, kK, 5001, kMaxTopK}) {
      const int capacity = choose_top_k(gpu, 1, 1 << 21, k).capacity;
      EXPECT_LE(kTopKFixedBytes + 8 * capacity, gpu.shared_bytes_per_block);
      EXPECT_EQ(capacity % 32, 0) << "each lane has a list";
    }
  }
}

TEST(SelectChoice, SlabsFollowTheWorkspace) {
  constexpr std::size_t kRowBytes = 10'016 * sizeof(float);
  PagedSequences sequences{.count = 1, .rows = 1000, .live_rows = 1000, .capacity = 10'000};
  const auto rows_in = [&](std::size_t bytes) { return choose_slab(sequences, kK, bytes).rows; };
  EXPECT_THAT(choose_slab(sequences, kK, 0), FieldsAre(kHopperProducts, 10'016));
  EXPECT_EQ(rows_in(1000 * kRowBytes), 1000);
  EXPECT_EQ(rows_in(1000 * kRowBytes - 1), 500);
  EXPECT_EQ(rows_in(300 * kRowBytes), 250);
  sequences.live_rows = 3;
  EXPECT_EQ(rows_in(0), 3);
  sequences.capacity = kK;
  EXPECT_EQ(rows_in(SIZE_MAX), 0);
}

// For each row of a sequence, how far its keys are scored when blocks take `share` each.
std::vector<int> keys_scored(const ScorePlan& plan, const PagedSequence& sequence, int share) {
  const SequenceWork work(plan, sequence);
  std::vector<int> scored(sequence.length);
  for (std::int64_t point = 0; point < work.cost();) {
    const Task task = work.task(0, point, share - point % share);
    point += task.cost;
    EXPECT_EQ(task.key_begin % SequenceWork::kKeyGrain, 0);
    EXPECT_EQ(task.position - task.row, sequence.past - sequence.begin);
    for (int i = 0; i < task.rows; ++i) {
      int& done = scored.at(task.row + i - sequence.begin);
      EXPECT_EQ(done, std::min(task.key_begin, task.position + i + 1)) << "a gap or an overlap";
      done = std::min(task.key_end, task.position + i + 1);
    }
  }
  return scored;
}

TEST(SelectChoice, AnyShareScoresEachVisibleKeyOnce) {
  for (const Scorer scorer : {Scorer::kHopper, Scorer::kPortable, Scorer::kGeneral}) {
    ScorePlan plan = plan_scores(scorer, indexer_of(64));
    plan.first_row = 12;
    plan.end_row = 90;
    plan.first_position = 1005;
    for (const int share : {997, 40'000, INT_MAX}) {
      for (const int past : {1000, 3000}) {
        std::vector<int> expected(100);
        for (int i = past == 1000 ? 5 : 2; i < 80; ++i) expected[i] = past + i + 1;
        EXPECT_EQ(keys_scored(plan, {10, 100, past}, share), expected) << share;
      }
      EXPECT_THAT(keys_scored(plan, {20, 4, 3000, true}, share), Each(0));
    }
  }
}

}  // namespace
}  // namespace attnkit::cuda::selection
