// Checkpoints of a chunked sequence. The scan has a state only between chunks, and saves the last
// one at or before the checkpoint in its slot. A recurrent kernel then takes that slot through the
// tail: the tokens that remain, fewer than a chunk.
#pragma once

#include "core/drafts.hpp"
#include "cuda/chunked/plan.hpp"

namespace attnkit::cuda {

/// The tokens before the tail.
__device__ __forceinline__ int scanned_length(const Sequence& sequence, const SavePoint& point) {
  if (point.length == sequence.length) return point.length;
  return point.length / chunked::kChunk * chunked::kChunk;
}

/// The tail of checkpoint `number`, counting through all sequences' columns. It may be empty.
__device__ __forceinline__ Sequence tail_of(const Sequences& sequences, int number) {
  const int index = number / sequences.checkpoint_columns;
  const Sequence whole = sequences.at(index);
  if (!is_chunked(whole)) return {};
  const SavePoint point =
      save_point(sequences, index, whole, number % sequences.checkpoint_columns);
  const int scanned = scanned_length(whole, point);
  return {whole.begin + scanned, point.length - scanned, point.slot, point.slot};
}

}  // namespace attnkit::cuda
