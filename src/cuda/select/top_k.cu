// The exact top k of each row, usually from one pass over it.
//
// A sample suggests a threshold that somewhat more than k scores reach. The pass keeps those in
// shared memory, where the exact cut is found. If it kept too few or had no room, it aims again,
// and in the end the cut is found on the row itself: the sample decides the speed and never the
// result. Memory bounds many rows. Latency bounds a few, and on Hopper a cluster then shares each
// row's pass.
#include <cmath>

#include "cuda/launch.hpp"
#include "cuda/ptx/compact.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/select/kernels.hpp"
#include "cuda/select/sources.cuh"

namespace attnkit::cuda::selection {
namespace {

constexpr int kWideThreads = 1024;
constexpr int kNarrowThreads = 512;
constexpr int kNarrowBlocksPerSm = 3;

// The candidates follow it, and before them the sample lies in their place. They form 32 lists,
// with entry i of list j at 32i + j, so the lanes of a warp append without meeting.
struct Shared {
  RankScratch scratch;
  int found[kWarpLanes];  // for each list, whether or not they fit
  int length;
  Level highest;
};
static_assert(sizeof(Shared) <= kTopKFixedBytes && sizeof(Shared) % 16 == 0);

// As the pass stores it. Turning it into a rank there would cost every score, not just the kept.
struct alignas(8) Candidate {
  float score;
  int position;
};

__device__ __forceinline__ int log2_of(int power) { return __ffs(power) - 1; }

// The blocks that share a row: 2^bits of them. The first one makes the list.
struct Team {
  int bits;
  int member;

  __device__ __forceinline__ int size() const { return 1 << bits; }

  __device__ __forceinline__ void sync() const {
#if __CUDA_ARCH__ >= 900
    if (bits > 0) {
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
    if (bits > 0) return static_cast<const T*>(__cluster_map_shared_rank(own, other));
#endif
    return own;
  }
};

template <int kThreads>
class RowSelector {
  static constexpr bool kTeam = kThreads == kWideThreads;  // narrow blocks work alone

 public:
  __device__ __forceinline__ RowSelector(const TopKPlan& plan, Shared& shared)
      : plan_(plan),
        shared_(shared),
        ranker_(shared.scratch),
        team_{kTeam ? log2_of(plan.shape.row_blocks) : 0,
              kTeam ? static_cast<int>(blockIdx.x) & (plan.shape.row_blocks - 1) : 0},
        row_(static_cast<int>(blockIdx.x) >> team_.bits),
        scores_(plan.call.scores.row(row_)) {
    if (thread() < kWarpLanes) shared.found[thread()] = 0;
    if (thread() == 0) shared.highest = 0;
    __syncthreads();
  }

  __device__ __forceinline__ void run() {
    const int k = plan_.call.indices.k;
    std::int32_t* out = plan_.call.indices.row(row_);
    if (plan_.has_batch) {
      // The scorer has waited for whatever wrote the batch. Without one, the wait comes first.
      if (plan_.call.scores.columns == 0) wait_for_earlier_kernels();
      length_ = visible_keys(plan_.sequences, plan_.first_row + row_, shared_.length);
      wait_for_earlier_kernels();
    } else {
      wait_for_earlier_kernels();
      length_ = uniform(plan_.call.length(row_));
    }
    if (length_ <= k) {
      for (int i = team_.member * kThreads + thread(); i < k; i += team_.size() * kThreads) {
        out[i] = i < length_ ? i : -1;
      }
      return;
    }
    const bool is_short = length_ <= min(capacity(), max(kShortRow, 2 * k));
    const Kept kept = is_short ? keep_all() : keep_best(k);
    if (team_.member != 0) return;
    if (uniform(kept.end != kFailed)) {
      const KeptSource<kThreads> ranks{storage<Rank>(), kept.end};
      const Rank cut = ranker_.find_cut(ranks, kept.lowest, shared_.highest, length_, k);
      ranker_.list(ranks, cut, length_, k, out);
    } else {
      const RowSource<kThreads> row{scores_, length_};
      ranker_.list(row, ranker_.find_cut(row, 0, UINT_MAX, length_, k), length_, k, out);
    }
  }

 private:
  static constexpr int kWarps = kThreads / kWarpLanes;
  static constexpr int kLaneScores = 16;
  static constexpr int kChunk = kWarpLanes * kLaneScores;  // what a warp sifts at once
  static constexpr int kShortRow = 6144;  // up to here a sample costs more than it saves
  static constexpr int kRun = 8;  // neighbours in a sample, which cost no more to read than one
  static constexpr float kSurplus = 1.4F;  // candidates to aim for, for each of the k
  static constexpr int kFailed = -1;

  // The first member has ranks in its lists, and their highest level in `shared_`.
  struct Kept {
    int end = kFailed;  // of the lane's list
    Level lowest = kLowestScoreKey;
  };

  // The entries of the lane's list: with one member, with those before it, and with all.
  struct Tally {
    int own = 0;
    int before = 0;
    int all = 0;
  };

  __device__ __forceinline__ static int thread() { return static_cast<int>(threadIdx.x); }
  __device__ __forceinline__ int capacity() const { return plan_.shape.capacity; }

  // How many scores the row starts after a multiple of 16 bytes.
  __device__ __forceinline__ int lead() const {
    return static_cast<int>(reinterpret_cast<std::uintptr_t>(scores_) / sizeof(float) % 4);
  }

  template <class T>
  __device__ __forceinline__ T* storage() const {
    return reinterpret_cast<T*>(&shared_ + 1);
  }

  __device__ __forceinline__ Kept keep_all() {
    if (team_.member != 0) return {};
    Level highest = 0;
    RowSource<kThreads>{scores_, length_}.for_each(0, length_, [&](const Rank& rank) {
      storage<Rank>()[rank.position] = rank;
      highest = max(highest, rank.level);
    });
    note_highest(highest);
    __syncthreads();
    return {.end = length_};
  }

  // Every member of the team takes the same sample, and so the same steps.
  __device__ __forceinline__ Kept keep_best(int k) {
    constexpr int kAttempts = 3;
    constexpr int kLeastRuns = 256;
    constexpr float kWinnersSampled = 64;
    const float winning = __fdividef(static_cast<float>(k), static_cast<float>(length_));
    const auto most = static_cast<float>(min(length_ / 8, 2 * capacity()));
    const int runs =
        max(static_cast<int>(fminf(__fdividef(kWinnersSampled, winning), most)) / kRun, kLeastRuns);
    // Four standard deviations, or more where there is room: neighbours are not independent.
    const float expected = winning * static_cast<float>(runs * kRun);
    const float deviation = expected * rsqrtf(expected);
    auto place = static_cast<int>(fmaxf(expected + 4 * deviation + 4, kSurplus * expected));
    Level last = kLowestScoreKey;
#pragma unroll 1
    for (int attempt = 0; attempt < kAttempts && k < capacity() && place < runs * kRun; ++attempt) {
      const Level lowest = uniform(sampled_level(runs, place));
      // At -inf, NaN would have to be kept too. A level that comes again is one of many ties.
      if (lowest <= kLowestScoreKey || lowest == last) break;
      sift(score_at(lowest));
      team_.sync();
      const Tally tally =
          team_.bits == 0 ? count_candidates<1>() : count_candidates<kMaxRowBlocks>();
      const int found = __reduce_add_sync(kWholeWarp, tally.all);
      const bool good = found >= k && __all_sync(kWholeWarp, tally.all <= capacity() / kWarpLanes);
      if (good && team_.member == 0) rank_candidates(tally);
      team_.sync();  // a block's shared memory goes when it ends
      if (good) return {tally.all * kWarpLanes, lowest};
      if (thread() < kWarpLanes) shared_.found[thread()] = 0;
      const float factor = __fdividef(kSurplus * static_cast<float>(k), static_cast<float>(found));
      place = max(static_cast<int>(static_cast<float>(place) * factor), 1);
      last = lowest;
    }
    return {};
  }

  // The level at about this place from the top, among evenly spaced runs.
  __device__ __forceinline__ Level sampled_level(int runs, int place) {
    const auto* vectors = reinterpret_cast<const float4*>(scores_ + (4 - lead()) % 4);
    const int row_runs = (length_ - 3) / kRun;
    const float spacing = __fdividef(static_cast<float>(row_runs), static_cast<float>(runs));
    const SampleSource<kThreads> sample{storage<uint4>(), 2 * runs};
#pragma unroll 2
    for (int i = thread(); i < sample.count; i += kThreads) {
      const int run =
          min(__float2int_rz((static_cast<float>(i >> 1) + 0.5F) * spacing), row_runs - 1);
      const float4 four = __ldcg(vectors + (2 * run + (i & 1)));
      storage<uint4>()[i] = {score_key(four.x), score_key(four.y), score_key(four.z),
                             score_key(four.w)};
    }
    return ranker_.find_level(sample, 0, UINT_MAX, place, place / 8).value;
  }

  __device__ __forceinline__ void note_highest(Level own) {
    const Level highest = __reduce_max_sync(kWholeWarp, own);
    if (lane_id() == 0) atomicMax(&shared_.highest, highest);
  }

  // Appends the scores that reach the threshold, in no fixed order.
  __device__ __forceinline__ void sift(float threshold) {
    const auto offset_of = [](int i) { return i / 4 * 4 * kWarpLanes + i % 4; };
    const unsigned step = kWarps * kChunk << team_.bits;
    const unsigned length = length_;
    const std::uint32_t lists = ptx::shared_address(storage<Candidate>());
    // Chunks start on aligned addresses, so the first may start before the row.
    const int start = ((warp_id() << team_.bits) + team_.member) * kChunk - lead();
    for (unsigned begin = start; begin + 3 < length + 3; begin += step) {
      const auto first = static_cast<int>(begin + 4 * lane_id());
      float values[kLaneScores];
      if (begin <= length - kChunk) {
#pragma unroll
        for (int i = 0; i < kLaneScores; i += 4) {
          const float4 four =
              __ldcg(reinterpret_cast<const float4*>(scores_ + first + offset_of(i)));
#pragma unroll
          for (int j = 0; j < 4; ++j) values[i + j] = (&four.x)[j];
        }
      } else {
#pragma unroll
        for (int i = 0; i < kLaneScores; ++i) {
          const bool inside = static_cast<unsigned>(first) + offset_of(i) < length;
          values[i] = inside ? __ldcg(scores_ + first + offset_of(i)) : -INFINITY;
        }
      }
      float reaching = 0;
#pragma unroll
      for (const float value : values) reaching += ptx::reaches(value, threshold);
      const auto own = static_cast<int>(reaching);
      // Lanes change lists, or scores that repeat with the pages would crowd a few of them.
      const unsigned list = (threadIdx.x + begin / kChunk) % kWarpLanes;
      const int entry = atomicAdd(&shared_.found[list], own);
      if (entry + own > capacity() / kWarpLanes) continue;
      std::uint32_t next = lists + (entry * kWarpLanes + list) * sizeof(Candidate);
#pragma unroll
      for (int i = 0; i < kLaneScores; ++i) {
        ptx::append_if_reaches<kWarpLanes * sizeof(Candidate)>(next, values[i], threshold,
                                                               first + offset_of(i));
      }
    }
  }

  // The member whose candidates this warp counts and ranks.
  __device__ __forceinline__ int served_member() const { return warp_id() & (team_.size() - 1); }

  template <int kMostMembers>
  __device__ __forceinline__ Tally count_candidates() const {
    const int served = served_member();
    Tally tally;
#pragma unroll
    for (int member = 0; member < kMostMembers; ++member) {
      const int entries =
          member < team_.size() ? team_.copy_of(member, shared_.found)[lane_id()] : 0;
      if (member == served) tally = {entries, tally.all, tally.all};
      tally.all += entries;
    }
    return tally;
  }

  // Turns the first member's candidates into ranks in place, and appends the others'.
  __device__ __forceinline__ void rank_candidates(const Tally& tally) {
    const Candidate* from = team_.copy_of(served_member(), storage<Candidate>());
    Rank* to = storage<Rank>() + tally.before * kWarpLanes;
    Level highest = 0;
#pragma unroll 1
    for (int i = (warp_id() >> team_.bits) * kWarpLanes + lane_id(); i < tally.own * kWarpLanes;
         i += kThreads >> team_.bits) {
      const Candidate candidate = from[i];
      const Level level = score_key(candidate.score);
      to[i] = {level, candidate.position};
      highest = max(highest, level);
    }
    note_highest(highest);
  }

  const TopKPlan& plan_;
  Shared& shared_;
  Ranker<kThreads> ranker_;
  const Team team_;
  const int row_;
  const float* const scores_;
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
