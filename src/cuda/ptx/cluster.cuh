// Writes to the shared memory of another block of the cluster. They need sm_90.
#pragma once

#include <cstdint>

#include "cuda/ptx/barrier.cuh"

namespace attnkit::cuda::ptx {

/// Where the cluster's block `rank` keeps what this block keeps at `address`.
__device__ __forceinline__ std::uint32_t address_in_block(std::uint32_t address, unsigned rank) {
  std::uint32_t result = 0;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(result) : "r"(address), "r"(rank));
  return result;
}

/// Stores `value` in block `rank`'s copy of `to`, and counts its bytes on that block's `barrier`.
__device__ __forceinline__ void send(float* to, float value, Barrier& barrier, unsigned rank) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];"
               :
               : "r"(address_in_block(shared_address(to), rank)), "f"(value),
                 "r"(address_in_block(barrier.address(), rank))
               : "memory");
}

}  // namespace attnkit::cuda::ptx
