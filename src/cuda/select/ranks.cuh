// Exact selection within one block. A score's level and its position make one rank, so no two
// entries tie, and the k best are those from one cut upwards.
//
// A source is a set of ranks: `for_each(begin, end, visit)` gives each thread its part of them. It
// may leave out positions outside [begin, end).
#pragma once

#include <climits>
#include <cstdint>

#include "core/sparse_rules.hpp"
#include "cuda/select/work.cuh"

namespace attnkit::cuda::selection {

/// What `score_key` makes of a score.
using Level = std::uint32_t;

__device__ __forceinline__ float score_at(Level level) {
  constexpr Level kZero = 0x80000000;
  return level >= kZero ? __uint_as_float(level - kZero) : -__uint_as_float(kZero - level);
}

struct alignas(8) Rank {
  Level level;
  int position;

  __device__ __forceinline__ bool reaches(const Rank& cut) const {
    return level > cut.level || (level == cut.level && position <= cut.position);
  }
};

constexpr int kBinBits = 11;
constexpr int kBins = 1 << kBinBits;
constexpr int kWindow = kBins * 64;  // positions that are put in order at once

struct alignas(16) RankScratch {
  std::uint64_t marks[kBins];  // a bit for each position of the window
  int bins[kBins];             // later, where each word of marks starts in the list
  int warp_sums[kWarpLanes];
  int4 boundary;  // its bin, how many of its entries are needed, and how many it has
};

/// All threads of the block call each method together.
template <int kThreads>
class Ranker {
 public:
  /// A barrier must follow before any method.
  __device__ __forceinline__ explicit Ranker(RankScratch& scratch) : scratch_(scratch) {
    own_marks() = {};
    own_bins() = {};
  }

  /// The lower edge of the last bin that was looked at.
  struct Bound {
    std::uint32_t value;
    int need;   // how many of the bin's entries are needed
    int spare;  // and how many are not
  };

  /// A level that at least `need` entries reach, and unless they tie at most `slack` more. The
  /// source has that many, all from `lowest` to `highest`.
  template <class Source>
  __device__ __forceinline__ Bound find_level(const Source& source, Level lowest, Level highest,
                                              int need, int slack) {
    return narrow(lowest, highest, need, slack, [&](const auto& count) {
      source.for_each(0, INT_MAX, [&](const Rank& rank) { count(rank.level); });
    });
  }

  /// The cut that exactly `k` entries reach.
  template <class Source>
  __device__ __forceinline__ Rank find_cut(const Source& source, Level lowest, Level highest,
                                           int length, int k) {
    const Bound level = find_level(source, lowest, highest, k, 0);
    if (level.spare == 0) return {level.value, INT_MAX};
    const Bound from_end = narrow(0, length, level.need, 0, [&](const auto& count) {
      source.for_each(0, INT_MAX, [&](const Rank& rank) {
        if (rank.level == level.value) count(length - rank.position);
      });
    });
    return {level.value, length - static_cast<int>(from_end.value)};
  }

  /// Writes the positions of the `k` entries that reach `cut`, in rising order. It comes last.
  template <class Source>
  __device__ __forceinline__ void list(const Source& source, Rank cut, int length, int k,
                                       std::int32_t* out) {
    int listed = 0;
    for (int begin = 0;; begin += kWindow) {
      const int end = begin + min(length - begin, kWindow);
      source.for_each(begin, end, [&](const Rank& rank) {
        const auto offset = static_cast<unsigned>(rank.position - begin);
        if (!rank.reaches(cut) || offset >= kWindow) return;
        atomicOr(reinterpret_cast<unsigned*>(scratch_.marks) + offset / 32, 1U << offset % 32);
      });
      listed += place_marks(listed);
      source.for_each(begin, end, [&](const Rank& rank) {
        const auto offset = static_cast<unsigned>(rank.position - begin);
        if (offset >= kWindow) return;
        const std::uint64_t up_to_here = scratch_.marks[offset / 64] << (63 - offset % 64);
        const int slot = scratch_.bins[offset / 64] + __popcll(up_to_here) - 1;
        if (up_to_here >> 63 != 0 && slot < k) out[slot] = rank.position;
      });
      if (end == length) return;
      __syncthreads();
      own_marks() = {};
      __syncthreads();
    }
  }

 private:
  static constexpr int kThreadBins = kBins / kThreads;

  template <class T>
  struct alignas(sizeof(T) * kThreadBins < 16 ? 8 : 16) Own {
    T at[kThreadBins];
  };

  __device__ __forceinline__ Own<int>& own_bins() {
    return reinterpret_cast<Own<int>*>(scratch_.bins)[threadIdx.x];
  }

  __device__ __forceinline__ Own<std::uint64_t>& own_marks() {
    return reinterpret_cast<Own<std::uint64_t>*>(scratch_.marks)[threadIdx.x];
  }

  // The sum over this lane and the earlier ones.
  __device__ __forceinline__ static int running_sum(int value) {
#pragma unroll
    for (int distance = 1; distance < kWarpLanes; distance *= 2) {
      const int earlier = __shfl_up_sync(kWholeWarp, value, distance);
      if (lane_id() >= distance) value += earlier;
    }
    return value;
  }

  // Every warp gives its sum, and lane w gets that of warp w.
  __device__ __forceinline__ int share_warp_sums(int sum) {
    if (lane_id() == 0) scratch_.warp_sums[warp_] = sum;
    __syncthreads();
    return lane_id() < kThreads / kWarpLanes ? scratch_.warp_sums[lane_id()] : 0;
  }

  // Each pass narrows the range 2048-fold, so three are enough however the values crowd.
  template <class Pass>
  __device__ __forceinline__ Bound narrow(std::uint32_t low, std::uint32_t high, int need,
                                          int slack, const Pass& pass) {
    std::uint32_t span = high - low;
    while (true) {
      const int shift = max(32 - kBinBits - __clz(static_cast<int>(span)), 0);
      pass([&](std::uint32_t value) {
        if (value - low <= span) atomicAdd(&scratch_.bins[(value - low) >> shift], 1);
      });
      const int4 boundary = find_boundary(need);
      low += static_cast<std::uint32_t>(boundary.x) << shift;
      span = (1U << shift) - 1;
      need = boundary.y;
      if (__all_sync(kWholeWarp, boundary.z - need <= slack || shift == 0))
        return {low, need, boundary.z - need};
    }
  }

  // Finds the bin of the entry in place `need` from the top, and empties the bins.
  __device__ __forceinline__ int4 find_boundary(int need) {
    __syncthreads();
    const Own<int> counts = own_bins();
    own_bins() = {};
    int own = 0;
#pragma unroll
    for (const int count : counts.at) own += count;
    const int in_warp = __reduce_add_sync(kWholeWarp, own);
    const int sums = share_warp_sums(in_warp);
    need -= __reduce_add_sync(kWholeWarp, lane_id() > warp_ ? sums : 0);
    if (need > 0 && need <= in_warp) {
      need -= in_warp - running_sum(own);
#pragma unroll
      for (int i = kThreadBins - 1; i >= 0; --i) {
        const int bin = static_cast<int>(threadIdx.x) * kThreadBins + i;
        if (need > 0 && need <= counts.at[i])
          scratch_.boundary = make_int4(bin, need, counts.at[i], 0);
        need -= counts.at[i];
      }
    }
    __syncthreads();
    return scratch_.boundary;
  }

  // Notes where each word of marks starts in the list, and counts the marks.
  __device__ __forceinline__ int place_marks(int listed) {
    __syncthreads();
    const Own<std::uint64_t> marks = own_marks();
    Own<int> starts;
    int own = 0;
#pragma unroll
    for (int i = 0; i < kThreadBins; ++i) {
      starts.at[i] = own;
      own += __popcll(marks.at[i]);
    }
    const int in_warp = __reduce_add_sync(kWholeWarp, own);
    const int sums = share_warp_sums(in_warp);
    if (in_warp > 0) {
      listed +=
          __reduce_add_sync(kWholeWarp, lane_id() < warp_ ? sums : 0) + running_sum(own) - own;
#pragma unroll
      for (int& start : starts.at) start += listed;
      own_bins() = starts;
    }
    __syncthreads();
    return __reduce_add_sync(kWholeWarp, sums);
  }

  RankScratch& scratch_;
  const int warp_ = warp_id();
};

}  // namespace attnkit::cuda::selection
