// The sets of ranks that the top-k kernel gives to a Ranker.
#pragma once

#include "cuda/select/ranks.cuh"

namespace attnkit::cuda::selection {

/// A whole row, from global memory.
template <int kThreads>
struct RowSource {
  const float* scores;
  int length;

  template <class Visit>
  __device__ __forceinline__ void for_each(int begin, int end, const Visit& visit) const {
    constexpr int kBatch = 8;
    const unsigned stop = min(end, length);
    for (unsigned first = begin + threadIdx.x; first < stop; first += kBatch * kThreads) {
      float batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        batch[i] = __ldcg(scores + min(first + i * kThreads, stop - 1));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const unsigned position = first + i * kThreads;
        if (position < stop) visit(Rank{score_key(batch[i]), static_cast<int>(position)});
      }
    }
  }
};

/// 32 interleaved lists in shared memory, one for each lane.
template <int kThreads>
struct KeptSource {
  const Rank* ranks;
  int end;  // of the lane's list

  template <class Visit>
  __device__ __forceinline__ void for_each(int /*begin*/, int /*end*/, const Visit& visit) const {
#pragma unroll 1
    for (int i = static_cast<int>(threadIdx.x); i < end; i += kThreads) visit(Rank(ranks[i]));
  }
};

/// Levels without positions, in fours. A thread reads what it has written.
template <int kThreads>
struct SampleSource {
  const uint4* levels;
  int count;

  template <class Visit>
  __device__ __forceinline__ void for_each(int /*begin*/, int /*end*/, const Visit& visit) const {
#pragma unroll 1
    for (int i = static_cast<int>(threadIdx.x); i < count; i += kThreads) {
      const uint4 four = levels[i];
#pragma unroll
      for (int j = 0; j < 4; ++j) visit(Rank{(&four.x)[j], 0});
    }
  }
};

}  // namespace attnkit::cuda::selection
