// Prefill, decoding and lookahead on a toy model that can only answer rightly if the masks, the
// caches and the RoPE rows are right.
#include <cmath>

#include "attnkit/static_layer.hpp"
#include "attnkit/static_manager.hpp"
#include "layers/seeded.hpp"
#include "support/allocations.hpp"
#include "support/errors.hpp"

namespace attnkit::test {
namespace {

using testing::ElementsAre;
using Tokens = std::vector<Token>;

constexpr std::int64_t kVocab = 3;  // so small that guesses often hold
constexpr double kSlowAngle = 1e-3;

// The rule of the language: the next token follows from those in sight and their distances.
std::int64_t term(Token token, std::int64_t distance) {
  return (token + 1) * (distance * distance + 3 * distance + 7);
}
Token choose(std::int64_t sum) { return sum % 101 % kVocab; }

Token next_token(const Tokens& text, std::optional<std::int64_t> window) {
  std::int64_t sum = 0;
  for (std::int64_t back = 0; back < std::min(std::ssize(text), window.value_or(1000)); ++back) {
    sum += term(text[text.size() - 1 - back], back);
  }
  return choose(sum);
}

float& at(const Tensor& tensor, std::int64_t sequence, std::int64_t row) {
  return *static_cast<float*>(tensor.select(0, sequence).select(0, 0).select(0, row).data());
}

// The same rule as a step. A key is its token, and a value its position, read from the RoPE rows.
void toy_model(const StaticStep& step) {
  const StaticLayerIo& io = step.layers[0];
  const std::int64_t slots = io.keys.size(2);
  const auto* sin = static_cast<const float*>(io.sin.data());
  const auto* mask = static_cast<const float*>(io.mask.data());
  auto* logits = static_cast<float*>(step.logits.data());
  for (std::int64_t sequence = 0; sequence < step.tokens.size(0); ++sequence) {
    for (std::int64_t row = 0; row < step.length; ++row) {
      at(io.new_keys, sequence, row) =
          static_cast<const Token*>(step.tokens.data())[sequence * step.length + row];
      at(io.new_values, sequence, row) = std::round(std::asin(sin[4 * row + 1]) / kSlowAngle);
    }
    for (std::int64_t row = 0; row < step.length; ++row) {
      const bool last_only = step.logits.size(1) < step.length;
      if (last_only && row != *static_cast<const std::int64_t*>(step.last_row.data())) continue;
      std::int64_t sum = 0;
      for (std::int64_t column = 0; column < slots + step.length; ++column) {
        if (mask[row * (slots + step.length) + column] != 0) continue;
        const auto entry = [&](const Tensor& cached, const Tensor& fresh) {
          return std::lround(column < slots ? at(cached, sequence, column)
                                            : at(fresh, sequence, column - slots));
        };
        sum += term(entry(io.keys, io.new_keys), std::lround(at(io.new_values, sequence, row)) -
                                                     entry(io.values, io.new_values));
      }
      for (Token token = 0; token < kVocab; ++token) *logits++ = token == choose(sum) ? 1 : 0;
    }
  }
}

StaticModel toy_shape(std::optional<std::int64_t> window = {}, std::int64_t max_positions = 500) {
  return {{{0, 1, window}}, 4, {1 / (kSlowAngle * kSlowAngle)}, max_positions, kVocab};
}

const Tokens kPrompt = {2, 0, 1, 1, 2, 2, 0, 1, 0, 0, 2};

// What follows kPrompt and a 1.
Tokens continuation(std::int64_t count, std::optional<std::int64_t> window = {}) {
  Tokens text = kPrompt;
  text.push_back(1);
  for (std::int64_t i = 0; i < count; ++i) text.push_back(next_token(text, window));
  return {text.end() - count, text.end()};
}

TEST(StaticDecoding, PrefillGivesEveryRealTokensLogitsOverSeveralTurns) {
  const Tokens other(kPrompt.rbegin(), kPrompt.rend());
  for (const bool last_only : {false, true}) {
    StaticManager manager(
        toy_shape(),
        {.step_lengths = {4, 2}, .cache_lengths = {16}, .batch = 2, .last_logits_only = last_only});
    std::int64_t rows_seen = 0;
    const auto check = [&](const Tensor& logits) {
      rows_seen += logits.size(1);
      for (std::int64_t row = 0; row < logits.size(1); ++row) {
        const std::int64_t end = manager.position() - logits.size(1) + row + 1;
        for (const int sequence : {0, 1}) {
          const Tokens& text = sequence == 0 ? kPrompt : other;
          EXPECT_EQ(greedy_token(logits.select(0, sequence).select(0, row)),
                    next_token({text.begin(), text.begin() + end}, {}));
        }
      }
    };
    Tensor last;
    for (const auto& [begin, end] : {std::pair{0, 5}, {5, 11}}) {
      Tokens both(kPrompt.begin() + begin, kPrompt.begin() + end);
      both.insert(both.end(), other.begin() + begin, other.begin() + end);
      last = manager.prefill(toy_model, both, check);
    }
    EXPECT_EQ(rows_seen, last_only ? 4 : 11);
    EXPECT_EQ(greedy_token(last.select(0, 1)), next_token(other, {}));
  }
}

TEST(StaticDecoding, EndsForEachReasonAndLeavesOutOnlyTheLastToken) {
  const Tokens expected = continuation(20);
  const auto decode = [&](const DecodeOptions& options, StopReason reason, std::int64_t count) {
    StaticManager manager(toy_shape(), {{1, 4}, {20}});
    manager.prefill(toy_model, kPrompt);
    const Generation result = manager.decode(toy_model, 1, options);
    EXPECT_EQ(result.tokens, Tokens(expected.begin(), expected.begin() + count));
    EXPECT_EQ(result.reason, reason);
    EXPECT_EQ(result.steps, count);
    EXPECT_EQ(manager.position(), std::ssize(kPrompt) + count);
  };
  decode({0}, StopReason::kMaxTokens, 0);
  decode({5}, StopReason::kMaxTokens, 5);
  decode({50}, StopReason::kCapacity, 10);
  decode({50, {expected[2]}}, StopReason::kStopToken,
         std::ranges::find(expected, expected[2]) - expected.begin() + 1);
  decode({50, {}, [left = 3](Token) mutable { return --left > 0; }}, StopReason::kCallback, 3);

  StaticManager manager(toy_shape(), {{1}, {20}});
  const Sampler twos = [](const Tensor&) { return 2; };
  EXPECT_THAT(manager.decode(toy_model, 0, {2}, twos).tokens, ElementsAre(2, 2));
}

TEST(StaticDecoding, GreedyTakesTheLowestOfEqualLogitsAndRefusesNan) {
  std::array logits = {1.0F, 3.0F, 3.0F};
  const Tensor tensor(logits.data(), DType::kF32, {3});
  EXPECT_EQ(greedy_token(tensor), 1);
  logits[2] = std::nanf("");
  EXPECT_THAT([&] { greedy_token(tensor); }, fails_with("token 2 is NaN"));
}

struct Sizes {
  std::int64_t ngram, window, branches;
};

// Ends by the budget, the cache, the context, a stop token or the callback, as `ending` says.
std::int64_t steps_saved(CacheStyle style, std::optional<std::int64_t> window, Sizes sizes,
                         int ending, std::int64_t limit) {
  StaticManager manager(
      toy_shape(window, ending == 2 ? 11 + limit : 500),
      {{1, 24}, {window ? *window - 1 : (ending == 1 ? 10 + limit : 80)}, 1, style});
  const Tokens expected = continuation(60, window);
  NgramPool pool(kVocab, sizes.ngram, sizes.branches);
  pool.add(expected);
  std::array<Generation, 2> results;
  for (const bool lookahead : {false, true}) {
    Tokens streamed;
    DecodeOptions options{ending == 0 ? limit : 60};
    options.on_token = [&](Token token) {
      streamed.push_back(token);
      return ending != 4 || std::ssize(streamed) < limit;
    };
    if (ending == 3) options.stop_tokens = {limit % kVocab};
    manager.reset();
    manager.prefill(toy_model, kPrompt);
    const Generation& result = results[lookahead] =
        lookahead ? manager.decode_lookahead(toy_model, 1, options, pool, sizes.window)
                  : manager.decode(toy_model, 1, options);
    EXPECT_EQ(result.tokens, Tokens(expected.begin(), expected.begin() + result.tokens.size()));
    EXPECT_EQ(streamed, result.tokens);
    EXPECT_EQ(manager.position(), std::ssize(kPrompt) + std::ssize(result.tokens));
  }
  EXPECT_EQ(results[1].tokens, results[0].tokens);
  EXPECT_EQ(results[1].reason, results[0].reason);
  return results[0].steps - results[1].steps;
}

TEST(Lookahead, GivesTheGreedyTokensInFewerSteps) {
  for (const Sizes sizes :
       {Sizes{2, 3, 2}, {3, 2, 2}, {4, 0, 6}, {4, 3, 0}, {5, 2, 3}, {2, 0, 0}}) {
    std::int64_t saved = 0;
    for (const CacheStyle style : {CacheStyle::kShiftPointer, CacheStyle::kSmartMask}) {
      for (const std::optional<std::int64_t> window : {std::optional<std::int64_t>(), {2}, {5}}) {
        for (int run = 0; run < 15; ++run) {
          saved += steps_saved(style, window, sizes, run % 5, 17 + run / 5);
        }
      }
    }
    EXPECT_EQ(saved > 0, sizes.branches > 0) << saved;
  }
}

TEST(Lookahead, LearnsItsOwnGuesses) {
  StaticManager manager(toy_shape(2), {{16}, {1}});
  manager.prefill(toy_model, kPrompt);
  NgramPool pool(kVocab, 3, 3);
  const Generation result = manager.decode_lookahead(toy_model, 1, {90}, pool, 3);
  EXPECT_EQ(result.tokens, continuation(90, 2));
  EXPECT_LT(result.steps, 45);
}

TEST(Lookahead, RowsSeeTheirColumnOrBranch) {
  const RowLinks links = lookahead_links(3, 2, 2);
  EXPECT_THAT(links.offsets, ElementsAre(0, 1, 1, 2, 1, 2, 1, 2));
  const std::vector<std::vector<int>> expected = {{0},    {0, 1},    {0, 2}, {0, 1, 3},
                                                  {0, 4}, {0, 4, 5}, {0, 6}, {0, 6, 7}};
  std::vector<std::vector<int>> seen(8);
  for (int i = 0; i < 64; ++i) {
    if (links.sees[i] != 0) seen[i / 8].push_back(i % 8);
  }
  EXPECT_EQ(seen, expected);
}

TEST(Lookahead, ThePoolIsBoundedAndHoldsNoDuplicate) {
  NgramPool pool(10, 3, 2);
  const auto after = [&](Token token) {
    return Tokens(pool.continuations(token).begin(), pool.continuations(token).end());
  };
  pool.add(Tokens{1, 2, 3, 1, 4, 5, 1, 2, 3});
  EXPECT_THAT(after(1), ElementsAre(2, 3, 4, 5));
  pool.add(Tokens{1, 6, 7});
  EXPECT_THAT(after(1), ElementsAre(4, 5, 6, 7));
  EXPECT_THAT([&] { pool.add(Tokens{6, 6, 6, 10}); }, fails_with("from 0 to 9, got 10"));
  EXPECT_THAT(after(6), ElementsAre());
  EXPECT_THAT([] { NgramPool(10, 1, 2); }, fails_with("ngram must be from 2"));
}

TEST(StaticDecoding, ARefusedCallChangesNothing) {
  StaticManager manager(toy_shape(), {{4}, {14}});
  manager.prefill(toy_model, kPrompt);
  NgramPool pool(kVocab, 3, 2);
  EXPECT_THAT([&] { manager.prefill(toy_model, {}); }, fails_with("the prompt is empty"));
  EXPECT_THAT([&] { manager.prefill(toy_model, Tokens(5)); }, fails_with("cache full"));
  EXPECT_THAT([&] { manager.prefill(toy_model, Tokens{0, 3}); }, fails_with("from 0 to 2, got 3"));
  EXPECT_THAT([&] { manager.decode_lookahead(toy_model, 1, {9}, pool, 0); },
              fails_with("need a step of 5 rows, but the longest has 4"));
  EXPECT_THAT([&] { manager.decode([&](const StaticStep&) { manager.reset(); }, 1, {9}); },
              fails_with("callbacks cannot alter"));
  EXPECT_EQ(manager.position(), 11);
  EXPECT_EQ(manager.decode(toy_model, 1, {9}).tokens, continuation(4));
  EXPECT_THAT([&] { manager.decode(toy_model, 1, {9}); }, fails_with("cache full"));
}

TEST(StaticDecoding, OnlyACallThatRunsReplacesAPreparedStep) {
  StaticManager manager(toy_shape(), {{4}, {14}});
  NgramPool pool(kVocab, 3, 2);
  manager.prepare(3);
  EXPECT_THAT([&] { manager.prefill(toy_model, {}); }, fails_with("the prompt is empty"));
  EXPECT_THAT([&] { manager.decode_lookahead(toy_model, 1, {9}, pool, 0); }, fails_with("5 rows"));
  manager.commit(0, 3);
  EXPECT_EQ(manager.position(), 3);
  manager.decode(toy_model, 1, {1});
  EXPECT_THAT([&] { manager.commit(0, 1); }, fails_with("no step has been prepared"));
}

TEST(StaticDecoding, NoStepAllocates) {
  for (const CacheStyle style : {CacheStyle::kShiftPointer, CacheStyle::kSmartMask}) {
    StaticManager manager(toy_shape(5), {{1, 8}, {4}, 1, style});
    NgramPool pool(kVocab, 3, 2);
    const Tokens text(100, 1);
    const auto count = [&](std::int64_t tokens) {
      const std::int64_t before = allocations();
      manager.prefill(toy_model, std::span(text).first(tokens));
      manager.decode(toy_model, 1, {tokens});
      manager.decode_lookahead(toy_model, 1, {tokens}, pool, 2);
      return allocations() - before;
    };
    const std::int64_t for_one = count(1);
    EXPECT_GT(for_one, 0);  // the results, which shows that the counter works
    EXPECT_EQ(count(100), for_one);
  }
}

TEST(StaticDecoding, TheNativeLayerAllocatesNothing) {
  const Checkpoint checkpoint = seeded_checkpoint(
      R"({"model_type": "qwen3", "num_hidden_layers": 1, "hidden_size": 24,
          "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16})");
  Context context({DeviceKind::kCpu});
  const StaticLayer layer = StaticLayer::load(context, checkpoint, 0, {.dtype = DType::kF32});
  StaticManager manager(describe_static_model(checkpoint), {{1, 32}, {1300}});
  context.reserve_workspace(layer.workspace_bytes(context, 1, 32, 1300));
  std::vector<float> x(32 * 24, 1);
  std::vector<float> y(x.size());
  const std::int64_t before = allocations();
  for (int call = 0; call < 120; ++call) {
    const std::int64_t rows = call % 2 == 0 ? 20 : 1;
    const StaticStep& step = manager.prepare(rows);
    const Dims shape = {1, step.length, 24};
    layer.step(context, {x.data(), DType::kF32, shape}, step.layers[0],
               {y.data(), DType::kF32, shape});
    manager.commit(0, rows);
  }
  EXPECT_EQ(allocations(), before);
  EXPECT_NE(y[0], 0);
}

}  // namespace
}  // namespace attnkit::test
