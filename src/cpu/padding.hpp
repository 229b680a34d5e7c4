#pragma once

#include <cstddef>
#include <cstring>

#include "core/calls.hpp"
#include "core/drafts.hpp"

namespace attnkit::cpu {

/// Like sequence_with_drafts, but index `count` gives the rows after the last sequence, as padding.
inline Sequence sequence_or_tail(const Sequences& sequences, int index) {
  if (index < sequences.count) return sequence_with_drafts(sequences, index);
  const int begin = sequences.boundary(sequences.count);
  return {.begin = begin, .length = sequences.rows - begin, .padding = true};
}

/// Zeroes entries [first, first + count) of one head in the sequence's rows.
inline void zero_rows(const Rows& output, const Sequence& sequence, int head, int first,
                      int count) {
  const std::size_t size = size_of(output.dtype);
  for (int row = sequence.begin; row < sequence.begin + sequence.length; ++row) {
    std::memset(static_cast<std::byte*>(output.data) + (output.offset(row, head) + first) * size, 0,
                count * size);
  }
}

}  // namespace attnkit::cpu
