// How a call is cut among prefill ranks. Its rows fall into two calls of the same sequences: the
// whole rows, which every rank computes as if it were alone, and the split rows.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "attnkit/parallel.hpp"
#include "core/step.hpp"
#include "ops/checker.hpp"

namespace attnkit {

struct detail::PieceTable {
  static const PieceTable& of(const Pieces& pieces);
  static PieceTable cut(Context& context, const Communicator& group, int pieces_per_rank,
                        std::span<const std::int64_t> lengths, const Pieces::Cuts& cuts);

  int rank = 0;
  int ranks = 1;
  int pieces_per_rank = 1;
  Device device;
  std::vector<std::int64_t> lengths;
  std::vector<std::int32_t> rows;  // of the call: the whole rows, and this rank's split ones
  std::uint64_t fingerprint = 0;   // of the lengths and the cuts

  std::int64_t whole_rows = 0;
  std::int64_t split_rows = 0;
  std::int64_t split_sequences = 0;
  std::int64_t longest_whole = 0;
  std::int64_t longest_piece = 0;  // on any rank

  // Lists of int32 on the device.
  Buffer memory;
  Tensor whole_before;   // [tokens + 1]: the whole rows before each of the call's
  Tensor whole_sources;  // [whole_rows]: which of the call's rows each is
  Tensor split_sources;  // [split_rows]: likewise
  Tensor starts;         // [split_sequences]: the first split row of each
  Tensor cuts;           // [split_sequences, ranks * pieces_per_rank]: the pieces' lengths
  Tensor held;           // [ranks, the most rows of any]: the split rows of each rank, and then -1
  Tensor holders;        // [split_rows]: where in `held` each is
  // Of this rank's pieces, which its own rows count through.
  Tensor offsets;    // [pieces + 1]
  Tensor remaining;  // [pieces]: the tokens of its sequence after each
  Tensor last_rows;  // [pieces, kMaxConvWidth]: the last rows of each, with -1 before its first

  std::int64_t tokens() const { return whole_rows + split_rows; }
  std::int64_t own_rows() const { return std::ssize(rows) - whole_rows; }
};

namespace parallel {

using detail::PieceTable;

inline int pieces_per_rank(const LayerInfo& layer) { return layer.sparsity ? 2 : 1; }

/// The batch has the sequences that the pieces were cut for, apart from empty ones.
void check_lengths(const ops::Checker& check, const Batch& batch, const PieceTable& pieces);

struct DividedBatch {
  Batch whole;
  Batch split;
};

/// `batch` has been checked. It takes the same workspace for any batch of as many sequences.
DividedBatch divide(Step& step, const Batch& batch, const PieceTable& pieces, bool paged);

/// `all` gets every split row, from the rank that holds it.
void gather_rows(Step& step, Context& context, Communicator& group, const PieceTable& pieces,
                 const Tensor& own, const Tensor& all);
/// The other way, which needs no exchange.
void take_own_rows(Step& step, const PieceTable& pieces, const Tensor& all, const Tensor& own);

}  // namespace parallel
}  // namespace attnkit
