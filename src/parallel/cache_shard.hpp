// Context parallelism for sparse MLA. A batch counts a sequence's positions on all decode ranks,
// and its page table addresses those that this rank holds.
#pragma once

#include "attnkit/sparse_mla.hpp"
#include "ops/sparse_checks.hpp"
#include "parallel/grid.hpp"
#include "parallel/pieces.hpp"

namespace attnkit::parallel {

void check_page_size(const Ranks& ranks, std::int64_t page_size);

/// Checks the caller's batch of `rows` rows, as the operations would on one rank. Row i of any
/// `lists` that the layer reads is the call's row sources[i], or i if there are no sources.
void check_paged_call(const Step& step, const Ranks& ranks, const Batch& batch, std::int64_t rows,
                      const Tensor& pool, const Tensor& lists,
                      std::span<const std::int32_t> sources = {});

/// This prefill rank's pieces of `split` as sequences of their own, whose tokens are not stored.
Batch batch_of_pieces(Step& step, const Ranks& ranks, const Batch& split, const PieceTable& pieces,
                      const Tensor& pool);

/// A call on one decode rank's part of the caches. All decode ranks have the same rows.
class CacheShard {
 public:
  CacheShard(Step& step, Context& context, const Grid& grid, const Batch& batch, std::int64_t rows,
             const Tensor& pool);

  /// For preparing keys and queries. It stores only the tokens that belong here.
  const Batch& batch() const { return batch_; }
  /// Every rank gets the lists that one rank with all the keys would.
  void select(const ops::SelectArgs& args) const;
  /// Attends to the listed keys on all ranks. With `pieces`, the rows are their split ones, and the
  /// output has only this prefill rank's.
  void attend(const ops::SparseAttentionArgs& args, const PieceTable* pieces) const;

 private:
  Tensor rank_candidates(const ops::SelectArgs& args, const Tensor& table, int first_row,
                         int rows) const;
  void gather_heads(ops::SparseAttentionArgs& args) const;
  Tensor deal_results(const Tensor& results, const PieceTable* pieces) const;

  Step& step_;
  Context& context_;
  const Grid& grid_;
  Shard shard_;
  ops::PagedRows paged_;
  Tensor lists_;  // behind rows_
  ShardRows rows_;
  Batch batch_;
};

}  // namespace attnkit::parallel
