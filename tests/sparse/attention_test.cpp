// Sparse attention, and the merging of its parts.
#include <algorithm>
#include <array>
#include <climits>
#include <cmath>
#include <map>

#include "core/elements.hpp"
#include "sparse/compare.hpp"
#include "sparse/rig.hpp"

namespace attnkit::test {
namespace {

constexpr double kReferenceProducts = 3e8;
// Later rows of a long prefill repeat earlier ones, so that all are checked at little cost.
constexpr int kPeriod = 7;

enum class Lists : std::uint8_t {
  kSelected,  // as from `select`
  kHoles,     // in no order, with -1 alone and in long runs; the second row has no key
  kWild,      // as kHoles, with entries out of range for most holes
};

struct AttentionCase {
  std::string name;
  Setting setting;
  int k = 150;
  int heads = 16;
  DType cache = kBF16;
  Lists lists = Lists::kSelected;
  DType dtype = kBF16;
  int latent = 512;
  int rotary = 64;
  bool by_slot = false;
  bool fp8_queries = false;
  bool odd_scales = false;
  std::vector<double> block_sizes = {1, 1, 1, 1};
  double logit_deviation = 2;
  int shard = 0;  // if not 0, a call takes this many heads
};

int context_of(const AttentionCase& c, const LiveRow& row) {
  const Tokens& tokens = c.setting.batch.sequences[row.sequence];
  const bool last = row.sequence + 1 == std::ssize(c.setting.batch.sequences);
  return tokens.past + tokens.length - (last ? c.setting.batch.cut_rows : 0);
}

std::vector<int> draw_list(Rig& rig, const AttentionCase& c, const LiveRow& row) {
  const std::int64_t candidates =
      c.lists == Lists::kSelected ? row.position + 1 : context_of(c, row);
  const std::int64_t count = std::min<std::int64_t>(c.k, candidates);
  const auto below = [&](std::int64_t end) {
    return static_cast<int>(rig.random.uniform(0, static_cast<double>(end)));
  };
  std::vector<int> list(c.k, -1);
  for (int i = 0; i < count; ++i) {
    const std::int64_t first = i * candidates / count;
    list[i] = static_cast<int>(first) + below((i + 1) * candidates / count - first);
  }
  if (c.lists == Lists::kSelected) return list;
  for (int i = c.k - 1; i > 0; --i) std::swap(list[i], list[below(i + 1)]);
  const int run = row.row % 3 * c.k / 4;
  for (int i = 0; i < c.k; ++i) {
    if (row.row == 1 || below(8) == 0 || (i >= run && i < run + c.k / 2 && row.row % 2 == 0)) {
      const int outside = c.by_slot ? 1 << 24 : context_of(c, row);
      list[i] = c.lists == Lists::kWild ? std::array{outside, INT_MAX, INT_MIN, -2}[i % 4] : -1;
    }
  }
  return list;
}

// Multiplies each block of 128 channels by its size, or divides by it.
void scale_blocks(const AttentionCase& c, const Tensor& rows, int power) {
  if (std::ranges::count(c.block_sizes, 1) == 4) return;
  Array values(rows);
  for (std::size_t i = 0; i < values.values().size(); ++i) {
    values.values()[i] *= std::pow(c.block_sizes[i % 512 / 128], power);
  }
  convert(rows, values.tensor());
}

struct Staged {
  ops::SparseAttentionArgs args;
  std::map<int, std::vector<int>> slots;  // the keys of each row that repeats no other
  std::vector<int> original;              // the row that each repeats, or -1 for padding
};

void stage_lists(Rig& rig, const AttentionCase& c, Staged& staged) {
  const ops::SparseAttentionArgs& args = staged.args;
  staged.original.assign(c.setting.batch.rows(), -1);
  for (const LiveRow& row : rig.live) {
    const Tokens& tokens = c.setting.batch.sequences[row.sequence];
    if (row.position - kPeriod >= std::max(tokens.past, c.k)) {
      staged.original[row.row] = staged.original[row.row - kPeriod];
      for (const Tensor& input : {args.q_latent, args.q_rotary, args.indices}) {
        convert(input.select(0, row.row), input.select(0, row.row - kPeriod));
      }
      continue;
    }
    staged.original[row.row] = row.row;
    std::vector<int> list = draw_list(rig, c, row);
    std::vector<int>& slots = staged.slots[row.row];
    for (int& entry : list) {
      if (entry < 0 || entry >= context_of(c, row) || tokens.flaw != Flaw::kNone) continue;
      slots.push_back(static_cast<int>(rig.slot(row.sequence, entry)));
      if (c.by_slot) entry = slots.back();
    }
    std::ranges::copy(list, data_of<int>(args.indices.select(0, row.row)));
  }
  for (int row = 0; row < c.setting.batch.rows() && !c.by_slot; ++row) {
    if (staged.original[row] < 0) std::fill_n(data_of<int>(args.indices.select(0, row)), c.k, row);
  }
}

Staged stage(Rig& rig, const AttentionCase& c) {
  rig.stage_pages();
  const int rows = c.setting.batch.rows();
  const int width = c.latent + c.rotary;
  Staged staged;
  ops::SparseAttentionArgs& args = staged.args;
  args.cache = stage_latent_cache(rig, c.cache, width, c.odd_scales, c.block_sizes);
  args.q_scale = c.fp8_queries ? 0.03F : 1;
  const DType q_type = c.fp8_queries ? kF8 : c.dtype;
  if (c.setting.layout == Layout::kPlain) {
    const Tensor q = rig.activations("q", q_type, {rows, c.heads, width}, 1 / args.q_scale);
    args.q_latent = q.slice(2, 0, c.latent);
    args.q_rotary = q.slice(2, c.latent, c.rotary);
  } else {
    args.q_latent =
        rig.activations("q_latent", q_type, {rows, c.heads, c.latent}, 1 / args.q_scale);
    args.q_rotary =
        rig.activations("q_rotary", q_type, {rows, c.heads, c.rotary}, 1 / args.q_scale);
  }
  scale_blocks(c, args.q_latent, -1);
  args.indices = rig.allocate("indices", DType::kI32, {rows, c.k});
  args.scale = static_cast<float>(c.logit_deviation / std::sqrt(width));
  args.output = rig.allocate("output", c.dtype, {rows, c.heads, c.latent});
  if (c.setting.layout == Layout::kStrided) {
    args.log_sum_exp = rig.allocate("log_sum_exp", kF32, {c.heads, rows}).transpose(0, 1);
  } else if (c.heads != 32) {
    args.log_sum_exp = rig.allocate("log_sum_exp", kF32, {rows, c.heads});
  }
  stage_lists(rig, c, staged);
  return staged;
}

void run(Rig& rig, ops::SparseAttentionArgs a, bool by_slot, int shard) {
  std::vector<Tensor> written{a.output};
  if (a.log_sum_exp.defined()) written.push_back(a.log_sum_exp);
  Batch batch = rig.batch;
  const auto bind_shard = [&](int first) {
    ops::SparseAttentionArgs part = a;
    for (Tensor* tensor : {&part.q_latent, &part.q_rotary, &part.output, &part.log_sum_exp}) {
      if (tensor->defined()) *tensor = tensor->slice(1, first, shard);
    }
    return by_slot ? operation(ops::sparse_attention, part)
                   : operation(ops::sparse_attention, batch, part);
  };
  rig.run(&batch, {&a.q_latent, &a.q_rotary, &a.cache.rows, &a.indices, &a.output, &a.log_sum_exp},
          written, [&] {
            return Operation{bind_shard(0).workspace_bytes, [&](Context& context) {
                               for (int first = 0; first < a.output.size(1); first += shard) {
                                 bind_shard(first).launch(context);
                               }
                             }};
          });
}

// The reference's results for some rows, and after them those of a row without keys.
ops::SparseAttentionArgs attend_on_reference(Rig& rig, const AttentionCase& c, const Staged& staged,
                                             std::vector<LiveRow> rows) {
  const Tensor slots = rig.staging.allocate("slots", DType::kI32, {std::ssize(rows) + 1, c.k});
  for (int i = 0; i < std::ssize(rows); ++i) {
    std::ranges::copy(staged.slots.at(rows[i].row), data_of<int>(slots.select(0, i)));
  }
  rows.push_back(rows.back());
  const Array q_latent = gather_rows(staged.args.q_latent, rows);
  const Array q_rotary = gather_rows(staged.args.q_rotary, rows);
  const ops::SparseAttentionArgs args{
      .q_latent = q_latent.tensor(),
      .q_rotary = q_rotary.tensor(),
      .cache = staged.args.cache,
      .indices = slots,
      .scale = staged.args.scale * staged.args.q_scale,
      .output = rig.staging.allocate("expected", DType::kF64, q_latent.tensor().shape()),
      .log_sum_exp = rig.staging.allocate("expected", kF32, {std::ssize(rows), c.heads})};
  ops::sparse_attention(reference_context(), args);
  return {.output = args.output, .log_sum_exp = args.log_sum_exp};
}

void test_attention(Rig& rig, const AttentionCase& c) {
  const Staged staged = stage(rig, c);
  const ops::SparseAttentionArgs& actual = staged.args;
  run(rig, actual, c.by_slot, c.shard > 0 ? c.shard : c.heads);
  if (rig.is_twin()) return;

  std::vector<LiveRow> rows = rig.live;
  std::erase_if(rows, [&](const LiveRow& row) { return !staged.slots.contains(row.row); });
  double cost = 1;
  for (const auto& [row, slots] : staged.slots)
    cost += 2.0 * slots.size() * (c.heads + 8) * c.latent;
  rows = sample(rows, static_cast<double>(rows.size()) * kReferenceProducts / cost);
  const ops::SparseAttentionArgs expected = attend_on_reference(rig, c, staged, rows);
  scale_blocks(c, actual.output, -1);
  scale_blocks(c, expected.output, -1);

  const bool exact = c.dtype == kF32 && c.cache != kBF16 && c.cache != kF16;
  Faults outputs("output");
  Faults sums("log_sum_exp");
  for (int row = 0; row < actual.output.size(0); ++row) {
    const int original = staged.original[row];
    const auto at = std::ranges::find(rows, original, &LiveRow::row) - rows.begin();
    const Tensor output = actual.output.select(0, row);
    if (original >= 0 && at == std::ssize(rows)) {
      if (!std::isfinite(root_mean_square(Array(output).values()))) outputs.add(row, "not finite");
      continue;
    }
    outputs.compare_heads(row, output, expected.output.select(0, at),
                          error_limit(exact ? kF32 : kBF16));
    if (!actual.log_sum_exp.defined()) continue;
    sums.compare_values(row, actual.log_sum_exp.select(0, row), expected.log_sum_exp.select(0, at),
                        exact || !rig.on_gpu() ? 1e-4 : 2e-2, 100);
  }
}

// A row with one key gives that key, exactly. The two NaN codes are what unwritten slots hold.
void test_every_code(Rig& rig, const AttentionCase& c) {
  Staged staged = stage(rig, c);
  ops::SparseAttentionArgs& args = staged.args;
  if (c.cache == kF8) args.cache.scale = 0.25F;
  const PoolParts parts =
      c.cache == kF8 ? PoolParts{args.cache.rows} : split_latent_pool(args.cache.rows);
  const int slot = staged.slots.at(0).at(0);
  const auto token = [&](const Tensor& pool) {
    return pool.select(0, slot / 64).select(0, slot % 64);
  };
  Array expected({c.heads, 512});
  for (int i = 0; i < 512; ++i) {
    const std::uint8_t code = (i + i / 256) % 128 == 127 ? 0 : (i + i / 256) % 256;
    data_of<std::uint8_t>(token(parts.codes))[i] = code;
    const float scale =
        c.cache == kF8 ? args.cache.scale : data_of<float>(token(parts.scales))[i / 128];
    for (int head = 0; head < c.heads; ++head) expected.rows(head)[i] = f8_to_float(code) * scale;
  }
  run(rig, args, false, c.heads);
  Faults("output").compare_values(0, args.output.select(0, 0), expected.tensor(), 0);
}

// Moving an FP8 NaN's bits into bf16 gives a finite number, which would hide a damaged cache.
void test_nan_code(Rig& rig, const AttentionCase& c) {
  const Staged staged = stage(rig, c);
  const ops::SparseAttentionArgs& args = staged.args;
  const Tensor codes = c.cache == kF8 ? args.cache.rows : split_latent_pool(args.cache.rows).codes;
  for (const auto [row, channel, code] : {std::array{0, 3, 0x7F}, {1, 510, 0xFF}}) {
    const int slot = row == 0 ? staged.slots.at(row).front() : staged.slots.at(row).back();
    data_of<std::uint8_t>(codes.select(0, slot / 64).select(0, slot % 64))[channel] = code;
  }
  run(rig, args, false, c.heads);
  for (int row = 0; row < 3; ++row) {
    Array output(args.output.select(0, row));
    EXPECT_EQ(std::ranges::count_if(output.values(), [](double x) { return std::isnan(x); }),
              row < 2 ? c.heads * c.latent : 0)
        << "row " << row;
  }
}

std::string format_name(DType cache) {
  return cache == kBF16 ? "Bf16" : cache == kF8 ? "Fp8" : "BlockScaled";
}

// What every cache format goes through.
std::vector<AttentionCase> cases_of(DType cache) {
  const BatchShape mixed = mixed_batch();
  const BatchShape few = decode_batch(2, 300);
  const auto gpu = [](const BatchShape& batch, bool graph = false) {
    return Setting{.batch = batch, .gpu_only = true, .graph = graph};
  };
  std::vector<AttentionCase> cases = {
      {"OneDecode", {{{{1, 2999}}}, 64, Layout::kPlain, Twin::kThreads}, 2048, 16},
      {"Mixed", {mixed, 16, Layout::kStrided}, 100, 8},
      {"Holes", {decode_batch(3, 700, 2), 256}, 333, 20, cache, Lists::kHoles},
      {"Unaligned", {decode_batch(3, 90), 13, Layout::kUnaligned}, 70, 1},
      {"Heads64", {few, 1}, 129, 64},
      {"H14Whole", {few}, 65, 128},
      {.name = "H14ShardsOf8", .setting = {few}, .k = 65, .heads = 128, .shard = 8},
      {.name = "H14ShardsOf16", .setting = {few}, .k = 65, .heads = 128, .shard = 16},
      {.name = "H14ShardsOf32", .setting = {few}, .k = 65, .heads = 128, .shard = 32},
      {"H5Garbage", {{{{13, 0}}}, 64, Layout::kPlain, Twin::kZeroed}, 32, 16, cache, Lists::kHoles},
      {.name = "LargeLogits", .setting = {few}, .k = 280, .heads = 32, .logit_deviation = 60},
      {"WildEntries", gpu(flawed_batch()), 200, 16, cache, Lists::kWild},
      {"WildEntriesHeads64", gpu(flawed_batch()), 200, 64, cache, Lists::kWild},
      {"WildEntriesHeads100", gpu(flawed_batch()), 200, 100, cache, Lists::kWild},
      {"ManyDecodes", gpu(decode_batch(150, 200)), 130, 16},
      {"ManyRowsHeads32", gpu({{{300, 400}, {40, 0}}}), 200, 32, cache, Lists::kHoles},
      {"ManyRowsHeads128", gpu({{{150, 400}, {9, 0}}}), 192, 128},
      {"LastWaveHeads16", gpu({{{280, 1500}}}), 1024, 16, cache, Lists::kHoles},
      {"LastWaveHeads128", gpu({{{80, 1500}}}), 1024, 128, cache, Lists::kHoles},
      {"ReleasedPrefill", gpu({{{140, 4000}}}, true), 2048, 64},
      {"ReleasedDrafts", gpu(decode_batch(5, 2500, 2)), 2048, 128},
  };
  for (AttentionCase& c : cases) {
    c.name = format_name(cache) + c.name;
    c.cache = cache;
  }
  return cases;
}

std::vector<AttentionCase> other_cases() {
  const BatchShape mixed = mixed_batch();
  const BatchShape few = decode_batch(2, 300, 2);
  const Setting long_graph{.batch = {{{2, kLongContext - 2}}}, .gpu_only = true, .graph = true};
  const Setting far{{{{130, 20}}}, 64, Layout::kPlain, Twin::kFar};
  const Setting cut_on_cpu{
      .batch = decode_batch(5, 1200), .twin = Twin::kThreads, .cpu_only = true};
  const std::vector<double> extremes{0x1p-70, 0x1p15, 0x1p70, 1};
  std::vector<AttentionCase> cases = {
      {"KOf1", {mixed}, 1},
      {"LargeK", {{{{1, 5000}}}}, 4099, 8},
      {"PartsWithoutKeys", cut_on_cpu, 1100, 8, kF32, Lists::kHoles, kF32, 32, 8},
      {"ShortListsInParts", cut_on_cpu, 4000, 8, kF32, Lists::kSelected, kF32, 32, 8},
      {"Prefill", {{{{90, 0}}}, 64, Layout::kPlain, Twin::kThreads}, 40, 20},
      {"F16", {few}, 150, 16, kF16, Lists::kHoles, kF16},
      {"F16Heads64", {few}, 150, 64, kF16, Lists::kSelected, kF16},
      {"F16BlockScaled", {few}, 150, 16, kScaledF8, Lists::kSelected, kF16},
      {"F16Fp8", {few}, 150, 64, kF8, Lists::kSelected, kF16},
      {"F32", {few, 13}, 150, 8, kF32, Lists::kHoles, kF32},
      {"F32WithBf16Cache", {few}, 150, 8, kBF16, Lists::kSelected, kF32},
      {"F32BlockScaled", {few}, 150, 8, kScaledF8, Lists::kSelected, kF32},
      {"OddSizes", {mixed, 13, Layout::kUnaligned}, 29, 3, kF32, Lists::kHoles, kF32, 37, 6},
      {"OddSizesFp8", {mixed, 13}, 29, 5, kF8, Lists::kSelected, kBF16, 21, 10},
      {"SmallSizes", {mixed, 16}, 64, 4, kBF16, Lists::kSelected, kBF16, 64, 16},
      {"LargestSizes", {few}, 70, 3, kBF16, Lists::kSelected, kBF16, 1024, 128},
      {.name = "BySlot", .setting = {few, 13}, .lists = Lists::kHoles, .by_slot = true},
      {.name = "BySlotHeads64", .setting = {few}, .heads = 64, .cache = kScaledF8, .by_slot = true},
      {.name = "BySlotWild",
       .setting = {.batch = few, .gpu_only = true},
       .lists = Lists::kWild,
       .by_slot = true},
      {"H3Far", far, 24, 8, kScaledF8},
      {"H3FarHeads64", {far.batch, 64, Layout::kPlain, Twin::kFar, true}, 24, 64},
      {"Decode128K", long_graph, 2048, 16, kScaledF8},
      {"Decode128KHeads128", long_graph, 2048, 128, kBF16},
  };
  for (const int heads : {16, 128}) {
    const std::string suffix = "Heads" + std::to_string(heads);
    AttentionCase c{"Fp8Queries" + suffix, {decode_batch(2, 200)}, 100, heads, kF8};
    cases.push_back(c);
    cases.back().fp8_queries = true;
    c.cache = kScaledF8;
    c.odd_scales = true;
    c.name = "OddScales" + suffix;
    cases.push_back(c);
    c.block_sizes = extremes;
    c.name = "TinyAndHugeScales" + suffix;
    cases.push_back(c);
    c.odd_scales = false;
    c.block_sizes = {1, 1, 1.3, 1};
    c.name = "OneOddScale" + suffix;
    cases.push_back(c);
    c.block_sizes = {1, 0x1p16, 1, 1};
    c.name = "OneLargePowerOfTwo" + suffix;
    cases.push_back(c);
  }
  return cases;
}

// Where the CPU multiplies bf16 pairs, nothing may be rounded, and a row may end within a pair.
std::vector<AttentionCase> pair_cases() {
  const Setting odd{.batch = mixed_batch(), .layout = Layout::kUnaligned, .cpu_only = true};
  std::vector<AttentionCase> cases;
  for (const auto& [latent, rotary] : {std::pair{1, 2}, {37, 6}, {39, 64}, {129, 30}, {512, 64}}) {
    const std::string size = std::to_string(latent);
    AttentionCase c{"Bf16Latent" + size, odd, 61, 19, kBF16, Lists::kHoles, kBF16, latent, rotary};
    cases.push_back(c);
    c.name = "Fp8ToF32Latent" + size;
    c.cache = kF8;
    c.fp8_queries = true;
    c.dtype = kF32;
    cases.push_back(c);
  }
  return cases;
}

struct MergeCase {
  std::string name;
  Setting setting;
  Dims shape;  // parts, tokens, heads, dim
  DType parts = kBF16;
  DType output = kBF16;
  bool log_sum_exp = true;
};

// Empty parts hold NaN, and every part of the last head is empty.
ops::MergeAttentionArgs run_merge(Rig& rig, const MergeCase& c) {
  const Dims& shape = c.shape;
  ops::MergeAttentionArgs args{
      rig.allocate("parts", c.parts, shape),
      rig.allocate("sums", kF32, {shape[0], shape[2], shape[1]}).transpose(1, 2),
      rig.allocate("output", c.output, {shape[1], shape[2], shape[3]})};
  Filler filler(rig.random, c.parts, 1);
  for (int i = 0; i < shape[0] * shape[1] * shape[2]; ++i) {
    const std::int64_t head = i % shape[2];
    const auto entry = [&](const Tensor& tensor) {
      return tensor.select(0, i / (shape[1] * shape[2]))
          .select(0, i / shape[2] % shape[1])
          .slice(0, head, 1);
    };
    const bool empty = head == shape[2] - 1 || rig.random.uniform(0, 1) < 0.3;
    const double total = 2 * rig.random.normal() + static_cast<double>(head % 3 - 1) * 200;
    *data_of<float>(entry(args.parts_log_sum_exp)) = empty ? -INFINITY : static_cast<float>(total);
    if (!empty) filler.fill(entry(args.parts));
  }
  std::vector<Tensor> written{args.output};
  if (c.log_sum_exp) {
    args.log_sum_exp = written.emplace_back(rig.allocate("total", kF32, {shape[1], shape[2]}));
  }
  ops::MergeAttentionArgs a = args;
  rig.run(nullptr, {&a.parts, &a.parts_log_sum_exp, &a.output, &a.log_sum_exp}, written,
          [&] { return operation(ops::merge_attention, a); });
  return args;
}

void test_merge(Rig& rig, const MergeCase& c) {
  const ops::MergeAttentionArgs actual = run_merge(rig, c);
  Rig reference = rig.for_reference();
  const ops::MergeAttentionArgs expected = run_merge(reference, c);
  expect_close("output", actual.output, expected.output, error_limit(c.output));
  Faults faults("log_sum_exp");
  for (int row = 0; row < c.shape[1] && c.log_sum_exp; ++row) {
    faults.compare_values(row, actual.log_sum_exp.select(0, row),
                          expected.log_sum_exp.select(0, row), 1e-5, 10);
  }
}

// Attention over two halves of each list, merged, is attention over the whole.
void test_merged_halves(Rig& rig, const AttentionCase& c) {
  const ops::SparseAttentionArgs whole = stage(rig, c).args;
  const std::int64_t rows = whole.output.size(0);
  ops::MergeAttentionArgs a{rig.allocate("parts", kF32, {2, rows, c.heads, c.latent}),
                            rig.allocate("sums", kF32, {2, rows, c.heads}),
                            rig.allocate("merged", kF32, whole.output.shape()),
                            rig.allocate("total", kF32, {rows, c.heads})};
  run(rig, whole, false, c.heads);
  for (int half = 0; half < 2; ++half) {
    ops::SparseAttentionArgs part = whole;
    part.indices = whole.indices.slice(1, half * c.k / 2, c.k / 2);
    part.output = a.parts.select(0, half);
    part.log_sum_exp = a.parts_log_sum_exp.select(0, half);
    run(rig, part, false, c.heads);
  }
  const ops::MergeAttentionArgs merged = a;
  rig.run(nullptr, {&a.parts, &a.parts_log_sum_exp, &a.output, &a.log_sum_exp},
          {a.output, a.log_sum_exp}, [&] { return operation(ops::merge_attention, a); });
  expect_close("output", merged.output, whole.output, error_limit(kF32));
  expect_close("log_sum_exp", merged.log_sum_exp, whole.log_sum_exp, error_limit(kF32));
}

bool register_all() {
  for (const DType cache : {kBF16, kF8, kScaledF8}) {
    register_cases("SparseAttention", test_attention, cases_of(cache));
    if (cache == kBF16) continue;
    const std::string name = format_name(cache) + "EveryCode";
    register_cases<AttentionCase>(
        "SparseAttention", test_every_code,
        {{name, {{{{1, 9}}}}, 1, 16, cache}, {name + "Heads64", {{{{1, 9}}}}, 1, 64, cache}});
    const Setting three{decode_batch(3, 100)};
    std::vector<AttentionCase> nans = {
        {format_name(cache) + "NanCode", three, 90, 16, cache},
        {format_name(cache) + "NanCodeHeads64", three, 90, 64, cache}};
    if (cache == kScaledF8) {
      nans.push_back(nans.back());
      nans.back().name += "OddScales";
      nans.back().odd_scales = true;
    }
    register_cases("SparseAttention", test_nan_code, nans);
  }
  register_cases("SparseAttention", test_attention, other_cases());
  register_cases("SparseAttention", test_attention, pair_cases());
  register_cases<MergeCase>(
      "Merge", test_merge,
      {{"Released", {.graph = true}, {4, 9, 128, 512}},
       {"OnePart", {}, {1, 1, 2, 512}, kF16, kF16, false},
       {"ManyParts", {.layout = Layout::kStrided}, {70, 3, 8, 64}, kF32},
       {"OddSizes", {.layout = Layout::kUnaligned}, {3, 5, 7, 37}, kF32, kF32},
       {"ManyRows", {}, {2, 300, 3, 1024}, kBF16, kF32}});
  register_cases<AttentionCase>(
      "Merge", test_merged_halves,
      {{"Halves", {mixed_batch()}, 30, 4, kF32, Lists::kSelected, kF32, 64, 16}});
  return true;
}

const bool kRegistered = register_all();

}  // namespace
}  // namespace attnkit::test
