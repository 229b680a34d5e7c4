// Ranks that disagree or fail: each gets an error, and none waits for ever.
#include "parallel/ranks.hpp"
#include "support/errors.hpp"

namespace attnkit::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr DeltaSizes kSizes{37, 4, 8, 9, 5, 3};
constexpr SparseMlaSizes kSparse{37, 4, 11, 13, 7, 6, 5, 5, 12, 9};
constexpr Timeout kSoon = std::chrono::milliseconds(200);
const Target kCpu{"cpu"};

// One rank with a layer and a pool of one sequence.
struct Member {
  Member(const std::string& config, const Ranks& ranks, const LayerOptions& options = {DType::kF32},
         const PoolOptions& pool_options = {.tokens = 32})
      : layer(Layer::load(context, seeded_checkpoint(config), 0, options, ranks)),
        pool(context, layer, pool_options) {}

  void forward(std::int64_t length, std::int64_t width = kSizes.hidden) {
    run_on_device(
        context, DType::kF32, random_input(length, width), pool.workspace_bytes(context, length),
        [&](const Tensor& x, const Tensor& y) { pool.forward(context, Lengths{length}, x, y); });
  }

  Context context = rank_context(kCpu);
  Layer layer;
  SequencePool pool;
};

TEST(RankFailures, ACountThatDoesNotDivideTheHeadsFailsOnEveryRank) {
  const auto group = thread_communicators(3);
  for (const auto& [config, field] : {std::pair{gdn_config(kSizes), "linear_num_key_heads"},
                                      {kda_config(kSizes), "num_heads"},
                                      {inkling_config(kTunedLocal), "num_attention_heads"},
                                      {sparse_mla_config(kSparse), "num_attention_heads"}}) {
    const std::string& text = config;
    EXPECT_THAT(errors_of_threads(3, [&](int rank) { Member(text, {.tensor = group[rank]}); }),
                Each(HasSubstr(field)));
  }
}

TEST(RankFailures, SettingsThatDifferFailOnEveryRankAndLeaveTheGroupUsable) {
  const auto group = thread_communicators(2);
  const auto errors = [&](const std::function<void(const Ranks&, bool)>& make) {
    return errors_of_threads(2, [&](int rank) { make({.tensor = group[rank]}, rank == 1); });
  };
  const std::string gdn = gdn_config(kSizes);
  EXPECT_THAT(errors([&](const Ranks& ranks, bool odd) {
                Member(gdn, ranks, {odd ? DType::kBF16 : DType::kF32});
              }),
              Each(HasSubstr("rank 0 has dtype f32, but rank 1 has dtype bf16")));
  EXPECT_THAT(
      errors([&](const Ranks& ranks, bool odd) { Member(odd ? kda_config(kSizes) : gdn, ranks); }),
      Each(HasSubstr("rank 1 has kind kda")));
  EXPECT_THAT(errors([&](const Ranks& ranks, bool odd) {
                Member(gdn, ranks, {DType::kF32}, {.tokens = odd ? 8 : 9});
              }),
              Each(HasSubstr("rank 0 has tokens=9, but rank 1 has tokens=8")));
  EXPECT_THAT(errors([&](const Ranks& ranks, bool odd) {
                Member(gdn, ranks, {DType::kF32}, {.tokens = odd ? -1 : 9});
              }),
              ElementsAre(HasSubstr("rank 1 failed: "), HasSubstr("tokens")));
  EXPECT_THAT(errors([&](const Ranks& ranks, bool /*odd*/) { Member(gdn, ranks).forward(3); }),
              Each(""));
}

TEST(RankFailures, PiecesThatDifferOrDoNotAddUpAreRefused) {
  const auto group = thread_communicators(2);
  const auto errors = [&](const Pieces::Cuts& first, const Pieces::Cuts& second) {
    return errors_of_threads(2, [&](int rank) {
      Member member(gdn_config(kSizes), {.prefill = group[rank]});
      const Pieces pieces(member.context, member.layer, Lengths{6}, rank == 0 ? first : second);
    });
  };
  EXPECT_THAT(errors({}, {{0, {2, 4}}}), Each(HasSubstr("the ranks' settings differ")));
  EXPECT_THAT(errors({}, {{0, {2, 5}}}), Each(HasSubstr("add up to its 6 tokens")));
  EXPECT_THAT(errors({{0, {6}}}, {}), Each(HasSubstr("needs 2 pieces, got 1")));
  EXPECT_THAT(errors({{1, {}}}, {}), Each(HasSubstr("names sequence 1")));
}

TEST(RankFailures, AModeThatTheLayerLacksIsRefused) {
  const auto one = [] { return thread_communicators(1).front(); };
  EXPECT_THAT([&] { Member(inkling_config(kOddLocal), {.prefill = one()}); },
              fails_with("prefill context parallelism is for KDA, GDN and sparse MLA"));
  EXPECT_THAT([&] { Member(gdn_config(kSizes), {.decode = one()}); },
              fails_with("decode context parallelism is for sparse MLA"));
  EXPECT_THAT([&] { Member(sparse_mla_config(kSparse), {.decode = one(), .interleave = 5}); },
              fails_with("interleave of 5 must divide the page size"));
}

TEST(RankFailures, GroupsThatFormNoGridAreRefused) {
  const auto tensor = thread_communicators(2);
  const auto prefill = thread_communicators(2);
  EXPECT_THAT(errors_of_threads(
                  2, [&](int rank) { Member(gdn_config(kSizes), {tensor[rank], prefill[rank]}); }),
              Each(HasSubstr("must form a grid")));
}

TEST(RankFailures, ABadCallOnOneRankReachesTheOthers) {
  const auto group = thread_communicators(4);
  const auto errors = errors_of_threads(4, [&](int rank) {
    Member(gdn_config(kSizes), {.tensor = group[rank]}).forward(3, rank == 2 ? 5 : kSizes.hidden);
  });
  EXPECT_THAT(errors, Each(HasSubstr("hidden_size")));
  EXPECT_THAT(errors[0], HasSubstr("rank 2 failed"));
}

TEST(RankFailures, CallsOfDifferentLengthsFailOnEveryRank) {
  const auto group = thread_communicators(2);
  EXPECT_THAT(
      errors_of_threads(
          2,
          [&](int rank) { Member(gdn_config(kSizes), {.tensor = group[rank]}).forward(2 + rank); }),
      Each(HasSubstr("the ranks' calls differ")));
}

TEST(RankFailures, ARankThatNeverComesIsNotAwaitedBeyondTheTimeout) {
  const auto group = thread_communicators(2, kSoon);
  EXPECT_THAT([&] { Member(gdn_config(kSizes), {.tensor = group[0]}); },
              fails_with("1 of 2 ranks did not answer within 0.2 s"));
  EXPECT_THAT([&] { Member(gdn_config(kSizes), {.tensor = group[1]}); },
              fails_with("did not answer"));
}

}  // namespace
}  // namespace attnkit::test
