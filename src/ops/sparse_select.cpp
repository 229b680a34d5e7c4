// Checks the indexer's scores, top-k, and the two together.
#include "core/sparse_backend.hpp"
#include "ops/paged_batch.hpp"
#include "ops/rows.hpp"
#include "ops/sparse_checks.hpp"
#include "ops/sparse_ops.hpp"

namespace attnkit::ops {
namespace {

constexpr std::int64_t kMaxScoreRows = 1 << 30;

Indexer check_indexer(const Checker& check, const Batch& batch, const IndexQueries& queries,
                      const Tensor& cache, Named output) {
  const IndexQueryPart part =
      check_index_queries(check, {"queries.q", "queries.weights"}, queries, {"tokens"});
  const IndexPool pool = check_index_cache(check, "cache", cache, part.dim);
  const DType expected = pool.quantised() ? DType::kF8E4M3 : pool.dtype;
  // The reference's float64 stands for any type.
  check.that(part.q.dtype == expected || part.q.dtype == DType::kF64, "queries.q must have type ",
             expected, " for a cache of type ", pool.dtype, ", got ", part.q.dtype);
  check_apart(check, output,
              {{"queries.q", queries.q}, {"queries.weights", queries.weights}, {"cache", cache}});
  const PagedRows paged = check_sparse_batch(check, batch, queries.q.size(0), &cache);
  if (check.reads_contents()) check_reads(check, paged.pages, paged.sequences);
  return {paged.sequences, paged.pages, part, pool};
}

ScoreRows check_scores(const Checker& check, const Tensor& scores, Axis rows) {
  const Rows checked = check_typed_rows(check, "scores", scores, {rows, {"columns"}}, DType::kF32);
  return {static_cast<float*>(checked.data), checked.token_stride,
          check.count("the width of scores", scores.size(1), 0, kMaxContext)};
}

}  // namespace

void index_scores(Step& step, const Batch& batch, const IndexScoresArgs& args) {
  const Checker check(step, "index_scores");
  IndexScoresCall call;
  call.indexer = check_indexer(check, batch, args.queries, args.cache, {"scores", args.scores});
  PagedSequences& sequences = call.indexer.sequences;
  call.scores = check_scores(check, args.scores, {"tokens", sequences.rows});
  check.writable("scores", args.scores);
  limit_contexts(check, "the width of scores", call.scores.columns, sequences);
  if (args.scores.numel() > 0) step.backend.sparse().index_scores(step, call);
}

void top_k(Step& step, const TopKArgs& args) {
  const Checker check(step, "top_k");
  TopKCall call;
  call.scores = check_scores(check, args.scores, {"rows"});
  call.rows = check.count("rows", args.scores.size(0), 0, kMaxScoreRows);
  const Axis rows{"rows", call.rows};
  call.indices = check_lists(check, args.indices, rows);
  check.writable("indices", args.indices);
  check_apart(check, {"indices", args.indices},
              {{"scores", args.scores}, {"lengths", args.lengths}});
  call.has_lengths = args.lengths.defined();
  if (call.has_lengths) {
    call.lengths =
        static_cast<const std::int32_t*>(check.list("lengths", args.lengths, rows, DType::kI32));
    for (int row = 0; check.reads_contents() && row < call.rows; ++row) {
      check.that(call.lengths[row] == call.length(row), "lengths[", row,
                 "] must be from 0 to columns=", call.scores.columns, ", got ", call.lengths[row]);
    }
  }
  if (call.rows > 0) step.backend.sparse().top_k(step, call);
}

void select(Step& step, const Batch& batch, const SelectArgs& args) {
  const Checker check(step, "select");
  SelectCall call;
  call.indexer = check_indexer(check, batch, args.queries, args.cache, {"indices", args.indices});
  const int rows = call.indexer.sequences.rows;
  call.indices = check_lists(check, args.indices, {"tokens", rows});
  check.writable("indices", args.indices);
  if (rows > 0) step.backend.sparse().select(step, call);
}

}  // namespace attnkit::ops
