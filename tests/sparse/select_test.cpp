// The indexer's scores, top-k, and the two together.
#include <algorithm>
#include <array>
#include <climits>
#include <cmath>
#include <numeric>

#include "core/elements.hpp"
#include "sparse/compare.hpp"
#include "sparse/rig.hpp"
#include "support/errors.hpp"

namespace attnkit::test {
namespace {

constexpr double kReferenceProducts = 2e8;
constexpr double kMostScores = 4e6;
constexpr double kCodeDeviation = 64;

enum class Keys : std::uint8_t {
  kRandom,
  kTied,    // one key, with three scales
  kRising,  // one key whose scale grows, which defeats a running threshold
  kCodes,   // every finite FP8 code in every channel
};

struct IndexCase {
  std::string name;
  Setting setting;
  int k = 64;
  DType cache = kScaledF8;
  int heads = 64;
  int dim = 128;
  Keys keys = Keys::kRandom;
  std::size_t spare_workspace = 0;
};

std::span<int> list_of(const Tensor& indices, int row) {
  return {data_of<int>(indices.select(0, row)), static_cast<std::size_t>(indices.size(1))};
}

void shape_key(Rig& rig, const IndexCase& c, int position, std::uint8_t* codes, float& scale) {
  double size = c.keys == Keys::kTied ? 1 + position % 3 : rig.random.uniform(0.4, 1.6);
  if (c.keys == Keys::kRising) size = 1 + position * 1e-5;
  scale = static_cast<float>(size / kCodeDeviation);
  for (int i = 0; i < c.dim && c.keys != Keys::kRandom; ++i) {
    const int code = (c.keys == Keys::kCodes ? position + 11 * i : 37 * i) % 256;
    codes[i] = code % 128 == 127 ? 0 : code;
  }
}

// The scores come out near 1 in size.
ops::SelectArgs stage_indexer(Rig& rig, const IndexCase& c) {
  rig.stage_pages();
  const bool quantised = c.cache == kScaledF8;
  const double deviation = quantised ? kCodeDeviation : 1;
  const int rows = c.setting.batch.rows();
  const ops::SelectArgs args{
      {rig.activations("q", quantised ? kF8 : c.cache, {rows, c.heads, c.dim}, deviation),
       rig.activations("weights", kF32, {rows, c.heads},
                       1 / (deviation * std::sqrt(c.heads * c.dim)))},
      rig.index_pool(c.cache, c.dim)};
  const PoolParts parts = quantised ? split_index_pool(args.cache) : PoolParts{args.cache};
  Filler filler(rig.random, parts.codes.dtype(), deviation);
  rig.for_each_run([&](int page, int first, int count) {
    const Tensor keys = parts.codes.select(0, page).slice(0, 0, count);
    filler.fill(keys);
    if (!quantised) return;
    auto* scales = data_of<float>(parts.scales.select(0, page));
    for (int i = 0; i < count; ++i) {
      shape_key(rig, c, first + i, data_of<std::uint8_t>(keys) + i * c.dim, scales[i]);
    }
  });
  return args;
}

// The rows of sequences whose pages are in the pool.
std::vector<LiveRow> sound_rows(const Rig& rig) {
  std::vector<LiveRow> rows = rig.live;
  std::erase_if(rows, [&](const LiveRow& row) {
    return rig.setting().batch.sequences[row.sequence].flaw != Flaw::kNone;
  });
  return rows;
}

std::vector<int> padding_rows(const Rig& rig) {
  std::vector<int> rows(rig.setting().batch.rows());
  std::iota(rows.begin(), rows.end(), 0);
  for (const LiveRow& row : rig.live) rows[row.row] = -1;
  std::erase(rows, -1);
  return rows;
}

void run_scores(Rig& rig, Batch batch, ops::IndexScoresArgs a) {
  rig.run(&batch, {&a.queries.q, &a.queries.weights, &a.cache, &a.scores}, {a.scores},
          [&] { return operation(ops::index_scores, batch, a); });
}

// `scores_of` gives a row's scores. As many rows are checked as the reference can afford.
void check_scores(Rig& rig, const IndexCase& c, const ops::SelectArgs& args,
                  const std::vector<LiveRow>& all, const std::function<Tensor(int)>& scores_of) {
  const double row_cost = 1.0 * c.setting.batch.longest_context() * (c.heads + 8) * c.dim;
  const std::vector<LiveRow> rows = sample(all, kReferenceProducts / row_cost);
  const Array q = gather_rows(args.queries.q, rows);
  const Tensor weights =
      rig.staging.add("sampled weights", kF32, gather_rows(args.queries.weights, rows).tensor());
  const Tensor expected =
      rig.staging.allocate("expected", kF32, {std::ssize(rows), scores_of(rows[0].row).size(0)});
  ops::index_scores(reference_context(), rig.stage_decodes(rows),
                    {{q.tensor(), weights}, args.cache, expected});
  // FP8 tensor cores keep about 14 bits of a sum.
  const double limit = rig.on_gpu() && c.cache == kScaledF8 ? 4e-3 : 2e-5;
  Faults faults("scores");
  for (int i = 0; i < std::ssize(rows); ++i) {
    faults.compare_values(rows[i].row, scores_of(rows[i].row), expected.select(0, i), limit);
  }
}

void test_scores(Rig& rig, const IndexCase& c) {
  const ops::SelectArgs args = stage_indexer(rig, c);
  const int columns = c.setting.batch.longest_context() + (c.setting.page_size == 13 ? 70 : 0);
  const Tensor scores = rig.allocate("scores", kF32, {c.setting.batch.rows(), columns});
  run_scores(rig, rig.batch, {args.queries, args.cache, scores});
  if (rig.is_twin()) return;
  check_scores(rig, c, args, sound_rows(rig), [&](int row) { return scores.select(0, row); });
  Faults faults("the extent of the scores");
  const auto check_extent = [&](int row, int visible) {
    const float* values = data_of<float>(scores.select(0, row));
    for (int i = 0; i < columns; ++i) {
      if (i < visible ? std::isfinite(values[i]) : values[i] == -INFINITY) continue;
      faults.add(row, "it sees " + std::to_string(visible) + " keys, and column " +
                          std::to_string(i) + " is " + std::to_string(values[i]));
      return;
    }
  };
  for (const LiveRow& row : sound_rows(rig)) check_extent(row.row, row.position + 1);
  for (const int row : padding_rows(rig)) check_extent(row, 0);
}

// The scores that lists are held to come from a batch of decodes, so the bits of a row's scores
// must not depend on its batch.
void check_lists(Rig& rig, const IndexCase& c, const ops::SelectArgs& args) {
  SCOPED_TRACE(describe_kernels(rig.context()));
  const int columns = c.setting.batch.longest_context();
  const std::vector<LiveRow> rows = sample(sound_rows(rig), kMostScores / std::max(columns, 4096));
  const auto picked = [&](const Tensor& tensor) {
    return rig.staging.add("picked rows", tensor.dtype(), gather_rows(tensor, rows).tensor());
  };
  const Tensor scores = rig.staging.allocate("scores", kF32, {std::ssize(rows), columns});
  const Batch decodes = rig.stage_decodes(rows);
  run_scores(rig, decodes,
             {{picked(args.queries.q), picked(args.queries.weights)}, args.cache, scores});
  check_scores(rig, c, args, sample(rows, 4), [&](int row) {
    return scores.select(0, std::ranges::find(rows, row, &LiveRow::row) - rows.begin());
  });
  const Tensor expected = rig.staging.allocate("lists", DType::kI32, {std::ssize(rows), c.k});
  ops::top_k(reference_context(), {scores, decodes.context_lengths, expected});
  Faults faults("the list, against the top k of the row's scores as a decode,");
  for (int i = 0; i < std::ssize(rows); ++i) {
    faults.compare_lists(rows[i].row, list_of(args.indices, rows[i].row), list_of(expected, i));
  }
  for (const int row : padding_rows(rig)) {
    faults.compare_lists(row, list_of(args.indices, row), std::vector<int>(c.k, -1));
  }
}

void run_select(Rig& rig, ops::SelectArgs a, const std::function<void(Operation&)>& adapt = {}) {
  Batch batch = rig.batch;
  rig.run(&batch, {&a.queries.q, &a.queries.weights, &a.cache, &a.indices}, {a.indices}, [&] {
    Operation select = operation(ops::select, batch, a);
    if (adapt) adapt(select);
    return select;
  });
}

void test_select(Rig& rig, const IndexCase& c) {
  ops::SelectArgs args = stage_indexer(rig, c);
  args.indices = rig.allocate("indices", DType::kI32, {c.setting.batch.rows(), c.k});
  rig.spare_workspace = c.spare_workspace;
  run_select(rig, args);
  if (!rig.is_twin()) check_lists(rig, c, args);
}

// The least workspace, 256 MiB and a large one give the same lists, and less is refused.
void test_workspaces(Rig& rig, const IndexCase& c) {
  ops::SelectArgs args = stage_indexer(rig, c);
  args.indices = rig.allocate("indices", DType::kI32, {c.setting.batch.rows(), c.k});
  const std::span<int> lists(data_of<int>(args.indices), args.indices.numel());
  run_select(rig, args, [](Operation& select) {
    select.launch = [select](Context& context) {
      const std::size_t least = select.workspace_bytes(context);
      EXPECT_LE(least, std::size_t{256} << 20);
      if (least > 0) {
        context.use_workspace(nullptr, 0);
        context.reserve_workspace(least - 1);
        EXPECT_THAT([&] { select.launch(context); }, fails_with("select: needs a workspace of"));
      }
    };
  });
  EXPECT_EQ(std::ranges::count(lists, -1), std::ssize(lists)) << "a refused call wrote";
  std::vector<int> first;
  for (const std::size_t bytes : {std::size_t{0}, c.spare_workspace / 9, c.spare_workspace}) {
    std::ranges::fill(lists, -7);
    run_select(rig, args, [&](Operation& select) {
      select.launch = [bytes, launch = select.launch](Context& context) {
        context.reserve_workspace(bytes);
        launch(context);
        context.synchronize();
      };
    });
    if (first.empty()) first.assign(lists.begin(), lists.end());
    EXPECT_TRUE(std::ranges::equal(lists, first)) << "with a workspace of " << bytes;
  }
  check_lists(rig, c, args);
}

// Offsets that fall or leave the rows, and lengths of any size. The rig finds stray writes.
void test_wild_batch(Rig& rig, const IndexCase& c) {
  ops::SelectArgs args = stage_indexer(rig, c);
  const int rows = c.setting.batch.rows();
  const int longest = c.setting.batch.longest_context();
  args.indices = rig.allocate("indices", DType::kI32, {rows, c.k});
  const Tensor scores = rig.allocate("scores", kF32, {rows, longest});
  const auto draw = [&](const Tensor& tensor, int most) {
    const std::array wild = {INT_MIN, -1, most + 1, INT_MAX};
    for (int& value : std::span(data_of<int>(tensor), tensor.numel())) {
      const auto kind = static_cast<int>(rig.random.uniform(0, 16));
      value = kind < std::ssize(wild) ? wild[kind] : static_cast<int>(rig.random.uniform(0, most));
    }
  };
  for (int round = 0; round < 8; ++round) {
    draw(rig.batch.offsets, rows);
    draw(rig.batch.context_lengths, longest);
    run_scores(rig, rig.batch, {args.queries, args.cache, scores});
    std::fill_n(data_of<int>(args.indices), args.indices.numel(), -7);
    run_select(rig, args);
    for (int row = 0; row < rows; ++row) {
      const auto [least, most] = std::ranges::minmax(list_of(args.indices, row));
      ASSERT_TRUE(least >= -1 && most < longest) << "row " << row << ": " << least << ", " << most;
    }
  }
}

std::vector<IndexCase> index_cases() {
  const BatchShape mixed = mixed_batch();
  BatchShape unhinted = mixed;
  unhinted.hints = Hints::kTooSmall;
  const BatchShape prefill{{{150, 0}, {70, 900}}};
  const auto released = [](const BatchShape& batch, bool graph = false) {
    return Setting{.batch = batch, .gpu_only = true, .graph = graph};
  };
  const Setting odd_on_cpu{.batch = mixed, .layout = Layout::kUnaligned, .cpu_only = true};
  return {
      {"OneKey", {{{{1, 0}}}}, 1},
      {"OneDecode", {{{{1, 4999}}}, 64, Layout::kPlain, Twin::kThreads}, 2048},
      {"Decodes", {decode_batch(9, 700)}, 100, kScaledF8, 32},
      {"TwoTokens", {decode_batch(3, 1100, 2), 256}, 512},
      {"FourTokens", {decode_batch(3, 600, 4), 16}, 1, kScaledF8, 32},
      {"Mixed", {mixed, 64, Layout::kStrided, Twin::kThreads}},
      {"MixedWithWrongHints", {unhinted}, 127, kScaledF8, 32},
      {"Prefill", {prefill}, 96, kScaledF8, 32, 128, Keys::kRandom, 1 << 20},
      {"AroundK", {{{{5, 2045}}}}, 2048},
      {"LargeK", {{{{2, 6000}}}}, 5000, kScaledF8, 8},
      {"PagesOf1", {mixed, 1}, 17, kScaledF8, 16},
      {"PagesOf13Unaligned", {mixed, 13, Layout::kUnaligned}, 33, kScaledF8, 20},
      {"OneHead", {mixed, 16}, 64, kScaledF8, 1},
      {"Heads128", {decode_batch(2, 400, 3)}, 64, kScaledF8, 128},
      {"Bf16", {mixed, 16, Layout::kStrided}, 64, kBF16, 32},
      {"F16Unaligned", {mixed, 13, Layout::kUnaligned}, 64, kF16, 8, 64},
      {"F32OddSizes", {mixed, 13}, 7, kF32, 3, 20},
      {"Fp8OddSizes", {mixed, 13}, 7, kScaledF8, 5, 12},
      {"Bf16PartOfAVector", odd_on_cpu, 7, kBF16, 19, 36},
      {"Fp8PartOfAVector", odd_on_cpu, 7, kScaledF8, 19, 76, Keys::kCodes},
      {"Ties", {{{{6, 3000}}}}, 700, kScaledF8, 32, 128, Keys::kTied},
      {"Rising", {{{{6, 3000}}}}, 300, kScaledF8, 32, 128, Keys::kRising},
      {"EveryCode", {{{{2, 300}}}}, 64, kScaledF8, 64, 128, Keys::kCodes},
      {"H3Far", {{{{130, 70}}}, 64, Layout::kPlain, Twin::kFar}, 64, kScaledF8, 32},
      {"H5Garbage", {{{{13, 0}}}, 64, Layout::kPlain, Twin::kZeroed}, 5},
      {"FlawedBatch", released(flawed_batch())},
      {"ManyDecodes", released(decode_batch(150, 3000)), 2048},
      {"LongPrefill", released({{{700, 2500}, {301, 0}}}), 2048},
      {"Decode128K", released({{{1, kLongContext - 1}}}, true), 2048},
      {"Drafts128K", released({{{3, kLongContext - 3}, {1, 5000}}}), 2048, kScaledF8, 32},
      {"Ties128K", released({{{1, kLongContext - 1}}}), 2048, kScaledF8, 32, 128, Keys::kTied},
      {"Prefill128K", released({{{37, kLongContext - 37}}}, true), 2048, kScaledF8, 32},
  };
}

struct TopKCase {
  std::string name;
  Setting setting;
  int columns;
  int k;
  std::vector<int> lengths;  // one for each row; none for four whole rows
};

// Each row has a kind of its own.
float draw_score(Random& random, int row, int position) {
  const auto normal = static_cast<float>(random.normal());
  const std::array<float, 8> special = {NAN,  -NAN,  INFINITY, -INFINITY,
                                        0.0F, -0.0F, 1e-42F,   -1e-42F};
  switch (row % 8) {
    case 1:
      return std::round(normal);
    case 2:
      return special[static_cast<int>(random.uniform(0, 8))];
    case 3:
      return 1000 + normal * 1e-3F;
    case 4:
      return static_cast<float>(position);
    case 5:
      return normal > 3 ? normal : special[position % 2 == 0 ? 0 : 3];
    case 6:
      return -std::exp(20 * normal);
    case 7:  // in bursts, which mislead a sample
      return normal + 8 * std::sin(static_cast<float>(position / 24 * (row + 100) % 9973));
    default:
      return normal;
  }
}

Tensor run_top_k(Rig& rig, ops::TopKArgs a, int k, int repeats = 1) {
  const Tensor indices = a.indices = rig.allocate("indices", DType::kI32, {a.scores.size(0), k});
  rig.run(nullptr, {&a.scores, &a.lengths, &a.indices}, {indices}, [&] {
    Operation top_k = operation(ops::top_k, a);
    top_k.launch = [&, launch = top_k.launch](Context& context) {
      std::vector<int> first;
      for (int i = 0; i < repeats; ++i) {
        launch(context);
        if (repeats == 1) return;
        std::vector<int> lists(indices.numel());
        context.copy(Tensor(lists.data(), DType::kI32, indices.shape()), a.indices);
        if (i == 0) first = lists;
        ASSERT_TRUE(lists == first) << "run " << i << " differs from the first";
      }
    };
    return top_k;
  });
  return indices;
}

Tensor stage_lengths(Rig& rig, std::vector<int> lengths) {
  return rig.staging.add("lengths", DType::kI32,
                         Tensor(lengths.data(), DType::kI32, {std::ssize(lengths)}));
}

void test_top_k(Rig& rig, const TopKCase& c) {
  const int rows = c.lengths.empty() ? 4 : static_cast<int>(c.lengths.size());
  const Tensor scores = rig.allocate("scores", kF32, {rows, c.columns});
  std::vector<int> clamped = c.lengths;
  clamped.resize(rows, c.columns);
  for (int row = 0; row < rows; ++row) {
    clamped[row] = std::clamp(clamped[row], 0, c.columns);
    auto* values = data_of<float>(scores.select(0, row));
    for (int i = 0; i < c.columns; ++i) {
      values[i] = i < clamped[row] ? draw_score(rig.random, row, i) : INFINITY;
    }
  }
  const Tensor lengths = c.lengths.empty() ? Tensor() : stage_lengths(rig, c.lengths);
  const Tensor indices = run_top_k(rig, {scores, lengths}, c.k);
  const Tensor expected = rig.staging.allocate("expected", DType::kI32, {rows, c.k});
  ops::top_k(reference_context(), {scores, stage_lengths(rig, clamped), expected});
  Faults faults("the list");
  for (int row = 0; row < rows; ++row) {
    faults.compare_lists(row, list_of(indices, row), list_of(expected, row));
  }
}

std::vector<TopKCase> top_k_cases() {
  const auto falling = [](int rows, int first, int step) {
    std::vector<int> lengths(rows);
    for (int row = 0; row < rows; ++row) lengths[row] = first - row * step;
    return lengths;
  };
  return {
      {"OneRow", {}, 9000, 2048, {9000}},
      {"WholeRows", {.twin = Twin::kThreads}, 5003, 2048},
      {"KOf1", {.layout = Layout::kStrided}, 777, 1, falling(8, 777, 3)},
      {"ShortRows", {}, 70, 33, falling(71, 70, 1)},
      {"Unaligned", {.layout = Layout::kUnaligned}, 4100, 1000, falling(16, 4100, 7)},
      {"LargeK", {}, 20000, 10001, falling(8, 20000, 1)},
      {"KBeyondTheColumns", {}, 100, 3000},
      {"H3Far", {.batch = {{{130, 0}}}, .twin = Twin::kFar}, 300, 64, falling(130, 300, 1)},
      {"ManyRows", {.gpu_only = true}, 6000, 2048, falling(400, 6000, 11)},
      {"ManyLongRows", {.gpu_only = true}, 20000, 2048, falling(160, 20000, 83)},
      {"UnalignedLongRows",
       {.layout = Layout::kUnaligned, .gpu_only = true},
       40002,
       2048,
       falling(24, 40002, 1001)},
      {"LengthsOutOfRange", {.gpu_only = true}, 3000, 512, {-5, 1 << 30, 3001, 2000}},
      {"OneRow128K", {.gpu_only = true, .graph = true}, kLongContext, 2048, {kLongContext}},
      {"Rows128K", {.gpu_only = true}, kLongContext, 2048, falling(8, kLongContext, 999)},
      {"Row1M", {.gpu_only = true}, 1 << 20, 2048, {1 << 20, 700'001}},
  };
}

void test_crowded_scores(Rig& rig) {
  constexpr int kCount = 16384;
  constexpr int kKept = 2048;
  const Tensor scores = rig.allocate("scores", kF32, {4, kCount});
  std::array<std::vector<int>, 4> expected;
  for (int row = 0; row < 4; ++row) {
    for (int i = 0; i < kCount; ++i) {
      const int rank = std::array{i, kCount - 1 - i, i * 7919 % kCount, i}[row];
      const float score = 1 + static_cast<float>(rank) * 0x1p-23F;
      data_of<float>(scores)[row * kCount + i] = row == 3 ? -score : score;
      if (row == 3 ? rank < kKept : rank >= kCount - kKept) expected[row].push_back(i);
    }
  }
  const Tensor indices = run_top_k(rig, {scores}, kKept);
  Faults faults("the list");
  for (int row = 0; row < 4; ++row) faults.compare_lists(row, list_of(indices, row), expected[row]);
}

void test_tied_scores(Rig& rig) {
  constexpr int kCount = 5000;
  constexpr int kKept = 2048;
  for (const std::vector<int>& lengths : {std::vector{kCount}, {1, 2047, kCount, 2048, 2049}}) {
    const Tensor scores = rig.allocate("scores", kF32, {std::ssize(lengths), kCount});
    for (int i = 0; i < scores.numel(); ++i) {
      const float zero = i % 3 == 0 ? -0.0F : 0.0F;
      data_of<float>(scores)[i] = i % 50 == 48 ? 0.5F : zero;
    }
    const Tensor indices = run_top_k(rig, {scores, stage_lengths(rig, lengths)}, kKept, 100);
    Faults faults("the list");
    for (int row = 0; row < std::ssize(lengths); ++row) {
      std::vector<int> expected;
      int zeros = kKept - (lengths[row] + 1) / 50;
      for (int i = 0; i < lengths[row]; ++i) {
        if (i % 50 == 48 || zeros-- > 0) expected.push_back(i);
      }
      expected.resize(kKept, -1);
      faults.compare_lists(row, list_of(indices, row), expected);
    }
  }
}

bool register_all() {
  register_cases("Scores", test_scores, index_cases());
  register_cases("Select", test_select, index_cases());
  register_cases<IndexCase>(
      "Select", test_workspaces,
      {{"H13Small", {{{{40, 3000}}}}, 256, kScaledF8, 8, 128, Keys::kRandom, 2 << 20},
       {.name = "H13Released",
        .setting = {.batch = {{{4096, kLongContext - 4096}}}, .gpu_only = true},
        .k = 2048,
        .heads = 32,
        .spare_workspace = std::size_t{9 * 256} << 20}});
  register_cases<IndexCase>(
      "Select", test_wild_batch,
      {{"WildBatch", {.batch = decode_batch(12, 7000, 4), .gpu_only = true}}});
  register_cases("TopK", test_top_k, top_k_cases());
  register_case("TopK", "H9Crowded", {}, test_crowded_scores);
  register_case("TopK", "H10Ties", {}, test_tied_scores);
  return true;
}

const bool kRegistered = register_all();

}  // namespace
}  // namespace attnkit::test
