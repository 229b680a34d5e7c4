// Turns each row's list into offsets in the cache and closes its gaps. The attention kernels then
// need no page table, mask only their last tile, and give the same bits wherever the gaps were.
#include "cuda/launch.hpp"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/sparse/kernels.hpp"
#include "cuda/threads.cuh"

namespace attnkit::cuda::sparse {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kLaneEntries = 8;
constexpr int kWarpEntries = kLaneEntries * kWarpLanes;

// SparseAttentionCall::locate, but with all the page table's loads in flight at once.
__device__ __forceinline__ void locate_all(const SparseAttentionCall& call,
                                           SparseAttentionCall::Reach reach,
                                           const int (&entries)[kLaneEntries],
                                           PageSlot (&slots)[kLaneEntries]) {
  const PageMap& pages = call.pages;
  const std::int32_t* table = pages.table + reach.sequence * pages.row_stride;
  const unsigned page_size = pages.page_size;
#pragma unroll
  for (int i = 0; i < kLaneEntries; ++i) {
    const unsigned entry = entries[i];
    const bool listed = entry < static_cast<unsigned>(reach.end);
    slots[i] = {listed ? static_cast<int>(entry / page_size) : -1,
                static_cast<int>(entry % page_size)};
    if (listed && !call.by_slot) slots[i].page = table[slots[i].page];
  }
#pragma unroll
  for (PageSlot& slot : slots) {
    if (slot.page >= pages.pool_pages) slot.page = -1;
  }
}

// The loads that follow the wait depend on one another, so they should find their lines in L2.
__device__ __forceinline__ void prefetch_for(const SparseAttentionCall& call, int row) {
  constexpr int kLineEntries = 32;
  const int entry = static_cast<int>(threadIdx.x) * kLineEntries;
  if (entry < call.indices.k) ptx::prefetch_l2(call.indices.row(row) + entry);
  const PagedSequences& sequences = call.sequences;
  if (call.by_slot || sequences.count == 0) return;
  const int sequence = sequences.likely_owner_of(row);
  if (entry < min(call.pages.columns, ceil_div(sequences.max_context, call.pages.page_size))) {
    ptx::prefetch_l2(call.pages.table + sequence * call.pages.row_stride + entry);
  }
  if (threadIdx.x != 0) return;
  ptx::prefetch_l2(sequences.offsets + sequence);
  ptx::prefetch_l2(sequences.context_lengths + sequence);
}

__global__ void __launch_bounds__(kThreads) list_keys(const __grid_constant__ Plan plan) {
  __shared__ int warp_counts[kWarps];
  const SparseAttentionCall& call = plan.call;
  const int row = static_cast<int>(blockIdx.x);
  const int thread = static_cast<int>(threadIdx.x);
  const int warp = thread / kWarpLanes;
  const int lane = thread % kWarpLanes;
  std::uint32_t* list = plan.offsets + std::int64_t{row} * plan.list_stride;
  prefetch_for(call, row);
  wait_for_earlier_kernels();

  int count = 0;
  for (int first = 0; first < call.indices.k; first += kWarps * kWarpEntries) {
    int entries[kLaneEntries];
#pragma unroll
    for (int i = 0; i < kLaneEntries; ++i) {
      const int index = first + warp * kWarpEntries + i * kWarpLanes + lane;
      entries[i] = index < call.indices.k ? call.indices.row(row)[index] : -1;
    }
    const SparseAttentionCall::Reach reach = call.reach(row);
    PageSlot slots[kLaneEntries];
    locate_all(call, reach, entries, slots);

    int places[kLaneEntries];
    int own = 0;
#pragma unroll
    for (int i = 0; i < kLaneEntries; ++i) {
      const unsigned valid = __ballot_sync(~0U, slots[i].valid());
      places[i] = own + __popc(valid & ((1U << lane) - 1));
      own += __popc(valid);
    }
    if (lane == 0) warp_counts[warp] = own;
    __syncthreads();
    int start = count;
#pragma unroll
    for (int other = 0; other < kWarps; ++other) {
      if (other == warp) start = count;
      count += warp_counts[other];
    }
#pragma unroll
    for (int i = 0; i < kLaneEntries; ++i) {
      if (!slots[i].valid()) continue;
      const std::uint64_t bytes = call.cache.row(slots[i]) - static_cast<char*>(call.cache.data);
      list[start + places[i]] = static_cast<std::uint32_t>(bytes / kOffsetBytes);
    }
    __syncthreads();
  }
  if (thread == 0) plan.counts[row] = count;
  if (count + thread < ceil_div(count, kListTile) * kListTile) list[count + thread] = list[0];
}

}  // namespace

void load_lists() { load(list_keys); }

void launch_lists(const Step& step, const Gpu& gpu, const Plan& plan) {
  launch(step, gpu, list_keys, {plan.call.sequences.rows, kThreads}, plan);
}

}  // namespace attnkit::cuda::sparse
