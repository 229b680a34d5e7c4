// The indexer's scores on the tensor cores of sm_80, which take 16-bit values; FP8 is widened to
// fp16, which is exact. They bound it as soon as a key serves more than 64 heads.
//
// As on Hopper, a block keeps a group of rows' queries in shared memory and each warp holds 32 keys
// in registers. A dot product does not care in which order channels come, so each lane loads whole
// pieces straight from the cache, and the queries are stored to match.
#include <algorithm>

#include "cuda/fp8.cuh"
#include "cuda/launch.hpp"
#include "cuda/select/kernels.hpp"
#include "cuda/select/work.cuh"

namespace attnkit::cuda::selection {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerSm = 2;
constexpr int kLaneRuns = kMaxIndexDim / 64;  // runs of 16 channels that a lane holds of a key

// Lane 4r + c holds channels 64 run + 16c and the 15 after them: of head r in each eight, and of
// keys 4r to 4r + 3.
struct Run {
  uint4 pieces[2];
};

struct Shared {
  uint4 queries[kPortableHeads / kMmaHeads][kLaneRuns][2][kWarpLanes];
  float weights[kPortableHeads];
};

__device__ __forceinline__ uint4 load_16_bytes(const char* from, bool aligned) {
  if (aligned) return __ldcg(reinterpret_cast<const uint4*>(from));
  const auto* words = reinterpret_cast<const std::uint32_t*>(from);
  return {words[0], words[1], words[2], words[3]};
}

// A run as it lies in memory, or zeros if there is no such vector or it ends before `channel`.
template <bool kFp8>
__device__ __forceinline__ Run load_run(const char* vector, int channel, int dim, bool aligned) {
  Run run = {};
  if (vector == nullptr || channel >= dim) return run;
  const char* from = vector + (kFp8 ? channel : 2 * channel);
  run.pieces[0] = load_16_bytes(from, aligned);
  if (!kFp8) run.pieces[1] = load_16_bytes(from + 16, aligned);
  return run;
}

template <bool kFp8>
__device__ __forceinline__ Run widen_run(const Run& run) {
  if (!kFp8) return run;
  const uint4 bytes = run.pieces[0];
  return {{widen_fp8<__half>(bytes.x, bytes.y), widen_fp8<__half>(bytes.z, bytes.w)}};
}

template <bool kFp8>
__device__ __forceinline__ void store_queries(const IndexQueryPart& queries, const Task& task,
                                              int row_heads, Shared& shared) {
  const int lane = lane_id();
  for (int column = static_cast<int>(threadIdx.x / 4); column < task.rows * row_heads;
       column += kThreads / 4) {
    const int token = task.row + column / row_heads;
    const int head = column % row_heads;
    const char* vector = nullptr;
    float weight = 0;
    if (head < queries.heads) {
      vector = static_cast<const char*>(queries.q.data) +
               (token * queries.q.token_stride + head * queries.q.group_stride) * (kFp8 ? 1 : 2);
      weight = static_cast<const float*>(
          queries.weights.data)[token * queries.weights.token_stride + head];
    }
#pragma unroll
    for (int index = 0; index < kLaneRuns; ++index) {
      const Run run =
          widen_run<kFp8>(load_run<kFp8>(vector, 64 * index + lane % 4 * 16, queries.dim, true));
      shared.queries[column / kMmaHeads][index][0][lane] = run.pieces[0];
      shared.queries[column / kMmaHeads][index][1][lane] = run.pieces[1];
    }
    if (lane % 4 == 0) shared.weights[column] = weight;
  }
}

// Adds eight heads to this lane's part of its four keys' sums.
template <class T>
__device__ __forceinline__ void add_heads(float2 (&sums)[2], const Run (&keys)[4][kLaneRuns],
                                          const Shared& shared, int column) {
  float2 dots[4] = {};
#pragma unroll
  for (int i = 0; i < 2 * kLaneRuns; ++i) {
    const uint4 q = shared.queries[column / kMmaHeads][i / 2][i % 2][lane_id()];
#pragma unroll
    for (int key = 0; key < 4; key += 2) {
      const uint4 upper = keys[key][i / 2].pieces[i % 2];
      const uint4 lower = keys[key + 1][i / 2].pieces[i % 2];
      ptx::mma_m16n8k16<T>(dots[key], dots[key + 1], {upper.x, lower.x, upper.y, lower.y}, q.x,
                           q.y);
      ptx::mma_m16n8k16<T>(dots[key], dots[key + 1], {upper.z, lower.z, upper.w, lower.w}, q.z,
                           q.w);
    }
  }
  const float2 weights = reinterpret_cast<const float2*>(shared.weights + column)[lane_id() % 4];
#pragma unroll
  for (int key = 0; key < 4; ++key) {
    float& sum = key % 2 == 0 ? sums[key / 2].x : sums[key / 2].y;
    sum = fmaf(fmaxf(dots[key].x, 0), weights.x, sum);
    sum = fmaf(fmaxf(dots[key].y, 0), weights.y, sum);
  }
}

template <class T, bool kFp8>
__device__ __forceinline__ void score_keys(const ScorePlan& plan, const Task& task, int row_heads,
                                           const Shared& shared, int key, PageSlot slot) {
  const IndexPool& cache = plan.indexer.cache;
  const char* own = slot.valid() ? cache.key(slot) : nullptr;
  const float scale = kFp8 && slot.valid() ? *cache.scale(slot) : 1;
  Run keys[4][kLaneRuns];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const char* vector = pointer_of_lane(own, lane_id() / 4 * 4 + i);
#pragma unroll
    for (int run = 0; run < kLaneRuns; ++run) {
      keys[i][run] =
          load_run<kFp8>(vector, 64 * run + lane_id() % 4 * 16, cache.dim, plan.aligned_keys);
    }
  }
#pragma unroll
  for (auto& runs : keys) {
#pragma unroll
    for (Run& run : runs) run = widen_run<kFp8>(run);
  }
  for (int row = 0; row < task.rows; ++row) {
    float2 sums[2] = {};
#pragma unroll 2
    for (int head = 0; head < row_heads; head += kMmaHeads) {
      add_heads<T>(sums, keys, shared, row * row_heads + head);
    }
    const float score = sum_for_own_key(sums[0], sums[1]) * scale;
    if (key <= task.position + row) plan.scores.row(task.row + row - plan.first_row)[key] = score;
  }
}

template <class T, bool kFp8>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    portable_scores(const __grid_constant__ ScorePlan plan) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  const int row_heads = ceil_div(plan.indexer.queries.heads, kMmaHeads) * kMmaHeads;
  wait_for_earlier_kernels();
  for_each_task(plan, [&](const Task& task) {
    const auto look_up = [&](int key) {
      return key < task.key_end ? plan.indexer.pages.locate(task.sequence, key) : PageSlot{};
    };
    int begin = task.key_begin + warp_id() * kWarpLanes;
    PageSlot next = look_up(begin + lane_id());
    __syncthreads();  // the last task has finished with its queries
    store_queries<kFp8>(plan.indexer.queries, task, row_heads, shared);
    __syncthreads();
    for (; begin < task.key_end; begin += kThreads) {
      const PageSlot slot = next;
      next = look_up(begin + kThreads + lane_id());
      score_keys<T, kFp8>(plan, task, row_heads, shared, begin + lane_id(), slot);
    }
  });
}

auto kernel_for(DType dtype) {
  if (dtype == DType::kF8E4M3) return portable_scores<__half, true>;
  return dtype == DType::kF16 ? portable_scores<__half, false>
                              : portable_scores<__nv_bfloat16, false>;
}

}  // namespace

void load_portable_scores() {
  for (const DType dtype : {DType::kF8E4M3, DType::kF16, DType::kBF16}) {
    load(kernel_for(dtype), sizeof(Shared));
  }
}

void launch_portable_scores(const Step& step, const Gpu& gpu, const ScorePlan& plan) {
  const auto fitting = static_cast<std::int64_t>(gpu.shared_bytes_per_block / sizeof(Shared));
  const Grid grid{
      .blocks = gpu.multiprocessors * std::clamp<std::int64_t>(fitting, 1, kBlocksPerSm),
      .threads = kThreads,
      .shared_bytes = sizeof(Shared)};
  launch(step, gpu, kernel_for(plan.indexer.queries.q.dtype), grid, plan);
}

}  // namespace attnkit::cuda::selection
