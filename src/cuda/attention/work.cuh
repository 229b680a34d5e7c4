// Lengths are known only on the device, so blocks find their own work: they number it through the
// batch, sequence by sequence, and look their numbers up. Whole warps call these.
#pragma once

#include <cstdint>

#include "core/paged_sequences.hpp"
#include "cuda/threads.cuh"
#include "cuda/tile/tile.cuh"

namespace attnkit::cuda::attention {

/// Looks up numbers that never decrease.
template <class Int>
class WorkCursor {
 public:
  struct Place {
    int index = -1;  // of the sequence; -1 past the last
    Int offset = 0;  // within its work, or past the last the batch's total
  };

  /// `amount` gives the work of a PagedSequence.
  template <class Amount>
  __device__ __forceinline__ Place find(const PagedSequences& sequences, Int number,
                                        const Amount& amount) {
    const int lane = tile::lane_id();
    for (; first_ < sequences.count; first_ += kWarpLanes) {
      const Int own = first_ + lane < sequences.count ? amount(sequences.at(first_ + lane)) : 0;
      Int end = own;
#pragma unroll
      for (int distance = 1; distance < kWarpLanes; distance *= 2) {
        const Int earlier = __shfl_up_sync(tile::kWholeWarp, end, distance);
        if (lane >= distance) end += earlier;
      }
      end += passed_;
      const int owner = __ffs(__ballot_sync(tile::kWholeWarp, number < end)) - 1;
      if (owner >= 0) {
        return {first_ + owner, number - __shfl_sync(tile::kWholeWarp, end - own, owner)};
      }
      passed_ = __shfl_sync(tile::kWholeWarp, end, kWarpLanes - 1);
    }
    return {-1, passed_};
  }

 private:
  int first_ = 0;
  Int passed_ = 0;  // the work of the sequences before `first_`
};

/// The sequences as `choose_cuts` takes them.
struct WarpBatch {
  const PagedSequences& sequences;

  template <class Value>
  __device__ std::int64_t sum(const Value& value) const {
    std::int64_t total = 0;
#pragma unroll 1
    for (int i = tile::lane_id(); i < sequences.count; i += kWarpLanes) {
      total += value(sequences.at(i));
    }
    return sum_lanes(total, kWarpLanes);
  }

  template <class Value>
  __device__ int max(const Value& value) const {
    int own = 0;
#pragma unroll 1
    for (int i = tile::lane_id(); i < sequences.count; i += kWarpLanes) {
      own = ::max(own, value(sequences.at(i)));
    }
    return __reduce_max_sync(tile::kWholeWarp, own);
  }
};

}  // namespace attnkit::cuda::attention
