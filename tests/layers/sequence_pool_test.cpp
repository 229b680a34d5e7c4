// A pool's slots and pages: that reusing them spoils nothing, and how much memory they take.
#include <algorithm>
#include <cmath>

#include "layers/fixtures.hpp"
#include "support/errors.hpp"
#include "support/targets.hpp"

namespace attnkit::test {
namespace {

using Lengths = std::vector<std::int64_t>;
using testing::ElementsAre;

class PoolTest : public TargetTest {};
ATTNKIT_ON_EVERY_TARGET(PoolTest);

TEST_P(PoolTest, SequencesOfRandomLengthsComeAndGo) {
  constexpr int kSequences = 3;
  constexpr int kTokens = 90;
  for (const std::string& config : {inkling_config(kOddGlobal), inkling_config(kOddLocal),
                                    inkling_config(kTunedLocal), gdn_config(kOddSizes)}) {
    const Example example(config, std::vector(kSequences, kTokens));
    for (const int page_size : {1, 4, 16}) {
      PooledLayer pooled(context(), example.checkpoint, {DType::kF32},
                         {kSequences, kTokens, /*step_tokens=*/11, {.page_size = page_size}});
      // Whatever a sequence is given later has held NaN.
      pooled.forward(Lengths(kSequences, kTokens),
                     Array({kSequences * kTokens, example.hidden}, NAN));
      Random random(page_size);
      for (int call = 0; call < 25; ++call) {
        Lengths lengths;
        std::vector<Array> inputs;
        std::vector<Array> expected;
        for (int i = 0; i < kSequences; ++i) {
          if (pooled.pool.lengths()[i] == kTokens) pooled.pool.reset(context(), i);
          const auto past = static_cast<int>(pooled.pool.lengths()[i]);
          const int length =
              std::min(static_cast<int>(random.log_uniform(0.7, 40)), kTokens - past);
          lengths.push_back(length);
          inputs.push_back(example.input(i, past, length));
          expected.push_back(example.output(i, past, length));
        }
        ASSERT_TRUE(close(pooled.forward(lengths, stacked(inputs)), stacked(expected),
                          error_limit(DType::kF32)))
            << "call " << call << " with pages of " << page_size;
      }
    }
  }
}

TEST_P(PoolTest, ALocalLayersMemoryDoesNotGrowWithItsSequence) {
  constexpr int kTokens = 3000;
  constexpr int kCall = 100;
  const Example example(inkling_config(kOddLocal), {kTokens});
  const auto with_limit = [&](std::int64_t tokens) {
    return PooledLayer(context(), example.checkpoint, {DType::kF32},
                       {.tokens = tokens, .step_tokens = 32, .cache = {.page_size = 8}});
  };
  PooledLayer pooled = with_limit(INT64_MAX);
  const SequencePool& pool = pooled.pool;
  EXPECT_EQ(pool.cache_spec().bytes(), with_limit(kCall).pool.cache_spec().bytes());
  EXPECT_EQ(pool.cache().pool("kv").size(0), 7);
  EXPECT_EQ(pool.workspace_bytes(context(), kTokens), pool.workspace_bytes(context(), 32));
  const std::int64_t first_table = pool.plan(Lengths{kCall}, true).table().numel();
  for (int done = 0; done < kTokens; done += kCall) {
    ASSERT_LE(pool.plan(Lengths{kCall}).table().numel(), first_table);
    ASSERT_TRUE(close(pooled.forward({kCall}, example.input(0, done, kCall)),
                      example.output(0, done, kCall), error_limit(DType::kF32)));
  }
}

// A piece of a few tokens would take another kernel, which sums in another order.
TEST_P(PoolTest, OtherSequencesDoNotMoveTheCutsOfALongCall) {
  if (GetParam().kind == DeviceKind::kCuda) GTEST_SKIP() << "a GPU's bits depend on the batch";
  constexpr int kStep = 64;
  const Checkpoint checkpoint = seeded_checkpoint(inkling_config(kTunedLocal));
  for (const int length : {40, kStep + 30}) {
    const Array input = random_input(length, kTunedLocal.hidden);
    const auto after = [&](int others) {
      PooledLayer pooled(context(), checkpoint, {DType::kF32}, {2, 2 * kStep, kStep});
      const Array both = stacked({random_input(others, kTunedLocal.hidden, 7), input});
      return rows_of(pooled.forward({others, length}, both), others, length);
    };
    const Array alone = after(0);
    for (const int others : {10, kStep - 3, kStep + 27}) {
      EXPECT_TRUE(close(after(others), alone, 0)) << length << " tokens after " << others;
    }
  }
}

TEST_P(PoolTest, ARecordedStepReplaysOnLaterPlans) {
  constexpr int kTokens = 140;
  for (const InklingConfig& config : kSmallInklings) {
    const Example example(inkling_config(config), {kTokens});
    for (const int length : {1, 4, 70}) {
      PooledLayer pooled(context(), example.checkpoint, {DType::kBF16},
                         {.tokens = kTokens, .cache = {.page_size = 16}});
      EXPECT_TRUE(close(pooled.replay(example.input(0, 0, kTokens), length),
                        example.output(0, 0, kTokens), error_limit(DType::kBF16)))
          << length;
    }
  }
}

TEST_P(PoolTest, ReadsThePositionsThatLaterTokensNeed) {
  for (const InklingConfig& config : {kOddGlobal, kOddLocal}) {
    const Checkpoint checkpoint = seeded_checkpoint(inkling_config(config));
    const auto read = [&](const char* name, int page_size, int cut) {
      PooledLayer pooled(context(), checkpoint, {DType::kF32},
                         {.tokens = 50, .cache = {.page_size = page_size}});
      pooled.feed(random_input(30, config.hidden), {cut});
      return Array(pooled.pool.read(context(), name, 0).tensor());
    };
    for (const auto& [name, positions] :
         {std::pair{"kv", config.window().value_or(31) - 1}, {"conv", config.conv_width - 1}}) {
      const Array in_one_page = read(name, 50, 30);
      EXPECT_EQ(in_one_page.tensor().shape(), Dims({positions, config.kv_heads, 2 * config.dim}));
      EXPECT_TRUE(close(read(name, 3, 7), in_one_page, error_limit(DType::kF32)));
    }
  }
}

TEST_P(PoolTest, ARefusedCallNamesTheCauseAndChangesNothing) {
  const Example example(inkling_config(kOddLocal), {12});
  PooledLayer pooled(context(), example.checkpoint, {DType::kF32}, {2, 12, /*step_tokens=*/3});
  SequencePool& pool = pooled.pool;
  const SequencePool::Plan stale = pool.plan(Lengths{1, 1});
  pooled.forward({8, 0}, example.input(0, 0, 8));
  const auto calling = [&](const Lengths& lengths) {
    return [&, lengths] { pooled.forward(lengths, example.input(0, 0, 5)); };
  };
  EXPECT_THAT(calling({5}), fails_with("each of the cache's 2 sequences, got 1"));
  EXPECT_THAT(calling({-1, 6}), fails_with("lengths[0] must not be negative"));
  EXPECT_THAT(calling({5, 0}), fails_with("sequence 0 has 8 tokens and cannot take 5 more"));
  EXPECT_THAT(calling({4, 0}), fails_with("input must be [tokens=4, hidden_size]"));
  const Buffer rows = context().allocate(DType::kF32, {4, example.hidden});
  EXPECT_THAT([&] { pool.forward(context(), Lengths{4, 0}, rows.tensor(), rows.tensor()); },
              fails_with("needs a workspace"));
  EXPECT_THAT([&] { pool.commit(stale); }, fails_with("the plan is stale"));
  EXPECT_THAT([&] { pool.reset(context(), 2); }, fails_with("sequence must be from 0 to 1"));
  EXPECT_THAT([&] { SequencePool(context(), pooled.layer, {}); },
              fails_with("tokens must be from 1"));

  EXPECT_THAT(pool.lengths(), ElementsAre(8, 0));
  EXPECT_TRUE(close(pooled.forward({4, 0}, example.input(0, 8, 4)), example.output(0, 8, 4),
                    error_limit(DType::kF32)));
}

}  // namespace
}  // namespace attnkit::test
