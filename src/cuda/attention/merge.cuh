// Joins attention over several ranges of keys. A warp takes a row, and a lane four of its values.
#pragma once

#include "cuda/attention/scores.cuh"

namespace attnkit::cuda::attention {

struct MergedRow {
  float4 values;
  float log_sum;  // in base 2

  /// `partial(i)` points to the ith partial result. `kBatch` of them are loaded at a time.
  template <int kBatch, class Partial>
  __device__ __forceinline__ static MergedRow of(int count, int dim, const Partial& partial) {
    const int share = tile::lane_id() % (dim / 4);
    float shift = kLowestShift;
    float sum = 0;
    float4 total = {};
    for (int first = 0; first < count; first += kBatch) {
      float4 rows[kBatch];
      float log_sums[kBatch];
      float top = shift;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float* row = partial(min(first + i, count - 1));
        rows[i] = reinterpret_cast<const float4*>(row)[share];
        log_sums[i] = row[dim];
        top = fmaxf(top, log_sums[i]);
      }
      const float fade = ptx::exp2(shift - top);
      shift = top;
      sum *= fade;
      total = scaled(total, fade);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float weight = first + i < count ? ptx::exp2(log_sums[i] - shift) : 0;
        sum += weight;
        total = {fmaf(rows[i].x, weight, total.x), fmaf(rows[i].y, weight, total.y),
                 fmaf(rows[i].z, weight, total.z), fmaf(rows[i].w, weight, total.w)};
      }
    }
    return {scaled(total, sum == 0 ? 0 : ptx::reciprocal(sum)), shift + ptx::log2(sum)};
  }

  __device__ __forceinline__ void store_partial(float* row, int dim) const {
    if (4 * tile::lane_id() < dim) reinterpret_cast<float4*>(row)[tile::lane_id()] = values;
    if (tile::lane_id() == 0) row[dim] = log_sum;
  }

  __device__ __forceinline__ void store(const PagedAttentionCall& call, const Query& query) const {
    const DType dtype = call.output.dtype;
    const Destination destination = Destination::of(call, query);
    if (4 * tile::lane_id() < call.dim) {
      reinterpret_cast<uint2*>(destination.output)[tile::lane_id()] = {
          narrow_pair(values.x, values.y, dtype), narrow_pair(values.z, values.w, dtype)};
    }
    if (tile::lane_id() == 0) destination.store_log_sum(log_sum);
  }

 private:
  __device__ __forceinline__ static float4 scaled(float4 x, float factor) {
    return {x.x * factor, x.y * factor, x.z * factor, x.w * factor};
  }
};

}  // namespace attnkit::cuda::attention
