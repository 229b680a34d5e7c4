// What a thread of Inkling's preparation knows of its work, whichever way it reaches memory.
#pragma once

#include "core/attention_calls.hpp"
#include "cuda/elements.cuh"

namespace attnkit::cuda::attention {

constexpr int kMaxRun = 4;  // rows that share one load of the filter

// What all heads of a row have in common.
struct RowFacts {
  bool live;
  int earlier;  // rows of its sequence before it in this call
  float factor;
  PageSlot cache;
  PageSlot history[kMaxConvWidth];  // [0] is written, and [n] holds the token n before, if older
};

// Thread n of a row's kMaxConvWidth looks up history[n], so that all lookups overlap.
__device__ __forceinline__ void describe(const InklingPrepareCall& call, int row, int back,
                                         RowFacts& facts) {
  if (back >= call.width) return;
  const int index = row < call.sequences.rows ? call.sequences.owner_of(row) : -1;
  const PagedSequence sequence = index < 0 ? PagedSequence{} : call.sequences.at(index);
  const bool live = sequence.live();
  const int earlier = row - sequence.begin;
  const int position = sequence.past + earlier;
  if (back > 0) {
    const bool older = live && back > earlier;
    facts.history[back] = older ? call.conv_pages.locate(index, position - back) : PageSlot{};
    return;
  }
  facts.live = live;
  facts.earlier = live ? earlier : 0;
  facts.factor = live ? call.factors.at(row, position) : 0;
  facts.cache = live ? call.cache_slot(index, row, position) : PageSlot{};
  facts.history[0] = live ? call.history_slot(index, row, position) : PageSlot{};
}

// The keys or the values.
struct Stream {
  const Rows& input;
  const float* filter;
  const PagedPool& history;
  const PagedPool& cache;
  float cache_scale;
  bool normalized;
};

// A thread's place in its block's work. Spare threads have no channels, but join the shuffles.
struct Share {
  int first_row;
  int rows;
  int head;
  int lane;
  int lanes;
  int dim;  // 0 for a spare thread
};

// One of a head's bias coefficients in each row of the run.
struct Coefficients {
  Bits raw[kMaxRun] = {};

  __device__ __forceinline__ void load(const InklingPrepareCall& call, DType dtype,
                                       const Share& share, int i) {
#pragma unroll
    for (int row = 0; row < kMaxRun; ++row) {
      if (row >= share.rows || share.dim == 0 || i >= call.profiles) continue;
      raw[row] =
          load_bits(call.r.data, dtype, call.r.offset(share.first_row + row, share.head) + i);
    }
  }

  // Starts with the lane's first coefficient, which is already loaded.
  __device__ __forceinline__ void scale_all(const InklingPrepareCall& call, DType dtype,
                                            const Share& share, const RowFacts* facts) {
#pragma unroll 1
    for (int i = share.lane; share.dim != 0 && i < call.profiles; i += share.lanes) {
      if (i != share.lane) load(call, dtype, share, i);
#pragma unroll
      for (int row = 0; row < kMaxRun; ++row) {
        if (row >= share.rows) continue;
        store_float(call.r_output.data, dtype,
                    call.r_output.offset(share.first_row + row, share.head) + i,
                    facts[row].live ? widen(raw[row], dtype) * facts[row].factor : 0);
      }
    }
  }
};

}  // namespace attnkit::cuda::attention
