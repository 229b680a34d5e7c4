#include "attention/attention_rig.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/elements.hpp"
#include "core/fail.hpp"

namespace attnkit::test {
namespace {

constexpr float kKeyScale = 0.02F;
constexpr float kValueScale = 0.05F;

struct Results {
  Array output;
  std::vector<float> log_sum_exp;
};

Array gathered(const Tensor& tensor, const std::vector<LiveRow>& rows) {
  Array result({static_cast<std::int64_t>(rows.size()), tensor.size(1), tensor.size(2)});
  int i = 0;
  for (const LiveRow& row : rows) {
    convert(result.tensor().select(0, i++), tensor.select(0, row.row));
  }
  return result;
}

Results decode_on_reference(const Batch& batch, ops::PagedAttentionArgs args,
                            const std::vector<LiveRow>& rows) {
  const auto count = static_cast<std::int64_t>(rows.size());
  const std::int64_t columns = batch.kv_pages.pages.size(1);
  std::vector<std::int32_t> offsets{0};
  std::vector<std::int32_t> contexts;
  std::vector<std::int32_t> table;
  for (const LiveRow& row : rows) {
    offsets.push_back(offsets.back() + 1);
    contexts.push_back(row.position + 1);
    const auto* pages =
        static_cast<const std::int32_t*>(batch.kv_pages.pages.select(0, row.sequence).data());
    table.insert(table.end(), pages, pages + columns);
  }
  std::vector<Array> inputs;
  inputs.reserve(3);
  for (Tensor* tensor : {&args.q, &args.bias.coefficients, &args.bias.table}) {
    if (tensor->defined()) *tensor = inputs.emplace_back(gathered(*tensor, rows)).tensor();
  }
  if (args.bias.profiles.defined()) {
    args.bias.profiles = inputs.emplace_back(args.bias.profiles).tensor();
  }
  Results results{Array(args.q.shape()), std::vector<float>(count * args.q.size(1))};
  args.output = results.output.tensor();
  args.log_sum_exp = Tensor(results.log_sum_exp.data(), DType::kF32, {count, args.q.size(1)});
  ops::paged_attention(reference_context(),
                       {.offsets = Tensor(offsets.data(), DType::kI32, {count + 1}),
                        .context_lengths = Tensor(contexts.data(), DType::kI32, {count}),
                        .kv_pages = {Tensor(table.data(), DType::kI32, {count, columns})}},
                       args);
  return results;
}

// Which heads of a row are wrong, and by how much.
std::string errors_by_head(const Array& actual, std::span<const double> expected, double limit) {
  const std::int64_t dim = actual.tensor().size(1);
  std::ostringstream text;
  text.precision(2);
  for (int head = 0; head < std::min<std::int64_t>(actual.tensor().size(0), 16); ++head) {
    const double error = relative_error(actual.rows(head), expected.subspan(head * dim, dim));
    if (!(error <= limit)) text << " " << head << ":" << error;
  }
  return text.str();
}

// Adds a row to a list such as "3-7 12".
void add_to_runs(std::vector<std::pair<int, int>>& runs, int row, int step) {
  if (runs.empty() || runs.back().second + step < row) runs.emplace_back(row, row);
  runs.back().second = row;
}

}  // namespace

void AttentionRig::stage(const AttentionCase& c, bool zeroed) {
  case_ = c;
  staging_.clear();
  Random random(c.batch.rows() + c.batch.longest_context());
  batch = stage_batch(staging_, c.batch);
  args = {.scale = 1.0F / static_cast<float>(c.dim), .window = c.window};
  stage_cache(random, zeroed);
  stage_queries(random);
  const int rows = c.batch.rows();
  args.output =
      stage_activations(staging_, "output", c.dtype, rows, {{c.heads, c.dim}}, c.layout)[0];
  written = {args.output};
  if (!c.log_sum_exp) return;
  args.log_sum_exp =
      c.layout == PoolLayout::kHeadMajor
          ? staging_.allocate("log_sum_exp", DType::kF32, {c.heads, rows}).transpose(0, 1)
          : staging_.allocate("log_sum_exp", DType::kF32, {rows, c.heads});
  written.push_back(args.log_sum_exp);
}

void AttentionRig::stage_cache(Random& random, bool zeroed) {
  const AttentionCase& c = case_;
  const auto first_key = [&](const Tokens& tokens) {
    return c.window ? static_cast<int>(std::max<std::int64_t>(tokens.past - *c.window + 1, 0)) : 0;
  };
  const DType dtype = c.cache_dtype.value_or(c.dtype);
  const Pages pages(staging_, "kv", c.batch, {c.layout, dtype, c.kv_heads, c.page_size, c.dim},
                    first_key);
  batch.kv_pages = {pages.table};
  args.cache = {pages.keys, pages.values};
  if (dtype == DType::kF8E4M3) args.cache = {pages.keys, pages.values, kKeyScale, kValueScale};
  if (zeroed) {
    const Array zeros(pages.keys.shape());
    convert(pages.keys, zeros.tensor());
    convert(pages.values, zeros.tensor());
  }
  Filler keys(random, dtype, 1 / args.cache.k_scale);
  Filler values(random, dtype, 1 / args.cache.v_scale);
  int index = 0;
  for (const Tokens& tokens : c.batch.sequences) {
    const int end = tokens.flaw == Flaw::kNone && tokens.live() ? tokens.past + tokens.length : 0;
    for (int position = first_key(tokens); position < end;) {
      const int offset = position % c.page_size;
      const int run = std::min(c.page_size - offset, end - position);
      const int page = pages.entry(index, position);
      keys.fill(pages.keys.select(0, page).slice(1, offset, run));
      values.fill(pages.values.select(0, page).slice(1, offset, run));
      position += run;
    }
    ++index;
  }
}

void AttentionRig::stage_queries(Random& random) {
  const AttentionCase& c = case_;
  const int rows = c.batch.rows();
  const std::vector<Tensor> parts = stage_activations(
      staging_, "q and r", c.dtype, rows, {{c.heads, c.dim}, {c.heads, c.profiles}}, c.layout);
  args.q = parts[0];
  Tensor bias;
  if (c.bias == Bias::kCoefficients) {
    bias = args.bias.coefficients = parts[1];
    const Array profiles = Array::normal(random, {c.extent, c.profiles}, 1 / std::sqrt(c.profiles));
    args.bias.profiles = staging_.add("profiles", c.dtype, profiles.tensor(),
                                      c.layout == PoolLayout::kUnaligned ? 1 : 0);
  } else if (c.bias != Bias::kNone) {
    const DType dtype = c.bias == Bias::kTable ? c.dtype : DType::kF32;
    bias = args.bias.table =
        stage_activations(staging_, "table", dtype, rows, {{c.heads, c.extent}}, c.layout)[0];
  }
  Filler queries(random, c.dtype, c.score_deviation * std::sqrt(c.dim));
  Filler biases(random, bias.dtype(), 1.5);
  for (const LiveRow& row : live_rows(c.batch)) {
    queries.fill(args.q.select(0, row.row));
    if (bias.defined()) biases.fill(bias.select(0, row.row));
  }
}

void AttentionRig::check_padding() const {
  std::vector<bool> live(case_.batch.rows());
  for (const LiveRow& row : live_rows(case_.batch)) live[row.row] = true;
  for (int row = 0; row < case_.batch.rows(); ++row) {
    if (live[row]) continue;
    ASSERT_EQ(root_mean_square(Array(args.output.select(0, row)).values()), 0)
        << "output of padding row " << row;
    if (!case_.log_sum_exp) continue;
    const Array log_sum_exp(args.log_sum_exp.select(0, row));
    ASSERT_TRUE(same_values(log_sum_exp.values(), Array({case_.heads}, -INFINITY).values()))
        << "log-sum-exp of padding row " << row << " is not -inf";
  }
}

void AttentionRig::check() const {
  const AttentionCase& c = case_;
  SCOPED_TRACE(describe_kernels(context_));
  const char* const of_path = runs_hopper_kernels(context_) ? c.hopper_kernel : c.portable_kernel;
  for (const char* kernel : {c.gpu_kernel, of_path}) {
    if (kernel == nullptr || context_.device().kind != DeviceKind::kCuda) continue;
    EXPECT_TRUE(ran_kernel(context_, kernel)) << "expected a " << kernel << " kernel";
  }
  check_padding();
  std::vector<LiveRow> rows = live_rows(c.batch);
  std::erase_if(rows, [&](const LiveRow& row) {
    const Tokens& tokens = c.batch.sequences[row.sequence];
    const int i = row.position - tokens.past;
    return tokens.flaw != Flaw::kNone || (i % c.row_step != 0 && i != tokens.length - 1);
  });
  if (rows.empty()) return;
  const Results expected = decode_on_reference(batch, args, rows);
  const DType stored = c.cache_dtype == DType::kF8E4M3 ? c.dtype : c.cache_dtype.value_or(c.dtype);
  const double limit = error_limit(stored);
  const double log_limit = size_of(stored) == 2 ? 2e-2 : 1e-4;

  std::vector<std::pair<int, int>> wrong_rows;
  std::string details;
  int wrong = 0;
  for (int i = 0; i < std::ssize(rows); ++i) {
    const LiveRow& row = rows[i];
    const Array actual(args.output.select(0, row.row));
    const double error = relative_error(actual.values(), expected.output.rows(i));
    double log_error = 0;
    for (int head = 0; head < c.heads && c.log_sum_exp; ++head) {
      const double value =
          load_element(args.log_sum_exp.select(0, row.row).select(0, head).data(), DType::kF32, 0);
      const double difference = std::abs(value - expected.log_sum_exp[i * c.heads + head]);
      if (std::isnan(difference) || difference > log_error) log_error = difference;
    }
    if (error <= limit && log_error <= log_limit) continue;
    add_to_runs(wrong_rows, row.row, c.row_step);
    if (++wrong > 3) continue;
    details += concat("\n  row ", row.row, " (sequence ", row.sequence, ", position ", row.position,
                      "): error ", error, ", log-sum-exp off by ", log_error, "; heads",
                      errors_by_head(actual, expected.output.rows(i), limit));
  }
  if (wrong == 0) return;
  std::string runs;
  wrong_rows.resize(std::min<std::size_t>(wrong_rows.size(), 12));
  for (const auto& [first, last] : wrong_rows) runs += concat(" ", first, "-", last);
  ADD_FAILURE() << wrong << " of " << rows.size() << " rows are wrong:" << runs << details;
}

}  // namespace attnkit::test
