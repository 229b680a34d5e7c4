// The running softmax of one head, of which each of a few lanes sees a share.
#pragma once

#include "cuda/ptx/approximate.cuh"
#include "cuda/sparse/plan.hpp"

namespace attnkit::cuda::sparse {

class RunningSoftmax {
 public:
  /// Takes the largest product of the next tile, and gives the factor for the sums so far. The
  /// shift only follows large steps, so that this is nearly always 1.
  __device__ __forceinline__ float advance(float largest, float logit_scale) {
    const float gain = (largest - shift_) * logit_scale;
    const bool moves = gain > kHeadroom;
    const float fade = moves ? ptx::exp2(-gain) : 1;
    shift_ = moves ? largest : shift_;
    sum_ *= fade;
    return fade;
  }

  /// Whether `advance` would leave the shift alone for any product up to `bound`.
  __device__ __forceinline__ bool covers(float bound, float logit_scale) const {
    return (bound - shift_) * logit_scale <= kHeadroom;
  }

  __device__ __forceinline__ float weigh(float product, float logit_scale) {
    const float weight = ptx::exp2((product - shift_) * logit_scale);
    sum_ += weight;
    return weight;
  }

  /// This lane's share.
  __device__ __forceinline__ float sum() const { return sum_; }

  /// Given the sum over the lanes, gives the factor that makes the weighted sums a result. If
  /// `stores`, it also stores the log-sum-exp.
  __device__ __forceinline__ float finish(const Plan& plan, const Work& work, int member,
                                          float total, bool stores) const {
    const int head = work.first_head + member;
    float* to = stores && head < plan.call.heads ? plan.log_sum_exp(work, head) : nullptr;
    if (to != nullptr) *to = fmaf(shift_, plan.logit_scale, ptx::log2(total)) * kLn2;
    return total == 0 ? 0 : plan.call.cache.scale * ptx::reciprocal(total);
  }

 private:
  static constexpr float kHeadroom = 6;  // in base 2

  float shift_ = -INFINITY;
  float sum_ = 0;
};

}  // namespace attnkit::cuda::sparse
