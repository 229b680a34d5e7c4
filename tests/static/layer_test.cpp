// The layer's step and its paged forward on every back end. The reference back end is held to
// transformers by the Python tests.
#include <cmath>

#include "attnkit/attnkit.hpp"
#include "core/elements.hpp"
#include "layers/seeded.hpp"
#include "layers/staged_step.hpp"
#include "support/errors.hpp"
#include "support/host_tensors.hpp"
#include "support/staging.hpp"
#include "support/targets.hpp"

namespace attnkit::test {
namespace {

constexpr std::int64_t kHidden = 24;
constexpr std::array kStyles = {CacheStyle::kShiftPointer, CacheStyle::kSmartMask};

std::string config(const std::string& type, int heads, int kv_heads, int dim,
                   const std::string& more = "") {
  return R"({"model_type": ")" + type + R"(", "num_hidden_layers": 1, "hidden_size": 24)" +
         R"(, "num_attention_heads": )" + std::to_string(heads) + R"(, "num_key_value_heads": )" +
         std::to_string(kv_heads) + R"(, "head_dim": )" + std::to_string(dim) + more + "}";
}

std::string window_of(int size) {
  return R"(, "use_sliding_window": true, "max_window_layers": 0, "sliding_window": )" +
         std::to_string(size);
}

const std::string kLlama = config("llama", 4, 1, 64);
const std::string kQwen2 = config("qwen2", 3, 3, 6);
const std::string kQwen3 = config("qwen3", 6, 2, 34, window_of(70) + R"(, "attention_bias": true)");

Array input_of(std::int64_t batch, std::int64_t tokens) {
  Random random(tokens);
  return Array::normal(random, {batch, tokens, kHidden}).rounded_to(DType::kBF16);
}

// Each sequence through Layer::forward, in calls of `chunk` tokens.
Array paged_output(Context& context, const Checkpoint& checkpoint, DType dtype, const Array& input,
                   std::int64_t chunk) {
  const Tensor x = input.tensor();
  const std::int64_t batch = x.size(0);
  const Layer layer = Layer::load(context, checkpoint, 0, {.dtype = dtype});
  SequencePool pool(context, layer, {batch, x.size(1), 50, {.page_size = 16}});
  context.reserve_workspace(pool.workspace_bytes(context, batch * chunk));
  const Array output(x.shape());
  for (std::int64_t done = 0; done < x.size(1); done += chunk) {
    const std::int64_t rows = std::min(chunk, x.size(1) - done);
    const Buffer in = context.allocate(dtype, {batch, rows, kHidden});
    const Buffer out = context.allocate(dtype, {batch, rows, kHidden});
    const Dims flat = {batch * rows, kHidden};
    context.copy(in.tensor(), x.slice(1, done, rows));
    pool.forward(context, std::vector(batch, rows), in.tensor().reshape(flat),
                 out.tensor().reshape(flat));
    context.copy(output.tensor().slice(1, done, rows), out.tensor());
  }
  return output;
}

Array expected_output(const Checkpoint& checkpoint, const Array& input) {
  return paged_output(reference_context(), checkpoint, DType::kF64, input, input.tensor().size(1));
}

// A layer under a manager.
class Stepper {
 public:
  Stepper(Context& context, const Checkpoint& checkpoint, const StaticLayerOptions& layer_options,
          const StaticOptions& options)
      : context_(context),
        layer_(StaticLayer::load(context, checkpoint, 0, layer_options)),
        manager(describe_static_model(checkpoint), options) {}

  // One prepared step. Its padding is NaN.
  Array run(const StaticStep& step, const Tensor& rows) {
    const Array padded({rows.size(0), step.length, kHidden}, std::nan(""));
    convert(padded.tensor().slice(1, 0, rows.size(1)), rows);
    step_from_host(context_, layer_, padded.tensor(), step.layers[0], padded.tensor());
    return Array(padded.tensor().slice(1, 0, rows.size(1)));
  }

  Array feed(const Array& input, const std::vector<std::int64_t>& chunks) {
    const Tensor x = input.tensor();
    const Array output(x.shape());
    for (std::int64_t done = 0, call = 0; done < x.size(1); ++call) {
      const std::int64_t rows = std::min(chunks[call % chunks.size()], x.size(1) - done);
      convert(output.tensor().slice(1, done, rows),
              run(manager.prepare(rows), x.slice(1, done, rows)).tensor());
      manager.commit(0, rows);
      done += rows;
    }
    return output;
  }

 private:
  Context& context_;
  StaticLayer layer_;

 public:
  StaticManager manager;
};

void fill(const Tensor& tensor, double value) {
  convert(tensor, Array(tensor.shape(), value).tensor());
}

class StaticStepTest : public TargetTest {};
ATTNKIT_ON_EVERY_TARGET(StaticStepTest);

TEST_P(StaticStepTest, EveryLayoutAndStepLengthMatchesThePagedReference) {
  const Array input = input_of(2, 160);
  for (const std::string& text : {kLlama, kQwen2, kQwen3}) {
    const Checkpoint checkpoint = seeded_checkpoint(text);
    const Array expected = expected_output(checkpoint, input);
    for (int variant = 0; variant < (GetParam().kind == DeviceKind::kReference ? 4 : 8);
         ++variant) {
      const DType dtype = std::array{DType::kF32, DType::kBF16, DType::kF16}[variant % 3];
      const RopeLayout layout =
          variant % 4 == 3 ? RopeLayout::kInterleaved : RopeLayout::kHalfSplit;
      Stepper stepper(context(), checkpoint, {.dtype = dtype, .rope_layout = layout},
                      {.step_lengths = {1, 4, 70},
                       .cache_lengths = {text == kQwen3 ? 69 + variant * 30 : 200},
                       .batch = 2,
                       .style = kStyles[variant % 2],
                       .split_heads = variant % 5 == 1,
                       .transposed_keys = (variant & 2) != 0,
                       .rope_layout = layout,
                       .cache_dtype = dtype,
                       .mask_dtype = dtype,
                       .mask_hidden = variant == 4 ? -1e4 : -INFINITY});
      EXPECT_LT(
          relative_error(stepper.feed(input, {67, 1, 3, 70, 1, 4}).values(), expected.values()),
          error_limit(dtype))
          << text << ", variant " << variant;
    }
  }
}

TEST_P(StaticStepTest, AStepNeedsNoCache) {
  const Checkpoint checkpoint = seeded_checkpoint(kQwen2);
  const Array input = input_of(2, 70);
  Stepper stepper(context(), checkpoint, {.dtype = DType::kF32}, {{75}, {0}, /*batch=*/2});
  EXPECT_LT(relative_error(stepper.feed(input, {70}).values(),
                           expected_output(checkpoint, input).values()),
            error_limit(DType::kF32));
}

TEST_P(StaticStepTest, ThePagedForwardMatchesAStepWithoutACache) {
  const Array input = input_of(2, 130);
  for (const std::string& text : {kLlama, kQwen3}) {
    const Checkpoint checkpoint = seeded_checkpoint(text);
    const Array expected =
        Stepper(reference_context(), checkpoint, {.dtype = DType::kF64},
                {.step_lengths = {130}, .cache_lengths = {text == kLlama ? 0 : 69}, .batch = 2})
            .feed(input, {130});
    for (const auto& [dtype, chunk] : {std::pair{DType::kF32, 43}, {DType::kBF16, 129}}) {
      EXPECT_LT(relative_error(paged_output(context(), checkpoint, dtype, input, chunk).values(),
                               expected.values()),
                error_limit(dtype));
    }
  }
}

// A long cache is cut into parts, and in a ring its tokens are two runs.
TEST_P(StaticStepTest, LinkedRowsOnALongCacheMatchTheReference) {
  const RowLinks links = lookahead_links(3, 1, 2);
  struct Variant {
    int dim;
    DType dtype;
    bool transposed;
  };
  for (const Variant& variant : {Variant{32, DType::kF32, false},
                                 {32, DType::kF32, true},
                                 {64, DType::kF16, false},
                                 {128, DType::kBF16, false}}) {
    const Checkpoint checkpoint =
        seeded_checkpoint(config("qwen2", 6, 2, variant.dim, window_of(1100)));
    const auto output_on = [&](Context& where) {
      Stepper stepper(where, checkpoint, {.dtype = variant.dtype},
                      {.step_lengths = {7, 100},
                       .cache_lengths = {1400},
                       .batch = 2,
                       .style = CacheStyle::kSmartMask,
                       .transposed_keys = variant.transposed,
                       .cache_dtype = variant.dtype});
      Random random(1);
      while (stepper.manager.position() < 1900) {
        const StaticLayerIo& io = stepper.manager.prepare(100).layers[0];
        for (const Tensor& fresh : {io.new_keys, io.new_values}) {
          convert(fresh, Array::normal(random, fresh.shape()).tensor());
        }
        stepper.manager.commit(0, 100);
      }
      return stepper.run(stepper.manager.prepare(links), input_of(2, 6).tensor());
    };
    const Array actual = output_on(context());
    EXPECT_EQ(ran_kernel(context(), "masked_attention_mma"),
              GetParam().kind == DeviceKind::kCuda && variant.dtype != DType::kF32)
        << describe_kernels(context());
    EXPECT_LT(relative_error(actual.values(), output_on(reference_context()).values()),
              error_limit(variant.dtype));
  }
}

TEST_P(StaticStepTest, GarbageInHiddenSlotsChangesNoBit) {
  const Checkpoint checkpoint = seeded_checkpoint(config("qwen2", 4, 2, 64, window_of(8)));
  const Array input = input_of(1, 13);
  for (int variant = 0; variant < 8; ++variant) {
    const DType dtype = (variant & 4) != 0 ? DType::kF32 : DType::kBF16;
    const auto output_with = [&](double garbage) {
      Stepper stepper(context(), checkpoint, {.dtype = dtype},
                      {.step_lengths = {1, 5},
                       .cache_lengths = {10},
                       .style = kStyles[variant % 2],
                       .transposed_keys = (variant & 2) != 0,
                       .cache_dtype = dtype});
      const StaticLayerIo& io = stepper.manager.step(1).layers[0];
      for (const Tensor& cache : {io.keys, io.values}) fill(cache, garbage);
      Array output = stepper.feed(input, {5, 1, 4});
      // The wrapped ring now has hidden slots between visible ones.
      const StaticStep& step = stepper.manager.prepare(1);
      const Array mask(step.layers[0].mask);
      for (std::int64_t slot = 0; slot < 10; ++slot) {
        if (mask.values()[slot] == 0) continue;
        for (const Tensor& cache : {io.keys, io.values}) fill(cache.select(2, slot), garbage);
      }
      const Array last = stepper.run(step, input.tensor().slice(1, 0, 1));
      convert(output.tensor().slice(1, 12, 1), last.tensor());
      return output;
    };
    const Array clean = output_with(0);
    EXPECT_GT(root_mean_square(clean.values()), 0.1);
    EXPECT_TRUE(same_values(output_with(std::nan("")).values(), clean.values())) << variant;
  }
}

// Values so large that the weight of the hidden slots shows.
TEST_P(StaticStepTest, TheMaskedSoftmaxGivesHiddenSlotsTheirSmallWeight) {
  const Checkpoint checkpoint = seeded_checkpoint(kLlama);
  const auto output_on = [&](Context& where, bool masked_softmax, double hidden_value) {
    Stepper stepper(where, checkpoint, {.dtype = DType::kF32, .masked_softmax = masked_softmax},
                    {{9}, {70}});
    Random random(2);
    const StaticLayerIo& io = stepper.manager.step(9).layers[0];
    convert(io.keys, Array::normal(random, io.keys.shape()).tensor());
    fill(io.values, hidden_value);
    return stepper.feed(input_of(1, 18), {9});
  };
  const Array exact = output_on(context(), false, 1e10);
  const Array leaking = output_on(context(), true, 1e10);
  EXPECT_LT(relative_error(output_on(context(), true, 1).values(), exact.values()), 1e-5);
  EXPECT_GT(relative_error(leaking.values(), exact.values()), 1);
  EXPECT_LT(relative_error(leaking.values(), output_on(reference_context(), true, 1e10).values()),
            1e-5);
}

TEST_P(StaticStepTest, InterleavedWeightsAndEitherNormOrderGiveTheSameLayer) {
  const Checkpoint checkpoint = seeded_checkpoint(kQwen3);
  std::map<std::string, Tensor> tensors;
  std::vector<Buffer> converted;
  for (const std::string& name : checkpoint.tensor_names()) {
    Tensor& tensor = tensors[name] = checkpoint.tensor(name);
    if (name.find(".q_") == std::string::npos && name.find(".k_") == std::string::npos) continue;
    converted.push_back(reference_context().allocate(tensor.dtype(), tensor.shape()));
    convert_rope_layout(converted.back().tensor(), tensor, 34, RopeLayout::kInterleaved);
    tensor = converted.back().tensor();
  }
  const Checkpoint interleaved = Checkpoint::from_memory(kQwen3, tensors);
  const Array input = input_of(1, 20);
  std::vector<Array> by_order;
  for (const bool after : {false, true}) {
    by_order.push_back(Stepper(reference_context(), checkpoint,
                               {.dtype = DType::kF64, .norm_after_rope = after}, {{8}, {69}})
                           .feed(input, {8}));
    for (const RopeLayout layout : {RopeLayout::kHalfSplit, RopeLayout::kInterleaved}) {
      Stepper stepper(context(), interleaved,
                      {DType::kF32, RopeLayout::kInterleaved, layout, after},
                      {.step_lengths = {8}, .cache_lengths = {69}, .rope_layout = layout});
      EXPECT_LT(relative_error(stepper.feed(input, {8}).values(), by_order.back().values()), 1e-5);
    }
  }
  EXPECT_GT(relative_error(by_order[0].values(), by_order[1].values()), 1e-3);
}

TEST_P(StaticStepTest, WritesOnlyItsResultsAndRefusesBadTensors) {
  const StaticLayer layer = StaticLayer::load(context(), seeded_checkpoint(kQwen2), 0);
  Staging staging(context());
  const auto add = [&](const char* name, const Dims& shape, double value) {
    return staging.add(name, DType::kBF16, Array(shape, value).tensor(), 1);
  };
  const std::array host = {add("x", {2, 3, kHidden}, 1),     add("table", {3, 6}, 1),
                           add("mask", {3, 8}, 0),           add("cache", {2, 3, 5, 6}, 1),
                           add("new_keys", {2, 3, 6, 3}, 0), add("new_values", {2, 3, 3, 6}, 0),
                           add("y", {2, 3, kHidden}, 0)};
  staging.upload();
  const auto on = [&](int index) { return staging.on_device(host[index]); };
  const StaticLayerIo io{on(1), on(1), on(2), on(3), on(3), on(4).transpose(2, 3), on(5)};
  context().reserve_workspace(layer.workspace_bytes(context(), 2, 3, 5));
  const auto refuses = [&](Tensor StaticLayerIo::* field, const Tensor& bad, const char* why) {
    StaticLayerIo changed = io;
    changed.*field = bad;
    EXPECT_THAT([&] { layer.step(context(), on(0), changed, on(6)); }, fails_with(why));
  };
  refuses(&StaticLayerIo::mask, io.mask.slice(1, 0, 7), "mask must be [rows=3, slots + rows=8]");
  refuses(&StaticLayerIo::cos, io.cos.slice(1, 0, 3), "cos must be [rows=3, head_dim=6]");
  refuses(&StaticLayerIo::values, {}, "values is missing");
  refuses(&StaticLayerIo::new_values, io.new_keys, "must have stride 1");
  refuses(&StaticLayerIo::new_keys, io.new_values, "must not share memory");
  if (GetParam().kind != DeviceKind::kCuda) {
    refuses(&StaticLayerIo::mask, on(0).select(0, 0).slice(1, 0, 8), "sees no column");
  }
  EXPECT_TRUE(staging.download({}));
  layer.step(context(), on(0), io, on(6));
  EXPECT_TRUE(staging.download({host[4], host[5], host[6]}));
  EXPECT_GT(root_mean_square(Array(host[6]).values()), 0.1);
}

TEST_P(StaticStepTest, InvariantBitsDependOnNeitherThreadsNorTheBatch) {
  if (GetParam().kind == DeviceKind::kReference) GTEST_SKIP() << "it divides no keys";
  const DType dtype = GetParam().kind == DeviceKind::kCuda ? DType::kBF16 : DType::kF32;
  const Checkpoint checkpoint = seeded_checkpoint(kLlama);
  const Array input = input_of(GetParam().kind == DeviceKind::kCuda ? 9 : 3, 1102);
  const auto output_of = [&](int threads, const Array& x) {
    Context context({GetParam().kind}, {threads, GetParam().portable, /*batch_invariant=*/true});
    return Stepper(context, checkpoint, {.dtype = dtype},
                   {.step_lengths = {1, 100},
                    .cache_lengths = {1200},
                    .batch = x.tensor().size(0),
                    .cache_dtype = dtype})
        .feed(x, {100, 100, 100, 100, 100, 100, 100, 100, 100, 100, 100, 1, 1});
  };
  EXPECT_TRUE(same_values(output_of(1, Array(input.tensor().slice(0, 2, 1))).values(),
                          output_of(7, input).rows(2)));
}

TEST(StaticConfig, ReadsBothSpellingsAndTheWindowsSwitches) {
  const auto read = [](const std::string& type, const std::string& more) {
    return describe_static_model(Checkpoint::from_memory(config(type, 4, 2, 8, more), {}));
  };
  const std::string scaling = R"("factor": 32, "low_freq_factor": 1, "high_freq_factor": 4)";
  for (const std::string& fields :
       {R"(, "rope_theta": 5e5, "rope_scaling": {"type": "llama3", )" + scaling + "}",
        R"(, "rope_parameters": {"rope_theta": 5e5, "rope_type": "llama3", )" + scaling + "}"}) {
    const Rope rope = read("llama", fields).rope;
    EXPECT_EQ(rope.theta, 5e5);
    EXPECT_EQ(rope.llama3.value().factor, 32);
  }
  EXPECT_EQ(read("llama", R"(, "rope_scaling": null)").rope.theta, 1e4);
  EXPECT_EQ(read("qwen2", window_of(9)).layers[0].window, 9);
  EXPECT_FALSE(read("llama", window_of(9)).layers[0].window);
  EXPECT_FALSE(read("qwen2", R"(, "sliding_window": 9, "max_window_layers": 0)").layers[0].window);
  EXPECT_FALSE(
      read("qwen3", window_of(9) + R"(, "layer_types": ["full_attention"])").layers[0].window);
  EXPECT_THAT([&] { read("qwen2", R"(, "rope_scaling": {"type": "yarn"})"); },
              fails_with("rope_type 'yarn' is not supported"));
  EXPECT_THAT([&] { read("llama", R"(, "rope_theta": 0)"); }, fails_with("rope_theta"));
  EXPECT_THAT([&] { read("qwen3_next", ""); }, fails_with("has no static attention layer"));
}

}  // namespace
}  // namespace attnkit::test
