#include <cmath>

#include "core/elements.hpp"
#include "core/sparse_rules.hpp"
#include "sparse/compare.hpp"
#include "sparse/rig.hpp"

namespace attnkit::test {
namespace {

struct PrepareCase {
  std::string name;
  Setting setting;
  DType dtype = kBF16;
  DType cache = kBF16;  // with kF8 the queries are quantised too
  bool fp8_index = true;
  int latent = 512;
  int rotary = 64;
  int rank = 1536;  // 0 leaves the low-rank query out
  int heads = 16;
  int index_heads = 64;  // 0 leaves the indexer out
  int index_dim = 128;
  RopeLayout index_layout = RopeLayout::kHalfSplit;
  float amplitude = 1;
  std::optional<DType> token_slots;
};

Array near_one(Rig& rig, int count) {
  Array values(Dims{count});
  for (double& value : values.values()) value = rig.random.uniform(0.5, 1.5);
  return values;
}

ops::MlaRope stage_rope(Rig& rig, const PrepareCase& c) {
  Array frequencies(Dims{c.rotary / 2});
  for (int i = 0; i < c.rotary / 2; ++i) {
    frequencies.values()[i] = std::pow(1e4, -2.0 * i / c.rotary);
  }
  return {rig.weights("frequencies", frequencies), c.amplitude, c.index_layout};
}

// The second live row is zero and the third tiny, which reaches the floors of the scales.
Tensor stage_input(Rig& rig, const std::string& name, DType dtype, const Dims& shape) {
  const Tensor input = rig.activations(name, dtype, shape, 3);
  for (int i = 1; i < std::min<int>(3, std::ssize(rig.live)); ++i) {
    const Tensor row = input.select(0, rig.live[i].row);
    Array values(row);
    for (double& value : values.values()) value *= i == 1 ? 0 : 0x1p-12;
    convert(row, values.tensor());
  }
  return input;
}

// Each token goes where the next live row would, and every fifth nowhere.
Tensor stage_token_slots(Rig& rig, DType dtype) {
  const Tensor slots = rig.staging.allocate("token_slots", dtype, {rig.setting().batch.rows()});
  for (std::size_t i = 0; i < rig.live.size(); ++i) {
    const LiveRow& next = rig.live[(i + 1) % rig.live.size()];
    const std::int64_t slot = i % 5 == 4 ? -1 : rig.slot(next.sequence, next.position);
    if (dtype == DType::kI64) {
      data_of<std::int64_t>(slots)[rig.live[i].row] = slot;
    } else {
      data_of<int>(slots)[rig.live[i].row] = static_cast<int>(slot);
    }
  }
  return slots;
}

ops::MlaPrepareKeysArgs run_keys(Rig& rig, const PrepareCase& c) {
  const int rows = c.setting.batch.rows();
  rig.stage_pages(false);
  if (c.token_slots) rig.batch.kv_pages.token_slots = stage_token_slots(rig, *c.token_slots);
  ops::MlaPrepareKeysArgs args{
      .latent = stage_input(rig, "latent", c.dtype, {rows, c.latent}),
      .latent_norm = rig.weights("latent_norm", near_one(rig, c.latent)),
      .rotary = stage_input(rig, "rotary", c.dtype, {rows, c.rotary}),
      .epsilon = 1e-5F,
      .rope = stage_rope(rig, c),
      // With this scale the largest values saturate.
      .cache = {rig.latent_pool(c.cache, c.latent + c.rotary), c.cache == kF8 ? 0.0173F : 1}};
  std::vector<Tensor> written{args.cache.rows};
  if (c.index_heads > 0) {
    args.index_key = stage_input(rig, "index_key", c.dtype, {rows, c.index_dim});
    args.index_norm_scale = rig.weights("index_norm_scale", near_one(rig, c.index_dim));
    args.index_norm_bias =
        rig.weights("index_norm_bias", Array::normal(rig.random, {c.index_dim}, 0.3));
    args.index_cache = rig.index_pool(c.fp8_index ? kScaledF8 : c.dtype, c.index_dim);
    written.push_back(args.index_cache);
  }
  if (c.rank > 0) {
    args.low_rank_q = stage_input(rig, "low_rank_q", c.dtype, {rows, c.rank});
    args.low_rank_q_norm = rig.weights("low_rank_q_norm", near_one(rig, c.rank));
    written.push_back(args.low_rank_q);
  }
  ops::MlaPrepareKeysArgs a = args;
  Batch batch = rig.batch;
  rig.run(
      &batch,
      {&a.latent, &a.latent_norm, &a.rotary, &a.rope.frequencies, &a.cache.rows, &a.index_key,
       &a.index_norm_scale, &a.index_norm_bias, &a.index_cache, &a.low_rank_q, &a.low_rank_q_norm},
      written, [&] { return operation(ops::mla_prepare_keys, batch, a); });
  return args;
}

void expect_same_pool(const std::string& name, const Tensor& actual, const Tensor& expected,
                      PoolParts (*split)(const Tensor&)) {
  const std::string where = " (a row is a page, a head a token)";
  if (actual.dtype() != kScaledF8) {
    expect_close(name + where, actual, expected, error_limit(actual.dtype()));
    return;
  }
  const PoolParts got = split(actual);
  const PoolParts wanted = split(expected);
  expect_close(name + " codes" + where, got.codes, wanted.codes, 0);
  expect_close(name + " scales" + where, got.scales, wanted.scales, 0);
  if (!got.rotary.defined()) return;
  expect_close(name + " rotary" + where, got.rotary, wanted.rotary, error_limit(kBF16));
}

void test_keys(Rig& rig, const PrepareCase& c) {
  const ops::MlaPrepareKeysArgs actual = run_keys(rig, c);
  if (rig.is_twin()) return;
  Rig reference = rig.for_reference();
  const ops::MlaPrepareKeysArgs expected = run_keys(reference, c);
  expect_same_pool("latent pool", actual.cache.rows, expected.cache.rows, split_latent_pool);
  if (c.index_heads > 0) {
    expect_same_pool("index pool", actual.index_cache, expected.index_cache, split_index_pool);
  }
  if (c.rank > 0) {
    expect_close("low_rank_q", actual.low_rank_q, expected.low_rank_q, error_limit(c.dtype));
  }
}

// Gives the outputs.
std::vector<Tensor> run_queries(Rig& rig, const PrepareCase& c) {
  const int rows = c.setting.batch.rows();
  ops::MlaPrepareQueriesArgs a{
      .q_rotary = stage_input(rig, "q_rotary", c.dtype, {rows, c.heads, c.rotary}),
      .rope = stage_rope(rig, c)};
  std::vector<Tensor> written{a.q_rotary};
  if (c.index_heads > 0) {
    const Dims shape{rows, c.index_heads, c.index_dim};
    a.index_q = stage_input(rig, "index_q", c.dtype, shape);
    a.index_weights = rig.activations("index_weights", c.dtype, {rows, c.index_heads});
    a.index_output = {rig.allocate("index_output.q", c.fp8_index ? kF8 : c.dtype, shape),
                      rig.allocate("index_output.weights", kF32, {rows, c.index_heads})};
    written.insert(written.end(), {a.index_output.q, a.index_output.weights});
  }
  if (c.cache == kF8) {
    a.q_latent = stage_input(rig, "q_latent", c.dtype, {rows, c.heads, c.latent});
    a.fp8_output = rig.allocate("fp8_output", kF8, {rows, c.heads, c.latent + c.rotary});
    a.q_scale = 0.0191F;
    written.push_back(a.fp8_output);
  }
  Batch batch = rig.batch;
  rig.run(&batch,
          {&a.q_rotary, &a.rope.frequencies, &a.index_q, &a.index_weights, &a.index_output.q,
           &a.index_output.weights, &a.q_latent, &a.fp8_output},
          written, [&] { return operation(ops::mla_prepare_queries, batch, a); });
  return written;
}

void test_queries(Rig& rig, const PrepareCase& c) {
  const std::vector<Tensor> actual = run_queries(rig, c);
  if (rig.is_twin()) return;
  Rig reference = rig.for_reference();
  const std::vector<Tensor> expected = run_queries(reference, c);
  std::vector<std::string> names{"q_rotary", "index_output.q", "index_output.weights"};
  names.insert(names.begin() + (c.index_heads > 0 ? 3 : 1), "fp8_output");
  for (std::size_t i = 0; i < actual.size(); ++i) {
    expect_close(names[i], actual[i], expected[i], error_limit(actual[i].dtype()));
  }
}

std::vector<PrepareCase> cases() {
  const BatchShape mixed = mixed_batch();
  const BatchShape late{{{5, 1'048'000}, {3, 163'000}}};
  return {
      {"Bf16", {mixed, 64, Layout::kPlain, Twin::kThreads}},
      {.name = "BlockScaled",
       .setting = {mixed, 16, Layout::kStrided},
       .cache = kScaledF8,
       .rank = 2048,
       .heads = 20,
       .index_heads = 32,
       .index_layout = RopeLayout::kInterleaved},
      {.name = "Fp8", .setting = {mixed, 1}, .cache = kF8, .heads = 8, .amplitude = 1.3F},
      {.name = "OneRowInAGraph", .setting = {.batch = {{{1, 77}}}, .graph = true}, .heads = 128},
      {.name = "F16Unaligned",
       .setting = {mixed, 13, Layout::kUnaligned},
       .dtype = kF16,
       .cache = kF16,
       .fp8_index = false,
       .heads = 1},
      {"BlockScaledUnaligned", {mixed, 13, Layout::kUnaligned}, kF16, kScaledF8},
      {"F32AtLatePositions", {late, 256}, kF32, kF32, false},
      {"BlockScaledAtLatePositions", {late}, kBF16, kScaledF8},
      {"F32WithBf16Cache", {mixed, 16}, kF32, kBF16},
      {"OddSizes", {mixed, 13, Layout::kUnaligned}, kF32, kF32, true, 37, 6, 45, 3, 5, 12},
      {"OddSizesFp8", {mixed, 13}, kBF16, kF8, true, 21, 10, 7, 3, 3, 20, RopeLayout::kInterleaved},
      {"LargestSizes", {{{{3, 9}}}, 16}, kBF16, kBF16, true, 1024, 128, 2048, 5, 128, 128},
      {.name = "LongLowRank", .setting = {{{{3, 9}}}, 16}, .rank = 4500},
      {.name = "WithoutOptionalParts", .setting = {mixed, 16}, .rank = 0, .index_heads = 0},
      {.name = "TokenSlots", .setting = {mixed, 16}, .token_slots = DType::kI32},
      {.name = "WideTokenSlots", .setting = {mixed, 16}, .cache = kF8, .token_slots = DType::kI64},
      {.name = "H3Far",
       .setting = {{{{130, 0}}}, 64, Layout::kPlain, Twin::kFar},
       .cache = kScaledF8,
       .index_heads = 8},
      {"ManyRows", {.batch = {{{400, 7}, {133, 0}}}, .gpu_only = true}, kBF16, kScaledF8},
      {"FlawedBatch", {.batch = flawed_batch(), .gpu_only = true}},
  };
}

const bool kRegistered = register_cases("PrepareKeys", test_keys, cases()) &&
                         register_cases("PrepareQueries", test_queries, cases());

TEST(PrepareRules, ScalesArePowersOfTwoWithFloors) {
  EXPECT_EQ(index_scale(448), 1);
  EXPECT_EQ(index_scale(std::nextafter(448.0F, 500.0F)), 2);
  EXPECT_EQ(index_scale(256), 1);
  EXPECT_EQ(index_scale(224), 0.5F);
  EXPECT_EQ(index_scale(0), 0x1p-22F);
  EXPECT_EQ(latent_block_scale(3.5F), 0x1p-7F);
  EXPECT_EQ(latent_block_scale(0), 0x1p-13F);
}

}  // namespace
}  // namespace attnkit::test
