// Sparse attention in fp32 arithmetic, for any type, size and alignment. A block takes one head of
// one row, and its list a batch at a time: first a warp for each key, then a thread for each value.
#include <cmath>

#include "cuda/fp8.cuh"
#include "cuda/launch.hpp"
#include "cuda/sparse/kernels.hpp"
#include "cuda/threads.cuh"

namespace attnkit::cuda::sparse {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kBatch = kThreads;

__device__ float cached_value(const LatentPool& cache, char* row, int index) {
  using Row = BlockScaledRow;
  if (cache.dtype != DType::kU8) return load_cached(row, cache.dtype, index);
  if (index >= Row::kLatent) {
    return load_float(row + Row::kRotaryAt, DType::kBF16, index - Row::kLatent);
  }
  return load_cached(row, DType::kF8E4M3, index) *
         load_float(row + Row::kScalesAt, DType::kF32, index / Row::kBlock);
}

struct Shared {
  float query[kMaxLatentDim + kMaxRotaryDim];
  float sums[kMaxLatentDim];
  char* keys[kBatch];
  float logits[kBatch];
  int counts[kWarps];
};

// Takes keys from the list, from entry `next` on, until the batch is full or the list ends. So the
// batches, and with them the rounding, do not depend on where the gaps are.
__device__ int gather_batch(const SparseAttentionCall& call, int row, int& next, Shared& shared) {
  const int thread = static_cast<int>(threadIdx.x);
  const SparseAttentionCall::Reach reach = call.reach(row);
  int count = 0;
  while (count < kBatch && next < call.indices.k) {
    const int taken = min(kBatch - count, call.indices.k - next);
    const PageSlot slot =
        call.locate(reach, thread < taken ? call.indices.row(row)[next + thread] : -1);
    const unsigned valid = __ballot_sync(~0U, slot.valid());
    if (thread % kWarpLanes == 0) shared.counts[thread / kWarpLanes] = __popc(valid);
    __syncthreads();
    for (int warp = 0; warp < kWarps; ++warp) {
      if (slot.valid() && warp == thread / kWarpLanes) {
        shared.keys[count + __popc(valid & ((1U << thread % kWarpLanes) - 1))] =
            call.cache.row(slot);
      }
      count += shared.counts[warp];
    }
    next += taken;
    __syncthreads();
  }
  return count;
}

__global__ void __launch_bounds__(kThreads)
    general_attention(const __grid_constant__ SparseAttentionCall call) {
  __shared__ Shared shared;
  const LatentPool& cache = call.cache;
  const int row = static_cast<int>(blockIdx.x / call.heads);
  const int head = static_cast<int>(blockIdx.x % call.heads);
  const int thread = static_cast<int>(threadIdx.x);
  const int lane = thread % kWarpLanes;
  const int width = cache.latent + cache.rotary;
  wait_for_earlier_kernels();
  for (int i = thread; i < width; i += kThreads) {
    const bool latent = i < cache.latent;
    const Rows& q = latent ? call.q_latent : call.q_rotary;
    shared.query[i] =
        load_cached(q.data, q.dtype, q.offset(row, head) + i - (latent ? 0 : cache.latent));
    if (latent) shared.sums[i] = 0;
  }

  float top = -INFINITY;
  float total = 0;
  int next = 0;
  while (const int count = gather_batch(call, row, next, shared)) {
    for (int key = thread / kWarpLanes; key < count; key += kWarps) {
      float product = 0;
      for (int i = lane; i < width; i += kWarpLanes) {
        product = fmaf(shared.query[i], cached_value(cache, shared.keys[key], i), product);
      }
      product = sum_lanes(product, kWarpLanes);
      if (lane == 0) shared.logits[key] = product * call.scale * cache.scale;
    }
    __syncthreads();
    float new_top = top;
    for (int key = lane; key < count; key += kWarpLanes) {
      new_top = fmaxf(new_top, shared.logits[key]);
    }
    new_top = max_lanes(new_top, kWarpLanes);
    const float fade = expf(top - new_top);
    top = new_top;
    float added = 0;
    for (int key = lane; key < count; key += kWarpLanes) added += expf(shared.logits[key] - top);
    total = fmaf(total, fade, sum_lanes(added, kWarpLanes));
    for (int i = thread; i < cache.latent; i += kThreads) {
      float sum = 0;
#pragma unroll 2
      for (int key = 0; key < count; ++key) {
        sum = fmaf(expf(shared.logits[key] - top), cached_value(cache, shared.keys[key], i), sum);
      }
      shared.sums[i] = fmaf(shared.sums[i], fade, sum);
    }
  }

  const Rows& output = call.output;
  for (int i = thread; i < cache.latent; i += kThreads) {
    store_float(output.data, output.dtype, output.offset(row, head) + i,
                total == 0 ? 0 : shared.sums[i] / total * cache.scale);
  }
  if (call.has_log_sum_exp && thread == 0) {
    *row_of<float>(call.log_sum_exp, row, head) = top + logf(total);
  }
}

}  // namespace

void load_general() { load(general_attention); }

void launch_general(const Step& step, const Gpu& gpu, const SparseAttentionCall& call) {
  launch(step, gpu, general_attention, {std::int64_t{call.sequences.rows} * call.heads, kThreads},
         call);
}

}  // namespace attnkit::cuda::sparse
