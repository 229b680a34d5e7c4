// Takes row tiles from a counter for Hopper's prefill, and sends their queries to the consumers.
#pragma once

#include "cuda/attention/hopper_pipeline.cuh"
#include "cuda/attention/work.cuh"

namespace attnkit::cuda::attention {

template <class T, int kDim, bool kTma>
class TaskFeed {
 public:
  __device__ __forceinline__ TaskFeed(const HopperParams& params, Pipeline<kDim>& pipeline)
      : params_(params), plan_(params.plan), pipeline_(pipeline) {}

  /// The block's task `number`, which is of an empty sequence once the work has run out.
  __device__ __forceinline__ RowTile find(unsigned number) {
    int ticket = static_cast<int>(blockIdx.x);
    if (number > 0) {
      if (thread() == 0) pipeline_.tickets[number % 2] = atomicAdd(plan_.tickets, 1);
      ptx::sync_threads(kTicketBarrier, kThreads);
      ticket = static_cast<int>(gridDim.x) + pipeline_.tickets[number % 2];
    }
    const auto place =
        cursor_.find(plan_.call.sequences, ticket,
                     [&](const PagedSequence& sequence) { return plan_.prefill_work(sequence); });
    return place.index < 0 ? RowTile{} : plan_.prefill_tile(place.index, place.offset);
  }

  __device__ __forceinline__ void send(const RowTile& rows, unsigned number) {
    const Range keys = rows.sequence.live() ? plan_.hopper_keys(rows) : Range{};
    ptx::Barrier& filled = pipeline_.query_buffers.acquire(number);
#pragma unroll 1
    for (int slot = thread(); slot < kPrefillRows; slot += kThreads) send_row(rows, number, slot);
    filled.arrive_after_copies();
    if (thread() == 0) pipeline_.tasks[number % 2].keys = keys;
    filled.arrive();
  }

 private:
  static constexpr int kThreads = feeders(kTma);

  __device__ __forceinline__ static int thread() {
    return static_cast<int>(threadIdx.x % kThreads);
  }

  __device__ __forceinline__ void send_row(const RowTile& rows, unsigned number, int slot) {
    const BiasPart& bias = plan_.call.bias;
    const Query query = plan_.query(rows, params_.spread ? spread_row(slot, plan_.group) : slot);
    gather_rows<kWarpLanes>(pipeline_.queries[number % 2], slot / kWarpLanes * kWarpLanes,
                            query.row_in<T>(plan_.call.q));
    Task& task = pipeline_.tasks[number % 2];
    if (bias.kind == BiasPart::Kind::kCoefficients) {
      copy_profile_row(task.bias_rows[slot], bias, query.row_in<T>(bias.rows), query.real);
    } else if (bias.kind == BiasPart::Kind::kTable) {
      for (BiasRow& row : task.bias_rows[slot]) row = BiasRow::of_table(bias, query);
    }
    task.positions[slot] = query.position;
    task.destinations[slot] = Destination::of(plan_.call, query);
  }

  const HopperParams& params_;
  const Plan& plan_;
  Pipeline<kDim>& pipeline_;
  WorkCursor<int> cursor_;
};

}  // namespace attnkit::cuda::attention
