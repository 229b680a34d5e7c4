// Whole layers on every back end, against each sequence run alone on the reference.
#include <algorithm>
#include <cmath>
#include <future>

#include "core/context_state.hpp"
#include "layers/fixtures.hpp"
#include "support/errors.hpp"
#include "support/targets.hpp"

namespace attnkit::test {
namespace {

class LayerTest : public TargetTest {};
ATTNKIT_ON_EVERY_TARGET(LayerTest);

TEST_P(LayerTest, MatchesTheReferenceHoweverASequenceIsCut) {
  constexpr int kTokens = 150;
  for (const std::string& config : small_configs()) {
    const Example example(config, {kTokens});
    for (const DType dtype : {DType::kF32, DType::kBF16, DType::kF16}) {
      for (const std::vector<int>& cuts : {std::vector{kTokens}, {1, 2, 0, 71, 1, 1, 9, 65}}) {
        LoadedLayer loaded(context(), example.checkpoint, {dtype});
        std::vector<Array> outputs;
        int done = 0;
        for (const int length : cuts) {
          outputs.push_back(loaded.forward(example.input(0, done, length)));
          done += length;
        }
        EXPECT_TRUE(close(stacked(outputs), example.output(0, 0, kTokens), error_limit(dtype)))
            << dtype << " in " << cuts.size() << " calls";
      }
    }
  }
}

TEST_P(LayerTest, MixesPrefillDecodeAndPaddingInOneBatch) {
  for (const std::string& config : small_configs()) {
    const Example example(config, {8, 70, 40});
    for (const DType dtype : {DType::kF32, DType::kBF16}) {
      LoadedLayer loaded(context(), example.checkpoint, {dtype}, {.slots = 3});
      const auto garbage = [&](int rows) { return Array({rows, example.hidden}, NAN); };
      loaded.forward({{7, 5, 3}, {2, 1, 0}},
                     stacked({example.input(0, 0, 7), garbage(5), example.input(2, 0, 3)}));

      // Sequence 1 starts afresh in the slot that is now full of NaN.
      const Array output =
          loaded.forward({{1, 2, 70, 0, 37}, {2, -1, 1, -1, 0}, {1, 1, 0, 1, 1}},
                         stacked({example.input(0, 7, 1), garbage(2), example.input(1, 0, 70),
                                  example.input(2, 3, 37), garbage(3)}));
      const double limit = error_limit(dtype);
      EXPECT_TRUE(close(rows_of(output, 0, 1), example.output(0, 7, 1), limit));
      EXPECT_TRUE(close(rows_of(output, 3, 70), example.output(1, 0, 70), limit));
      EXPECT_TRUE(close(rows_of(output, 73, 37), example.output(2, 3, 37), limit));
      EXPECT_EQ(root_mean_square(output.rows(1, 2)), 0);
      EXPECT_EQ(root_mean_square(output.rows(110, 3)), 0);
    }
  }
}

TEST_P(LayerTest, ResumesAfterRejectedDrafts) {
  for (const std::string& config : small_configs()) {
    const Example example(config, {10, 40});
    for (const DType dtype : {DType::kF32, DType::kBF16}) {
      LoadedLayer loaded(context(), example.checkpoint, {dtype}, {.slots = 4, .draft_tokens = 2});
      const double limit = error_limit(dtype);
      const std::vector<int> slots = {3, 1, 2};
      loaded.forward({{5}, slots}, example.input(0, 0, 5));
      const Array verified =
          loaded.forward({.lengths = {3}, .slots = slots, .accepted = {1}},
                         stacked({example.input(0, 5, 2), random_input(1, example.hidden, 99)}));
      EXPECT_TRUE(close(rows_of(verified, 0, 2), example.output(0, 5, 2), limit));

      // Two of those three were kept. A prefill shares the next batch.
      const Array output =
          loaded.forward({{40, 3}, {0, -1, -1, 3, 1, 2}, {0, 1}, {1, 2}, {0, 1}},
                         stacked({example.input(1, 0, 40), example.input(0, 7, 3)}));
      EXPECT_TRUE(close(rows_of(output, 0, 40), example.output(1, 0, 40), limit));
      EXPECT_TRUE(close(rows_of(output, 40, 3), example.output(0, 7, 3), limit));
    }
  }
}

struct EngineLayout {
  DType pool_type;
  StateOrder order;
  int misalignment;
  bool channels_first;
};

// Lays one joined convolution pool and the recurrent pool over shared pages, as vLLM does.
// Returns the pages, [slots, page size], which start as NaN.
Tensor bind_engine_pools(LoadedLayer& loaded, const EngineLayout& layout, std::int64_t slots) {
  const CacheSpec spec = loaded.layer.cache_spec({.state_order = layout.order});
  const Dims state = spec.pools.back().shape;
  const std::int64_t state_size = state[1] * state[2] * state[3];
  const std::int64_t rows = spec.pools.front().shape[1];
  std::int64_t channels = 0;
  for (std::size_t i = 0; i + 1 < spec.pools.size(); ++i) channels += spec.pools[i].shape[2];
  const std::int64_t page_size = state_size + rows * channels + 8 + layout.misalignment;
  const Tensor pages = loaded.upload(Array({slots, page_size}, NAN), layout.pool_type);
  const Tensor conv = pages.slice(1, layout.misalignment + state_size, rows * channels);
  loaded.cache = Cache(layout.order);
  loaded.cache.bind(
      "recurrent",
      pages.slice(1, layout.misalignment, state_size).unflatten(1, {state[1], state[2], state[3]}));
  loaded.cache.bind("conv", layout.channels_first
                                ? conv.unflatten(1, {channels, rows}).transpose(1, 2)
                                : conv.unflatten(1, {rows, channels}));
  return pages;
}

// LoadedLayer gives each call no more than `workspace_bytes`, so this tests that bound too.
TEST_P(LayerTest, WorksOnAnEnginesPools) {
  const std::vector<EngineLayout> layouts = {{DType::kF32, StateOrder::kKeyValue, 0, true},
                                             {DType::kF32, StateOrder::kValueKey, 1, false},
                                             {DType::kBF16, StateOrder::kValueKey, 0, true},
                                             {DType::kF16, StateOrder::kValueKey, 0, false},
                                             {DType::kF16, StateOrder::kKeyValue, 1, false}};
  const auto untouched = [](std::span<const double> values) {
    return std::ranges::all_of(values, [](double value) { return std::isnan(value); });
  };
  for (const std::string& config : small_configs()) {
    const Example example(config, {100});
    for (const EngineLayout& layout : layouts) {
      LoadedLayer loaded(context(), example.checkpoint, {DType::kBF16});
      const Tensor pages = bind_engine_pools(loaded, layout, 3);
      const Array output = stacked({loaded.forward({{70}, {1}, {0}}, example.input(0, 0, 70)),
                                    loaded.forward({{1}, {1}}, example.input(0, 70, 1)),
                                    loaded.forward({{29}, {1}}, example.input(0, 71, 29))});
      EXPECT_TRUE(close(output, example.output(0, 0, 100), error_limit(DType::kBF16)))
          << "layout " << &layout - layouts.data();
      const Array after = loaded.download(pages);
      EXPECT_TRUE(untouched(after.rows(0)) && untouched(after.rows(2)) &&
                  untouched(after.rows(1).last(8)));
    }
  }
}

TEST_P(LayerTest, TakesRowsWithAnyStride) {
  constexpr int kTokens = 20;
  for (const std::string& config : small_configs()) {
    const Example example(config, {kTokens});
    LoadedLayer loaded(context(), example.checkpoint, {DType::kBF16});
    Array wide({kTokens, 2 * example.hidden + 3}, NAN);
    const auto input_in = [&](const Tensor& rows) { return rows.slice(1, 1, example.hidden); };
    const auto output_in = [&](const Tensor& rows) {
      return rows.slice(1, example.hidden + 2, example.hidden);
    };
    context().copy(input_in(wide.tensor()), example.input(0, 0, kTokens).tensor());
    const Tensor rows = loaded.upload(wide, DType::kBF16);
    context().reserve_workspace(loaded.layer.workspace_bytes(context(), kTokens, 1));
    loaded.layer.forward(context(), loaded.upload({{kTokens}, {0}}), input_in(rows), loaded.cache,
                         output_in(rows));
    const Array after = loaded.download(rows);
    const Array output(output_in(after.tensor()));
    EXPECT_TRUE(close(output, example.output(0, 0, kTokens), error_limit(DType::kBF16)));
    context().copy(output_in(wide.tensor()), output.tensor());
    EXPECT_TRUE(same_values(after.values(), wide.values())) << "it wrote outside the output";
  }
}

TEST_P(LayerTest, ARecordedStepReplaysOnNewInputs) {
  constexpr int kCalls = 3;
  for (const std::string& config : small_configs()) {
    for (const int length : {1, 70}) {
      const Example example(config, {kCalls * length});
      LoadedLayer loaded(context(), example.checkpoint, {DType::kBF16});
      const Batch batch = loaded.upload({{length}, {0}});
      const Tensor x = loaded.upload(Array({length, example.hidden}), DType::kBF16);
      const Tensor y = loaded.upload(Array({length, example.hidden}), DType::kBF16);
      context().reserve_workspace(loaded.layer.workspace_bytes(context(), length, 1));
      const auto recording = backend_of(context()).record([&](void* stream) {
        context().set_stream(stream);
        loaded.layer.forward(context(), batch, x, loaded.cache, y);
        context().set_stream(nullptr);
      });
      std::vector<Array> outputs;
      for (int call = 0; call < kCalls; ++call) {
        context().copy(x, example.input(0, call * length, length).tensor());
        recording->replay();
        outputs.push_back(loaded.download(y));
      }
      EXPECT_TRUE(close(stacked(outputs), example.output(0, 0, kCalls * length),
                        error_limit(DType::kBF16)));
    }
  }
}

TEST_P(LayerTest, ARefusedCallNamesTheCauseAndChangesNothing) {
  const Example example(gdn_config(kTunedSizes), {12});
  LoadedLayer loaded(context(), example.checkpoint, {DType::kF32}, {.slots = 2});
  const Layer& layer = loaded.layer;
  loaded.forward(example.input(0, 0, 8));
  const Batch batch = loaded.upload({{4}, {0}});
  const Tensor x = loaded.upload(example.input(0, 8, 4), DType::kF32);
  const Tensor y = loaded.upload(Array(x.shape()), DType::kF32);
  const auto calling = [&](const Tensor& input, const Tensor& output) {
    return [&, input, output] { layer.forward(context(), batch, input, loaded.cache, output); };
  };
  const auto with_pool = [&](const char* name, const Tensor& pool) {
    Cache cache = loaded.cache;
    cache.bind(name, pool);
    return [&, cache] { layer.forward(context(), batch, x, cache, y); };
  };
  EXPECT_THAT(calling(x, y), fails_with("layer 0: forward: needs a workspace of"));

  context().reserve_workspace(layer.workspace_bytes(context(), 4, 1));
  EXPECT_THAT(calling(x.slice(1, 0, 70), y),
              fails_with("layer 0: forward: input must be [tokens, hidden_size=72], got [4, 70]"));
  EXPECT_THAT(calling(x, y.slice(0, 0, 3)),
              fails_with("output must be [tokens=4, hidden_size=72]"));
  EXPECT_THAT(calling(x, loaded.upload(Array(x.shape()), DType::kBF16)),
              fails_with("output must have type f32, got bf16"));
  EXPECT_THAT(calling(x, loaded.upload(Array({72, 4}), DType::kF32).transpose(0, 1)),
              fails_with("output must have stride 1 on its last axis"));
  const Tensor conv = loaded.cache.pool("conv");
  EXPECT_THAT(with_pool("recurrent", loaded.cache.pool("recurrent").slice(1, 0, 2)),
              fails_with("recurrent must be [slots, value_heads=4, value_dim=128, key_dim=128]"));
  EXPECT_THAT(with_pool("conv", conv.slice(0, 0, 1)), fails_with("conv must be [slots=2,"));
  EXPECT_THAT(with_pool("conv", conv.slice(1, 0, 2)), fails_with("needs 3 rows"));
  EXPECT_THAT(with_pool("conv_q", conv), fails_with("not both"));
  EXPECT_THAT([&] { layer.forward(context(), batch, x, Cache(), y); },
              fails_with("the cache has no pool 'recurrent'"));
  EXPECT_THAT([&] { layer.forward(context(), {}, x, loaded.cache, y); },
              fails_with("batch.offsets is missing"));
  Context other({GetParam().kind == DeviceKind::kCpu ? DeviceKind::kReference : DeviceKind::kCpu});
  EXPECT_THAT([&] { layer.forward(other, batch, x, loaded.cache, y); },
              fails_with("it was loaded for " + to_string(layer.device())));
  EXPECT_THAT([&] { layer.cache_spec({.slots = -1}); }, fails_with("slots must be from 0"));
  EXPECT_THAT([&] { layer.workspace_bytes(context(), -1, 1); }, fails_with("got -1 and 1"));

  EXPECT_EQ(root_mean_square(loaded.download(y).values()), 0);
  EXPECT_TRUE(close(loaded.forward(example.input(0, 8, 4)), example.output(0, 8, 4),
                    error_limit(DType::kF32)));
}

TEST_P(LayerTest, WorkspaceNeverShrinksAndGrowsAtMostLinearly) {
  for (const std::string& config : small_configs()) {
    const Layer layer = Layer::load(context(), seeded_checkpoint(config), 0);
    std::size_t previous = 0;
    for (const int tokens : {0, 1, 2, 8, 9, 16, 17, 63, 64, 65, 257, 8192, 81920}) {
      const std::size_t bytes = layer.workspace_bytes(context(), tokens, 1);
      EXPECT_GE(bytes, previous) << tokens;
      EXPECT_GE(layer.workspace_bytes(context(), tokens, 300), bytes) << tokens;
      previous = bytes;
    }
    EXPECT_LE(previous, 10 * layer.workspace_bytes(context(), 8192, 1));
  }
}

TEST_P(LayerTest, ThreadsShareALayerThatOutlivesItsContextAndCheckpoint) {
  constexpr int kThreads = 3;
  constexpr int kTokens = 40;
  const std::string config = kda_config(kTunedSizes);
  const auto new_context = [] {
    return Context({GetParam().kind}, {.threads = 1, .portable = GetParam().portable});
  };
  const Layer layer = [&] {
    Context loader = new_context();
    return Layer::load(loader, seeded_checkpoint(config), 0, {DType::kF32});
  }();
  const Example example(config, std::vector(kThreads, kTokens));
  const auto decode = [&](int sequence) {
    Context own = new_context();
    LoadedLayer loaded(own, layer, {});
    std::vector<Array> rows(kTokens);
    for (int i = 0; i < kTokens; ++i) rows[i] = loaded.forward(example.input(sequence, i, 1));
    return stacked(rows);
  };
  std::array<std::future<Array>, kThreads> outputs;
  for (int i = 0; i < kThreads; ++i) outputs[i] = std::async(std::launch::async, decode, i);
  for (int i = 0; i < kThreads; ++i) {
    EXPECT_TRUE(close(outputs[i].get(), example.output(i, 0, kTokens), error_limit(DType::kF32)));
  }
}

}  // namespace
}  // namespace attnkit::test
