// Brings a head's state into L2 ahead of the block that will serve it. That is only a hint, so it
// may act on a slot that earlier kernels are still writing.
#pragma once

#include "cuda/recurrent/head_ring.cuh"
#include "cuda/recurrent/share.cuh"

namespace attnkit::cuda {

/// For one thread, on Hopper. Work between the constructor and `prefetch` hides the former's load.
class Lookahead {
 public:
  /// A head's state must be one aligned run of bytes.
  static bool suits(const PoolBytes& pool) {
    const auto bits =
        reinterpret_cast<std::uintptr_t>(pool.data) | pool.slot_stride | pool.head_stride;
    return bits % sizeof(uint4) == 0 && pool.line_stride == kTunedHeadDim * size_of(pool.dtype);
  }

  /// A negative `index` looks at nothing.
  __device__ Lookahead(const Sequences& sequences, int index)
      : slot_(index >= 0 && index < sequences.count ? peek_slot(sequences, index) : -1) {}

  /// Takes `lines` of a head, from `first_line` on.
  __device__ void prefetch([[maybe_unused]] const PoolBytes& pool, [[maybe_unused]] int head,
                           [[maybe_unused]] int first_line, [[maybe_unused]] int lines) const {
#if __CUDA_ARCH__ >= 900
    if (slot_ < 0) return;
    const char* start = pool.data + slot_ * pool.slot_stride + head * pool.head_stride;
    ptx::prefetch_l2(start + first_line * pool.line_stride,
                     static_cast<int>(lines * pool.line_stride));
#endif
  }

  /// Of the ring it takes only the header. Waiting for that to learn the rest costs more.
  __device__ void prefetch(const PoolBytes& pool, const RingPool& ring, int head) const {
    prefetch(pool, head, 0, kTunedHeadDim);
    if (slot_ >= 0) ptx::prefetch_l2(HeadRing(ring, slot_, head).header());
  }

 private:
  int slot_;
};

struct Prefetches {
  int early_sequences = 0;  // whose state is prefetched while earlier kernels still run
  int lead = 0;             // a block prefetches its share of the sequence so much later, if any
};

/// A block has no loads in flight while it starts and while it stores, so it prefetches for a later
/// sequence. The first sequences prefetch for themselves. Only a plain decode is sure to read the
/// first slot, and with a longer lead L2 would drop states before they are read.
inline Prefetches plan_prefetches(const Gpu& gpu, const DeltaRuleCall& call, bool chunked) {
  constexpr std::int64_t kLeadBytes = 3 << 20;
  if (!gpu.hopper() || call.sequences.speculation) return {};
  const std::int64_t state_bytes =
      std::int64_t{call.value_heads} * kTunedHeadDim * kTunedHeadDim * size_of(call.state.dtype);
  const auto lead = static_cast<int>(ceil_div(kLeadBytes, state_bytes));
  return {.early_sequences = chunked ? 0 : std::min(lead, call.sequences.count),
          .lead = Lookahead::suits(PoolBytes(call.state)) ? lead : 0};
}

}  // namespace attnkit::cuda
