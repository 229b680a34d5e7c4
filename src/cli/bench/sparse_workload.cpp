// Sparse MLA's selection and attention. Every sequence has its own copy of the same pages, so the
// device fills its pool by itself, and the reference can decode any row against the original.
#include <algorithm>
#include <cmath>
#include <set>

#include "attnkit/sparse_mla.hpp"
#include "cli/bench/data.hpp"
#include "cli/bench/sparse_data.hpp"
#include "cli/bench/workload.hpp"
#include "core/sequences.hpp"

namespace attnkit::cli {
namespace {

// `count` copies of a tensor on the CPU, one after another along its first axis.
Buffer upload_copies(Context& context, const Tensor& original, std::int64_t count) {
  Dims shape = original.shape();
  shape[0] *= count;
  Buffer buffer = context.allocate(original.dtype(), shape);
  fill_with_copies(context, buffer.tensor(), original);
  return buffer;
}

// One row of a case as a decode step on the reference.
struct LoneRow {
  LoneRow(const BenchCase& c, std::int64_t row)
      : batches(reference, alone(c), 1), batch(batches.at(0)) {
    static_cast<std::int32_t*>(batch.offsets.data())[1] = 1;
    *static_cast<std::int32_t*>(batch.context_lengths.data()) =
        static_cast<std::int32_t>(c.past + row % c.lengths.front() + 1);
  }

  static BenchCase alone(BenchCase c) {
    c.lengths.resize(1);
    return c;
  }

  Context reference{{DeviceKind::kReference}};
  Batches batches;
  Batch batch;
};

class SparseWorkload : public Workload {
 public:
  std::int64_t copies() const override { return copies_; }
  Work work() const override { return compulsory_work(case_, 0); }

  std::vector<Check> launch_and_sample() override {
    launch(0);
    if (case_.tokens() == 1) return {sample(0)};
    return {sample(0), sample(case_.tokens() - 1)};
  }

 protected:
  SparseWorkload(Context& context, const BenchCase& c, std::int64_t copies, std::int64_t tables)
      : context_(context), case_(c), copies_(copies), batches_(context, c, tables) {}

  virtual Check sample(std::int64_t row) = 0;

  void fill_cache(const Buffer& original) {
    original_ = original;
    cache_ = upload_copies(context_, original.tensor(), batches_.copies() * case_.sequences());
  }

  // A prefill's rows repeat, which costs a kernel the same.
  Buffer random_rows(DType dtype, Dims shape, float deviation) {
    constexpr std::int64_t kDistinctRows = 256;
    const std::int64_t repeats = ceil_div(shape[0], kDistinctRows);
    shape[0] /= repeats;
    return upload_copies(context_, data_.normal(dtype, shape, deviation).tensor(), repeats);
  }

  Buffer row_of(const Buffer& rows, std::int64_t row, DType dtype) const {
    return fetch(context_, rows.tensor().slice(0, row, 1), dtype);
  }

  Context& context_;
  BenchCase case_;
  std::int64_t copies_;
  Batches batches_;
  SparseData data_;
  Buffer original_, cache_;
};

class SelectWorkload final : public SparseWorkload {
 public:
  SelectWorkload(Context& context, const BenchCase& c, std::int64_t copies)
      : SparseWorkload(context, c, copies, copies),
        q_(random_rows(DType::kF8E4M3, {c.tokens(), c.sparse->heads, SparseOp::kIndexDim}, 128)),
        weights_(random_rows(DType::kF32, {c.tokens(), c.sparse->heads}, 1e-4F)),
        lists_(context.allocate(DType::kI32, {c.tokens(), SparseOp::kTopK})) {
    fill_cache(data_.index_cache(c.pages_per_sequence(), SparseOp::kIndexDim));
    args_ = {{q_.tensor(), weights_.tensor()}, cache_.tensor(), lists_.tensor()};
    context.use_workspace(nullptr, 0);  // an earlier case may have left a larger one
    context.reserve_workspace(
        std::max(kSelectWorkspace, ops::workspace_bytes(context, batches_.at(0), args_)));
  }

  void launch(std::int64_t copy) override { ops::select(context_, batches_.at(copy), args_); }

 private:
  // The error is the share of the reference's positions that the list lacks.
  Check sample(std::int64_t row) override {
    return [c = case_, cache = original_, row, q = row_of(q_, row, DType::kF8E4M3),
            weights = row_of(weights_, row, DType::kF32), list = row_of(lists_, row, DType::kI32)] {
      LoneRow lone(c, row);
      const Buffer expected = allocate_on_host(DType::kI32, list.tensor().shape());
      const ops::SelectArgs args{{q.tensor(), weights.tensor()}, cache.tensor(), expected.tensor()};
      lone.reference.reserve_workspace(ops::workspace_bytes(lone.reference, lone.batch, args));
      ops::select(lone.reference, lone.batch, args);
      const auto* wanted = static_cast<const std::int32_t*>(expected.tensor().data());
      std::set<std::int32_t> missing(wanted, wanted + SparseOp::kTopK);
      for (std::int64_t i = 0; i < SparseOp::kTopK; ++i) {
        missing.erase(static_cast<const std::int32_t*>(list.tensor().data())[i]);
      }
      return static_cast<double>(missing.size()) / SparseOp::kTopK;
    };
  }

  Buffer q_, weights_, lists_;
  ops::SelectArgs args_;
};

class SparseAttentionWorkload final : public SparseWorkload {
 public:
  SparseAttentionWorkload(Context& context, const BenchCase& c, std::int64_t copies)
      : SparseWorkload(context, c, copies, ceil_div(copies, calls_per_table(c))),
        q_(random_rows(DType::kBF16, {c.tokens(), c.sparse->heads, kRow}, 1)),
        output_(context.allocate(DType::kBF16, {c.tokens(), c.sparse->heads, SparseOp::kLatent})),
        lists_(upload_copies(context, draw_lists().tensor(), 1)) {
    const std::int64_t pages = c.pages_per_sequence();
    fill_cache(c.kv_dtype == DType::kU8 ? data_.block_scaled_cache(pages)
                                        : data_.normal(c.kv_dtype, {pages, kPageSize, kRow}, 1));
    context.reserve_workspace(ops::workspace_bytes(context, batches_.at(0), args_of(0)));
  }

  void launch(std::int64_t copy) override {
    ops::sparse_attention(context_, batches_.at(copy / calls_per_table(case_)), args_of(copy));
  }

 private:
  static constexpr std::int64_t kRow = SparseOp::kLatent + SparseOp::kRotary;

  // So many calls can read the same pages without meeting the same key.
  static std::int64_t calls_per_table(const BenchCase& c) {
    const std::int64_t length = c.lengths.front();
    return ceil_div(c.past + length, length * SparseOp::kTopK);
  }

  Buffer draw_lists() {
    const std::int64_t length = case_.lengths.front();
    const std::int64_t calls = batches_.copies() * calls_per_table(case_);
    Buffer lists = allocate_on_host(DType::kI32, {calls, case_.tokens(), SparseOp::kTopK});
    for (std::int64_t first = 0; first < case_.tokens(); first += length) {
      for (std::int64_t i = 0; i < calls * length; ++i) {
        const Tensor list = lists.tensor().select(0, i / length).select(0, first + i % length);
        data_.draw_list({static_cast<std::int32_t*>(list.data()), SparseOp::kTopK},
                        case_.past + length);
      }
    }
    return lists;
  }

  static ops::SparseAttentionArgs args_for(const Buffer& q, const Buffer& cache,
                                           const Tensor& lists, const Buffer& output) {
    return {.q_latent = q.tensor().slice(2, 0, SparseOp::kLatent),
            .q_rotary = q.tensor().slice(2, SparseOp::kLatent, SparseOp::kRotary),
            .cache = {cache.tensor()},
            .indices = lists,
            .scale = 1 / std::sqrt(float{kRow}),
            .output = output.tensor()};
  }

  ops::SparseAttentionArgs args_of(std::int64_t copy) const {
    return args_for(q_, cache_, lists_.tensor().select(0, copy), output_);
  }

  Check sample(std::int64_t row) override {
    return [c = case_, cache = original_, q = row_of(q_, row, DType::kF32),
            actual = row_of(output_, row, DType::kF32),
            list = fetch(context_, lists_.tensor().select(0, 0).slice(0, row, 1), DType::kI32)] {
      LoneRow lone(c, c.tokens() - 1);  // lists reach the whole context
      const Buffer expected = allocate_on_host(DType::kF32, actual.tensor().shape());
      const auto args = args_for(q, cache, list.tensor(), expected);
      lone.reference.reserve_workspace(ops::workspace_bytes(lone.reference, lone.batch, args));
      ops::sparse_attention(lone.reference, lone.batch, args);
      return relative_error(actual.tensor(), expected.tensor());
    };
  }

  Buffer q_, output_, lists_;
};

}  // namespace

std::unique_ptr<Workload> make_sparse_workload(Context& context, const BenchCase& bench_case,
                                               std::int64_t rotation_bytes) {
  const bool rotates = bench_case.phase != Phase::kPrefill;
  const std::int64_t copies = rotates ? ceil_div(rotation_bytes, bench_case.state_bytes()) : 1;
  if (bench_case.sparse->selects) {
    return std::make_unique<SelectWorkload>(context, bench_case, copies);
  }
  return std::make_unique<SparseAttentionWorkload>(context, bench_case, copies);
}

}  // namespace attnkit::cli
