// Where a chunk lies in the batch.
#pragma once

#include "cuda/chunked/plan.hpp"

namespace attnkit::cuda::chunked {

struct Chunk {
  Sequence sequence;
  int index = 0;     // of the sequence
  int position = 0;  // among the sequence's chunks
  int number = 0;    // its place in the workspace
  int begin = 0;     // first row
  int length = 0;    // none if not positive
};

__device__ __forceinline__ int chunks_of(const Sequence& sequence) {
  return is_chunked(sequence) ? ceil_div(sequence.length, kChunk) : 0;
}

__device__ __forceinline__ Chunk chunk_at(const Plan& plan, int index, int position) {
  Chunk chunk{plan.call.rule.sequences.at(index), index, position,
              plan.first_chunk(index) + position};
  if (is_chunked(chunk.sequence) && position >= 0) {
    chunk.begin = chunk.sequence.begin + position * kChunk;
    chunk.length = min(kChunk, chunk.sequence.length - position * kChunk);
  }
  return chunk;
}

/// The chunk that follows a cut. Its length is 0 unless the cut lies inside a sequence.
__device__ __forceinline__ Chunk chunk_after(const Plan& plan, int cut) {
  const int place = (cut + 1) * plan.cuts.span;
  const auto start = [&](int index) { return plan.call.rule.sequences.boundary(index) / kChunk; };
  const int index =
      last_passing(plan.call.rule.sequences.count, [&](int at) { return start(at) < place; });
  Chunk chunk = chunk_at(plan, index, place - start(index));
  if (chunk.position <= 0 || chunk.length < 0) chunk.length = 0;
  return chunk;
}

/// Whether no other cut lies between the start of its sequence and that chunk.
__device__ __forceinline__ bool is_first_cut(const Plan& plan, const Chunk& after) {
  return after.position <= plan.cuts.span;
}

}  // namespace attnkit::cuda::chunked
