// score(t, s) = scale(s) * sum over heads g of w[t, g] * max(0, q[t, g] . key s), on FP8 wgmma.
//
// A block keeps a group of rows' queries in shared memory. Each warp holds 32 keys in registers,
// and multiplies them by one set of 64 heads after another. Keys lie along M and heads along N, so
// the sum over heads stays within four lanes. Warps wait for each other only when the group
// changes. Memory bounds a group of up to three sets. A larger one is bound by the tensor cores and
// the weighing together, as they share the ports of the register file.
#include "cuda/launch.hpp"
#include "cuda/ptx/wgmma_fp8.cuh"
#include "cuda/select/kernels.hpp"
#include "cuda/select/key_feed.cuh"

namespace attnkit::cuda::selection {
namespace {

constexpr int kWarps = 12;
constexpr int kDots = 32;                      // that a lane holds of one product
constexpr int kThreads = kWarps * kWarpLanes;  // also the keys of one round
constexpr int kGroupKeys = 4 * kWarpLanes;     // those of a warpgroup
static_assert(kGroupKeys == SequenceWork::kKeyGrain && kProductHeads == tile::kTileSize);

struct Shared {
  tile::Tile queries[kHopperProducts];
  KeyStage keys[kWarps];
  float4 weights[kHopperProducts][4][4];  // [j][c] has heads 16j + 2c + {0, 1, 8, 9}
};
static_assert(sizeof(Shared) <= 226 * 1024);  // `for_each_task` has the rest

// A set of 64 heads holds `kRows` rows, padded with zeros.
template <int kRows>
class Scorer {
 public:
  __device__ __forceinline__ Scorer(const ScorePlan& plan, Shared& shared, const Task& task)
      : plan_(plan), shared_(shared), task_(task), sets_(ceil_div(task.rows, kRows)) {}

  __device__ __forceinline__ void run() {
    const int warp = warp_id();
    KeyFeed<kThreads> feed(plan_, task_, shared_.keys[warp]);
    __syncthreads();  // the last task has finished with its queries
    fetch_queries();
    feed.start();
    ptx::wait_for_copy_groups<1>();
    ptx::fence_async_proxy();
    __syncthreads();
    for (int begin = task_.key_begin + warp / 4 * kGroupKeys; begin < task_.key_end;
         begin += kThreads) {
      score(feed.take(), begin + static_cast<int>(threadIdx.x % kGroupKeys));
    }
    ptx::wait_for_copies();
  }

 private:
  static constexpr int kRowHeads = kProductHeads / kRows;

  // Twice a lane's part of the sums of two keys.
  struct Sums {
    float2 rows[kRows];
  };

  __device__ __forceinline__ void fetch_queries() {
    const IndexQueryPart& queries = plan_.indexer.queries;
    const int piece = lane_id() % kKeyPieces;
    for (unsigned column = threadIdx.x / kKeyPieces; column < sets_ * kProductHeads;
         column += kThreads / kKeyPieces) {
      const auto row = static_cast<int>(column / kRowHeads);
      const auto head = static_cast<int>(column % kRowHeads);
      const bool real = row < task_.rows && head < queries.heads;
      const std::int64_t token = task_.row + row;
      const unsigned set = column / kProductHeads;
      const auto place = static_cast<int>(column % kProductHeads);
      ptx::copy_async(&shared_.queries[set].piece(place, piece),
                      static_cast<const char*>(queries.q.data) + token * queries.q.token_stride +
                          head * queries.q.group_stride + 16 * piece,
                      real);
      if (piece != 0) continue;
      ptx::copy_word_async(
          &shared_.weights[set][place / 16][place % 8 / 2].x + place % 16 / 8 * 2 + place % 2,
          static_cast<const float*>(queries.weights.data) + token * queries.weights.token_stride +
              head,
          real);
    }
    ptx::commit_copies();
  }

  __device__ __forceinline__ static void multiply(float (&dots)[kDots],
                                                  const std::uint32_t (&keys)[kKeyDepth][4],
                                                  std::uint64_t queries) {
    ptx::wgmma_fp8_m64n64k32<false>(dots, keys[0], queries);
#pragma unroll
    for (int depth = 1; depth < kKeyDepth; ++depth) {
      ptx::wgmma_fp8_m64n64k32<true>(dots, keys[depth], queries + 2 * depth);
    }
    ptx::wgmma_commit();
  }

  // It waits for `dots`. x + |x| is 2 max(0, x), and an addition has twice the throughput of a
  // maximum.
  template <int kPending>
  __device__ __forceinline__ static Sums weigh(float (&dots)[kDots], const float4 (&weights)[4]) {
    ptx::wgmma_wait<kPending>();
#pragma unroll
    for (int i = 0; i < kDots; ++i) {  // NOLINT(modernize-loop-convert): see tile::pin
      ptx::pin(dots[i]);
    }
    Sums sums = {};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float weight = (&weights[i / 4].x)[i % 4];
      const float upper = dots[i / 2 * 4 + i % 2];
      const float lower = dots[i / 2 * 4 + i % 2 + 2];
      float2& sum = sums.rows[i * kRows / 16];
      sum.x = fmaf(upper + fabsf(upper), weight, sum.x);
      sum.y = fmaf(lower + fabsf(lower), weight, sum.y);
    }
    return sums;
  }

  // While this warpgroup weighs, the other two keep the tensor cores busy.
  __device__ __forceinline__ void score(const HeldKeys& keys, int key) {
    const float scale = keys.scale / 2;
    const int first_seeing = key - task_.position;
    float* out = plan_.scores.row(task_.row - plan_.first_row) + key;
    std::uint64_t queries = first_queries_;
    const float4* set_weights = first_weights_;
#pragma unroll 1
    for (int set = 0; set < sets_; ++set) {
      float low_dots[kDots];
      float high_dots[kDots];
      ptx::wgmma_fence();
      multiply(low_dots, keys.halves[0], queries);
      multiply(high_dots, keys.halves[1], queries);
      float4 weights[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) weights[j] = set_weights[4 * j];
      const Sums low = weigh<1>(low_dots, weights);
      const Sums high = weigh<0>(high_dots, weights);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const float total = sum_for_own_key(low.rows[i], high.rows[i]) * scale;
        const int row = set * kRows + i;
        if (row >= first_seeing && (i == 0 || row < task_.rows)) *out = total;
        out += plan_.scores.row_stride;
      }
      queries += sizeof(tile::Tile) / 16;
      set_weights += kProductHeads / 4;
    }
  }

  const ScorePlan& plan_;
  Shared& shared_;
  const Task task_;
  const int sets_;
  // Shuffled, or the compiler would work them out again for every set.
  const std::uint64_t first_queries_ = uniform(ptx::wgmma_descriptor(shared_.queries));
  const float4* const first_weights_ = static_cast<const float4*>(
      __cvta_shared_to_generic(ptx::opaque_address(&shared_.weights[0][0][lane_id() % 4])));
};

template <int kRows>
__global__ void __launch_bounds__(kThreads, 1)
    hopper_scores(const __grid_constant__ ScorePlan plan) {
  extern __shared__ __align__(1024) uint4 shared[];
  wait_for_earlier_kernels();
  for_each_task(plan, [&](const Task& task) {
    Scorer<kRows>(plan, *reinterpret_cast<Shared*>(shared), task).run();
  });
}

}  // namespace

void load_hopper_scores() {
  load(hopper_scores<1>, sizeof(Shared));
  load(hopper_scores<2>, sizeof(Shared));
}

void launch_hopper_scores(const Step& step, const Gpu& gpu, const ScorePlan& plan) {
  const Grid grid{
      .blocks = gpu.multiprocessors, .threads = kThreads, .shared_bytes = sizeof(Shared)};
  launch(step, gpu, plan.group_rows == kHopperProducts ? hopper_scores<1> : hopper_scores<2>, grid,
         plan);
}

}  // namespace attnkit::cuda::selection
