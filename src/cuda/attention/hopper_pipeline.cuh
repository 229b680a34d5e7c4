// What the warpgroups of Hopper's prefill share.
#pragma once

#include <cuda.h>

#include "cuda/attention/bias.cuh"
#include "cuda/attention/cuts.hpp"
#include "cuda/ptx/barrier.cuh"

namespace attnkit::cuda::attention {

constexpr int kWarpgroup = 128;
constexpr int kConsumers = kPrefillRows / tile::kTileSize;  // warpgroups
constexpr int kConsumerWarps = kPrefillRows / kBlockSize;
static_assert(kPrefillRows == kWarpgroup && kHopperKeys == kWarpgroup,
              "a thread of the producer looks after one or two queries, or keys");

/// The threads of each of the producer's two feeds, which with TMA run side by side.
ATTNKIT_HOST_DEVICE constexpr int feeders(bool by_tma) {
  return by_tma ? kWarpgroup / 2 : kWarpgroup;
}

/// The hardware barrier after the one of __syncthreads.
constexpr int kTicketBarrier = 1;

struct HopperParams {
  CUtensorMap key_map;
  CUtensorMap value_map;
  Plan plan;
  int box_rows;  // 0 without the maps
  bool spread;   // rows are in the order of `spread_row`
};

/// A row tile as the consumers need it. The producer has the time to work this out.
struct Task {
  Range keys;    // empty once the work has run out
  int is_piece;  // its destinations are then partial results
  int positions[kPrefillRows];
  Destination destinations[kPrefillRows];
  alignas(16) BiasRow bias_rows[kPrefillRows][4];  // for each of the lanes that share a row
};

/// The barriers of two buffers that are filled and emptied in turn. `use` counts the fillings.
class DoubleBuffer {
 public:
  __device__ __forceinline__ void init(int fillers) {
    for (ptx::Barrier& barrier : filled_) barrier.init(fillers);
    for (ptx::Barrier& barrier : emptied_) barrier.init(kConsumers * kWarpgroup);
  }

  /// For the producer: waits until the buffer is free, and gives the barrier to arrive on.
  __device__ __forceinline__ ptx::Barrier& acquire(unsigned use) {
    emptied_[use % 2].wait(static_cast<int>(use / 2) + 1);  // a new barrier has passed phase -1
    return filled(use);
  }
  __device__ __forceinline__ ptx::Barrier& filled(unsigned use) { return filled_[use % 2]; }

  __device__ __forceinline__ void wait(unsigned use) {
    filled_[use % 2].wait(static_cast<int>(use / 2));
  }

  /// For each thread of the consumers, once it has finished with the buffer.
  __device__ __forceinline__ void release(unsigned use) { emptied_[use % 2].arrive(); }

 private:
  ptx::Barrier filled_[2];
  ptx::Barrier emptied_[2];
};

template <int kDim>
struct Pipeline {
  Matrix<kPrefillRows, kDim> queries[2];  // later the task's output, on its way out
  Matrix<kHopperKeys, kDim> keys[2];
  Matrix<kHopperKeys, kDim> values[2];
  ProfileBand<kPrefillRows, kHopperKeys> bands[2];  // with the keys
  Task tasks[2];                                    // with the queries
  PrefillTask next_task;                            // for the feed of keys
  int tickets[2];
  ptx::Barrier task_wanted;
  ptx::Barrier task_found;
  DoubleBuffer query_buffers;
  DoubleBuffer key_buffers;
  DoubleBuffer value_buffers;
};

}  // namespace attnkit::cuda::attention
