// A checked Batch as plain data, and the one reading of it that all back ends share.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define ATTNKIT_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define ATTNKIT_HOST_DEVICE inline
#endif

namespace attnkit {

template <class Int>
ATTNKIT_HOST_DEVICE constexpr Int ceil_div(Int value, Int divisor) {
  return (value + divisor - 1) / divisor;
}

/// The last of `count` indices to pass a test that only the first ones pass; or else 0.
template <class Test>
ATTNKIT_HOST_DEVICE int last_passing(int count, const Test& passes) {
  int index = 0;
  for (int end = count; end - index > 1;) {
    const int middle = (index + end) / 2;
    if (passes(middle)) {
      index = middle;
    } else {
      end = middle;
    }
  }
  return index;
}

ATTNKIT_HOST_DEVICE int bounded_row(int row, int live_rows) {
  const int bounded = row < live_rows ? row : live_rows;
  return bounded > 0 ? bounded : 0;
}

struct Sequence {
  int begin = 0;         // first row
  int length = 0;        // an empty sequence touches no state
  int slot = -1;         // holds the convolution history, and a plain sequence's recurrent state
  int resume_slot = -1;  // the recurrent state to start from
  int resume_row = 0;    // the history's first row within `slot`
  bool padding = false;  // its output is zero and it touches no state
  bool fresh = false;    // starts from zero without reading the pools
  bool speculative = false;  // stores a state per token, and a longer history

  ATTNKIT_HOST_DEVICE bool live() const { return !padding && length > 0; }
};

struct Sequences {
  const std::int32_t* offsets = nullptr;
  const std::int32_t* slots = nullptr;
  const std::uint8_t* has_state = nullptr;
  const std::int32_t* accepted = nullptr;
  const std::uint8_t* speculative = nullptr;
  std::int64_t slot_row_stride = 0;
  std::int64_t slot_column_stride = 0;
  int slot_columns = 1;
  int count = 0;
  int rows = 0;        // of every activation, padding included
  int live_rows = 0;   // at most `rows`
  int max_length = 0;  // a hint: kernels must stay right if a sequence is longer
  int first_slot = 0;  // slots outside [first_slot, pool_slots) are padding
  int pool_slots = 0;
  bool speculation = false;  // whether any sequence may be speculative
  /// Speculative sequences bring drafts for a ring. `at` calls them padding, so that kernels which
  /// know no drafts leave them alone; core/drafts.hpp reads them, and the checkpoints.
  bool drafts = false;
  int max_drafts = 0;  // that the pools have room for
  int checkpoint_columns = 0;
  const std::int32_t* parents = nullptr;
  const std::int32_t* checkpoint_lengths = nullptr;
  const std::int32_t* checkpoint_slots = nullptr;

  /// Where sequence `index` begins. Rows before boundary(0) and from boundary(count) on belong to
  /// no sequence.
  ATTNKIT_HOST_DEVICE int boundary(int index) const {
    return bounded_row(offsets[index], live_rows);
  }

  /// The slot in a column of the sequence's row, or -1 if that is padding.
  ATTNKIT_HOST_DEVICE int slot_at(int index, int column) const {
    if (column >= slot_columns) return -1;
    const int slot = slots[index * slot_row_stride + column * slot_column_stride];
    return slot >= first_slot && slot < pool_slots ? slot : -1;
  }

  ATTNKIT_HOST_DEVICE Sequence at(int index) const {
    Sequence sequence;
    sequence.begin = boundary(index);
    const int end = boundary(index + 1);
    sequence.length = end > sequence.begin ? end - sequence.begin : 0;
    sequence.slot = slot_at(index, 0);
    sequence.resume_slot = sequence.slot;
    sequence.fresh = has_state != nullptr && has_state[index] == 0;
    sequence.speculative = speculation && (speculative == nullptr || speculative[index] != 0);
    if (sequence.speculative && !drafts && !sequence.fresh && accepted[index] > 1) {
      sequence.resume_row = accepted[index] - 1;
      sequence.resume_slot = slot_at(index, sequence.resume_row);
    }
    sequence.padding = sequence.slot < 0 || sequence.resume_slot < 0 ||
                       (sequence.speculative && (drafts || sequence.length > slot_columns));
    return sequence;
  }
};

}  // namespace attnkit
