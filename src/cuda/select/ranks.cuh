// Exact selection within one block. A score and its position make one 64-bit rank, so no two
// entries tie, and the k best are those from one cut upwards.
//
// A source is a set of ranks: `for_each(begin, end, visit)` gives each thread its part of them. It
// may leave out positions outside [begin, end).
#pragma once

#include <climits>
#include <cmath>
#include <cstdint>

#include "cuda/select/work.cuh"

namespace attnkit::cuda::selection {

using Rank = std::uint64_t;

/// Rises with the score. -0 equals +0, and NaN counts as -inf.
__device__ __forceinline__ std::uint32_t level_of(float score) {
  const int bits = __float_as_int(fmaxf(score, -INFINITY) + 0.0F);
  return bits ^ (bits >> 31 | INT_MIN);
}

__device__ __forceinline__ float score_at(std::uint32_t level) {
  return __uint_as_float(level >> 31 != 0 ? level ^ 0x80000000U : ~level);
}

__device__ __forceinline__ Rank rank_of(std::uint32_t level, int position) {
  return Rank{level} << 32 | static_cast<std::uint32_t>(~position);
}

__device__ __forceinline__ int position_of(Rank rank) { return ~static_cast<int>(rank); }

/// The sum over this lane and the earlier ones.
__device__ __forceinline__ int running_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarpLanes; distance *= 2) {
    const int earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (lane_id() >= distance) value += earlier;
  }
  return value;
}

constexpr int kBinBits = 11;
constexpr int kBins = 1 << kBinBits;
constexpr int kMarkGroups = 1024;           // of 128 positions
constexpr int kWindow = kMarkGroups * 128;  // positions that are put in order at once

struct RankScratch {
  uint4 marks[kMarkGroups];  // a bit for each position of the window
  int bins[kBins];           // later, where each group of marks starts in the list
  int warp_sums[kWarpLanes];
  int4 boundary;  // its bin, how many of its entries are needed, and how many it has
};

/// All threads of the block call each method together.
template <int kThreads>
class Ranker {
 public:
  /// A barrier must follow before any method.
  __device__ __forceinline__ explicit Ranker(RankScratch& scratch) : scratch_(scratch) {
    clear_marks();
#pragma unroll
    for (int i = 0; i < kThreadBins; ++i) scratch_.bins[thread() + i * kThreads] = 0;
  }

  /// A rank that at least `need` entries reach, and at most `slack` more. The source has that many,
  /// all with levels from `lowest` to `highest`. Each pass narrows the range 2048-fold, so six are
  /// enough however the scores crowd; two are usual.
  template <class Source>
  __device__ __forceinline__ Rank find_cut(const Source& source, std::uint32_t lowest,
                                           std::uint32_t highest, int need, int slack) {
    Rank low = Rank{lowest} << 32;
    int width = 64 - __clz(static_cast<int>(highest - lowest));  // of the range, in bits
    while (true) {
      const int shift = max(width - kBinBits, 0);
      const Rank bins = Rank{1} << (width - shift);
      source.for_each(0, INT_MAX, [&](Rank rank) {
        const Rank bin = (rank - low) >> shift;
        if (bin < bins) atomicAdd(&scratch_.bins[bin], 1);
      });
      const int4 boundary = find_boundary(need);
      low += static_cast<Rank>(boundary.x) << shift;
      need = boundary.y;
      width = shift;
      if (boundary.z - need <= slack || width == 0) return low;
    }
  }

  /// Writes the positions of the `k` entries that reach `cut`, in rising order. It comes last.
  template <class Source>
  __device__ __forceinline__ void list(const Source& source, Rank cut, int length, int k,
                                       std::int32_t* out) {
    int listed = 0;
    for (int begin = 0;; begin += kWindow) {
      const int end = begin + min(length - begin, kWindow);
      const auto for_each_winner = [&](const auto& visit) {
        source.for_each(begin, end, [&](Rank rank) {
          const auto offset = static_cast<unsigned>(position_of(rank) - begin);
          if (rank >= cut && offset < kWindow) visit(offset);
        });
        __syncthreads();
      };
      for_each_winner([&](unsigned offset) {
        atomicOr(&scratch_.marks[0].x + offset / 32, 1U << offset % 32);
      });
      listed += place_groups(listed);
      for_each_winner([&](unsigned offset) {
        const int slot = scratch_.bins[offset / 128] +
                         marks_before(scratch_.marks[offset / 128], static_cast<int>(offset % 128));
        if (slot < k) out[slot] = begin + static_cast<int>(offset);
      });
      if (end == length) return;
      clear_marks();
      __syncthreads();
    }
  }

 private:
  static constexpr int kThreadBins = kBins / kThreads;
  static constexpr int kThreadGroups = kMarkGroups / kThreads;
  static_assert(kThreadGroups > 0);

  struct Sums {
    int before = 0;  // over the earlier threads
    int total = 0;
  };

  __device__ __forceinline__ static int thread() { return static_cast<int>(threadIdx.x); }

  __device__ __forceinline__ static int marks_before(const uint4& marks, int offset) {
    const auto count = [&](unsigned word, int first) {
      return __popc(word & __funnelshift_lc(~0U, 0, max(offset - first, 0)));
    };
    return count(marks.x, 0) + count(marks.y, 32) + count(marks.z, 64) + count(marks.w, 96);
  }

  __device__ __forceinline__ void clear_marks() {
#pragma unroll
    for (int i = 0; i < kThreadGroups; ++i) scratch_.marks[thread() + i * kThreads] = {};
  }

  __device__ __forceinline__ Sums sum_threads(int value) {
    const int warp = thread() / kWarpLanes;
    const int running = running_sum(value);
    if (lane_id() == kWarpLanes - 1) scratch_.warp_sums[warp] = running;
    __syncthreads();
    const int sum = lane_id() < kThreads / kWarpLanes ? scratch_.warp_sums[lane_id()] : 0;
    return {__reduce_add_sync(kWholeWarp, lane_id() < warp ? sum : 0) + running - value,
            __reduce_add_sync(kWholeWarp, sum)};
  }

  // Finds the bin of the entry in place `need` from the top, and empties the bins.
  __device__ __forceinline__ int4 find_boundary(int need) {
    __syncthreads();
    const int first = kBins - (thread() + 1) * kThreadBins;
    int counts[kThreadBins];
    int own = 0;
#pragma unroll
    for (int i = 0; i < kThreadBins; ++i) {
      counts[i] = scratch_.bins[first + i];
      own += counts[i];
      scratch_.bins[first + i] = 0;
    }
    need -= sum_threads(own).before;
    if (need > 0 && need <= own) {
#pragma unroll
      for (int i = kThreadBins - 1; i >= 0; --i) {
        if (need > 0 && need <= counts[i]) scratch_.boundary = {first + i, need, counts[i], 0};
        need -= counts[i];
      }
    }
    __syncthreads();
    return scratch_.boundary;
  }

  // Notes where each group of marks starts in the list, and counts the marks.
  __device__ __forceinline__ int place_groups(int listed) {
    const int first = thread() * kThreadGroups;
    int starts[kThreadGroups];
    int own = 0;
#pragma unroll
    for (int i = 0; i < kThreadGroups; ++i) {
      starts[i] = own;
      own += marks_before(scratch_.marks[first + i], 128);
    }
    const Sums sums = sum_threads(own);
#pragma unroll
    for (int i = 0; i < kThreadGroups; ++i) {
      scratch_.bins[first + i] = listed + sums.before + starts[i];
    }
    __syncthreads();
    return sums.total;
  }

  RankScratch& scratch_;
};

}  // namespace attnkit::cuda::selection
