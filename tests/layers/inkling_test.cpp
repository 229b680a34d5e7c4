// The Inkling layer on every back end, against each sequence run whole on the reference.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/fail.hpp"
#include "layers/fixtures.hpp"
#include "support/errors.hpp"
#include "support/targets.hpp"

namespace attnkit::test {
namespace {

const std::string kPrefix = "model.llm.layers.0.attn.";

class InklingTest : public TargetTest {};
ATTNKIT_ON_EVERY_TARGET(InklingTest);

TEST_P(InklingTest, MatchesTheReferenceHoweverASequenceIsCutAndPaged) {
  constexpr int kTokens = 150;
  const std::vector<std::pair<int, std::vector<std::int64_t>>> feeds = {
      {64, {kTokens}}, {16, {1, 2, 0, 71, 1, 1, 9, 65}}, {7, {1, 3, 37}}, {1, {50, 1}}};
  for (const InklingConfig& config : kSmallInklings) {
    const Example example(inkling_config(config), {kTokens});
    for (const DType dtype : {DType::kF32, DType::kBF16, DType::kF16}) {
      for (const auto& [page_size, cuts] : feeds) {
        PooledLayer pooled(context(), example.checkpoint, {dtype},
                           {.tokens = kTokens, .cache = {.page_size = page_size}});
        EXPECT_TRUE(close(pooled.feed(example.input(0, 0, kTokens), cuts),
                          example.output(0, 0, kTokens), error_limit(dtype)))
            << dtype << " in pages of " << page_size;
      }
    }
  }
}

// Pools as vLLM lays them out, full of NaN: token-major, the convolution's with its own page size
// and with rows that other streams share. Sequence i has pages i, i + 3, i + 6 and so on.
class EnginePools {
 public:
  static constexpr int kSequences = 3;
  static constexpr int kPositions = 96;
  static constexpr int kForeignColumns = 24;

  EnginePools(LoadedLayer& loaded, const InklingConfig& config, double unwritten = NAN)
      : loaded_(loaded) {
    const auto bind = [&](const char* name, int page_size, std::int64_t row) {
      const Dims shape = {kSequences * kPositions / page_size, page_size, config.kv_heads, row};
      const DType dtype = loaded.cache.pool(name).dtype();
      const Tensor pool = loaded.upload(Array(shape, unwritten), dtype);
      loaded.cache.bind(name, pool.transpose(1, 2));
      return pool;
    };
    bind("kv", kKvPage, 2 * config.dim);
    conv_ = bind("conv", kConvPage, 2 * config.dim + kForeignColumns);
  }

  /// A sequence with a context of 0 is padding.
  Array forward(const std::vector<int>& lengths, const std::vector<int>& contexts,
                const Array& input) {
    std::vector<int> offsets = {0};
    std::partial_sum(lengths.begin(), lengths.end(), std::back_inserter(offsets));
    return loaded_.forward_batch({.offsets = loaded_.upload(offsets, {kSequences + 1}),
                                  .context_lengths = loaded_.upload(contexts, {kSequences}),
                                  .kv_pages = table(kKvPage),
                                  .conv_pages = table(kConvPage)},
                                 input);
  }

  bool foreign_columns_are_untouched() const {
    const Array rows = loaded_.download(conv_);
    const Array foreign(rows.tensor().slice(3, conv_.size(3) - kForeignColumns, kForeignColumns));
    return std::ranges::all_of(foreign.values(), [](double value) { return std::isnan(value); });
  }

 private:
  static constexpr int kKvPage = 16;
  static constexpr int kConvPage = 4;

  PageTable table(int page_size) const {
    const int columns = kPositions / page_size;
    std::vector<int> pages(std::size_t{kSequences} * columns);
    for (int i = 0; i < kSequences * columns; ++i)
      pages[i] = i % columns * kSequences + i / columns;
    return {loaded_.upload(pages, {kSequences, columns})};
  }

  LoadedLayer& loaded_;
  Tensor conv_;
};

TEST_P(InklingTest, MixesPrefillDraftsAndPaddingOnAnEnginesPools) {
  for (const InklingConfig& config : kSmallInklings) {
    const Example example(inkling_config(config), {60, 75, 3});
    LoadedLayer loaded(context(), example.checkpoint, {DType::kBF16});
    EnginePools engine(loaded, config);
    const double limit = error_limit(DType::kBF16);
    const auto garbage = [&](int rows) { return Array({rows, example.hidden}, NAN); };
    // The last two tokens of sequence 0 are drafts that will be rejected.
    engine.forward({57, 5, 0}, {57, 5, 0},
                   stacked({example.input(0, 0, 55), garbage(2), example.input(1, 0, 5)}));

    Array output = engine.forward(
        {4, 70, 2}, {59, 75, 0},
        stacked({example.input(0, 55, 4), example.input(1, 5, 70), garbage(2), garbage(3)}));
    EXPECT_TRUE(close(rows_of(output, 0, 4), example.output(0, 55, 4), limit));
    EXPECT_TRUE(close(rows_of(output, 4, 70), example.output(1, 5, 70), limit));
    EXPECT_EQ(root_mean_square(output.rows(74, 5)), 0);

    // A new sequence takes over the pages of sequence 1.
    output = engine.forward({1, 3, 0}, {60, 3, 0},
                            stacked({example.input(0, 59, 1), example.input(2, 0, 3)}));
    EXPECT_TRUE(close(rows_of(output, 0, 1), example.output(0, 59, 1), limit));
    EXPECT_TRUE(close(rows_of(output, 1, 3), example.output(2, 0, 3), limit));
    EXPECT_TRUE(engine.foreign_columns_are_untouched());
  }
}

TEST_P(InklingTest, ANewSequenceTakesNothingFromWhatItsPagesHeld) {
  constexpr int kRunning = 20;
  constexpr int kSteps = 6;
  for (const InklingConfig& config : {kTunedGlobal, kTunedLocal}) {
    const Example example(inkling_config(config), {kRunning + kSteps, 13 + kSteps});
    for (const int first_length : {1, 2, 3, 4, 13}) {
      const auto run = [&](double unwritten) {
        LoadedLayer loaded(context(), example.checkpoint, {DType::kBF16});
        EnginePools engine(loaded, config, unwritten);
        engine.forward({kRunning, 0, 0}, {kRunning, 0, 0}, example.input(0, 0, kRunning));
        std::vector<Array> outputs;
        for (int step = 0; step < kSteps; ++step) {
          const int length = step == 0 ? first_length : 1;
          const int end = first_length + step;
          const Array both = engine.forward({1, length, 0}, {kRunning + step + 1, end, 0},
                                            stacked({example.input(0, kRunning + step, 1),
                                                     example.input(1, end - length, length)}));
          outputs.push_back(rows_of(both, 1, length));
        }
        return stacked(outputs);
      };
      const Array after_nan = run(NAN);
      EXPECT_TRUE(close(after_nan, run(0), 0)) << first_length;
      EXPECT_TRUE(close(after_nan, example.output(1, 0, first_length + kSteps - 1),
                        error_limit(DType::kBF16)))
          << first_length;
    }
  }
}

// As an engine makes to measure memory, before it has pages to give.
TEST_P(InklingTest, ACallOfPaddingAloneGivesZerosAndTouchesNoCache) {
  const Checkpoint checkpoint = seeded_checkpoint(inkling_config(kTunedGlobal));
  LoadedLayer loaded(context(), checkpoint, {DType::kBF16});
  const PageTable table{loaded.upload({0}, {1, 1})};
  const Array output = loaded.forward_batch({.offsets = loaded.upload({0, 50}, {2}),
                                             .context_lengths = loaded.upload({0}, {1}),
                                             .kv_pages = table,
                                             .conv_pages = table},
                                            random_input(50, kTunedGlobal.hidden));
  EXPECT_EQ(root_mean_square(output.values()), 0);
  for (const char* name : {"kv", "conv"}) {
    EXPECT_EQ(root_mean_square(loaded.download(loaded.cache.pool(name)).values()), 0) << name;
  }
}

// A short prefill and a decode step after `past` tokens, which all lie in one random page. On a
// GPU each is a CUDA graph.
Array run_late(Context& context, const Checkpoint& checkpoint, DType dtype, int past) {
  constexpr int kPage = 64;
  constexpr int kPrefill = 40;
  LoadedLayer loaded(context, checkpoint, {dtype},
                     {.pages = 2, .conv_pages = 2, .page_size = kPage, .conv_page_size = kPage});
  Random random(5);
  const Tensor kv = loaded.cache.pool("kv");
  // Keys this large spread the scores, so that their scaling matters.
  context.copy(kv, Array::normal(random, kv.shape(), 8).rounded_to(DType::kBF16).tensor());
  std::vector<int> pages(past / kPage + 1, 0);
  pages.back() = 1;
  const PageTable table{loaded.upload(pages, {1, std::ssize(pages)})};
  const auto forward = [&](int length, int end) {
    const Batch batch{.offsets = loaded.upload({0, length}, {2}),
                      .max_length = length,
                      .context_lengths = loaded.upload({end}, {1}),
                      .kv_pages = table,
                      .conv_pages = table};
    const Array input = random_input(length, loaded.layer.info().hidden_size, end);
    const Tensor x = loaded.upload(input, dtype);
    const Tensor y = loaded.upload(input, dtype);
    context.reserve_workspace(loaded.layer.workspace_bytes(context, length, 1));
    record(context, [&] { loaded.layer.forward(context, batch, x, loaded.cache, y); })->replay();
    return loaded.download(y);
  };
  const Array prefill = forward(kPrefill, past + kPrefill);
  return stacked({prefill, forward(1, past + kPrefill + 1)});
}

// The CPU stands in for the reference, which would take minutes. Only a GPU runs released sizes.
TEST_P(InklingTest, ScalesLongContexts) {
  if (GetParam().kind == DeviceKind::kReference) GTEST_SKIP() << "too slow";
  constexpr int kPast = 256000;
  InklingConfig config = GetParam().kind == DeviceKind::kCuda
                             ? kInklingGlobalLayer
                             : InklingConfig{16, 1, 1, 32, 16, 1024, 4, false, 128000};
  const Checkpoint scaled = seeded_checkpoint(inkling_config(config));
  config.scaling_floor.reset();
  const Checkpoint unscaled = Checkpoint::from_memory(inkling_config(config), tensors_of(scaled));
  Context cpu({DeviceKind::kCpu});
  const Array actual = run_late(context(), scaled, DType::kBF16, kPast);
  EXPECT_TRUE(close(actual, run_late(cpu, scaled, DType::kF32, kPast), error_limit(DType::kBF16)));
  EXPECT_FALSE(close(actual, run_late(cpu, unscaled, DType::kF32, kPast), 0.03));
}

// Only a GPU runs the released widths. The CPU keeps their window and extent.
TEST_P(InklingTest, MatchesTheCpuInFloat32AtReleasedSizes) {
  if (GetParam().kind == DeviceKind::kReference) GTEST_SKIP() << "too slow";
  const bool on_gpu = GetParam().kind == DeviceKind::kCuda;
  struct Stage {
    int rows;
    int length;
    bool replayed;
  };
  constexpr int kTokens = 1400;
  constexpr std::array kStages = {Stage{1100, 1100, false}, Stage{5, 4, false},
                                  Stage{200, 100, true}, Stage{24, 4, true}, Stage{71, 1, true}};
  Context cpu({DeviceKind::kCpu});
  for (InklingConfig config : {kInklingGlobalLayer, kInklingLocalLayer}) {
    if (!on_gpu) {
      config.hidden = 64;
      config.heads /= config.kv_heads;
      config.kv_heads = 1;
    }
    const Checkpoint checkpoint = seeded_checkpoint(inkling_config(config));
    const Array input = random_input(kTokens, config.hidden);
    const Array expected =
        PooledLayer(cpu, checkpoint, {DType::kF32}, {.tokens = kTokens}).feed(input, {kTokens});
    PooledLayer pooled(context(), checkpoint, {DType::kBF16}, {.tokens = kTokens});
    for (const auto& [rows, length, replayed] : kStages) {
      const std::int64_t done = pooled.pool.lengths()[0];
      const Array x = rows_of(input, done, rows);
      const Array actual = replayed ? pooled.replay(x, length) : pooled.feed(x, {length});
      SCOPED_TRACE(
          concat("local: ", config.local, ", from ", done, ", ", describe_kernels(context())));
      EXPECT_TRUE(close(actual, rows_of(expected, done, rows), error_limit(DType::kBF16)));
      EXPECT_FALSE(ran_kernel(context(), "general"));
    }
  }
}

TEST_P(InklingTest, AnFp8CacheCostsAFewPercentUnlessItSaturates) {
  constexpr int kTokens = 100;
  for (const InklingConfig& config : {kTunedGlobal, kTunedLocal}) {
    const Example example(inkling_config(config), {kTokens});
    const auto error = [&](float k_scale, float v_scale) {
      PooledLayer pooled(
          context(), example.checkpoint, {DType::kBF16},
          {.tokens = kTokens,
           .cache = {.kv_dtype = DType::kF8E4M3, .k_scale = k_scale, .v_scale = v_scale}});
      EXPECT_EQ(pooled.pool.cache().pool("kv").dtype(), DType::kF8E4M3);
      return relative_error(pooled.feed(example.input(0, 0, kTokens), {90, 1}).values(),
                            example.output(0, 0, kTokens).values());
    };
    // Rounding to 3 bits of mantissa costs 2.7%.
    EXPECT_NEAR(error(1, 1), 0.027, 0.005);
    EXPECT_NEAR(error(0.02F, 0.3F), 0.027, 0.005);
    EXPECT_GT(error(1, 1e-3F), 0.3);
  }
}

// With the first column of each input matrix as its bias, it is as if x[0] were larger by 1.
TEST_P(InklingTest, AddsProjectionBiases) {
  constexpr int kTokens = 30;
  for (InklingConfig config : {kTunedGlobal, kOddLocal}) {
    const Checkpoint plain = seeded_checkpoint(inkling_config(config));
    Tensors tensors = tensors_of(plain);
    for (const char* name : {"wq_du", "wk_dv", "wv_dv", "wr_du", "wo_ud"}) {
      tensors[kPrefix + name + ".bias"] = tensors[kPrefix + name + ".weight"].select(1, 0);
    }
    const Array output_bias(tensors[kPrefix + "wo_ud.bias"]);
    const Array input = random_input(kTokens, config.hidden);
    Array shifted = input;
    for (int row = 0; row < kTokens; ++row) shifted.rows(row)[0] += 1;
    Array expected = reference_output(plain, shifted);
    for (std::size_t i = 0; i < expected.values().size(); ++i) {
      expected.values()[i] += output_bias.values()[i % config.hidden];
    }

    config.input_bias = config.output_bias = true;
    const Checkpoint biased = Checkpoint::from_memory(inkling_config(config), tensors);
    for (const DType dtype : {DType::kF32, DType::kBF16}) {
      PooledLayer pooled(context(), biased, {dtype}, {.tokens = kTokens});
      EXPECT_TRUE(close(pooled.feed(input, {kTokens - 1, 1}), expected, error_limit(dtype)));
    }
  }
}

TEST_P(InklingTest, ARefusedCallNamesTheCauseAndChangesNothing) {
  const Example example(inkling_config(kTunedLocal), {4});
  LoadedLayer loaded(context(), example.checkpoint, {DType::kF32});
  const PageTable table{loaded.upload({0}, {1, 1})};
  const Batch batch{.offsets = loaded.upload({0, 4}, {2}),
                    .context_lengths = loaded.upload({4}, {1}),
                    .kv_pages = table,
                    .conv_pages = table};
  const Cache whole = loaded.cache;
  const auto calling = [&](const Batch& given, const char* name, const Tensor& pool) {
    return [&, given, name, pool] {
      loaded.cache = whole;
      loaded.cache.bind(name, pool);
      loaded.forward_batch(given, example.input(0, 0, 4));
    };
  };
  const Tensor kv = whole.pool("kv");
  const Tensor conv = whole.pool("conv");
  EXPECT_THAT(calling(batch, "kv", kv.slice(1, 0, 1)),
              fails_with("kv must be [pages, kv_heads=2, page_size, row], got [1, 1, 64, 256]"));
  EXPECT_THAT(calling(batch, "conv", conv.slice(3, 0, 200)),
              fails_with("conv needs rows of at least 2 * head_dim=256"));
  EXPECT_THAT(calling(loaded.upload({{4}, {0}}), "kv", kv),
              fails_with("batch.context_lengths is missing"));
  EXPECT_EQ(root_mean_square(loaded.download(kv).values()), 0);
  EXPECT_EQ(root_mean_square(loaded.download(conv).values()), 0);

  const auto specifying = [&](const CacheOptions& options) {
    return [&, options] { loaded.layer.cache_spec(options); };
  };
  EXPECT_THAT(specifying({.page_size = 0}), fails_with("page size of pool 'kv' must be from 1"));
  EXPECT_THAT(specifying({.kv_dtype = DType::kI32}), fails_with("kv_dtype must be f8"));
  EXPECT_THAT(specifying({.k_scale = 2}), fails_with("only for an FP8 cache"));
  EXPECT_THAT(specifying({.kv_dtype = DType::kF8E4M3, .v_scale = 0}),
              fails_with("must be positive"));
}

TEST(InklingWeightsTest, RanksSumToTheWholeEvenIfTheyShareKvHeads) {
  InklingConfig config = kOddGlobal;
  config.heads = 12;
  config.input_bias = config.output_bias = true;
  const Example example(inkling_config(config), {20});
  const auto share = [&](int rank, int ranks) {
    return reference_output(example.checkpoint, example.input(0, 0, 20),
                            {DType::kF64, rank, ranks, /*partial_output=*/true});
  };
  for (const int ranks : {2, 4, 12}) {
    Array sum({20, example.hidden});
    for (int rank = 0; rank < ranks; ++rank) {
      std::ranges::transform(sum.values(), share(rank, ranks).values(), sum.values().begin(),
                             std::plus());
    }
    EXPECT_TRUE(close(sum, example.output(0, 0, 20), 1e-12)) << ranks;
  }
  EXPECT_THAT([&] { share(0, 3); }, fails_with("must divide the 2 KV heads or be a multiple"));
}

TEST(InklingWeightsTest, FindsPredictionLayersAndNamesAWrongTensor) {
  const std::string config = with_fields(inkling_config(kOddLocal), R"("num_mtp_layers": 1)");
  const Checkpoint checkpoint = seeded_checkpoint(config, 1);
  const std::string name = "model.mtp.layers.0.transformer_block.attn.rel_logits_proj.proj";
  Context& context = reference_context();
  EXPECT_THAT(Layer::load(context, checkpoint, 1).info().description, testing::HasSubstr("global"));
  Tensors tensors = tensors_of(checkpoint);
  tensors.at(name) = tensors.at(name).transpose(0, 1);
  EXPECT_THAT([&] { Layer::load(context, Checkpoint::from_memory(config, tensors), 1); },
              fails_with("rel_logits_proj.proj"));
}

}  // namespace
}  // namespace attnkit::test
