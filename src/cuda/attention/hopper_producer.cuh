// The warpgroup of Hopper's prefill that feeds the others with tasks and with keys.
//
// Finding a task and sending it each take about as long as the consumers take for a tile, and a
// window leaves a task only a few tiles. With TMA the keys are little work, so half the warpgroup
// sends them while the other half sees to the next task. A gather needs every thread.
#pragma once

#include "cuda/attention/hopper_key_feed.cuh"
#include "cuda/attention/hopper_task_feed.cuh"

namespace attnkit::cuda::attention {

constexpr int kHalfGroup = feeders(/*by_tma=*/true);

template <class T, int kDim>
__device__ __forceinline__ void gather_in_turn(const HopperParams& params,
                                               Pipeline<kDim>& pipeline) {
  TaskFeed<T, kDim, false> tasks(params, pipeline);
  KeyFeed<T, kDim, false> keys(params, pipeline);
  PrefillTask upcoming = tasks.find();
  tasks.send(upcoming, 0);
  for (unsigned number = 1; upcoming.rows.sequence.live(); ++number) {
    keys.send(upcoming, [&](int at, int tiles) {
      // The next task goes into the idle time of two steps. Its buffer is free from the third on.
      const int send_at = min(max(tiles - 3, 2), tiles - 1);
      if (at == max(send_at - 1, 0)) upcoming = tasks.find();
      if (at != send_at) return;
      if (at == 0) keys.flush();  // or the task before this one would never give up the buffer
      tasks.send(upcoming, number);
    });
  }
  keys.finish();
}

template <class T, int kDim>
__device__ __forceinline__ void feed_tasks(const HopperParams& params, Pipeline<kDim>& pipeline) {
  TaskFeed<T, kDim, true> tasks(params, pipeline);
  for (int number = 0;; ++number) {
    const PrefillTask task = tasks.find();
    if (threadIdx.x % kHalfGroup == 0) {
      pipeline.next_task = task;
      pipeline.task_found.arrive();
    }
    tasks.send(task, number);
    if (!task.rows.sequence.live()) return;
    pipeline.task_wanted.wait(number);
  }
}

template <class T, int kDim>
__device__ __forceinline__ void feed_keys(const HopperParams& params, Pipeline<kDim>& pipeline) {
  // A block that took its next task sooner might keep it from an idle one.
  constexpr int kNoticeTiles = 5;
  KeyFeed<T, kDim, true> keys(params, pipeline);
  for (int number = 0;; ++number) {
    pipeline.task_found.wait(number);
    const PrefillTask task = pipeline.next_task;
    if (!task.rows.sequence.live()) break;
    keys.send(task, [&](int at, int tiles) {
      if (at == max(tiles - kNoticeTiles, 0)) pipeline.task_wanted.arrive();
    });
  }
  keys.finish();
}

template <class T, int kDim>
__device__ __forceinline__ void produce(const HopperParams& params, Pipeline<kDim>& pipeline) {
  if (params.box_rows == 0) {
    gather_in_turn<T>(params, pipeline);
  } else if (tile::warp_id() < kConsumerWarps + kHalfGroup / kWarpLanes) {
    feed_keys<T>(params, pipeline);
  } else {
    feed_tasks<T>(params, pipeline);
  }
  ptx::wait_for_copies();
}

}  // namespace attnkit::cuda::attention
