// One head's ring for heads of size 128, and its copy in the block's dynamic shared memory.
#pragma once

#include "core/ring.hpp"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/recurrent/tile_layout.cuh"

namespace attnkit::cuda {

class HeadRing {
 public:
  HeadRing() = default;
  __device__ HeadRing(const RingPool& pool, int slot, int head)
      : header_(static_cast<float*>(pool.data) + pool.offset(slot, head, 0)) {}

  __device__ const float* header() const { return header_; }

  /// The block starts to copy the first entries.
  __device__ void fetch(const RingPool& pool, int entries) const {
#pragma unroll 1
    for (int i = threadIdx.x * kSide; i < entries * pool.width; i += kRecurrentThreads * kSide) {
      ptx::copy_async(copy() + i, header_ + pool.width + i);
    }
  }

  /// Applies the first `pending` entries, and then the drafts in `path` that follow them.
  template <class Tile>
  static __device__ void replay(const DeltaRuleCall& call, Tile& state, int pending,
                                DraftSet path) {
    const int decay_stride = call.per_channel ? 1 : 0;
    const float* entry = copy();
#pragma unroll 1
    for (; pending > 0; --pending, entry += call.ring.width) state.replay(entry, decay_stride);
#pragma unroll 1
    for (; path != 0; path >>= 1, entry += call.ring.width) {
      if (contains(path, 0)) state.replay(entry, decay_stride);
    }
  }

  /// Of the lanes that share four values, three each store those columns of u, k and the decay.
  template <class Tile>
  __device__ void append(const RingPool& pool, int entry, const Token& token, const Tile& state,
                         const Quad& u) const {
    const int part = state.first_key(0) / kSide;
    const int column = part * kTunedHeadDim + state.first_value();
    if (column >= pool.width) return;
    const Quad x = part == 0 ? u : quad(part == 1 ? token.k : token.decay, state.first_value());
    const int offset = entry * pool.width + column;
    *reinterpret_cast<Quad*>(copy() + offset) = x;
    __stwb(reinterpret_cast<float4*>(header_ + (offset + pool.width)),
           {x.at[0], x.at[1], x.at[2], x.at[3]});
  }

 private:
  static __device__ float* copy() {
    extern __shared__ float4 ring_copy[];
    return reinterpret_cast<float*>(ring_copy);
  }

  float* header_;
};

}  // namespace attnkit::cuda
