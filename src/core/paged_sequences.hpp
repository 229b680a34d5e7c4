// A checked Batch of a paged layer as plain data, and the one reading of it that all back ends
// share.
#pragma once

#include <cstdint>

#include "core/sequences.hpp"

namespace attnkit {

struct PagedSequence {
  int begin = 0;         // first row
  int length = 0;        // new tokens
  int past = 0;          // cached tokens: row begin + i stands at position past + i
  bool padding = false;  // its output is zero and it touches no pool

  ATTNKIT_HOST_DEVICE bool live() const { return !padding && length > 0; }
  ATTNKIT_HOST_DEVICE int context() const { return past + length; }
};

struct PagedSequences {
  const std::int32_t* offsets = nullptr;
  const std::int32_t* context_lengths = nullptr;
  int count = 0;        // may be 0
  int rows = 0;         // of every activation, padding included
  int live_rows = 0;    // at most `rows`
  int max_length = 0;   // a hint: kernels must stay right if a sequence is longer
  int max_context = 0;  // likewise
  int capacity = 0;     // positions that the KV page table spans, at most 2^30

  /// Where sequence `index` begins. Rows before boundary(0) and from boundary(count) on belong to
  /// no sequence, and their output is zero.
  ATTNKIT_HOST_DEVICE int boundary(int index) const {
    return bounded_row(offsets[index], live_rows);
  }

  ATTNKIT_HOST_DEVICE PagedSequence at(int index) const {
    PagedSequence sequence;
    sequence.begin = boundary(index);
    const int end = boundary(index + 1);
    if (end <= sequence.begin) return sequence;
    sequence.length = end - sequence.begin;
    // Rows that `live_rows` cuts off still count in the context length, so that the others stay
    // at their positions.
    const int given = offsets[index + 1] - sequence.begin;
    const int context = context_lengths[index];
    sequence.padding = context < given || context > capacity;
    sequence.past = sequence.padding ? 0 : context - given;
    return sequence;
  }

  /// Right if the sequences are equally long and fill the rows, as in a decode step. It reads no
  /// memory. There must be a sequence.
  ATTNKIT_HOST_DEVICE int likely_owner_of(int row) const {
    const int index = row / (live_rows > count ? live_rows / count : 1);
    return index < count ? index : count - 1;
  }

  /// The index of the sequence that owns `row`, or -1.
  ATTNKIT_HOST_DEVICE int owner_of(int row) const {
    if (count == 0) return -1;
    const int likely = likely_owner_of(row);
    const int begin = boundary(likely);
    const int end = boundary(likely + 1);
    if (begin <= row && row < end) return likely;
    if (row < boundary(0) || row >= boundary(count)) return -1;
    return last_passing(count, [&](int index) { return boundary(index) <= row; });
  }
};

/// A token's place in a pool.
struct PageSlot {
  int page = -1;
  int token = 0;

  ATTNKIT_HOST_DEVICE bool valid() const { return page >= 0; }
};

/// A PageTable, with the sizes of the pools that it addresses.
struct PageMap {
  const std::int32_t* table = nullptr;
  const void* token_slots = nullptr;
  std::int64_t row_stride = 0;
  int columns = 0;
  int page_size = 1;
  int pool_pages = 0;
  bool has_token_slots = false;
  bool wide_token_slots = false;  // int64 rather than int32

  /// The page in a column (not negative) of the sequence's row, or -1 if there is none or it lies
  /// outside the pool. Such a page must not be touched. If it holds history, that reads as zero;
  /// if it holds visible keys, which the CPU's checks refuse, the sequence's output is unspecified.
  ATTNKIT_HOST_DEVICE int page_at(int index, int column) const {
    if (column >= columns) return -1;
    const int page = table[index * row_stride + column];
    return page >= 0 && page < pool_pages ? page : -1;
  }

  /// Where a position is read.
  ATTNKIT_HOST_DEVICE PageSlot locate(int index, int position) const {
    if (position < 0) return {};
    return {page_at(index, position / page_size), position % page_size};
  }

  /// Only if `has_token_slots`.
  ATTNKIT_HOST_DEVICE std::int64_t token_slot(int row) const {
    return wide_token_slots ? static_cast<const std::int64_t*>(token_slots)[row]
                            : static_cast<const std::int32_t*>(token_slots)[row];
  }

  /// Where the new token in `row`, at `position` of sequence `index`, is written, if anywhere.
  ATTNKIT_HOST_DEVICE PageSlot destination(int index, int row, int position) const {
    if (!has_token_slots) return locate(index, position);
    const std::int64_t slot = token_slot(row);
    if (slot < 0 || slot >= std::int64_t{pool_pages} * page_size) return {};
    return {static_cast<int>(slot) / page_size, static_cast<int>(slot) % page_size};
  }
};

}  // namespace attnkit
