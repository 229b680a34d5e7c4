// Blocks that stay on their multiprocessor and take the schedule's scans in turn.
#pragma once

#include "cuda/chunked/scan_task.cuh"
#include "cuda/ptx/barrier.cuh"

namespace attnkit::cuda::chunked {

/// Hands the same numbers to a team of threads. It lives in shared memory.
class Tickets {
 public:
  /// `sync` is the team's barrier, and `turn` counts its calls.
  template <class Sync>
  __device__ __forceinline__ int take(int& counter, int turn, bool leads, const Sync& sync) {
    if (leads) latest_[turn % 2] = atomicAdd(&counter, 1);
    sync();
    return __shfl_sync(tile::kWholeWarp, latest_[turn % 2], 0);
  }

 private:
  int latest_[2];  // the leader may be a turn ahead of the others
};

/// For all the threads of a block, which meet in different places of the code.
struct ScanTickets {
  Tickets tickets;
  ptx::Barrier met;

  /// One thread calls it, before a barrier of the block.
  __device__ void init() { met.init(static_cast<int>(blockDim.x)); }
};

/// Calls `scan(task, step)` for each task that the block draws; `step` counts the chunks of those
/// before. All threads must call it.
template <class Scan>
__device__ __forceinline__ void for_each_scan(const Plan& plan, ScanTickets& shared,
                                              const Scan& scan) {
  Schedule::Counts& counts = *plan.schedule.counts;
  for (int turn = 0, step = 0;; ++turn) {
    const int ticket = shared.tickets.take(counts.scans_taken, turn, threadIdx.x == 0, [&] {
      shared.met.arrive();
      shared.met.wait(turn);
    });
    const int heads = plan.call.rule.value_heads;
    if (ticket >= counts.sequences * heads) return;
    const int index = plan.schedule.sequences[ticket / heads];
    if (index < 0) continue;
    const ScanTask task(plan, index, ticket % heads);
    scan(task, step);
    step += task.end;
  }
}

}  // namespace attnkit::cuda::chunked
