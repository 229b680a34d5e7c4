// The key source: where a sequence's keys and values lie.
#pragma once

#include "cuda/attention/matrix.cuh"
#include "cuda/attention/plan.hpp"

namespace attnkit::cuda::attention {

/// One KV head of one sequence in a paged cache.
class PagedKeys {
 public:
  __device__ __forceinline__ PagedKeys(const Plan& plan, const RowTile& tile)
      : pages_(plan.call.cache.pages), index_(tile.index), sound_(plan.keys(tile.sequence)) {}

  /// Not valid for a key that no query sees. Its row may hold NaN, which even a weight of zero
  /// would pass on, so it must be read as zeros.
  __device__ __forceinline__ PageSlot locate(int key) const { return checked(look_up(key)); }

  /// `locate` in two steps, of which only the second waits for the page table.
  __device__ __forceinline__ PageSlot look_up(int key) const {
    const int column = key / pages_.page_size;
    PageSlot slot{.token = key - column * pages_.page_size};
    if (sound_.contains(key)) slot.page = pages_.table[index_ * pages_.row_stride + column];
    return slot;
  }
  __device__ __forceinline__ PageSlot checked(PageSlot slot) const {
    return {slot.page < pages_.pool_pages ? max(slot.page, -1) : -1, slot.token};
  }

  /// Whether `count` keys from `first` on may be copied as they are.
  __device__ __forceinline__ bool all_sound(int first, int count) const {
    return first >= sound_.begin && first + count <= sound_.end;
  }

 private:
  const PageMap& pages_;
  int index_;
  Range sound_;
};

__device__ __forceinline__ bool is_fp8(const PagedPool& pool) {
  return pool.dtype == DType::kF8E4M3;
}

/// Null if the slot is not valid.
__device__ __forceinline__ const void* cached_row(const PagedPool& pool, PageSlot slot, int head,
                                                  int element_bytes) {
  const std::int64_t offset = pool.offset(slot, head) * element_bytes;
  return slot.valid() ? static_cast<const char*>(pool.data) + offset : nullptr;
}

/// Starts copying `kCount` rows of a pool. Lane i names the slot of row `first + i`.
template <int kCount, int kRows, int kDim>
__device__ __forceinline__ void gather_cached(Matrix<kRows, kDim>& to, int first,
                                              const PagedPool& pool, PageSlot slot, int head) {
  const void* row = cached_row(pool, slot, head, is_fp8(pool) ? 1 : 2);
  is_fp8(pool) ? gather_fp8_rows<kCount>(to, first, row) : gather_rows<kCount>(to, first, row);
}

}  // namespace attnkit::cuda::attention
