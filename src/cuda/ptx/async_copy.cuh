// Copies from global to shared memory that bypass registers, and the store that goes back.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/mma.cuh"

namespace attnkit::cuda::ptx {

/// Copies 16 aligned bytes, or writes zeros without reading if not `wanted`.
__device__ __forceinline__ void copy_async(void* to, const void* from, bool wanted = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(to)), "l"(from), "r"(wanted ? 16 : 0)
               : "memory");
}

/// Waits for all of this thread's `copy_async` calls.
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

/// Closes a group of this thread's `copy_async` calls, which may be empty.
__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits for all but the latest `kPending` groups.
template <int kPending>
__device__ __forceinline__ void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
}

/// Has the tensor memory accelerator (TMA) copy a multiple of 16 bytes and count them on `barrier`.
/// It needs sm_90.
__device__ __forceinline__ void copy_bulk(void* to, const void* from, int bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      :
      : "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(barrier.address())
      : "memory");
}

/// Has TMA copy the box at `corner` of a four-dimensional tensor map, and count it on `barrier`.
__device__ __forceinline__ void copy_box(void* to, const void* map, int4 corner, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, %5}], [%6];"
      :
      : "r"(shared_address(to)), "l"(map), "r"(corner.x), "r"(corner.y), "r"(corner.z),
        "r"(corner.w), "r"(barrier.address())
      : "memory");
}

/// The other way. Only `wait_for_box_reads` frees the shared memory.
__device__ __forceinline__ void store_box(const void* map, int4 corner, const void* from) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];\n"
      "cp.async.bulk.commit_group;"
      :
      : "l"(map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w),
        "r"(shared_address(from))
      : "memory");
}

__device__ __forceinline__ void wait_for_box_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

/// Starts fetching the line that holds `address` into L2.
__device__ __forceinline__ void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

/// Likewise for a multiple of 16 aligned bytes. It needs sm_90.
__device__ __forceinline__ void prefetch_l2(const void* address, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" : : "l"(address), "r"(bytes));
}

/// Loads read-only data without keeping it in L1, or gives zeros.
__device__ __forceinline__ uint4 load_once_if(bool wanted, const void* from) {
  uint4 value = {};
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n"
      "@p ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];\n}"
      : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)
      : "l"(from), "r"(static_cast<int>(wanted)));
  return value;
}

/// A predicated store. The compiler would branch instead, and not overlap the work around it.
__device__ __forceinline__ void store_if(bool wanted, void* to, const uint4& value) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n@p st.global.v4.b32 [%0], {%1, %2, %3, %4};\n}"
      :
      : "l"(to), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w),
        "r"(static_cast<int>(wanted)));
}

}  // namespace attnkit::cuda::ptx
