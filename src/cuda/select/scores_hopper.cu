// score(t, s) = scale(s) * sum over heads g of w[t, g] * max(0, q[t, g] . key s), on FP8 wgmma.
//
// A block keeps a group of rows' queries in shared memory. Each warp fetches 32 keys at a time,
// holds them in registers, and multiplies them by one set of 64 heads after another. Keys lie along
// M and heads along N, so the sum over heads stays within four lanes. Warps wait for each other
// only when the group changes. Memory bounds a group of up to four sets, tensor cores a larger one.
#include "cuda/launch.hpp"
#include "cuda/ptx/async_gather.cuh"
#include "cuda/ptx/wgmma_fp8.cuh"
#include "cuda/select/kernels.hpp"
#include "cuda/select/work.cuh"

namespace attnkit::cuda::selection {
namespace {

constexpr int kWarps = 12;
constexpr int kThreads = kWarps * kWarpLanes;  // also the keys of one round
constexpr int kGroupKeys = 4 * kWarpLanes;     // those of a warpgroup
constexpr int kStages = 2;
constexpr int kKeyPieces = kMaxIndexDim / 16;
constexpr int kDepth = kMaxIndexDim / 32;  // wgmma to a product
static_assert(kGroupKeys == SequenceWork::kKeyGrain && kProductHeads == tile::kTileSize);

// A warp's keys. Those of one ldmatrix lie four apart, so the swizzle goes by key / 4.
struct KeyStage {
  uint4 pieces[kWarpLanes * kKeyPieces];

  __device__ uint4& piece(int key, int piece) {
    return pieces[key * kKeyPieces + (piece ^ key / 4)];
  }
};

struct Shared {
  tile::Tile queries[kHopperProducts];
  KeyStage keys[kWarps][kStages];
  float scales[kWarps][kStages][kWarpLanes];
  float4 weights[kHopperProducts][4][4];  // [j][c] has heads 16j + 2c + {0, 1, 8, 9}
};
static_assert(sizeof(Shared) <= 227 * 1024);

// Half of a warp's keys. Rows r and r + 8 of half h are keys 4r + 2h and the next.
struct KeyHalf {
  std::uint32_t words[kDepth][4];
};

struct Dots {
  float at[32];
};

// A set of 64 heads holds `kRows` rows, padded with zeros.
template <int kRows>
class Scorer {
 public:
  __device__ __forceinline__ Scorer(const ScorePlan& plan, Shared& shared, const Task& task)
      : plan_(plan), shared_(shared), task_(task), sets_(ceil_div(task.rows, kRows)) {}

  __device__ __forceinline__ void run() {
    int key = task_.key_begin + static_cast<int>(threadIdx.x);
    const PageSlot first = look_up(key);
    const PageSlot second = look_up(key + kThreads);
    PageSlot next = look_up(key + 2 * kThreads);
    __syncthreads();  // the last task has finished with its queries
    fetch_queries();
    fetch_keys(first, 0);
    fetch_keys(second, 1);
    ptx::wait_for_copy_groups<kStages>();
    ptx::fence_async_proxy();
    __syncthreads();

    int stage = 0;
    for (int begin = task_.key_begin + warp_ / 4 * kGroupKeys; begin < task_.key_end;
         begin += kThreads, key += kThreads, stage ^= 1) {
      ptx::wait_for_copy_groups<kStages - 1>();
      __syncwarp();
      KeyHalf low = load_keys(stage, 0);
      KeyHalf high = load_keys(stage, 1);
      const float scale = shared_.scales[warp_][stage][lane_id()] / 2;  // see `weigh`
      __syncwarp();
      fetch_keys(next, stage);
      next = look_up(key + (kStages + 1) * kThreads);
      score(low, high, scale, key);
    }
    ptx::wait_for_copies();
  }

 private:
  static constexpr int kRowHeads = kProductHeads / kRows;

  struct Sums {
    float2 rows[kRows];
  };

  // The page is checked only in `fetch_keys`, a round later, so that nothing waits for the load.
  __device__ __forceinline__ PageSlot look_up(int key) const {
    const PageMap& pages = plan_.indexer.pages;
    PageSlot slot{.token = key % pages.page_size};
    if (key < task_.key_end) {
      slot.page = pages.table[task_.sequence * pages.row_stride + key / pages.page_size];
    }
    return slot;
  }

  __device__ __forceinline__ void fetch_queries() {
    const IndexQueryPart& queries = plan_.indexer.queries;
    const int piece = lane_id() % kKeyPieces;
    for (int column = static_cast<int>(threadIdx.x) / kKeyPieces; column < sets_ * kProductHeads;
         column += kThreads / kKeyPieces) {
      const int row = column / kRowHeads;
      const int head = column % kRowHeads;
      const bool real = row < task_.rows && head < queries.heads;
      const std::int64_t token = task_.row + row;
      const int set = column / kProductHeads;
      const int place = column % kProductHeads;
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

  // Each lane brings the slot of one key, and the warp copies them together.
  __device__ __forceinline__ void fetch_keys(PageSlot slot, int stage) {
    const IndexPool& cache = plan_.indexer.cache;
    const bool found = slot.valid() && slot.page < plan_.indexer.pages.pool_pages;
    const unsigned all_found = __ballot_sync(kWholeWarp, found);
    const char* own = cache.key(slot);
    KeyStage& keys = shared_.keys[warp_][stage];
    const int lane = lane_id();
    if (plan_.aligned_keys) {
      // Keys that one group reads once should not push its scores out of L2.
      const std::uint64_t policy = ptx::l2_policy(task_.rows < plan_.group_rows);
      const std::uint32_t base = ptx::opaque_address(&keys.pieces[lane]);
#pragma unroll
      for (int first = 0; first < kWarpLanes; first += 4) {
        const int key = first + lane / kKeyPieces;
        const int piece = lane % kKeyPieces;
        ptx::copy_async_with(policy, (base ^ first / 4 * 16) + first * kMaxIndexDim,
                             pointer_of_lane(own, key) + 16 * piece, (all_found >> key & 1) != 0);
      }
    } else {
#pragma unroll 1
      for (int key = 0; key < kWarpLanes; ++key) {
        ptx::copy_word_async(&keys.piece(key, lane / 4).x + lane % 4,
                             pointer_of_lane(own, key) + 4 * lane, (all_found >> key & 1) != 0);
      }
    }
    ptx::copy_word_async(&shared_.scales[warp_][stage][lane], cache.scale(slot), found);
    ptx::commit_copies();
  }

  __device__ __forceinline__ KeyHalf load_keys(int stage, int half) {
    const int matrix = lane_id() / 8;
    const int key = lane_id() % 8 * 4 + 2 * half + matrix % 2;
    KeyHalf keys;
#pragma unroll
    for (int depth = 0; depth < kDepth; ++depth) {
      ptx::ldmatrix(keys.words[depth],
                    &shared_.keys[warp_][stage].piece(key, 2 * depth + matrix / 2));
    }
    return keys;
  }

  __device__ __forceinline__ static void multiply(Dots& dots, const KeyHalf& keys,
                                                  std::uint64_t queries) {
    ptx::wgmma_fence();
    ptx::wgmma_fp8_m64n64k32<false>(dots.at, keys.words[0], queries);
#pragma unroll
    for (int depth = 1; depth < kDepth; ++depth) {
      ptx::wgmma_fp8_m64n64k32<true>(dots.at, keys.words[depth], queries + 2 * depth);
    }
    ptx::wgmma_commit();
  }

  // Waits for `dots`, and gives twice this lane's part of the sums. x + |x| is 2 max(0, x), and an
  // addition has twice the throughput of a maximum.
  template <int kPending>
  __device__ __forceinline__ static Sums weigh(Dots& dots, const float4 (&weights)[4]) {
    ptx::wgmma_wait<kPending>();
#pragma unroll
    for (int i = 0; i < 32; ++i) ptx::pin(dots.at[i]);
    Sums sums = {};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float weight = (&weights[i / 4].x)[i % 4];
      const float upper = dots.at[i / 2 * 4 + i % 2];
      const float lower = dots.at[i / 2 * 4 + i % 2 + 2];
      float2& sum = sums.rows[i * kRows / 16];
      sum.x = fmaf(upper + fabsf(upper), weight, sum.x);
      sum.y = fmaf(lower + fabsf(lower), weight, sum.y);
    }
#pragma unroll
    for (float2& sum : sums.rows) {  // or the next product could start before these are done
      ptx::pin(sum.x);
      ptx::pin(sum.y);
    }
    return sums;
  }

  // While one half's dots are weighed, the tensor cores work on the other's.
  __device__ __forceinline__ void score(const KeyHalf& low, const KeyHalf& high, float scale,
                                        int key) {
    constexpr int kSetStep = sizeof(tile::Tile) / 16;
    std::uint64_t queries = ptx::wgmma_descriptor(shared_.queries);
    float* out = plan_.scores.row(task_.row - plan_.first_row) + key;
    const int first_seeing = key - task_.position;
#pragma unroll 1
    for (int set = 0; set < sets_; ++set, queries += kSetStep) {
      Dots low_dots;
      Dots high_dots;
      multiply(low_dots, low, queries);
      multiply(high_dots, high, queries);
      float4 weights[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) weights[j] = shared_.weights[set][j][lane_id() % 4];
      const Sums low_sums = weigh<1>(low_dots, weights);
      const Sums high_sums = weigh<0>(high_dots, weights);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const float total = sum_for_own_key(low_sums.rows[i], high_sums.rows[i]) * scale;
        const int row = set * kRows + i;
        if (row >= first_seeing && (i == 0 || row < task_.rows)) *out = total;
        out += plan_.scores.row_stride;
      }
    }
  }

  const ScorePlan& plan_;
  Shared& shared_;
  const Task task_;
  const int sets_;
  const int warp_ = warp_id();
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
