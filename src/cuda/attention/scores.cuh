// What every tensor-core kernel does to a warp's 16 rows of scores, whichever instruction
// multiplies. For each tile of keys:
//
//   scores  = bias / scale            seed_bias, only within the extent
//   scores += q k^T
//   hide what a row does not see      mask
//   weights = exp2(scores - shift)    RunningSoftmax
//   output += weights v
//
// A lane holds parts of two rows, 8 apart: its halves 0 and 1.
#pragma once

#include <cmath>

#include "cuda/attention/matrix.cuh"
#include "cuda/attention/plan.hpp"
#include "cuda/ptx/approximate.cuh"
#include "cuda/threads.cuh"

namespace attnkit::cuda::attention {

/// Below every real logit, yet finite, so that a row which has seen no key computes no NaN.
constexpr float kLowestShift = -1e30F;

/// `visit(value, half, column)`, with columns counted from the lane's first, `pair_column(0)`.
template <int kCount, class Visit>
__device__ __forceinline__ void for_each_value(Block (&blocks)[kCount], const Visit& visit) {
#pragma unroll
  for (int block = 0; block < kCount; ++block) {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const int column = kBlockSize * block + 8 * (pair / 2);
      visit(blocks[block].pairs[pair].x, pair % 2, column);
      visit(blocks[block].pairs[pair].y, pair % 2, column + 1);
    }
  }
}

template <int kCount>
__device__ __forceinline__ void scale_rows(Block (&blocks)[kCount], const float (&factors)[2]) {
  for_each_value(blocks, [&](float& value, int half, int /*column*/) { value *= factors[half]; });
}

/// The causal mask and the window, for a lane's two positions. Most tiles touch neither edge.
template <int kCount>
__device__ __forceinline__ void mask(Block (&scores)[kCount], const int (&positions)[2],
                                     int first_key, int window) {
  const int origin = first_key + tile::pair_column(0);
  const int newest[] = {positions[0] - origin, positions[1] - origin};
  if (__any_sync(tile::kWholeWarp, newest[0] < kCount * kBlockSize)) {
    for_each_value(scores, [&](float& score, int half, int column) {
      if (column > newest[half]) score = -INFINITY;
    });
  }
  if (!__any_sync(tile::kWholeWarp, newest[1] >= window)) return;
  const int expired[] = {newest[0] - window, newest[1] - window};
  const auto hide_expired = [&](Range columns) {
    for_each_value(scores, [&](float& score, int half, int column) {
      if (columns.contains(column) && column <= expired[half]) score = -INFINITY;
    });
  };
  // Hopper's prefill starts its tiles just before the window.
  hide_expired({0, kHopperShortKeys});
  if (kCount * kBlockSize > kHopperShortKeys &&
      __any_sync(tile::kWholeWarp, expired[1] >= kHopperShortKeys)) {
    hide_expired({kHopperShortKeys, kCount * kBlockSize});
  }
}

/// What the output so far must be multiplied by. `needed` is the same across the warp.
struct Rescale {
  bool needed = false;
  float factors[2] = {1, 1};
};

/// A softmax over keys that come tile by tile, in base 2.
class RunningSoftmax {
 public:
  /// Turns scores into weights. `to_log2` times a score is its logit in base 2.
  template <int kCount>
  __device__ __forceinline__ Rescale weigh(Block (&scores)[kCount], float to_log2) {
    Rescale rescale;
    if (kCount == 1 || may_outgrow(scores, to_log2)) {
      float tops[2][2] = {{-INFINITY, -INFINITY}, {-INFINITY, -INFINITY}};
      for_each_value(scores, [&](float score, int half, int column) {
        tops[half][column % 2] = fmaxf(tops[half][column % 2], score);
      });
      rescale = follow(
          {fmaxf(tops[0][0], tops[0][1]) * to_log2, fmaxf(tops[1][0], tops[1][1]) * to_log2});
    }
    for_each_value(scores, [&](float& score, int half, int /*column*/) {
      score = ptx::exp2(fmaf(score, to_log2, -shifts_[half]));
      sums_[half] += score;
    });
    return rescale;
  }

  /// Divides the output by the sum of the weights and multiplies it by `factor`. It gives each
  /// row's log-sum-exp in base 2: -inf, with a zero output, if the row saw no key.
  template <int kCount>
  __device__ __forceinline__ void normalize(Block (&output)[kCount], float factor,
                                            float (&log_sums)[2]) const {
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = sum_lanes(sums_[half], 4);
      factors[half] = sum == 0 ? 0 : factor * ptx::reciprocal(sum);
      log_sums[half] = shifts_[half] + ptx::log2(sum);
    }
    scale_rows(output, factors);
  }

 private:
  // The shift follows the maximum only when that outgrows it by this much, which is rare after the
  // first tile. Weights then stay under 2^8, well within fp16.
  static constexpr float kSlack = 8;

  // Half the work of finding the maximum.
  template <int kCount>
  __device__ __forceinline__ bool may_outgrow(const Block (&scores)[kCount], float to_log2) const {
    const float2 tops = tile::positive_tops(scores);
    return !__all_sync(tile::kWholeWarp, tops.x * to_log2 <= shifts_[0] + kSlack &&
                                             tops.y * to_log2 <= shifts_[1] + kSlack);
  }

  __device__ __forceinline__ Rescale follow(const float (&tops)[2]) {
    Rescale rescale;
    rescale.needed = __any_sync(tile::kWholeWarp,
                                tops[0] > shifts_[0] + kSlack || tops[1] > shifts_[1] + kSlack);
    if (!rescale.needed) return rescale;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float top = fmaxf(tops[half], shifts_[half]);
      top = fmaxf(top, __shfl_xor_sync(tile::kWholeWarp, top, 1));
      top = fmaxf(top, __shfl_xor_sync(tile::kWholeWarp, top, 2));
      rescale.factors[half] = ptx::exp2(shifts_[half] - top);
      sums_[half] *= rescale.factors[half];
      shifts_[half] = top;
    }
    return rescale;
  }

  float shifts_[2] = {kLowestShift, kLowestShift};
  float sums_[2] = {};  // of this lane's columns
};

/// Where a query's results go. Either may be null.
struct Destination {
  void* output;  // of a 16-bit type, or a partial result
  float* log_sum;

  __device__ __forceinline__ static Destination of(const PagedAttentionCall& call,
                                                   const Query& query) {
    return {query.row_in<std::uint16_t>(call.output),
            call.has_log_sum_exp ? query.row_in<float>(call.log_sum_exp) : nullptr};
  }

  __device__ __forceinline__ void store_log_sum(float in_base_2) const {
    if (log_sum != nullptr) *log_sum = in_base_2 * kLn2;
  }
};

/// Normalises and stores a warp's rows. Lane i gives the destination of row i % 16, and the rows of
/// `scratch` from `first` on are overwritten.
template <class T, int kRows, int kDim>
__device__ __forceinline__ void store_output(const PagedAttentionCall& call,
                                             Destination destination, const RunningSoftmax& softmax,
                                             Block (&output)[kDim / kBlockSize],
                                             Matrix<kRows, kDim>& scratch, int first) {
  float log_sums[2];
  softmax.normalize(output, call.cache.v_scale, log_sums);
  scatter_rows<T>(output, scratch, first, destination.output);
  if (!call.has_log_sum_exp) return;
  const int lane = tile::lane_id();
  const float upper = __shfl_sync(tile::kWholeWarp, log_sums[0], lane % 8 * 4);
  const float lower = __shfl_sync(tile::kWholeWarp, log_sums[1], lane % 8 * 4);
  if (lane < kBlockSize) destination.store_log_sum(lane < 8 ? upper : lower);
}

/// The same for 16 rows of partial results.
template <int kCount>
__device__ __forceinline__ void store_partial(const PagedAttentionCall& call,
                                              const Destination* destinations,
                                              const RunningSoftmax& softmax,
                                              Block (&output)[kCount]) {
  float log_sums[2];
  softmax.normalize(output, call.cache.v_scale, log_sums);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    auto* row = static_cast<float*>(destinations[tile::pair_row(half)].output);
    if (row == nullptr) continue;
    __builtin_assume(__isGlobal(row));
    auto* pairs = reinterpret_cast<float2*>(row + tile::pair_column(0));
#pragma unroll
    for (int octet = 0; octet < 2 * kCount; ++octet) {
      pairs[4 * octet] = output[octet / 2].pairs[octet % 2 * 2 + half];
    }
    if (tile::pair_column(0) == 0) row[kCount * kBlockSize] = log_sums[half];
  }
}

}  // namespace attnkit::cuda::attention
