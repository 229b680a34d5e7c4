// A first call, the support query, bad batches and far memory, on every layer.
#include <unistd.h>

#include <cmath>
#include <cstdlib>

#include "core/fail.hpp"
#include "pool/models.hpp"
#include "support/allocations.hpp"
#include "support/errors.hpp"

namespace attnkit::test {
namespace {

namespace fs = std::filesystem;

class Safety : public TargetTest {
 protected:
  static void each(const std::function<void(const Model&)>& body) {
    for_each_model(GetParam(), body);
  }
  static bool on_gpu() { return GetParam().kind == DeviceKind::kCuda; }
};
ATTNKIT_ON_EVERY_TARGET(Safety);

// A layer that has everything for its calls, and has made none.
struct ColdLayer {
  static constexpr std::array<std::int64_t, 5> kLengths = {70, 1, 3, 33, 9};
  static constexpr std::int64_t kTokens = 116;

  ColdLayer(Context& context, const Model& served)
      : model(served),
        server(context, served.load(context), {.tokens = kTokens}),
        input(random_input(kTokens, server.layer.info().hidden_size)),
        x(context.allocate(served.dtype, input.tensor().shape())),
        y(context.allocate(served.dtype, input.tensor().shape())),
        table(context.allocate(DType::kI32, {1024})) {
    context.copy(x.tensor(), input.tensor());
    context.reserve_workspace(server.pool.workspace_bytes(context, kLengths[0]));
  }

  // Capturing fails if a call allocates device memory or waits.
  void run() {
    Context& context = server.context;
    for (const std::int64_t length : kLengths) {
      const std::int64_t done = server.pool.lengths()[0];
      const SequencePool::Plan plan = server.pool.plan(std::array{length});
      const Tensor entries = table.tensor().slice(0, 0, plan.table().numel());
      context.copy(entries, plan.table());
      std::int64_t allocated = 0;
      record(context, [&] {
        allocated -= allocations();
        server.pool.run(context, plan, entries, x.tensor().slice(0, done, length),
                        y.tensor().slice(0, done, length));
        allocated += allocations();
      })->replay();
      server.pool.commit(plan);
      // The first call sizes the lists with which the CPU checks a batch.
      if (done > 0 && context.device().kind == DeviceKind::kCpu) {
        EXPECT_EQ(allocated, 0) << model.name << ", " << length << " tokens";
      }
    }
  }

  Model model;
  Server server;
  Array input;
  Buffer x, y, table;
};

// Leaves between 64 and 66 MiB.
std::vector<Buffer> take_device_memory(Context& context) {
  const Buffer spared = context.allocate(DType::kU8, {64 << 20});
  std::vector<Buffer> taken;
  for (std::int64_t bytes = std::int64_t{1} << 36; bytes >= 2 << 20;) {
    try {
      taken.push_back(context.allocate(DType::kU8, {bytes}));
    } catch (const Error&) {
      bytes /= 2;
    }
  }
  return taken;
}

// It runs itself again in a new process, which finds no program and has a read-only home.
// On a GPU it takes all memory, so nothing else may run there meanwhile.
TEST_P(Safety, ColdStart) {
  if (std::getenv("ATTNKIT_TEST_COLD") == nullptr) {
    const TemporaryFolder home;
    fs::permissions(home.path(), fs::perms::owner_write, fs::perm_options::remove);
    const std::string command = concat(
        "cd '", home.path().string(), "' && ATTNKIT_TEST_COLD=1 PATH=/nowhere HOME=\"$PWD\" ",
        "XDG_CACHE_HOME=\"$PWD\" TMPDIR=\"$PWD\" /proc/", getpid(),
        "/exe --gtest_brief=1 --gtest_filter=Safety.ColdStart/", GetParam().name);
    EXPECT_EQ(std::system(command.c_str()), 0);  // NOLINT(bugprone-command-processor)
    for (const auto& entry : fs::recursive_directory_iterator(home.path())) {
      EXPECT_TRUE(entry.is_directory()) << entry.path() << " was written";
    }
    return;
  }
  std::vector<ColdLayer> layers;
  each([&](const Model& model) { layers.emplace_back(context(), model); });
  const std::vector<Buffer> taken =
      on_gpu() ? take_device_memory(context()) : std::vector<Buffer>();
  for (ColdLayer& cold : layers) EXPECT_NO_THROW(cold.run()) << cold.model.name;
  for (const ColdLayer& cold : layers) {
    Array output(cold.input.tensor().shape());
    context().copy(output.tensor(), cold.y.tensor());
    const Layer exact = Model{"", cold.model.config, DType::kF64}.load(reference_context());
    EXPECT_TRUE(close(output,
                      Server(reference_context(), exact, {.tokens = ColdLayer::kTokens})
                          .forward({ColdLayer::kTokens}, cold.input),
                      error_limit(cold.model.dtype)))
        << cold.model.name;
  }
}

// A replay would repeat the call without the pool's knowledge.
TEST_P(Safety, APoolsOwnCallRefusesCapture) {
  if (!on_gpu()) GTEST_SKIP() << "only a GPU captures";
  each([&](const Model& model) {
    ColdLayer cold(context(), model);
    SequencePool& pool = cold.server.pool;
    const auto step = [&] {
      pool.forward(context(), std::array{std::int64_t{1}}, cold.x.tensor().slice(0, 0, 1),
                   cold.y.tensor().slice(0, 0, 1));
    };
    record(context(), [&] { EXPECT_THAT(step, fails_with("cannot be captured")) << model.name; });
    EXPECT_EQ(pool.lengths()[0], 0);
    step();
    context().synchronize();
    EXPECT_EQ(pool.lengths()[0], 1);
  });
}

// What a call threw, or else the kernels that it considered.
std::string outcome_of(Context& context, const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    return concat("refused, ", static_cast<int>(error.kind()), ": ", error.what());
  }
  return describe_kernels(context);
}

TEST_P(Safety, ValidateGivesTheCallsAnswerAndRunsNothing) {
  each([](const Model& model) {
    Server server(context(), model.load(context()), {.tokens = 100});
    SequencePool& pool = server.pool;
    const std::int64_t hidden = server.layer.info().hidden_size;
    const Buffer x = context().allocate(model.dtype, {70, hidden});
    const Buffer y = context().allocate(model.dtype, {70, hidden});
    const Buffer other_type = context().allocate(DType::kF16, {70, hidden});
    context().copy(x.tensor(), random_input(70, hidden).tensor());
    const auto expect_same_answer = [&](const Tensor& output, bool refused) {
      const std::int64_t rows = output.size(0);
      const auto call = [&] {
        pool.forward(context(), std::array{rows}, x.tensor().slice(0, 0, rows), output);
      };
      const auto held = [&] {
        return std::pair{pool.lengths(), pool_bytes(context(), pool.cache(), pool.cache_spec())};
      };
      const auto before = held();
      const std::string answer = outcome_of(context(), [&] { context().validate(call); });
      EXPECT_TRUE(held() == before);
      EXPECT_EQ(answer.starts_with("refused"), refused) << answer;
      EXPECT_EQ(answer, outcome_of(context(), call));
    };
    context().use_workspace(nullptr, 0);
    expect_same_answer(y.tensor(), true);
    context().reserve_workspace(pool.workspace_bytes(context(), 70));
    expect_same_answer(other_type.tensor(), true);
    expect_same_answer(y.tensor(), false);
    expect_same_answer(y.tensor().slice(0, 0, 1), false);
  });
}

// Two new sequences of 3 tokens in a cache of two slots, or two pages.
struct EngineCall {
  static constexpr CacheOptions kCache{
      .slots = 2, .pages = 2, .conv_pages = 2, .page_size = 4, .quantise_index = false};

  EngineCall(Context& context, const Layer& layer)
      : engine(context, layer, kCache), input(random_input(6, layer.info().hidden_size)) {}

  Batch batch(int second_place, int second_context = 3) {
    Batch result = engine.upload({{3, 3}, {0, second_place}});
    result.context_lengths = engine.upload({3, second_context}, {2});
    result.kv_pages.pages = result.conv_pages.pages = engine.upload({0, second_place}, {2, 1});
    return result;
  }
  std::vector<std::uint8_t> cache_bytes() {
    return pool_bytes(engine.context, engine.cache, engine.layer.cache_spec(kCache));
  }

  LoadedLayer engine;
  Array input;
};

TEST_P(Safety, ValidateFindsBadSlotsPagesAndLengthsOnAnyDevice) {
  each([](const Model& model) {
    EngineCall call(context(), model.load(context()));
    const bool paged = call.engine.layer.info().paging.has_value();
    const auto validating = [&](const Batch& batch) {
      return
          [&, batch] { context().validate([&] { call.engine.forward_batch(batch, call.input); }); };
    };
    EXPECT_NO_THROW(validating(call.batch(1))());
    EXPECT_THAT(validating(call.batch(2)), fails_with("but the pool has 2"));
    EXPECT_THAT(validating(call.batch(0)), fails_with(paged ? "two tokens" : "slot 0 twice"));
    if (paged) {
      EXPECT_THAT(validating(call.batch(1, 5)), fails_with("context_lengths[1] must be"));
    }
    Batch falling = call.batch(1);
    falling.offsets = call.engine.upload({0, 7, 6}, {3});
    EXPECT_THAT(validating(falling), fails_with("offsets[1] must be"));
  });
}

TEST_P(Safety, AGpuTakesWhatLiesOutsideThePoolAsPadding) {
  if (!on_gpu()) GTEST_SKIP() << "the CPU refuses it";
  each([](const Model& model) {
    const Layer layer = model.load(context());
    EngineCall padded(context(), layer);
    const Array expected = padded.engine.forward_batch(padded.batch(-1, 0), padded.input);
    for (const int place : {2, INT32_MAX, INT32_MIN}) {
      EngineCall call(context(), layer);
      const Array output = call.engine.forward_batch(call.batch(place), call.input);
      // A sequence that attends to a missing page has an unspecified output.
      const int rows = layer.info().paging ? 3 : 6;
      EXPECT_TRUE(
          close(rows_of(output, 0, rows), rows_of(expected, 0, rows), error_limit(model.dtype)))
          << place;
      EXPECT_TRUE(call.cache_bytes() == padded.cache_bytes()) << place;
    }
  });
}

// The buffer spans gigabytes, but on the CPU only the pages in use are touched.
TEST_P(Safety, RowsAndPagesPast2To31GiveTheSameBits) {
  constexpr std::int64_t kStride = 1 << 24;
  constexpr int kTokens = 130;
  constexpr int kFarPage = 129;
  constexpr CacheOptions kCache{.page_size = 256, .conv_page_size = 256, .quantise_index = false};
  Buffer far;
  try {
    far = context().allocate(DType::kF32, {kTokens, kStride});
  } catch (const Error& error) {
    GTEST_SKIP() << error.what();
  }
  each([&](const Model& model) {
    LoadedLayer loaded(context(), model.load(context()), kCache);
    const Layer& layer = loaded.layer;
    const std::int64_t hidden = layer.info().hidden_size;
    const Array input = random_input(kTokens, hidden);
    Batch batch = loaded.upload({{kTokens}, {0}, /*has_state=*/{0}});
    batch.context_lengths = loaded.upload({kTokens}, {1});
    batch.kv_pages.pages = batch.conv_pages.pages = loaded.upload({0}, {1, 1});
    const Array expected = loaded.forward_batch(batch, input);

    const Tensor lines(far.tensor().data(), model.dtype, {kTokens, kStride}, far.tensor().device());
    const Tensor x = lines.slice(1, 0, hidden);
    const Tensor y = lines.slice(1, 128, hidden);
    for (int t = 0; t < kTokens; ++t) context().copy(x.select(0, t), input.tensor().select(0, t));
    // Slots, and sparse MLA's pages, have far tests of their own.
    if (layer.info().paging && !layer.info().sparsity) {
      std::int64_t begin = 256;
      for (const PoolSpec& pool : layer.cache_spec(kCache).pools) {
        const Dims page = {pool.shape[1], pool.shape[2], pool.shape[3]};
        const std::int64_t size = page[0] * page[1] * page[2];
        // The reference keeps fp64 pools, but takes any.
        loaded.cache.bind(
            pool.name, lines.slice(1, std::exchange(begin, begin + size), size).unflatten(1, page));
      }
      batch.kv_pages.pages = batch.conv_pages.pages = loaded.upload({kFarPage}, {1, 1});
    }
    context().reserve_workspace(layer.workspace_bytes(context(), kTokens, 1));
    layer.forward(context(), batch, x, loaded.cache, y);
    Array output(input.tensor().shape());
    for (int t = 0; t < kTokens; ++t) context().copy(output.tensor().select(0, t), y.select(0, t));
    EXPECT_TRUE(close(output, expected, GetParam().kind == DeviceKind::kReference ? 1e-6 : 0));
  });
}

}  // namespace
}  // namespace attnkit::test
