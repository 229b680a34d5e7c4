// A barrier in shared memory that counts arrivals and copied bytes. It needs sm_90.
#pragma once

#include <cstdint>

#include "cuda/ptx/mma.cuh"

namespace attnkit::cuda::ptx {

/// Makes this thread's ordinary writes to shared memory visible to TMA and wgmma.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Waits at the hardware barrier `id` (1 to 15) until `threads` have come, in whole warps.
__device__ __forceinline__ void sync_threads(int id, int threads) {
  asm volatile("bar.sync %0, %1;" : : "r"(id), "r"(threads) : "memory");
}

/// Counts towards such a barrier without waiting.
__device__ __forceinline__ void arrive_threads(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" : : "r"(id), "r"(threads) : "memory");
}

class Barrier {
 public:
  /// One thread calls it; a block-wide barrier must follow before any use.
  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 :
                 : "r"(address()), "r"(arrivals)
                 : "memory");
    fence_async_proxy();
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(address()) : "memory");
  }

  /// Arrives, and makes the phase wait for `bytes` more of bulk copies.
  __device__ __forceinline__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(address()), "r"(bytes)
                 : "memory");
  }

  /// Makes the phase wait for `bytes` more of bulk copies. The thread must yet arrive.
  __device__ __forceinline__ void expect(int bytes) {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;"
                 :
                 : "r"(address()), "r"(bytes)
                 : "memory");
  }

  /// Arrives once this thread's earlier `copy_async` calls have landed.
  __device__ __forceinline__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"
                 :
                 : "r"(address())
                 : "memory");
  }

  /// Waits for phase number `phase`, counted from 0. The caller may lag by one phase at most.
  __device__ __forceinline__ void wait(int phase) {
    std::uint32_t done = 0;
    while (done == 0) {  // NOLINT(bugprone-infinite-loop): the assembly sets it
      asm volatile(
          "{\n.reg .pred p;\nmbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\n"
          "selp.b32 %0, 1, 0, p;\n}"
          : "=r"(done)
          : "r"(address()), "r"(phase & 1)
          : "memory");
    }
  }

  /// Whether `wait` would return at once.
  __device__ __forceinline__ bool has_passed(int phase) {
    std::uint32_t done = 0;
    asm volatile(
        "{\n.reg .pred p;\nmbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;\n"
        "selp.b32 %0, 1, 0, p;\n}"
        : "=r"(done)
        : "r"(address()), "r"(phase & 1)
        : "memory");
    return done != 0;
  }

  __device__ __forceinline__ std::uint32_t address() const { return shared_address(&word_); }

 private:
  std::uint64_t word_;
};

}  // namespace attnkit::cuda::ptx
