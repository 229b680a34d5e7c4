// The operations that only a layer calls: those of the dense path, and the products per head.
#include <cmath>

#include "core/context_state.hpp"
#include "core/elements.hpp"
#include "ops/sparse_ops.hpp"
#include "sparse/compare.hpp"
#include "sparse/rig.hpp"

namespace attnkit::test {
namespace {

// Holds what `run` writes to what it writes on the reference.
template <class Case, Tensor (*run)(Rig&, const Case&)>
void test_output(Rig& rig, const Case& c) {
  const Tensor actual = run(rig, c);
  if (rig.is_twin()) return;
  Rig reference = rig.for_reference();
  expect_close("output", actual, run(reference, c), error_limit(c.dtype));
}

struct GatherCase {
  std::string name;
  Setting setting;
  DType cache = kBF16;
  DType dtype = kBF16;
  int latent = 512;
  int rotary = 64;
};

Tensor run_gather(Rig& rig, const GatherCase& c) {
  const BatchShape& shape = c.setting.batch;
  const std::int64_t count = std::ssize(shape.sequences);
  rig.stage_pages();
  ops::LatentCache cache = stage_latent_cache(rig, c.cache, c.latent + c.rotary, true);
  const Tensor gathered =
      rig.allocate("output", c.dtype, {count * shape.longest_context(), c.latent + c.rotary});
  Tensor output = gathered.unflatten(0, {count, shape.longest_context()});
  Batch batch = rig.batch;
  for (int i = 0; i < count && !rig.on_gpu(); ++i) {
    if (shape.sequences[i].flaw == Flaw::kPageOutside) data_of<int>(batch.context_lengths)[i] = 0;
  }
  rig.run(&batch, {&cache.rows, &output}, {gathered}, [&] {
    return operation([&](Step& step) {
      EXPECT_EQ(ops::context_bound(step, batch, shape.rows(), cache.rows), output.size(1));
      ops::gather_latent(step, batch, shape.rows(), cache, c.rotary, output);
    });
  });
  return gathered;
}

struct DenseCase {
  std::string name;
  Setting setting;
  int heads = 2;
  int dim = 128;
  int value_dim = 128;
  int rotary = 64;
  DType dtype = kBF16;
  double logit_deviation = 2;
};

// Keys and values are parts of one projection, as in the layer. Their first two axes are still one.
ops::DenseAttentionArgs stage_dense(Rig& rig, const DenseCase& c) {
  const BatchShape& shape = c.setting.batch;
  const int rows = shape.rows();
  const std::int64_t tokens = std::ssize(shape.sequences) * shape.longest_context();
  const Tensor q = rig.activations("q", c.dtype, {rows, c.heads, c.dim + c.rotary});
  const Tensor expanded = rig.allocate("expanded", c.dtype, {tokens, c.heads, c.dim + c.value_dim});
  const Tensor key_rotary = rig.allocate("key_rotary", c.dtype, {tokens, c.rotary});
  Filler filler(rig.random, c.dtype, 1);
  filler.fill(expanded);
  filler.fill(key_rotary);
  const Tensor output = rig.allocate("output", c.dtype, {rows, c.heads, c.value_dim});
  return {q.slice(2, 0, c.dim),
          q.slice(2, c.dim, c.rotary),
          expanded.slice(2, 0, c.dim),
          key_rotary,
          expanded.slice(2, c.dim, c.value_dim),
          static_cast<float>(c.logit_deviation / std::sqrt(c.dim + c.rotary)),
          output};
}

void run_staged_dense(Rig& rig, ops::DenseAttentionArgs a, Batch batch) {
  const std::int64_t count = batch.context_lengths.size(0);
  const Dims contexts{count, a.keys.size(0) / count};
  rig.run(&batch, {&a.q, &a.q_rotary, &a.keys, &a.key_rotary, &a.values, &a.output}, {a.output},
          [&] {
            for (Tensor* tensor : {&a.keys, &a.key_rotary, &a.values}) {
              *tensor = tensor->unflatten(0, contexts);
            }
            return operation([&](Step& step) { ops::dense_attention(step, batch, a); });
          });
}

Tensor run_dense(Rig& rig, const DenseCase& c) {
  const ops::DenseAttentionArgs args = stage_dense(rig, c);
  run_staged_dense(rig, args, rig.batch);
  return args.output;
}

// On the CPU a sequence has the same bits alone and after another, which moves its tiles.
void test_dense_invariance(Rig& rig, const DenseCase& c) {
  ops::DenseAttentionArgs args = stage_dense(rig, c);
  run_staged_dense(rig, args, rig.batch);
  const int first = c.setting.batch.sequences[0].length;
  const Tokens last = c.setting.batch.sequences[1];
  const int bound = c.setting.batch.longest_context();
  for (Tensor* rows : {&args.q, &args.q_rotary, &args.output}) {
    *rows = rows->slice(0, first, last.length);
  }
  for (Tensor* rows : {&args.keys, &args.key_rotary, &args.values}) {
    *rows = rows->slice(0, bound, bound);
  }
  const Array in_batch(args.output);
  args.output = rig.allocate("alone", c.dtype, args.output.shape());
  run_staged_dense(rig, args, stage_batch(rig.staging, {.sequences = {last}, .capacity = bound}));
  expect_close("output", args.output, in_batch.tensor(), rig.on_gpu() ? error_limit(c.dtype) : 0);
}

struct HeadLinearCase {
  std::string name;
  Setting setting;
  int heads;
  int inputs;
  int outputs;
  DType dtype = kBF16;
};

Tensor run_head_linear(Rig& rig, const HeadLinearCase& c) {
  const int rows = c.setting.batch.rows();
  const Tensor weights = rig.allocate("weights", c.dtype, {c.heads, c.outputs, c.inputs});
  Filler(rig.random, c.dtype, 0.05).fill(weights);
  std::vector<Tensor> heads(c.heads);
  for (int head = 0; head < c.heads; ++head) heads[head] = weights.select(0, head);
  const std::unique_ptr<PackedMatrix> packed = backend_of(rig.context()).pack_heads(heads, c.dtype);
  Tensor input = rig.activations("input", c.dtype, {rows, c.heads, c.inputs});
  const Tensor result = rig.allocate("output", c.dtype, {rows, c.heads, c.outputs});
  Tensor output = result;
  rig.run(nullptr, {&input, &output}, {result}, [&] {
    return operation([&](Step& step) { ops::head_linear(step, input, *packed, output); });
  });
  return result;
}

bool register_all() {
  const BatchShape mixed = mixed_batch();
  const BatchShape small{{{9, 70}, {2, 5, Flaw::kPadding}, {1, 0}}, 1};
  const Setting flawed{.batch = flawed_batch(), .gpu_only = true};
  register_cases<GatherCase>(
      "DenseGather", test_output<GatherCase, run_gather>,
      {{"Bf16", {.batch = mixed, .graph = true}},
       {"Fp8", {small, 16, Layout::kStrided}, kF8},
       {"BlockScaled", {small, 1}, kScaledF8},
       {"BlockScaledUnaligned", {small, 13, Layout::kUnaligned}, kScaledF8, kF32},
       {"F16", {small, 256}, kF16, kF16},
       {"OddSizes", {small, 13, Layout::kUnaligned}, kBF16, kF32, 37, 6},
       {"OnePosition", {{{{1, 0}, {1, 0}}}}},
       {"H3Far", {small, 64, Layout::kPlain, Twin::kFar}, kScaledF8},
       {"FlawedBatch", flawed}});

  BatchShape unhinted = mixed;
  unhinted.hints = Hints::kTooSmall;
  register_cases<DenseCase>(
      "DenseAttention", test_output<DenseCase, run_dense>,
      {{"DeepSeek", {{{{200, 0}}}, 64, Layout::kPlain, Twin::kThreads}},
       {"Glm", {.batch = {{{131, 60}}}, .graph = true}, 2, 192, 256},
       {"Mixed", {mixed, 64, Layout::kStrided}, 3},
       {"WrongHints", {unhinted}, 1, 192, 256},
       {"OneToken", {{{{1, 0}}}}, 20},
       {"Heads128", {{{{10, 3}}}}, 128},
       {"F16", {small}, 8, 128, 128, 64, kF16},
       {"F32", {small}, 2, 128, 128, 64, kF32},
       {"Unaligned", {small, 64, Layout::kUnaligned}},
       {"OddSizes", {mixed, 64, Layout::kUnaligned}, 3, 21, 37, 6, kF32},
       {"LargestSizes", {small}, 1, 512, 512, 128},
       {"LargeLogits", {{{{150, 0}}}}, 1, 128, 128, 64, kBF16, 60},
       {"H3Far", {{{{130, 0}}}, 64, Layout::kPlain, Twin::kFar}, 1},
       {"FlawedBatch", flawed},
       {"ManyBlocks", {.batch = {{{300, 0}, {140, 20}}}, .gpu_only = true}, 32},
       // A block of Hopper's kernel goes on from one sequence into another.
       {"ManyRounds", {.batch = {{{130, 0}, {3, 70}, {20, 0}}}, .gpu_only = true}, 100},
       {"ManyRoundsGlm",
        {.batch = {{{3, 70}, {130, 0}}}, .gpu_only = true},
        70,
        192,
        256,
        64,
        kF16},
       {"Released", {.batch = {{{2048, 0}}}, .gpu_only = true}, 2}});
  register_cases<DenseCase>(
      "DenseAttention", test_dense_invariance,
      {{"H11AloneAndInABatch", {{{{190, 0}, {150, 30}}}}, 2, 48, 40, 16, kF32}});

  const auto rows = [](int count, Layout layout = Layout::kPlain, Twin twin = Twin::kNone) {
    return Setting{{{{count, 0}}}, 64, layout, twin};
  };
  register_cases<HeadLinearCase>(
      "HeadLinear", test_output<HeadLinearCase, run_head_linear>,
      {{"OneRow", {.batch = {{{1, 0}}}, .graph = true}, 128, 128, 512},
       {"OneRowBack", rows(1, Layout::kStrided), 16, 512, 128},
       {"FewRows", rows(7, Layout::kStrided, Twin::kThreads), 20, 192, 512},
       {"FewRowsF16", rows(8), 3, 40, 48, kF16},
       {"FewLongRows", rows(2), 2, 1024, 16},
       {"SomeRows", rows(33), 8, 512, 256, kF16},
       {"ManyRows", rows(300, Layout::kStrided, Twin::kThreads), 3, 128, 512},
       {"OneHead", rows(5), 1, 512, 128, kF32},
       {"Unaligned", rows(3, Layout::kUnaligned), 4, 128, 512},
       {"OddSizes", rows(19, Layout::kUnaligned), 3, 21, 37, kF32},
       {"OddSizesBf16", rows(70), 5, 37, 21},
       {"H3Far", rows(130, Layout::kPlain, Twin::kFar), 2, 128, 64}});
  return true;
}

const bool kRegistered = register_all();

}  // namespace
}  // namespace attnkit::test
