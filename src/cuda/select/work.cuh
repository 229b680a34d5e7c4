// Lengths are known only on the device, so each block works out what is its to do.
#pragma once

#include <cstdint>

#include "cuda/attention/work.cuh"
#include "cuda/select/plan.hpp"

namespace attnkit::cuda::selection {

using tile::kWholeWarp;
using tile::lane_id;
using tile::warp_id;

/// Gives back a value that all lanes share. The compiler then knows that they do; without that, and
/// without loops whose ends all lanes share, these kernels lose their uniform registers and spill.
template <class T>
__device__ __forceinline__ T uniform(T value) {
  return __shfl_sync(kWholeWarp, value, 0);
}

/// The cost of the slab. All threads look at once, which also brings the batch into L1.
__device__ __forceinline__ std::int64_t total_cost(const ScorePlan& plan) {
  __shared__ std::int64_t warp_costs[kWarpLanes];
  const PagedSequences& sequences = plan.indexer.sequences;
  const unsigned count = sequences.count;
  std::int64_t own = 0;
  for (unsigned first = 0; first < count; first += blockDim.x) {
    const unsigned index = first + threadIdx.x;
    if (index < count) own += SequenceWork(plan, sequences.at(static_cast<int>(index))).cost();
  }
#pragma unroll
  for (int distance = 1; distance < kWarpLanes; distance *= 2) {
    own += __shfl_xor_sync(kWholeWarp, own, distance);
  }
  if (lane_id() == 0) warp_costs[threadIdx.x / kWarpLanes] = own;
  __syncthreads();
  std::int64_t total = 0;
  for (unsigned warp = 0; warp * kWarpLanes < min(count, blockDim.x); ++warp) {
    total += warp_costs[warp];
  }
  return uniform(total);
}

/// Gives this block an equal share of the slab. The whole block calls it, and so calls `body`.
template <class Body>
__device__ __forceinline__ void for_each_task(const ScorePlan& plan, const Body& body) {
  using Cursor = attention::WorkCursor<std::int64_t>;
  const PagedSequences& sequences = plan.indexer.sequences;
  const auto cost = [&](const PagedSequence& sequence) {
    return SequenceWork(plan, sequence).cost();
  };
  const std::int64_t total = total_cost(plan);
  const std::int64_t share = ceil_div<std::int64_t>(total, gridDim.x);
  const std::int64_t end = std::min(share * (blockIdx.x + 1), total);
  Cursor cursor;
  for (std::int64_t point = share * blockIdx.x; point < end;) {
    const Cursor::Place place = cursor.find(sequences, point, cost);
    const Task task =
        SequenceWork(plan, sequences.at(place.index)).task(place.index, place.offset, end - point);
    point += task.cost;
    if (task.key_begin < task.key_end) body(task);
  }
}

/// How many keys a row of the batch sees: none if it is padding. The whole block calls it, once.
/// All threads look at once, because a binary search would wait for memory at every step.
__device__ __forceinline__ int visible_keys(const PagedSequences& sequences, int row, int& shared) {
  if (threadIdx.x == 0) shared = 0;
  __syncthreads();
  for (unsigned first = 0; first < sequences.count; first += blockDim.x) {
    const unsigned index = first + threadIdx.x;
    if (index >= sequences.count) continue;
    const PagedSequence sequence = sequences.at(static_cast<int>(index));
    const int token = row - sequence.begin;
    if (sequence.live() && token >= 0 && token < sequence.length) {
      atomicMax(&shared, sequence.past + token + 1);
    }
  }
  __syncthreads();
  return uniform(shared);
}

/// On tensor cores, lanes 4r to 4r + 3 each hold a part of the sums of keys 4r to 4r + 3. This
/// gives lane i the whole sum of key i, added in an order that is the same for every key.
__device__ __forceinline__ float sum_for_own_key(float2 low_keys, float2 high_keys) {
  const auto trade = [](float first, float second, int distance) {
    const bool keeps_second = (lane_id() & distance) != 0;
    return (keeps_second ? second : first) +
           __shfl_xor_sync(kWholeWarp, keeps_second ? first : second, distance);
  };
  return trade(trade(low_keys.x, low_keys.y, 1), trade(high_keys.x, high_keys.y, 1), 2);
}

/// A pointer that lane `lane` holds.
__device__ __forceinline__ const char* pointer_of_lane(const char* own, int lane) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<const char*>(
      __shfl_sync(kWholeWarp, reinterpret_cast<std::uintptr_t>(own), lane));
}

}  // namespace attnkit::cuda::selection
