// Which cases `attnkit bench` runs, and the work behind their floors.
#include "cli/bench/cases.hpp"
#include "cli/bench/cliffs.hpp"
#include "support/errors.hpp"

namespace attnkit::test {
namespace {

using testing::ElementsAre;

std::vector<std::string> names(std::string_view filter, DeviceKind device) {
  std::vector<std::string> result;
  for (const cli::BenchCase& c : cli::select_cases(filter, device)) result.push_back(c.name);
  return result;
}

cli::Work work_of(std::string_view name) {
  return cli::compulsory_work(cli::select_cases(name, DeviceKind::kCuda).at(0), 0);
}

double mebibytes(std::string_view name) { return work_of(name).bytes / 0x1p20; }

TEST(BenchCases, FilterTakesAlternatives) {
  EXPECT_THAT(names("inkling-global,kda-core-ragged,gdn-core-ragged", DeviceKind::kCuda),
              ElementsAre("gdn-core-ragged", "kda-core-ragged", "inkling-global-8k"));
  EXPECT_THAT(names("gdn-decode-b32$", DeviceKind::kCuda), ElementsAre("gdn-decode-b32"));
  EXPECT_THAT([] { names("gdn,lstm", DeviceKind::kCuda); }, fails_with("contains 'lstm'"));
}

TEST(BenchCases, TheCpuRunsLargeCasesOnlyOnRequest) {
  EXPECT_THAT(names("", DeviceKind::kCpu), testing::Not(testing::Contains("gdn-core-8k")));
  EXPECT_THAT(names("gdn-layer,kda-core-ragged", DeviceKind::kCpu),
              ElementsAre("gdn-layer-512", "gdn-layer-decode-b1", "kda-core-ragged"));
}

TEST(BenchCases, TheDeltaRulesCompulsoryBytes) {
  // Rows of q, k, v and the output; the gates; the state read and written.
  EXPECT_EQ(mebibytes("gdn-core-8k"), (32 + 32 + 64 + 64) + 1 + 4);
  EXPECT_EQ(mebibytes("kda-core-8k"), 4 * 64 + 64.5 + 4);
  // One state read and four written.
  EXPECT_NEAR(mebibytes("kda-verify-b256x4-inplace"), 4 * 8 + 8 + 5 * 512, 0.1);
}

TEST(BenchCases, AttentionCountsOnlyTheKeysThatATokenSees) {
  constexpr double kFlopsPerPair = 64 * 4 * 128;
  EXPECT_EQ(work_of("inkling-global-8k").flops, kFlopsPerPair * 8192 * 8193 / 2);
  EXPECT_EQ(work_of("inkling-local-8k").flops, kFlopsPerPair * (8192 * 512 - 512 * 511 / 2.0));
  EXPECT_NEAR(mebibytes("inkling-decode-b1-128k"), 512, 0.1);
  EXPECT_NEAR(mebibytes("inkling-fp8-decode-b32-8k"), 512 + 1, 0.1);
  EXPECT_NEAR(mebibytes("inkling-local-decode-b32"), 128 + 1, 0.1);
}

TEST(BenchCases, SparseMlaCountsScoredPairsAndListedKeys) {
  const cli::Work scoring = work_of("select-prefill-32k");
  EXPECT_EQ(scoring.flops, 2.0 * 64 * 128 * 4096 * (28673 + 32768) / 2);
  EXPECT_TRUE(scoring.in_fp8);
  // Keys; queries with their weights, and lists.
  EXPECT_NEAR(mebibytes("select-decode-b128-32k"), 528 + 2, 0.1);
  EXPECT_EQ(work_of("mla-prefill-h64").flops, 2.0 * 64 * (576 + 512) * 2048 * 4096);
  // Keys, which a prefill's lists share; queries and outputs; lists.
  EXPECT_EQ(mebibytes("mla-decode-b128-h16"), 164 + 4.25 + 1);
  EXPECT_EQ(mebibytes("mla-prefill-h16"), 36 + 136 + 32);
}

// Each cliff's kind and sizes, for times at sizes 1, 2, 4 and so on, whose floors are ten times
// that.
std::vector<std::tuple<cli::Cliff::Kind, int, int>> cliffs_of(const std::vector<double>& times) {
  std::vector<cli::SweepPoint> points;
  for (const double time : times) {
    const int size = 1 << points.size();
    points.push_back({size, time, 10.0 * size});
  }
  std::vector<std::tuple<cli::Cliff::Kind, int, int>> found;
  for (const cli::Cliff& cliff : cli::find_cliffs(points)) {
    found.emplace_back(cliff.kind, cliff.first.size, cliff.second.size);
  }
  return found;
}

TEST(BenchSweep, FindsEachKindOfCliff) {
  using enum cli::Cliff::Kind;
  EXPECT_THAT(cliffs_of({30, 31, 50, 100, 200}), ElementsAre());
  EXPECT_THAT(cliffs_of({20, 40, 120, 240}), ElementsAre(std::tuple(kJump, 2, 4)));
  EXPECT_THAT(cliffs_of({50, 70, 50, 90}), ElementsAre(std::tuple(kInversion, 2, 4)));
  EXPECT_THAT(cliffs_of({70, 150, 240, 250}), ElementsAre(std::tuple(kFar, 2, 4)));
}

}  // namespace
}  // namespace attnkit::test
