// RoPE on quads. A warp works out its position's sines and cosines once, for all its heads.
#pragma once

#include <numbers>

#include "cuda/latent/quads.cuh"

namespace attnkit::cuda::latent {

/// Good to an ulp or two at any angle. Angles reach 1e6, where sincosf takes a slow path through
/// local memory, so quarter turns are taken off in fp64.
__device__ __forceinline__ float2 cosine_and_sine(float angle) {
  const double quarters = angle * (2 * std::numbers::inv_pi);
  const long long whole = __double2ll_rn(quarters);
  float2 rest;
  sincospif(static_cast<float>(quarters - static_cast<double>(whole)) / 2, &rest.y, &rest.x);
  if ((whole & 1) != 0) rest = {-rest.y, rest.x};
  return (whole & 2) != 0 ? float2{-rest.x, -rest.y} : rest;
}

/// It lives in shared memory.
struct Turns {
  float2 of_pair[kMaxRotaryDim / 2];  // cosine and sine, times the amplitude

  /// A lane's two, apart from `fill` so that they load while the position is looked up.
  __device__ __forceinline__ static float2 load_frequencies(const RopePart& rope) {
    const auto at = [&](unsigned pair) { return pair < rope.dim / 2 ? rope.frequencies[pair] : 0; };
    return {at(threadIdx.x % kWarpLanes), at(threadIdx.x % kWarpLanes + kWarpLanes)};
  }

  /// One whole warp calls it, and may then read the table.
  __device__ __forceinline__ void fill(const RopePart& rope, float2 frequencies, int position) {
    static_assert(kMaxRotaryDim / 2 == 2 * kWarpLanes);
#pragma unroll 1
    for (unsigned pair = threadIdx.x % kWarpLanes; pair < rope.dim / 2; pair += kWarpLanes) {
      const float frequency = pair < kWarpLanes ? frequencies.x : frequencies.y;
      const float2 turn = cosine_and_sine(__fmul_rn(static_cast<float>(position), frequency));
      of_pair[pair] = {rope.amplitude * turn.x, rope.amplitude * turn.y};
    }
    __syncwarp();
  }
};

/// Turns the quad at channel `first` of any number of heads. Channels from `dim` on stay.
template <Access kAccess>
class Rotation {
 public:
  __device__ __forceinline__ Rotation(const Turns& turns, int dim, RopeLayout layout, int first)
      : dim_(dim), first_(first), interleaved_(layout == RopeLayout::kInterleaved) {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const int channel = first + i;
      const int partner = partner_of(channel);
      const int pair = interleaved_ ? channel / 2 : min(channel, partner);
      const float2 turn = channel < dim ? turns.of_pair[pair] : float2{};
      cosines_.at[i] = turn.x;
      sines_.at[i] = channel < partner ? -turn.y : turn.y;
    }
  }

  /// If pairs are half-split, the whole warp must call it on one head.
  __device__ __forceinline__ Quad operator()(Quad x) const {
    const Quad others = interleaved_ ? Quad{{x.at[1], x.at[0], x.at[3], x.at[2]}} : partners(x);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const float turned = fmaf(x.at[i], cosines_.at[i], others.at[i] * sines_.at[i]);
      if (first_ + i < dim_) x.at[i] = turned;
    }
    return x;
  }

 private:
  __device__ __forceinline__ int partner_of(int channel) const {
    if (interleaved_) return channel ^ 1;
    return channel < dim_ / 2 ? channel + dim_ / 2 : channel - dim_ / 2;
  }

  __device__ __forceinline__ Quad partners(const Quad& x) const {
    const auto quad_at = [&](int channel) {
      return each([&](float value) { return __shfl_sync(~0U, value, channel / kQuad); }, x);
    };
    if constexpr (kAccess == Access::kVector) {
      return quad_at(partner_of(first_));
    } else {
      Quad result;
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        const int partner = partner_of(first_ + i);
        const auto [a, b, c, d] = quad_at(partner).at;
        result.at[i] = partner % 4 < 2 ? (partner % 2 == 0 ? a : b) : (partner % 2 == 0 ? c : d);
      }
      return result;
    }
  }

  int dim_;
  int first_;
  bool interleaved_;
  Quad cosines_, sines_;
};

/// Stores an indexer's head, which the whole warp holds, and returns its scale: 1 unless FP8.
template <Access kAccess>
__device__ __forceinline__ float store_index_head(const Row& to, int first, const Quad& x) {
  const float scale = to.dtype == DType::kF8E4M3 ? index_scale(largest_magnitude(x)) : 1;
  store_quad<kAccess>(to, first, x * inverse_of_power(scale));
  return scale;
}

}  // namespace attnkit::cuda::latent
