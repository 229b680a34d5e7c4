// Attention in fp32 arithmetic, for any type, size and alignment. A block takes one query. Its
// warps take 32 keys at a time: first a lane for each key, then a lane for each 32nd channel.
#include <cmath>

#include "cuda/attention/fp8.cuh"
#include "cuda/attention/kernels.hpp"
#include "cuda/launch.hpp"
#include "cuda/threads.cuh"

namespace attnkit::cuda::attention {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpLanes;
constexpr float kLowestLogit = -3e38F;  // finite, so that a warp without keys computes no NaN

struct Shared {
  float query[kMaxHeadDim];
  float outputs[kWarps][kMaxHeadDim];
  float tops[kWarps];
  float sums[kWarps];
  float weights[kWarps][kWarpLanes];
  std::int64_t value_offsets[kWarps][kWarpLanes];  // negative for no value
};

__device__ float bias_at(const BiasPart& bias, int row, int head, int distance) {
  if (distance >= bias.extent) return 0;
  const DType dtype = bias.rows.dtype;
  const std::int64_t offset = bias.rows.offset(row, head);
  if (bias.kind == BiasPart::Kind::kTable) {
    return load_float(bias.rows.data, dtype, offset + distance);
  }
  void* profiles = const_cast<void*>(bias.profile_rows);
  float sum = 0;
  for (int i = 0; i < bias.profiles; ++i) {
    sum = fmaf(load_float(bias.rows.data, dtype, offset + i),
               load_float(profiles, dtype, distance * bias.profiles + i), sum);
  }
  return sum;
}

__device__ float score(const PagedAttentionCall& call, const float* query, PageSlot slot,
                       int kv_head) {
  const PagedPool& keys = call.cache.keys;
  const std::int64_t offset = keys.offset(slot, kv_head);
  float sum = 0;
#pragma unroll 4
  for (int i = 0; i < call.dim; ++i) {
    sum = fmaf(query[i], load_cached(keys.data, keys.dtype, offset + i), sum);
  }
  return sum * call.scale * call.cache.k_scale;
}

// Leaves the warp's unnormalised result in `shared`.
__device__ void attend(const PagedAttentionCall& call, Shared& shared, int index, int row, int head,
                       int position) {
  const int warp = static_cast<int>(threadIdx.x) / kWarpLanes;
  const int lane = static_cast<int>(threadIdx.x) % kWarpLanes;
  const int kv_head = head / (call.heads / call.kv_heads);
  const PagedPool& values = call.cache.values;
  float top = kLowestLogit;
  float sum = 0;
  for (int i = lane; i < call.dim; i += kWarpLanes) shared.outputs[warp][i] = 0;
  for (int first = call.first_key(position) + warp * kWarpLanes; first <= position;
       first += kThreads) {
    const int key = first + lane;
    const PageSlot slot = key <= position ? call.cache.pages.locate(index, key) : PageSlot{};
    const float logit = slot.valid() ? score(call, shared.query, slot, kv_head) +
                                           bias_at(call.bias, row, head, position - key)
                                     : -INFINITY;
    float new_top = fmaxf(top, logit);
    for (int distance = 1; distance < kWarpLanes; distance *= 2) {
      new_top = fmaxf(new_top, __shfl_xor_sync(~0U, new_top, distance));
    }
    const float fade = expf(top - new_top);
    const float weight = expf(logit - new_top);
    top = new_top;
    sum = fmaf(sum, fade, sum_lanes(weight, kWarpLanes));
    shared.weights[warp][lane] = weight;
    shared.value_offsets[warp][lane] = slot.valid() ? values.offset(slot, kv_head) : -1;
    __syncwarp();
    for (int i = lane; i < call.dim; i += kWarpLanes) {
      float part = 0;
#pragma unroll 4
      for (int j = 0; j < kWarpLanes; ++j) {
        const std::int64_t offset = shared.value_offsets[warp][j];
        if (offset < 0) continue;
        part =
            fmaf(shared.weights[warp][j], load_cached(values.data, values.dtype, offset + i), part);
      }
      shared.outputs[warp][i] = fmaf(shared.outputs[warp][i], fade, part);
    }
    __syncwarp();
  }
  if (lane != 0) return;
  shared.tops[warp] = top;
  shared.sums[warp] = sum;
}

__global__ void __launch_bounds__(kThreads)
    general_attention(const __grid_constant__ PagedAttentionCall call) {
  __shared__ Shared shared;
  const int row = static_cast<int>(blockIdx.x / call.heads);
  const int head = static_cast<int>(blockIdx.x % call.heads);
  const int thread = static_cast<int>(threadIdx.x);
  wait_for_earlier_kernels();
  const int index = call.sequences.owner_of(row);
  const PagedSequence sequence = index < 0 ? PagedSequence{} : call.sequences.at(index);
  const int position = sequence.live() ? sequence.past + row - sequence.begin : -1;
  for (int i = thread; i < call.dim; i += kThreads) {
    shared.query[i] = load_float(call.q.data, call.q.dtype, call.q.offset(row, head) + i);
  }
  __syncthreads();
  attend(call, shared, index, row, head, position);
  __syncthreads();

  float top = kLowestLogit;
  for (const float warp_top : shared.tops) top = fmaxf(top, warp_top);
  float fades[kWarps];
  float sum = 0;
  for (int warp = 0; warp < kWarps; ++warp) {
    fades[warp] = expf(shared.tops[warp] - top);
    sum = fmaf(shared.sums[warp], fades[warp], sum);
  }
  for (int i = thread; i < call.dim; i += kThreads) {
    float value = 0;
    for (int warp = 0; warp < kWarps; ++warp) {
      value = fmaf(shared.outputs[warp][i], fades[warp], value);
    }
    store_float(call.output.data, call.output.dtype, call.output.offset(row, head) + i,
                sum == 0 ? 0 : value / sum * call.cache.v_scale);
  }
  if (call.has_log_sum_exp && thread == 0) {
    store_float(call.log_sum_exp.data, DType::kF32, call.log_sum_exp.offset(row, head),
                top + logf(sum));
  }
}

}  // namespace

void load_general() { load(general_attention); }

void launch_general(const Step& step, const Gpu& gpu, const PagedAttentionCall& call) {
  launch(step, gpu, general_attention, {std::int64_t{call.sequences.rows} * call.heads, kThreads},
         call);
}

}  // namespace attnkit::cuda::attention
