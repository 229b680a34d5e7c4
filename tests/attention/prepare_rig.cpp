#include "attention/prepare_rig.hpp"

#include <algorithm>
#include <cmath>

#include "core/elements.hpp"
#include "core/fail.hpp"

namespace attnkit::test {
namespace {

// Large enough for a wrong one to show.
constexpr float kEpsilon = 0.05F;
constexpr float kAlpha = 0.7F;
constexpr float kKeyScale = 0.02F;
constexpr float kValueScale = 0.007F;  // so that some values saturate

float weight_at(const Tensor& weights, std::int64_t index) {
  return static_cast<const float*>(weights.data())[index];
}

void scale(Array& array, double factor) {
  for (double& value : array.values()) value *= factor;
}

void normalize_heads(Array& heads, const Tensor& weight) {
  for (int head = 0; head < heads.tensor().size(0); ++head) {
    const double rms = root_mean_square(heads.rows(head));
    int i = 0;
    for (double& value : heads.rows(head)) {
      value *= weight_at(weight, i++) / std::sqrt(rms * rms + kEpsilon);
    }
  }
}

// As relative_error, but for an FP8 tensor it counts only the error beyond that of the best code.
double stored_error(const Tensor& stored, Array expected) {
  Array actual(stored);
  if (stored.dtype() == DType::kF8E4M3) {
    const Array best = expected.rounded_to(stored.dtype());
    for (std::size_t i = 0; i < actual.values().size(); ++i) {
      const double wanted = expected.values()[i];
      double& value = actual.values()[i];
      value = wanted + std::abs(value - wanted) - std::abs(best.values()[i] - wanted);
    }
  }
  return relative_error(actual.values(), expected.values());
}

}  // namespace

void PrepareRig::stage(const PrepareCase& c) {
  case_ = c;
  staging_.clear();
  Random random(c.batch.rows() + c.batch.longest_context());
  batch = stage_batch(staging_, c.batch);
  args = {.epsilon = kEpsilon};
  stage_pools();
  stage_inputs(random);
  stage_signals(random);
  stage_stores();
}

void PrepareRig::stage_pools() {
  const PrepareCase& c = case_;
  const DType dtype = c.cache_dtype.value_or(c.dtype);
  kv_ = Pages(staging_, "kv", c.batch, {c.layout, dtype, c.kv_heads, c.page_size, c.dim},
              [](const Tokens& tokens) { return tokens.past; });
  history_ =
      Pages(staging_, "history", c.batch,
            {c.layout, c.history_dtype.value_or(c.dtype), c.kv_heads, c.history_page_size, c.dim},
            [&](const Tokens& tokens) { return tokens.past - (c.width - 1); });
  batch.kv_pages = {kv_.table};
  batch.conv_pages = {history_.table};
  args.cache = {kv_.keys, kv_.values};
  if (dtype == DType::kF8E4M3) args.cache = {kv_.keys, kv_.values, kKeyScale, kValueScale};
  args.k_history = history_.keys;
  args.v_history = history_.values;
}

void PrepareRig::stage_inputs(Random& random) {
  const PrepareCase& c = case_;
  const int rows = c.batch.rows();
  const Dims queries{c.heads, c.dim};
  const Dims keys{c.kv_heads, c.dim};
  const Dims coefficients{c.heads, c.profiles};
  const std::vector<Tensor> inputs = stage_activations(
      staging_, "q, k, v and r", c.dtype, rows, {queries, keys, keys, coefficients}, c.layout);
  Filler filler(random, c.dtype, 1);
  for (const LiveRow& row : live_rows(c.batch)) {
    for (const Tensor& input : inputs) filler.fill(input.select(0, row.row));
  }
  const std::vector<Tensor> outputs = c.in_place
                                          ? std::vector{inputs[0], inputs[3]}
                                          : stage_activations(staging_, "outputs", c.dtype, rows,
                                                              {queries, coefficients}, c.layout);
  args.q = inputs[0];
  args.k = inputs[1];
  args.v = inputs[2];
  args.q_output = outputs[0];
  q_ = Array(args.q);
  written = {args.q_output};
  if (c.scaling != Scaling::kNoneWithoutR) {
    args.r = inputs[3];
    args.r_output = outputs[1];
    r_ = Array(args.r);
    written.push_back(args.r_output);
  }

  const auto weights = [&](const char* name, const Dims& shape, double deviation) {
    return staging_.add(name, DType::kF32, Array::normal(random, shape, deviation).tensor(),
                        c.layout == PoolLayout::kUnaligned ? 1 : 0);
  };
  const Dims filter{std::int64_t{c.kv_heads} * c.dim, c.width};
  args.k_filter = weights("k_filter", filter, 0.5);
  args.v_filter = weights("v_filter", filter, 0.5);
  args.q_norm = weights("q_norm", {c.dim}, 1);
  args.k_norm = weights("k_norm", {c.dim}, 1);
  if (c.scaling == Scaling::kByPosition) args.scaling = {c.floor, kAlpha};
  if (c.scaling == Scaling::kGiven) args.scaling.factors = weights("factors", {rows}, 1);
}

void PrepareRig::stage_signals(Random& random) {
  const PrepareCase& c = case_;
  const int older = c.width - 1;
  const auto stage_signal = [&](int index, int first_row, const Tensor& input, const Tensor& pool) {
    const Tokens& tokens = c.batch.sequences[index];
    Signal signal({older + tokens.length, c.kv_heads, c.dim});
    convert(signal.tensor().slice(0, older, tokens.length),
            input.slice(0, first_row, tokens.length));
    const bool has_history = tokens.live() && tokens.flaw == Flaw::kNone;
    for (int back = 1; has_history && back <= std::min(older, tokens.past); ++back) {
      for (double& value : signal.rows(older - back)) value = random.normal();
      convert(history_.token(pool, index, tokens.past - back),
              signal.tensor().select(0, older - back));
    }
    return signal.rounded_to(pool.dtype());
  };
  k_signals_.clear();
  v_signals_.clear();
  int first_row = 0;
  for (int index = 0; index < std::ssize(c.batch.sequences); ++index) {
    k_signals_.push_back(stage_signal(index, first_row, args.k, args.k_history));
    v_signals_.push_back(stage_signal(index, first_row, args.v, args.v_history));
    first_row += c.batch.sequences[index].length;
  }
}

bool PrepareRig::stores_history(const LiveRow& row) const {
  const Tokens& tokens = case_.batch.sequences[row.sequence];
  const int end = tokens.past + tokens.length;
  if (tokens.flaw != Flaw::kNone) return false;
  if (case_.stores == Stores::kNegativeSlots) return row.position != end - 1;
  if (case_.stores != Stores::kLastHistoryOnly) return true;
  const int size = case_.history_page_size;
  const int column = row.position / size;
  return column * size < tokens.past || (column + 1) * size > end - (case_.width - 1);
}

bool PrepareRig::stores_kv(const LiveRow& row) const {
  if (case_.batch.sequences[row.sequence].flaw != Flaw::kNone) return false;
  return case_.stores != Stores::kNegativeSlots || (stores_history(row) && row.row % 3 != 1);
}

void PrepareRig::stage_stores() {
  const Stores stores = case_.stores;
  const bool by_slots = stores != Stores::kByTable && stores != Stores::kLastHistoryOnly;
  const DType dtype = stores == Stores::kSlots32 ? DType::kI32 : DType::kI64;
  if (by_slots) {
    batch.kv_pages.token_slots = staging_.allocate("kv slots", dtype, {case_.batch.rows()});
    batch.conv_pages.token_slots = staging_.allocate("history slots", dtype, {case_.batch.rows()});
  }
  const auto set_slot = [&](const PageTable& table, const Pages& pages, const LiveRow& row) {
    const std::int64_t slot = pages.slot(row.sequence, row.position);
    void* data = table.token_slots.select(0, row.row).data();
    if (dtype == DType::kI64) *static_cast<std::int64_t*>(data) = slot;
    if (dtype == DType::kI32) *static_cast<std::int32_t*>(data) = static_cast<std::int32_t>(slot);
  };
  const auto expect_store = [&](const Pages& pages, const LiveRow& row) {
    written.push_back(pages.token(pages.keys, row.sequence, row.position));
    written.push_back(pages.token(pages.values, row.sequence, row.position));
  };
  for (const LiveRow& row : live_rows(case_.batch)) {
    if (stores_kv(row)) expect_store(kv_, row);
    if (stores_history(row)) expect_store(history_, row);
    if (by_slots) {
      // A row without a history slot keeps its KV slot, which must then be ignored.
      if (stores_kv(row) || !stores_history(row)) set_slot(batch.kv_pages, kv_, row);
      if (stores_history(row)) set_slot(batch.conv_pages, history_, row);
    } else if (stores == Stores::kLastHistoryOnly && !stores_history(row)) {
      history_.entry(row.sequence, row.position) = -1;
    }
  }
}

double PrepareRig::factor(const LiveRow& row) const {
  if (case_.scaling == Scaling::kGiven) return weight_at(args.scaling.factors, row.row);
  if (case_.scaling != Scaling::kByPosition) return 1;
  return 1 + kAlpha * std::log(std::max(1.0, (row.position + 1.0) / case_.floor));
}

void PrepareRig::check_queries(const LiveRow& row) const {
  Array q(q_.tensor().select(0, row.row));
  normalize_heads(q, args.q_norm);
  scale(q, factor(row));
  EXPECT_LE(stored_error(args.q_output.select(0, row.row), q), error_limit(case_.dtype)) << "q";
  if (!args.r.defined()) return;
  Array r(r_.tensor().select(0, row.row));
  scale(r, factor(row));
  EXPECT_LE(stored_error(args.r_output.select(0, row.row), r), error_limit(case_.dtype)) << "r";
}

void PrepareRig::check_stream(const LiveRow& row, bool keys) const {
  const int width = case_.width;
  const Signal& signal = (keys ? k_signals_ : v_signals_)[row.sequence];
  const int oldest = row.position - case_.batch.sequences[row.sequence].past;
  Array sum(signal.tensor().select(0, oldest + width - 1));
  if (stores_history(row)) {
    const Tensor& pool = keys ? args.k_history : args.v_history;
    EXPECT_EQ(stored_error(history_.token(pool, row.sequence, row.position), sum), 0)
        << (keys ? "k_history" : "v_history");
  }
  if (!stores_kv(row)) return;
  const Tensor& filter = keys ? args.k_filter : args.v_filter;
  for (int tap = 0; tap < width; ++tap) {
    std::int64_t channel = 0;
    for (const double input : signal.rows(oldest + tap)) {
      sum.values()[channel] += weight_at(filter, channel * width + tap) * input;
      ++channel;
    }
  }
  if (keys) normalize_heads(sum, args.k_norm);
  scale(sum, 1.0 / (keys ? args.cache.k_scale : args.cache.v_scale));
  const Tensor& pool = keys ? args.cache.keys : args.cache.values;
  EXPECT_LE(stored_error(kv_.token(pool, row.sequence, row.position), sum),
            error_limit(pool.dtype() == DType::kF8E4M3 ? case_.dtype : pool.dtype()))
      << (keys ? "cached keys" : "cached values");
}

void PrepareRig::check() const {
  SCOPED_TRACE(describe_kernels(context_));
  std::vector<bool> live(case_.batch.rows());
  for (const LiveRow& row : live_rows(case_.batch)) {
    live[row.row] = true;
    check_queries(row);
    check_stream(row, true);
    check_stream(row, false);
    ASSERT_FALSE(testing::Test::HasFailure())
        << "stopped at row " << row.row << " (sequence " << row.sequence << ", position "
        << row.position << ")";
  }
  for (int row = 0; row < case_.batch.rows(); ++row) {
    for (const Tensor& output : {args.q_output, args.r_output}) {
      if (live[row] || !output.defined()) continue;
      ASSERT_EQ(root_mean_square(Array(output.select(0, row)).values()), 0)
          << "padding row " << row;
    }
  }
}

}  // namespace attnkit::test
