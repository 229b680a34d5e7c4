// What context parallelism adds to the operations of one rank, as plain data under the rules of
// core/calls.hpp. Most of it is bookkeeping: a job is a function of an index, which the CPU runs in
// a loop and a GPU on a thread each.
#pragma once

#include <cstddef>
#include <cstdint>
#include <variant>

#include "core/sparse_calls.hpp"
#include "core/sparse_rules.hpp"

namespace attnkit {

/// Copies or fills runs of bytes that lie on three axes. Strides count bytes.
struct CopyCall {
  struct Run {
    std::byte* to = nullptr;  // null if it is skipped
    const std::byte* from = nullptr;
  };

  std::byte* to = nullptr;
  const std::byte* from = nullptr;
  std::int64_t sizes[3] = {};
  std::int64_t to_strides[3] = {};
  std::int64_t from_strides[3] = {};
  std::int64_t run_bytes = 0;
  /// If given, [sizes[0], sizes[2]]: each run's place on the source's third axis, or -1 to skip it.
  const std::int32_t* picks = nullptr;
  std::int64_t pick_stride = 0;
  /// In place of a source, each run repeats `pattern`.
  bool fills = false;
  std::uint64_t pattern = 0;

  ATTNKIT_HOST_DEVICE std::int64_t runs() const { return sizes[0] * sizes[1] * sizes[2]; }

  ATTNKIT_HOST_DEVICE Run run(std::int64_t index) const {
    const std::int64_t inner = index % sizes[2];
    const std::int64_t middle = index / sizes[2] % sizes[1];
    const std::int64_t outer = index / sizes[2] / sizes[1];
    const std::int64_t picked = picks != nullptr ? picks[outer * pick_stride + inner] : inner;
    if (picked < 0) return {};
    return {to + outer * to_strides[0] + middle * to_strides[1] + inner * to_strides[2],
            from + outer * from_strides[0] + middle * from_strides[1] + picked * from_strides[2]};
  }
};

/// Divides a batch in two of the same sequences: in one those that are cut into pieces are empty,
/// and in the other the rest. The index is an offset's.
struct DivideOffsets {
  const std::int32_t* offsets;
  const std::int32_t* whole_before;  // [tokens + 1]: the earlier rows that stay whole
  int tokens;
  std::int32_t* whole;
  std::int32_t* split;

  ATTNKIT_HOST_DEVICE void operator()(std::int64_t index) const {
    const int row = bounded_row(offsets[index], tokens);
    whole[index] = whole_before[row];
    split[index] = row - whole_before[row];
  }
};

// For KDA and GDN.

/// Where each split sequence keeps its state. Both slots are -1 for padding.
struct SplitSlots {
  std::int32_t* in_pool;
  std::int32_t* in_scratch;  // the sequence's own number
  std::int32_t* fresh;
};

/// The index is a split sequence's.
struct FindSlots {
  Sequences sequences;
  const std::int32_t* starts;
  SplitSlots slots;

  ATTNKIT_HOST_DEVICE void operator()(std::int64_t index) const {
    const PagedSequences ragged{
        .offsets = sequences.offsets, .count = sequences.count, .live_rows = sequences.live_rows};
    const int owner = ragged.owner_of(starts[index]);
    const Sequence sequence = owner >= 0 ? sequences.at(owner) : Sequence();
    const bool live = sequence.live() && !sequence.speculative;
    slots.in_pool[index] = live ? sequence.slot : -1;
    slots.in_scratch[index] = live ? static_cast<int>(index) : -1;
    slots.fresh[index] = sequence.fresh ? 1 : 0;
  }
};

/// From the last inputs of every piece, the history before this rank's and that after all. A piece
/// may be shorter than the history. The index runs over split sequences and channels.
struct PassHistory {
  HistoryPool tails;            // a slot for each rank and sequence; a short piece fills its end
  const std::int32_t* lengths;  // [sequences, ranks]
  SplitSlots slots;
  HistoryPool pool;
  HistoryPool entering;  // gets two copies, in slots i and sequences + i
  int sequences, channels, rows, rank, ranks;

  template <class Elements>
  ATTNKIT_HOST_DEVICE void operator()(std::int64_t index, Elements elements) const {
    const auto sequence = static_cast<int>(index / channels);
    const auto channel = static_cast<int>(index % channels);
    const int slot = slots.in_pool[sequence];
    if (slot < 0) return;
    const auto load = [&](const HistoryPool& from, int at, int row) {
      return elements.load(from.data, from.dtype, from.offset(at, row, channel));
    };
    const auto store_history = [&](const HistoryPool& to, int at, int pieces) {
      for (int row = 0; row < rows; ++row) {
        int source = row;
        int piece = pieces - 1;
        for (; piece >= 0 && rows - source > lengths[sequence * ranks + piece]; --piece) {
          source += lengths[sequence * ranks + piece];
        }
        const auto value = piece >= 0 ? load(tails, piece * sequences + sequence, source)
                           : slots.fresh[sequence] != 0 ? 0
                                                        : load(pool, slot, source);
        elements.store(to.data, to.dtype, to.offset(at, row, channel), value);
      }
    };
    store_history(entering, sequence, rank);
    store_history(entering, sequences + sequence, rank);
    store_history(pool, slot, ranks);  // rows only move towards the start
  }
};

/// Passes each split sequence's state through the ranks' pieces, keeps what enters this rank's, and
/// stores what leaves the last. A piece takes row v of the transposed state to
///   map[v] + sum over k of row[k] * map[value_dim + k].
struct ChainCall {
  const void* maps = nullptr;  // [ranks, sequences, heads, value_dim + key_dim, key_dim]
  void* entering = nullptr;    // [sequences, heads, value_dim, key_dim]
  DType dtype = DType::kF32;   // of both; fp64 on the reference
  SplitSlots slots{};
  StatePool pool;
  int sequences = 0, heads = 0, key_dim = 0, value_dim = 0, rank = 0, ranks = 0;

  /// `head` counts through all sequences.
  ATTNKIT_HOST_DEVICE std::int64_t map_at(int piece, std::int64_t head) const {
    return (std::int64_t{piece} * sequences * heads + head) * (value_dim + key_dim) * key_dim;
  }
};

// For sparse MLA.

/// Which positions a decode rank holds, and where.
struct Shard {
  int rank = 0;
  int ranks = 1;
  int interleave = 1;

  ATTNKIT_HOST_DEVICE int round() const { return interleave * ranks; }
  ATTNKIT_HOST_DEVICE bool owns(int position) const {
    return position / interleave % ranks == rank;
  }
  ATTNKIT_HOST_DEVICE int local(int position) const {
    return position / round() * interleave + position % interleave;
  }
  ATTNKIT_HOST_DEVICE int global(int index) const {
    return index / interleave * round() + rank * interleave + index % interleave;
  }
  /// How many of the first `positions` it holds.
  ATTNKIT_HOST_DEVICE int held(int positions) const {
    return positions / round() * interleave +
           bounded_row(positions % round() - rank * interleave, interleave);
  }
};

/// Makes each of this rank's pieces a sequence, whose context ends with it. The index runs over
/// pieces and columns.
struct DescribePieces {
  PagedSequences sequences;
  PageMap pages;
  const std::int32_t* starts;     // of each split sequence, which has two pieces here
  const std::int32_t* remaining;  // the tokens after each piece
  int columns;
  std::int32_t* contexts;
  std::int32_t* table;

  ATTNKIT_HOST_DEVICE void operator()(std::int64_t index) const {
    const std::int64_t piece = index / columns;
    const auto column = static_cast<int>(index % columns);
    const RowPlace first = place_of(sequences, starts[piece / 2]);
    table[index] = first.live() ? pages.page_at(first.sequence, column) : -1;
    if (column > 0) return;
    contexts[piece] = first.live() ? sequences.at(first.sequence).context() - remaining[piece] : 0;
  }
};

/// A call's rows on a decode rank.
struct ShardRows {
  std::int32_t* sequence;  // -1 for padding
  std::int32_t* visible;   // the positions that it sees
  std::int32_t* held;      // how many of those are here
  std::int32_t* slot;      // where it is stored, or -1
};

/// The index is a row's.
struct PlaceRows {
  PagedSequences sequences;
  PageMap pages;
  Shard shard;
  ShardRows rows;

  ATTNKIT_HOST_DEVICE void operator()(std::int64_t index) const {
    const auto row = static_cast<int>(index);
    const RowPlace place = place_of(sequences, row);
    const PageSlot slot = place.live() && shard.owns(place.position)
                              ? pages.destination(place.sequence, row, shard.local(place.position))
                              : PageSlot();
    rows.sequence[row] = place.sequence;
    rows.visible[row] = place.visible();
    rows.held[row] = shard.held(place.visible());
    rows.slot[row] = slot.valid() ? slot.page * pages.page_size + slot.token : -1;
  }
};

/// Lengthens a page table, with page 0 wherever it has none. The index is an entry's.
struct WidenTable {
  PageMap pages;
  int columns;
  std::int32_t* table;

  ATTNKIT_HOST_DEVICE void operator()(std::int64_t index) const {
    const int page =
        pages.page_at(static_cast<int>(index / columns), static_cast<int>(index % columns));
    table[index] = page > 0 ? page : 0;
  }
};

/// A batch of some rows, in which each sees at least its keys on this rank: the scorer shows a row
/// one key more than the row before, and a rank holds at most one more. The index is an offset's.
struct DescribeSlab {
  PagedSequences sequences;
  ShardRows rows;
  int first_row, row_count;
  std::int32_t* offsets;
  std::int32_t* contexts;

  ATTNKIT_HOST_DEVICE void operator()(std::int64_t index) const {
    const auto sequence = static_cast<int>(index);
    const int begin = bounded_row(sequences.boundary(sequence) - first_row, row_count);
    offsets[sequence] = begin;
    if (sequence == sequences.count) return;
    const int length = bounded_row(sequences.boundary(sequence + 1) - first_row, row_count) - begin;
    contexts[sequence] = 0;
    if (length <= 0 || rows.sequence[first_row + begin] < 0) return;
    const int held = rows.held[first_row + begin];
    contexts[sequence] = (held > 0 ? held - 1 : 0) + length;
  }
};

/// One of a rank's best keys for a row.
struct Candidate {
  float score;
  std::int32_t position;  // -1 for none
};

/// The index runs over rows and the entries of their lists.
struct NameCandidates {
  ScoreRows scores;
  IndexLists lists;
  Shard shard;
  Candidate* candidates;

  ATTNKIT_HOST_DEVICE void operator()(std::int64_t index) const {
    const auto row = static_cast<int>(index / lists.k);
    const int key = lists.row(row)[index % lists.k];
    candidates[index] =
        key >= 0 ? Candidate{scores.row(row)[key], shard.global(key)} : Candidate{0, -1};
  }
};

/// Puts each candidate's score at its position. The index runs over ranks, rows and candidates.
struct SpreadCandidates {
  const Candidate* candidates;
  int rows, per_row;
  ScoreRows scores;

  ATTNKIT_HOST_DEVICE void operator()(std::int64_t index) const {
    const Candidate candidate = candidates[index];
    if (candidate.position < 0 || candidate.position >= scores.columns) return;
    scores.row(static_cast<int>(index / per_row % rows))[candidate.position] = candidate.score;
  }
};

/// Turns listed positions into this rank's slots, or -1. The index runs over rows and entries.
struct ListSlots {
  IndexLists lists;
  const std::int32_t* sequence_of_row;
  const std::int32_t* contexts;
  PageMap pages;
  Shard shard;
  std::int32_t* slots;

  ATTNKIT_HOST_DEVICE void operator()(std::int64_t index) const {
    const auto row = static_cast<int>(index / lists.k);
    const int position = lists.row(row)[index % lists.k];
    const int sequence = sequence_of_row[row];
    const bool here =
        sequence >= 0 && position >= 0 && position < contexts[sequence] && shard.owns(position);
    const PageSlot slot = here ? pages.locate(sequence, shard.local(position)) : PageSlot();
    slots[index] = slot.valid() ? slot.page * pages.page_size + slot.token : -1;
  }
};

using Job = std::variant<DivideOffsets, FindSlots, PassHistory, DescribePieces, PlaceRows,
                         WidenTable, DescribeSlab, NameCandidates, SpreadCandidates, ListSlots>;

/// `Elements` loads and stores floating values, for the jobs that convert them.
template <class Elements, class Work>
ATTNKIT_HOST_DEVICE void run_job_at(const Work& job, std::int64_t index) {
  if constexpr (std::is_same_v<Work, PassHistory>) {
    job(index, Elements());
  } else {
    job(index);
  }
}

}  // namespace attnkit
