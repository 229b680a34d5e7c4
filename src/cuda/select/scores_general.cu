// The indexer's scores for any shape, type and layout, in fp32 without tensor cores. A thread holds
// one key, and a block one row's queries; reading those from shared memory bounds it.
#include <cmath>

#include "cuda/fp8.cuh"
#include "cuda/launch.hpp"
#include "cuda/select/kernels.hpp"
#include "cuda/select/work.cuh"

namespace attnkit::cuda::selection {
namespace {

constexpr int kThreads = 128;
constexpr int kBlocksPerSm = 3;
constexpr int kMaxQuads = kMaxIndexDim / 4;

constexpr int shared_bytes(int heads, int dim) {
  return heads * (dim + 1) * static_cast<int>(sizeof(float));
}

// Inlined once for each quad of a key, it would triple the time to compile.
__device__ __noinline__ float4 load_quad(void* vector, DType dtype, int quad) {
  const auto at = [&](int i) { return load_cached(vector, dtype, 4 * quad + i); };
  return {at(0), at(1), at(2), at(3)};
}

__device__ __forceinline__ float score_key(const Indexer& indexer, const float4* queries,
                                           const float* weights, PageSlot slot) {
  const int quads = indexer.queries.dim / 4;
  const DType dtype = indexer.cache.quantised() ? DType::kF8E4M3 : indexer.cache.dtype;
  float4 key[kMaxQuads] = {};
#pragma unroll
  for (int i = 0; i < kMaxQuads; ++i) {
    if (i < quads) key[i] = load_quad(indexer.cache.key(slot), dtype, i);
  }
  float sum = 0;
  for (int head = 0; head < indexer.queries.heads; ++head) {
    float4 dot = {};
#pragma unroll
    for (int i = 0; i < kMaxQuads; ++i) {
      if (i >= quads) continue;
      const float4 q = queries[head * quads + i];
      dot = {fmaf(q.x, key[i].x, dot.x), fmaf(q.y, key[i].y, dot.y), fmaf(q.z, key[i].z, dot.z),
             fmaf(q.w, key[i].w, dot.w)};
    }
    sum = fmaf(fmaxf((dot.x + dot.y) + (dot.z + dot.w), 0), weights[head], sum);
  }
  return indexer.cache.quantised() ? sum * *indexer.cache.scale(slot) : sum;
}

__global__ void __launch_bounds__(kThreads) general_scores(const __grid_constant__ ScorePlan plan) {
  extern __shared__ float4 shared[];
  const IndexQueryPart& queries = plan.indexer.queries;
  const int count = queries.heads * queries.dim;
  auto* values = reinterpret_cast<float*>(shared);
  float* weights = values + count;
  const auto thread = static_cast<int>(threadIdx.x);
  wait_for_earlier_kernels();
  for_each_task(plan, [&](const Task& task) {
    __syncthreads();  // the last task has finished with its queries
    for (int i = thread; i < count; i += kThreads) {
      values[i] = load_cached(queries.q.data, queries.q.dtype,
                              queries.q.offset(task.row, i / queries.dim) + i % queries.dim);
    }
    for (int head = thread; head < queries.heads; head += kThreads) {
      weights[head] =
          load_float(queries.weights.data, DType::kF32, queries.weights.offset(task.row, 0) + head);
    }
    __syncthreads();
    float* scores = plan.scores.row(task.row - plan.first_row);
    for (int key = task.key_begin + thread; key < task.key_end; key += kThreads) {
      const PageSlot slot = plan.indexer.pages.locate(task.sequence, key);
      scores[key] = slot.valid() ? score_key(plan.indexer, shared, weights, slot) : 0;
    }
  });
}

constexpr int kMaskThreads = 512;

__global__ void __launch_bounds__(kMaskThreads)
    mask_scores(const __grid_constant__ IndexScoresCall call) {
  __shared__ int length;
  const auto row = static_cast<int>(blockIdx.x);
  wait_for_earlier_kernels();
  float* scores = call.scores.row(row);
  for (unsigned column = visible_keys(call.indexer.sequences, row, length) + threadIdx.x;
       column < call.scores.columns; column += kMaskThreads) {
    scores[column] = -INFINITY;
  }
}

}  // namespace

void load_general_scores() {
  load(general_scores, shared_bytes(kMaxIndexHeads, kMaxIndexDim));
  load(mask_scores);
}

void launch_general_scores(const Step& step, const Gpu& gpu, const ScorePlan& plan) {
  const IndexQueryPart& queries = plan.indexer.queries;
  const Grid grid{.blocks = std::int64_t{gpu.multiprocessors} * kBlocksPerSm,
                  .threads = kThreads,
                  .shared_bytes = shared_bytes(queries.heads, queries.dim)};
  launch(step, gpu, general_scores, grid, plan);
}

void launch_mask_scores(const Step& step, const Gpu& gpu, const IndexScoresCall& call) {
  launch(step, gpu, mask_scores, {.blocks = call.indexer.sequences.rows, .threads = kMaskThreads},
         call);
}

}  // namespace attnkit::cuda::selection
