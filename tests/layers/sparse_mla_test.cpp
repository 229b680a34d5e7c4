// The sparse MLA layer on every back end, against each sequence run whole on the reference.
#include <algorithm>
#include <cmath>

#include "core/fail.hpp"
#include "layers/sparse_fixtures.hpp"
#include "support/errors.hpp"
#include "support/targets.hpp"

namespace attnkit::test {
namespace {

constexpr int kTokens = 100;
constexpr const char* kOnlyInDensePath = "gather_latent";
constexpr double kLeastKept = 0.96;
constexpr CacheOptions kExactIndex{.quantise_index = false};

// A sequence with what it must give. Without rounding, fp32 selects as the reference does.
struct Model {
  explicit Model(const std::string& text)
      : config(text),
        checkpoint(seeded_checkpoint(text)),
        input(random_input(kTokens, describe_layers(checkpoint)[0].hidden_size)),
        expected(sparse_reference(checkpoint, input, kExactIndex)) {}

  Array x(int first, int count) const { return rows_of(input, first, count); }
  Array garbage(int rows) const { return Array({rows, input.tensor().size(1)}, NAN); }

  std::string config;
  Checkpoint checkpoint;
  Array input;
  SparseResult expected;
};

const std::array<Model, 2>& models() {
  static const std::array<Model, 2> both = {Model(sparse_mla_config(kTunedSparse)),
                                            Model(sparse_mla_config(kOddSparse, "glm_moe_dsa"))};
  return both;
}

testing::AssertionResult matches(const SparseResult& actual, const SparseResult& expected) {
  if (actual.lists != expected.lists) return testing::AssertionFailure() << "the lists differ";
  return close(actual.output, expected.output, error_limit(DType::kF32));
}

bool is_padding(const SparseResult& rows) {
  return root_mean_square(rows.output.values()) == 0 &&
         std::ranges::all_of(rows.lists, [](int entry) { return entry == -1; });
}

class SparseMlaLayerTest : public TargetTest {};
ATTNKIT_ON_EVERY_TARGET(SparseMlaLayerTest);

TEST_P(SparseMlaLayerTest, MatchesTheReferenceHoweverASequenceIsCutAndPaged) {
  const std::vector<std::pair<int, std::vector<int>>> feeds = {
      {64, {kTokens}}, {16, {17, 1, 0, 2, 71, 1}}, {7, {1, 3, 37}}, {1, {20, 1}}};
  for (const Model& model : models()) {
    for (const auto& [page_size, cuts] : feeds) {
      SCOPED_TRACE(concat(model.config, " in pages of ", page_size));
      SparseEngine exact(context(), model.checkpoint, {DType::kF32}, 1, kTokens,
                         {.page_size = page_size, .quantise_index = false});
      EXPECT_TRUE(matches(exact.feed(model.input, cuts), model.expected));
      if (GetParam().kind == DeviceKind::kReference) continue;  // it rounds nothing in between
      for (const DType dtype : {DType::kBF16, DType::kF16}) {
        SparseEngine engine(context(), model.checkpoint, {dtype}, 1, kTokens,
                            {.page_size = page_size});
        const Lists& lists = model.expected.lists;
        EXPECT_TRUE(close(engine.feed(model.input, cuts, lists).output, model.expected.output,
                          error_limit(dtype)))
            << dtype;
        EXPECT_GE(share_kept(engine.feed(model.input, cuts).lists, lists, engine.top_k), kLeastKept)
            << dtype;
      }
    }
  }
}

TEST_P(SparseMlaLayerTest, MixesPrefillDecodeDraftsAndPadding) {
  for (const Model& model : models()) {
    SparseEngine engine(context(), model.checkpoint, {DType::kF32}, 4, kTokens, kExactIndex);
    // The last two tokens of sequence 0 are drafts that will be rejected.
    engine.forward({{57, 5, 0, 60}, {57, 5, 0, 60}},
                   stacked({model.x(0, 55), model.garbage(2), model.x(0, 5), model.x(0, 60)}));
    const SparseResult mixed = engine.forward(
        {{4, 70, 2, 1}, {59, 75, 0, 61}}, stacked({model.x(55, 4), model.x(5, 70), model.garbage(2),
                                                   model.x(60, 1), model.garbage(3)}));
    EXPECT_TRUE(matches(mixed.rows(0, 4), model.expected.rows(55, 4)));
    EXPECT_TRUE(matches(mixed.rows(4, 70), model.expected.rows(5, 70)));
    EXPECT_TRUE(is_padding(mixed.rows(74, 2)));
    EXPECT_TRUE(matches(mixed.rows(76, 1), model.expected.rows(60, 1)));
    EXPECT_TRUE(is_padding(mixed.rows(77, 3)));
  }
}

TEST_P(SparseMlaLayerTest, AShortPrefillIsDenseUnlessThatIsForbidden) {
  Context invariant(context().device(), {.portable = GetParam().portable, .batch_invariant = true});
  const Model& model = models()[0];
  // The second sequence continues from 2 tokens, and a row of padding follows.
  const Array input = stacked({model.x(0, 48), model.x(2, 45), model.garbage(1)});
  Lists lists = model.expected.rows(0, 48).lists;
  for (const Lists& more : {model.expected.rows(2, 45).lists, Lists(kTunedSparse.top_k, -1)}) {
    lists.insert(lists.end(), more.begin(), more.end());
  }
  const auto is_dense = [&](Context& on, SparseCall call) {
    SparseEngine engine(on, model.checkpoint, {DType::kF32}, 2, kTokens, kExactIndex);
    engine.forward({{0, 2}, {0, 2}}, model.x(0, 2));
    call.lengths = {48, 45};
    call.contexts = {48, 47};
    const SparseResult result = engine.forward(call, input);
    const bool dense = ran_kernel(on, kOnlyInDensePath);
    EXPECT_TRUE(matches(result.rows(0, 48), model.expected.rows(0, 48)));
    EXPECT_TRUE(matches(result.rows(48, 45), model.expected.rows(2, 45)));
    EXPECT_TRUE(is_padding(result.rows(93, 1)));
    if (call.reuse) return dense;
    // The indexer's keys were cached all the same.
    EXPECT_TRUE(
        matches(engine.forward({{20}, {68}}, model.x(48, 20)), model.expected.rows(48, 20)));
    EXPECT_FALSE(ran_kernel(on, kOnlyInDensePath));
    return dense;
  };
  EXPECT_TRUE(is_dense(context(), {}));
  EXPECT_FALSE(is_dense(context(), {.force_sparse = true}));
  EXPECT_FALSE(is_dense(context(), {.given = lists, .reuse = true}));
  EXPECT_FALSE(is_dense(invariant, {}));
}

TEST_P(SparseMlaLayerTest, SharedAndReusedListsAreOnlyRead) {
  for (const Model& model : models()) {
    const std::int64_t top_k = std::ssize(model.expected.lists) / kTokens;
    // Other lists than the layer would choose: in reverse, with holes, and one empty.
    Lists lists(kTokens * top_k, -1);
    for (int row = 0; row < kTokens - 1; ++row) {
      for (int i = 1; i < top_k && i <= row + 1; i += 2) lists[row * top_k + i] = row + 1 - i;
    }
    const SparseResult expected = sparse_reference(model.checkpoint, model.input, {}, lists);
    ASSERT_FALSE(close(expected.output, model.expected.output, 0.1));
    ASSERT_TRUE(is_padding(expected.rows(kTokens - 1, 1)));

    SparseEngine owner(context(), model.checkpoint, {DType::kF32}, 1, kTokens);
    const std::vector<std::uint8_t> unwritten = owner.bytes_of("index");
    EXPECT_TRUE(matches(owner.feed(model.input, {90, 1}, lists), expected));
    EXPECT_TRUE(owner.bytes_of("index") == unwritten);

    // It ignores the indexer's tensors.
    const Checkpoint sharing = Checkpoint::from_memory(
        with_fields(model.config, R"("index_topk_pattern": "S")"), tensors_of(model.checkpoint));
    SparseEngine shared(context(), sharing, {DType::kF32}, 1, kTokens);
    EXPECT_FALSE(shared.loaded.cache.contains("index"));
    EXPECT_TRUE(matches(shared.forward({{kTokens}, {kTokens}, lists}, model.input), expected));
    EXPECT_THAT([&] { shared.loaded.forward_batch(shared.batch({1}, {1}), model.x(0, 1)); },
                fails_with("has no indexer, so it needs the indices"));
  }
}

TEST_P(SparseMlaLayerTest, Fp8CachesCostAFewPercentUnlessTheySaturate) {
  if (GetParam().kind == DeviceKind::kReference) GTEST_SKIP() << "it is the judge";
  struct Format {
    CacheOptions options;
    double least;
    double most;
  };
  constexpr DType kFp8 = DType::kF8E4M3;
  const Model& model = models()[0];
  const Lists& lists = model.expected.lists;
  for (const auto& [options, least, most] :
       {Format{{.kv_dtype = DType::kU8}, 0.02, 0.06}, Format{{.kv_dtype = kFp8}, 0.02, 0.07},
        Format{{.kv_dtype = kFp8, .k_scale = 0.03F}, 0.02, 0.07},
        Format{{.kv_dtype = kFp8, .k_scale = 0.03F, .q_scale = 0.2F}, 0.03, 0.09},
        Format{{.kv_dtype = kFp8, .k_scale = 1e-3F}, 0.3, 2},
        Format{{.kv_dtype = kFp8, .q_scale = 1e-4F}, 0.3, 2}}) {
    SCOPED_TRACE(concat(*options.kv_dtype, " ", options.k_scale, " ", options.q_scale.value_or(0)));
    const auto error = [&, options = options](DType dtype, const Array& expected) {
      SparseEngine engine(context(), model.checkpoint, {dtype}, 1, kTokens, options);
      return relative_error(engine.feed(model.input, {97, 1}, lists).output.values(),
                            expected.values());
    };
    EXPECT_THAT(error(DType::kBF16, model.expected.output),
                testing::AllOf(testing::Gt(least), testing::Lt(most)));
    // fp32 rounds hardly any value to another FP8 one than the reference does.
    const SparseResult rounded = sparse_reference(model.checkpoint, model.input, options, lists);
    EXPECT_LT(error(DType::kF32, rounded.output), 1e-3);
  }
}

TEST_P(SparseMlaLayerTest, CallsWithoutRealTokensGiveZerosAndTouchNoCache) {
  const Model& model = models()[0];
  SparseEngine engine(context(), model.checkpoint, {DType::kBF16}, 1, kTokens);
  const auto before = std::pair(engine.bytes_of("latent"), engine.bytes_of("index"));
  EXPECT_TRUE(is_padding(engine.forward({{40}, {0}}, model.garbage(40))));
  EXPECT_TRUE(is_padding(engine.forward({{}, {}}, model.garbage(40))));
  engine.forward({{0}, {0}}, model.garbage(0));
  for (const int length : {40, 90}) {  // dense and sparse
    Batch cut = engine.batch({length}, {length});
    cut.live_tokens = 0;
    EXPECT_TRUE(is_padding(engine.forward(cut, {}, model.garbage(length))));
  }
  Batch unstored = engine.batch({3}, {3});
  unstored.kv_pages.token_slots = engine.loaded.upload({-1, -1, -1}, {3});
  engine.forward(unstored, {}, model.x(0, 3));
  EXPECT_TRUE(std::pair(engine.bytes_of("latent"), engine.bytes_of("index")) == before);
}

TEST_P(SparseMlaLayerTest, ARecordedStepCrossesFromAllKeysToASelection) {
  const Model& model = models()[0];
  const PoolOptions options{.tokens = kTokens, .cache = {.page_size = 16, .quantise_index = false}};
  for (const int length : {1, 4}) {
    PooledLayer pooled(context(), model.checkpoint, {DType::kF32}, options);
    pooled.feed(model.x(0, 40), {40});
    EXPECT_TRUE(close(pooled.replay(model.x(40, 16), length), model.expected.rows(40, 16).output,
                      error_limit(DType::kF32)));
  }
}

TEST_P(SparseMlaLayerTest, SelectionNeedsNoRoomForAllScores) {
  constexpr int kPositions = 1 << 20;
  const Model& model = models()[1];
  SparseEngine engine(context(), model.checkpoint, {DType::kF32}, 1, kTokens, kExactIndex);
  Batch batch = engine.batch({kTokens}, {kTokens});
  batch.max_context.reset();
  std::vector<int> pages(kPositions / 64, 1);
  pages[0] = 0;
  batch.kv_pages.pages = engine.loaded.upload(pages, {1, std::ssize(pages)});
  engine.workspace = engine.loaded.layer.workspace_bytes(context(), kTokens, 1, kPositions);
  const SparseResult roomy = engine.forward(batch, {}, model.input);
  *engine.workspace -= std::size_t{200} << 20;
  const SparseResult tight = engine.forward(batch, {}, model.input);
  EXPECT_TRUE(matches(tight, model.expected));
  EXPECT_TRUE(same_values(tight.output.values(), roomy.output.values()));

  const auto bytes = [&](std::int64_t positions) {
    return engine.loaded.layer.workspace_bytes(context(), 4096, 1, positions);
  };
  EXPECT_EQ(engine.loaded.layer.workspace_bytes(context(), 4096, 1), bytes(202752));
  EXPECT_LT(bytes(131072), std::size_t{512} << 20);  // all scores would take 2 GiB
}

// On the CPU. The selection's rounds as the device does, so that few keys swap by chance.
struct Judges {
  SparseEngine attention;
  SparseEngine selection;
};

// Recomputes a call's last rows from a copy of the cache.
void expect_tail_matches(SparseEngine& engine, Judges& cpu, const Array& input, int context) {
  const auto length = static_cast<int>(input.tensor().size(0));
  const int tail = std::min(length, 4);
  const Layer& layer = engine.loaded.layer;
  Context& device = engine.loaded.context;
  const Batch batch = engine.batch({length}, {context});
  const Tensor x = engine.loaded.upload(input, DType::kBF16);
  const Buffer y = device.allocate(DType::kBF16, x.shape());
  const Buffer indices = device.allocate(DType::kI32, {length, engine.top_k});
  device.reserve_workspace(layer.workspace_bytes(device, length, 1));
  record(device, [&] {
    layer.forward(device, batch, x, engine.loaded.cache, y.tensor(), {indices.tensor()});
  })->replay();
  SCOPED_TRACE(concat(length, " tokens up to ", context, ", ", describe_kernels(device)));

  Lists lists(tail * engine.top_k);
  device.copy(tensor_of(lists, engine.top_k), indices.tensor().slice(0, length - tail, tail));
  for (const char* name : {"latent", "index"}) {
    for (SparseEngine* judge : {&cpu.attention, &cpu.selection}) {
      device.copy(judge->loaded.cache.pool(name), engine.loaded.cache.pool(name));
    }
  }
  const Array rows = rows_of(input, length - tail, tail);
  EXPECT_TRUE(close(engine.loaded.download(y.tensor().slice(0, length - tail, tail)),
                    cpu.attention.forward({{tail}, {context}, lists, /*reuse=*/true}, rows).output,
                    error_limit(DType::kBF16)));
  EXPECT_GE(share_kept(lists, cpu.selection.forward({{tail}, {context}}, rows).lists, engine.top_k),
            kLeastKept);
}

// Only a GPU runs the released sizes, on which each call is a CUDA graph.
TEST_P(SparseMlaLayerTest, MatchesTheCpuAtReleasedSizesAndLongContexts) {
  if (GetParam().kind == DeviceKind::kReference) GTEST_SKIP() << "too slow";
  const bool on_gpu = GetParam().kind == DeviceKind::kCuda;
  Context cpu({DeviceKind::kCpu});
  for (const bool glm : {false, true}) {
    SparseMlaSizes sizes = glm ? kGlm5 : kDeepSeekV32;
    if (!on_gpu) {
      sizes = {64, 2, 32, 512, sizes.plain, 64, sizes.value_dim, sizes.index_heads, 128, 128};
    }
    const auto piece = static_cast<int>(sizes.top_k);
    const int positions = (on_gpu && !glm ? 64 : 4) * piece;
    const Checkpoint checkpoint =
        seeded_checkpoint(sparse_mla_config(sizes, glm ? "glm_moe_dsa" : "deepseek_v32"));
    const CacheOptions format{.kv_dtype = glm ? DType::kU8 : DType::kBF16};
    SparseEngine engine(context(), checkpoint, {DType::kBF16}, 1, positions, format);
    Judges judge{{cpu, checkpoint, {DType::kF32}, 1, positions, format},
                 {cpu, checkpoint, {DType::kBF16}, 1, positions, format}};
    const Array input = random_input(piece, sizes.hidden);

    expect_tail_matches(engine, judge, input, piece);
    EXPECT_TRUE(ran_kernel(context(), kOnlyInDensePath));
    const Tensor x = engine.loaded.upload(input, DType::kBF16);
    const Buffer y = context().allocate(DType::kBF16, x.shape());
    for (int end = 2 * piece; end < positions; end += piece) {
      engine.loaded.layer.forward(context(), engine.batch({piece}, {end}), x, engine.loaded.cache,
                                  y.tensor());
    }
    expect_tail_matches(engine, judge, rows_of(input, 0, piece - 3), positions - 3);
    expect_tail_matches(engine, judge, random_input(2, sizes.hidden, 2), positions - 1);
    expect_tail_matches(engine, judge, random_input(1, sizes.hidden, 3), positions);
  }
}

// With a short latent and many index heads, the dense path takes more room than the sparse one.
TEST_P(SparseMlaLayerTest, TheWorkspaceHoldsADenseCallThatMakesLists) {
  if (GetParam().kind == DeviceKind::kReference) GTEST_SKIP() << "too slow";
  constexpr SparseMlaSizes kSizes{64, 16, 32, 192, 128, 64, 128, 32, 128, 2048};
  constexpr int kRows = 1024;
  constexpr int kContext = 2000;
  SparseEngine engine(context(), seeded_checkpoint(sparse_mla_config(kSizes, "glm_moe_dsa")),
                      {DType::kF32}, 1, kSizes.top_k);
  LoadedLayer& loaded = engine.loaded;
  const Tensor x = loaded.upload(random_input(kRows, kSizes.hidden), DType::kF32);
  const Buffer y = context().allocate(DType::kF32, x.shape());
  const Buffer lists = context().allocate(DType::kI32, {kRows, kSizes.top_k});
  const std::size_t bytes = loaded.layer.workspace_bytes(context(), kRows, 1, kContext);
  const Buffer workspace = context().allocate(DType::kU8, {static_cast<std::int64_t>(bytes)});
  context().use_workspace(workspace.tensor().data(), bytes);
  EXPECT_NO_THROW(loaded.layer.forward(context(), engine.batch({kRows}, {kContext}), x,
                                       loaded.cache, y.tensor(), {lists.tensor()}));
  EXPECT_TRUE(ran_kernel(context(), kOnlyInDensePath));
  context().synchronize();
  context().use_workspace(nullptr, 0);
}

TEST_P(SparseMlaLayerTest, ARefusedCallNamesTheCauseAndChangesNothing) {
  const Model& model = models()[1];
  SparseEngine engine(context(), model.checkpoint, {DType::kF32}, 1, kTokens);
  LoadedLayer& loaded = engine.loaded;
  const auto before = std::pair(engine.bytes_of("latent"), engine.bytes_of("index"));
  const Tensor x = loaded.upload(model.x(0, 4), DType::kF32);
  const Batch batch = engine.batch({4}, {4});
  context().reserve_workspace(loaded.layer.workspace_bytes(context(), 4, 1));
  const auto calling = [&](const Selection& selection, const Cache& cache) {
    return
        [&, selection, cache] { loaded.layer.forward(context(), batch, x, cache, x, selection); };
  };
  const Tensor lists = loaded.upload(Lists(4 * engine.top_k, 4), {4, engine.top_k});
  const Cache& cache = loaded.cache;
  EXPECT_THAT(calling({.reuse = true}, cache), fails_with("reuse needs the indices"));
  EXPECT_THAT(calling({lists.slice(1, 0, 8)}, cache), fails_with("must be [tokens, top_k=20]"));
  EXPECT_THAT(calling({lists.slice(0, 0, 3)}, cache), fails_with("each of the 4 tokens"));
  EXPECT_THAT([&] { context().validate(calling({lists, true}, cache)); },
              fails_with("is 4, but its sequence has 4 tokens"));
  Cache changed = cache;
  changed.bind("index", cache.pool("index").slice(0, 0, 1));
  EXPECT_THAT(calling({}, changed), fails_with("index must be [pages=2, page_size=64, row=16]"));
  changed.set_q_scale(1);
  EXPECT_THAT(calling({}, changed), fails_with("q_scale needs a latent pool of type f8"));
  context().use_workspace(nullptr, 0);
  EXPECT_THAT(calling({}, cache), fails_with("needs a workspace of"));
  EXPECT_TRUE(std::pair(engine.bytes_of("latent"), engine.bytes_of("index")) == before);

  const auto specifying = [&](const CacheOptions& options) {
    return [&, options] { loaded.layer.cache_spec(options); };
  };
  EXPECT_THAT(specifying({.kv_dtype = DType::kU8}), fails_with("needs kv_lora_rank=512"));
  EXPECT_THAT(specifying({.kv_dtype = DType::kI32}), fails_with("kv_dtype must be f8"));
  EXPECT_THAT(specifying({.q_scale = 1}), fails_with("only for a cache of type f8"));
  EXPECT_THAT(specifying({.v_scale = 2}), fails_with("has no v_scale"));
  EXPECT_THAT(specifying({.kv_dtype = DType::kF8E4M3, .q_scale = 0}), fails_with("be positive"));

  LoadedLayer other(context(), seeded_checkpoint(gdn_config(kOddSizes)), {DType::kF32});
  EXPECT_THAT([&] { other.layer.forward(context(), batch, x, other.cache, x, {lists}); },
              fails_with("a selection is for sparse MLA, but this layer is gdn"));
}

}  // namespace
}  // namespace attnkit::test
