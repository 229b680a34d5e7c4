// The exact top k of each row, usually from one pass over it.
//
// A sample suggests a threshold that somewhat more than k scores reach. The pass keeps those in
// shared memory, where the exact cut is found. If it kept too few or had no room, the cut is found
// on the row itself, in several passes: the sample decides the speed and never the result. Memory
// bounds many rows. Latency bounds a few, and on Hopper a cluster then shares each row's pass.
#include <cmath>

#include "cuda/launch.hpp"
#include "cuda/select/kernels.hpp"
#include "cuda/select/ranks.cuh"

namespace attnkit::cuda::selection {
namespace {

constexpr int kWideThreads = 1024;
constexpr int kNarrowThreads = 512;
constexpr int kNarrowBlocksPerSm = 3;

// The candidates follow it, and before them the sample lies in their place.
struct Shared {
  RankScratch scratch;
  int length;
  int found;  // candidates, whether or not they fit
  std::uint32_t highest;
};
static_assert(sizeof(Shared) <= kTopKFixedBytes && sizeof(Shared) % 16 == 0);

// As the pass stores it. Turning it into a rank there would cost every score, not just the kept.
struct alignas(8) Candidate {
  float score;
  int position;
};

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
        if (position < stop) visit(rank_of(level_of(batch[i]), static_cast<int>(position)));
      }
    }
  }
};

// Ranks in shared memory, or levels that are ranked by their index.
template <int kThreads, class Entry>
struct ArraySource {
  const Entry* entries;
  int count;

  template <class Visit>
  __device__ __forceinline__ void for_each(int /*begin*/, int /*end*/, const Visit& visit) const {
#pragma unroll 2
    for (int i = static_cast<int>(threadIdx.x); i < count; i += kThreads) {
      visit(sizeof(Entry) == sizeof(Rank) ? entries[i] : rank_of(entries[i], i));
    }
  }
};

// The blocks that share a row. The first one makes the list.
struct Team {
  int size;
  int member;

  __device__ __forceinline__ void sync() const {
#if __CUDA_ARCH__ >= 900
    if (size > 1) {
      __cluster_barrier_arrive();
      __cluster_barrier_wait();
      return;
    }
#endif
    __syncthreads();
  }

  template <class T>
  __device__ __forceinline__ const T* copy_of([[maybe_unused]] int other, const T* own) const {
#if __CUDA_ARCH__ >= 900
    return static_cast<const T*>(__cluster_map_shared_rank(own, other));
#else
    return own;
#endif
  }
};

template <int kThreads>
class RowSelector {
 public:
  __device__ __forceinline__ RowSelector(const TopKPlan& plan, Shared& shared)
      : plan_(plan),
        shared_(shared),
        ranker_(shared.scratch),
        team_{plan.shape.row_blocks, static_cast<int>(blockIdx.x) & (plan.shape.row_blocks - 1)},
        row_(static_cast<int>(blockIdx.x) / plan.shape.row_blocks) {
    if (thread() == 0) {
      shared.found = 0;
      shared.highest = 0;
    }
    __syncthreads();
  }

  __device__ __forceinline__ void run() {
    const int k = plan_.call.indices.k;
    std::int32_t* out = plan_.call.indices.row(row_);
    wait_for_earlier_kernels();
    length_ = plan_.has_batch
                  ? visible_keys(plan_.sequences, plan_.first_row + row_, shared_.length)
                  : plan_.call.length(row_);
    if (length_ <= k) {
      for (int i = team_.member * kThreads + thread(); i < k; i += team_.size * kThreads) {
        out[i] = i < length_ ? i : -1;
      }
      return;
    }
    const std::uint32_t lowest = length_ <= capacity() ? level_of(-INFINITY) : guess_threshold(k);
    const int count = length_ <= capacity() ? keep_all() : keep_from(lowest);
    if (team_.member != 0) return;
    if (count >= k) {
      const ArraySource<kThreads, Rank> kept{storage<Rank>(), count};
      ranker_.list(kept, ranker_.find_cut(kept, lowest, shared_.highest, k, 0), length_, k, out);
    } else {
      const RowSource<kThreads> row{scores(), length_};
      ranker_.list(row, ranker_.find_cut(row, 0, UINT_MAX, k, 0), length_, k, out);
    }
  }

 private:
  static constexpr int kWarps = kThreads / kWarpLanes;
  static constexpr int kLaneVectors = 4;
  static constexpr int kChunk = kWarpLanes * kLaneVectors * 4;  // scores that a warp sifts at once

  __device__ __forceinline__ static int thread() { return static_cast<int>(threadIdx.x); }
  __device__ __forceinline__ int capacity() const { return plan_.shape.capacity; }
  __device__ __forceinline__ const float* scores() const { return plan_.call.scores.row(row_); }

  template <class T>
  __device__ __forceinline__ T* storage() const {
    return reinterpret_cast<T*>(&shared_ + 1);
  }

  // A level that k scores very likely reach, or that of -inf if it would keep too many. Every
  // member of the team comes to the same.
  __device__ __forceinline__ std::uint32_t guess_threshold(int k) {
    constexpr int kRun = 8;  // neighbours, which cost no more to read than one score
    constexpr int kLeastSamples = 2048;
    constexpr float kWinnersSampled = 64;
    const float winning = static_cast<float>(k) / static_cast<float>(length_);
    const int most = min(length_ / 8, 2 * capacity());
    const int runs =
        max(static_cast<int>(fminf(kWinnersSampled / winning, static_cast<float>(most))),
            kLeastSamples) /
        kRun;
    const int samples = runs * kRun;
    // Four standard deviations, or more where there is room: neighbours are not independent.
    const float expected = winning * static_cast<float>(samples);
    const auto need = static_cast<int>(fmaxf(expected + 4 * sqrtf(expected) + 4, 1.4F * expected));
    if (need >= samples || k >= capacity()) return level_of(-INFINITY);

    auto* levels = storage<std::uint32_t>();
    const float spacing = static_cast<float>(length_) / static_cast<float>(runs);
    constexpr int kBatch = 4;
    for (int first = thread(); first < samples; first += kBatch * kThreads) {
      float batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int run = (first + i * kThreads) / kRun;
        const int start = __float2int_rz((static_cast<float>(run) + 0.5F) * spacing) & -kRun;
        batch[i] = __ldcg(scores() + min(start + first % kRun, length_ - 1));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kThreads < samples) levels[first + i * kThreads] = level_of(batch[i]);
      }
    }
    __syncthreads();
    const ArraySource<kThreads, std::uint32_t> sample{levels, samples};
    return max(
        static_cast<std::uint32_t>(ranker_.find_cut(sample, 0, UINT_MAX, need, need / 8) >> 32),
        level_of(-INFINITY));
  }

  // Each `keep` leaves the first member with ranks and their highest level, and counts them. It
  // gives 0 if it failed.
  __device__ __forceinline__ int keep_all() {
    if (team_.member != 0) return 0;
    std::uint32_t highest = 0;
    RowSource<kThreads>{scores(), length_}.for_each(0, length_, [&](Rank rank) {
      storage<Rank>()[position_of(rank)] = rank;
      highest = max(highest, static_cast<std::uint32_t>(rank >> 32));
    });
    __syncthreads();
    note_highest(highest);
    __syncthreads();
    return length_;
  }

  __device__ __forceinline__ int keep_from(std::uint32_t lowest) {
    if (lowest == level_of(-INFINITY)) return 0;  // NaN would have to be kept too
    sift(score_at(lowest));
    team_.sync();
    const int count = team_.member == 0 ? rank_candidates() : 0;
    team_.sync();  // a block's shared memory goes when it ends
    return count;
  }

  __device__ __forceinline__ void note_highest(std::uint32_t own) {
    const std::uint32_t highest = __reduce_max_sync(kWholeWarp, own);
    if (lane_id() == 0) atomicMax(&shared_.highest, highest);
  }

  // Appends the scores that reach the threshold, in no fixed order.
  __device__ __forceinline__ void sift(float threshold) {
    // Chunks start on aligned addresses, so the first may start before the row.
    const float* row = scores();
    const auto lead = static_cast<int>(reinterpret_cast<std::uintptr_t>(row) / sizeof(float) % 4);
    const int chunks =
        static_cast<int>(ceil_div<unsigned>(length_ + static_cast<unsigned>(lead), kChunk));
    for (int chunk = warp_id() * team_.size + team_.member; chunk < chunks;
         chunk += kWarps * team_.size) {
      const int begin = chunk * kChunk - lead;
      const int first = begin + 4 * lane_id();
      const auto offset_of = [](int i) { return i / 4 * 4 * kWarpLanes + i % 4; };
      float values[4 * kLaneVectors];
      if (begin >= 0 && begin <= length_ - kChunk) {
#pragma unroll
        for (int i = 0; i < 4 * kLaneVectors; i += 4) {
          const float4 vector = __ldcg(reinterpret_cast<const float4*>(row + first + offset_of(i)));
          values[i] = vector.x;
          values[i + 1] = vector.y;
          values[i + 2] = vector.z;
          values[i + 3] = vector.w;
        }
      } else {
#pragma unroll
        for (int i = 0; i < 4 * kLaneVectors; ++i) {
          const bool inside = static_cast<unsigned>(first) + offset_of(i) < length_;
          values[i] = inside ? __ldcg(row + first + offset_of(i)) : -INFINITY;
        }
      }
      int own = 0;
#pragma unroll
      for (const float value : values) own += value >= threshold ? 1 : 0;
      const int running = running_sum(own);
      int end = 0;
      if (lane_id() == kWarpLanes - 1) end = atomicAdd(&shared_.found, running);
      end = __shfl_sync(kWholeWarp, end, kWarpLanes - 1) + running;
      if (end > capacity()) continue;
      Candidate* next = storage<Candidate>() + (end - own);
#pragma unroll
      for (int i = 0; i < 4 * kLaneVectors; ++i) {
        if (values[i] >= threshold) *next++ = {values[i], first + offset_of(i)};
      }
    }
  }

  // Turns the first member's candidates into ranks in place, and appends the others'.
  __device__ __forceinline__ int rank_candidates() {
    const int found = lane_id() < team_.size ? *team_.copy_of(lane_id(), &shared_.found) : 0;
    const int total = __reduce_add_sync(kWholeWarp, found);
    if (total > capacity()) return 0;
    const int member = thread() / kWarpLanes & (team_.size - 1);
    const int count = __shfl_sync(kWholeWarp, found, member);
    const Candidate* from = team_.copy_of(member, storage<Candidate>());
    Rank* to = storage<Rank>() + __reduce_add_sync(kWholeWarp, lane_id() < member ? found : 0);
    std::uint32_t highest = 0;
    for (int i = thread() / kWarpLanes / team_.size * kWarpLanes + lane_id(); i < count;
         i += kThreads / team_.size) {
      const Candidate candidate = from[i];
      const std::uint32_t level = level_of(candidate.score);
      to[i] = rank_of(level, candidate.position);
      highest = max(highest, level);
    }
    note_highest(highest);
    return total;
  }

  const TopKPlan& plan_;
  Shared& shared_;
  Ranker<kThreads> ranker_;
  const Team team_;
  const int row_;
  int length_ = 0;
};

template <int kThreads>
__global__ void __launch_bounds__(kThreads, kThreads == kWideThreads ? 1 : kNarrowBlocksPerSm)
    top_k(const __grid_constant__ TopKPlan plan) {
  extern __shared__ uint4 shared[];
  RowSelector<kThreads>(plan, *reinterpret_cast<Shared*>(shared)).run();
}

}  // namespace

void load_top_k(const Gpu& gpu) {
  const auto most = static_cast<int>(gpu.shared_bytes_per_block);
  load(top_k<kWideThreads>, most);
  load(top_k<kNarrowThreads>, most);
}

void launch_top_k(const Step& step, const Gpu& gpu, const TopKPlan& plan) {
  const TopKShape& shape = plan.shape;
  const Grid grid{.blocks = std::int64_t{plan.call.rows} * shape.row_blocks,
                  .threads = shape.wide ? kWideThreads : kNarrowThreads,
                  .shared_bytes = static_cast<int>(sizeof(Shared) + shape.capacity * sizeof(Rank)),
                  .cluster_blocks = shape.row_blocks};
  launch(step, gpu, shape.wide ? top_k<kWideThreads> : top_k<kNarrowThreads>, grid, plan);
}

}  // namespace attnkit::cuda::selection
