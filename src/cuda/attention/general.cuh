// The attention loop in fp32 arithmetic, for any type, size and alignment. A block takes one query.
// Its warps take 32 keys at a time: first a lane for each key, then a lane for each 32nd channel.
#pragma once

#include <cmath>

#include "core/attention_calls.hpp"
#include "cuda/fp8.cuh"
#include "cuda/threads.cuh"

namespace attnkit::cuda::attention {

constexpr int kGeneralWarps = 4;
constexpr int kGeneralThreads = kGeneralWarps * kWarpLanes;

/// What a query finds at a key. One that it does not see is left as it starts.
struct ScoredKey {
  float logit = -INFINITY;
  void* value = nullptr;
};

/// It lives in shared memory, and the whole block calls it.
class GeneralAttention {
 public:
  __device__ __forceinline__ void load_query(const Rows& q, int row, int head, int dim) {
    for (int i = static_cast<int>(threadIdx.x); i < dim; i += kGeneralThreads) {
      query_[i] = load_float(q.data, q.dtype, q.offset(row, head) + i);
    }
    __syncthreads();
  }

  /// With the key at `offset` of a pool. One thread may call it alone.
  __device__ __forceinline__ float dot(const PagedPool& keys, std::int64_t offset,
                                       std::int64_t channel_stride, int dim) const {
    float sum = 0;
#pragma unroll 4
    for (int i = 0; i < dim; ++i) {
      sum = fmaf(query_[i], load_cached(keys.data, keys.dtype, offset + i * channel_stride), sum);
    }
    return sum;
  }

  /// `score(key)` gives the ScoredKey of each key from `begin` up to `end`.
  template <class Score>
  __device__ __forceinline__ void attend(int begin, int end, int dim, DType value_type,
                                         const Score& score) {
    const int warp = static_cast<int>(threadIdx.x) / kWarpLanes;
    const int lane = static_cast<int>(threadIdx.x) % kWarpLanes;
    float top = kLowestLogit;
    float sum = 0;
    for (int i = lane; i < dim; i += kWarpLanes) outputs_[warp][i] = 0;
    for (int first = begin + warp * kWarpLanes; first < end; first += kGeneralThreads) {
      const ScoredKey key = first + lane < end ? score(first + lane) : ScoredKey{};
      if (!__any_sync(~0U, key.value != nullptr)) continue;
      const float new_top = max_lanes(fmaxf(top, key.logit), kWarpLanes);
      const float fade = expf(top - new_top);
      const float weight = expf(key.logit - new_top);
      top = new_top;
      sum = fmaf(sum, fade, sum_lanes(weight, kWarpLanes));
      weights_[warp][lane] = weight;
      values_[warp][lane] = key.value;
      __syncwarp();
      for (int i = lane; i < dim; i += kWarpLanes) {
        float part = 0;
#pragma unroll 4
        for (int j = 0; j < kWarpLanes; ++j) {
          void* const value = values_[warp][j];
          if (value == nullptr) continue;
          part = fmaf(weights_[warp][j], load_cached(value, value_type, i), part);
        }
        outputs_[warp][i] = fmaf(outputs_[warp][i], fade, part);
      }
      __syncwarp();
    }
    if (lane == 0) {
      tops_[warp] = top;
      sums_[warp] = sum;
    }
    __syncthreads();
  }

  /// Stores `scale` times the result, and returns the log-sum-exp.
  __device__ __forceinline__ float store(const Rows& output, int row, int head, int dim,
                                         float scale) const {
    float top = kLowestLogit;
    for (const float warp_top : tops_) top = fmaxf(top, warp_top);
    float fades[kGeneralWarps];
    float sum = 0;
    for (int warp = 0; warp < kGeneralWarps; ++warp) {
      fades[warp] = expf(tops_[warp] - top);
      sum = fmaf(sums_[warp], fades[warp], sum);
    }
    for (int i = static_cast<int>(threadIdx.x); i < dim; i += kGeneralThreads) {
      float value = 0;
      for (int warp = 0; warp < kGeneralWarps; ++warp) {
        value = fmaf(outputs_[warp][i], fades[warp], value);
      }
      store_float(output.data, output.dtype, output.offset(row, head) + i,
                  sum == 0 ? 0 : value / sum * scale);
    }
    return top + logf(sum);
  }

 private:
  // Finite, so that a warp without keys computes no NaN.
  static constexpr float kLowestLogit = -3e38F;

  float query_[kMaxHeadDim];
  float outputs_[kGeneralWarps][kMaxHeadDim];
  float tops_[kGeneralWarps];
  float sums_[kGeneralWarps];
  float weights_[kGeneralWarps][kWarpLanes];
  void* values_[kGeneralWarps][kWarpLanes];
};

__device__ __forceinline__ void* cached_row(const PagedPool& pool, PageSlot slot, int head) {
  const std::int64_t offset = pool.offset(slot, head);
  if (pool.dtype == DType::kF8E4M3) return static_cast<char*>(pool.data) + offset;
  return address_of(pool.data, pool.dtype, offset);
}

}  // namespace attnkit::cuda::attention
