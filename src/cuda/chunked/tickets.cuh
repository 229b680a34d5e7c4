// Blocks that stay on their multiprocessor and take the schedule's scans in turn.
#pragma once

#include "cuda/chunked/scan_task.cuh"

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

/// Calls `scan(task, step)` for each task that a team draws; `step` counts the chunks of those
/// before. Returns the count of all. `sync(turn)` is the team's barrier.
template <class Sync, class Scan>
__device__ __forceinline__ int for_each_scan(const Plan& plan, Tickets& tickets, bool leads,
                                             const Sync& sync, const Scan& scan) {
  Schedule::Counts& counts = *plan.schedule.counts;
  for (int turn = 0, step = 0;; ++turn) {
    const int ticket = tickets.take(counts.scans_taken, turn, leads, [&] { sync(turn); });
    const int heads = plan.call.rule.value_heads;
    if (ticket >= counts.sequences * heads) return step;
    const int index = plan.schedule.sequences[ticket / heads];
    if (index < 0) continue;
    const ScanTask task(plan, index, ticket % heads);
    scan(task, step);
    step += task.end;
  }
}

}  // namespace attnkit::cuda::chunked
