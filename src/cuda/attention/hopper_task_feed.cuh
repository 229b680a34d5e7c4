// Takes tasks from a counter for Hopper's prefill, and sends their queries to the consumers.
#pragma once

#include "cuda/attention/hopper_pipeline.cuh"
#include "cuda/attention/work.cuh"

namespace attnkit::cuda::attention {

template <class T, int kDim, bool kTma>
class TaskFeed {
 public:
  __device__ __forceinline__ TaskFeed(const HopperParams& params, Pipeline<kDim>& pipeline)
      : params_(params), plan_(params.plan), pipeline_(pipeline) {}

  /// The block's next task, which is of an empty sequence once the work has run out.
  __device__ __forceinline__ PrefillTask find() {
    const Cuts cuts = plan_.cut_blocks > 0 ? *plan_.cuts : Cuts{};
    for (;;) {
      const int ticket = draw_ticket();
      const auto [row_tile, piece] = cuts.place(ticket);
      const int long_end = cuts.first + cuts.count;
      const bool of_long = row_tile < long_end;
      if (of_long != among_long_) cursor_ = {};
      among_long_ = of_long;
      const auto place = cursor_.find(
          plan_.call.sequences, of_long ? row_tile : row_tile - long_end,
          [&](const PagedSequence& sequence) { return cuts.work(plan_, sequence, of_long); });
      if (place.index < 0) return {};
      const RowTile rows = plan_.prefill_tile(place.index, place.offset);
      const Range keys = plan_.hopper_keys(rows);
      if (__builtin_expect(piece < 0, 1)) return {rows, keys};
      const int pieces = count_pieces(keys, cuts);
      if (piece == 0 && thread() == 0) plan_.merges[row_tile - cuts.first] = {rows, pieces};
      if (piece < pieces) return {rows, piece_of(keys, piece, pieces), ticket - cuts.first};
    }
  }

  __device__ __forceinline__ void send(const PrefillTask& task, unsigned number) {
    ptx::Barrier& filled = pipeline_.query_buffers.acquire(number);
#pragma unroll 1
    for (int slot = thread(); slot < kPrefillRows; slot += kThreads) send_row(task, number, slot);
    filled.arrive_after_copies();
    if (thread() == 0) {
      pipeline_.tasks[number % 2].keys = task.keys;
      pipeline_.tasks[number % 2].is_piece = task.partial >= 0;
    }
    filled.arrive();
  }

 private:
  static constexpr int kThreads = feeders(kTma);

  __device__ __forceinline__ static int thread() {
    return static_cast<int>(threadIdx.x % kThreads);
  }

  __device__ __forceinline__ int draw_ticket() {
    if (draws_++ == 0) return static_cast<int>(blockIdx.x);
    if (thread() == 0) pipeline_.tickets[draws_ % 2] = atomicAdd(plan_.tickets, 1);
    ptx::sync_threads(kTicketBarrier, kThreads);
    return static_cast<int>(gridDim.x) + pipeline_.tickets[draws_ % 2];
  }

  __device__ __forceinline__ void send_row(const PrefillTask& from, unsigned number, int slot) {
    const BiasPart& bias = plan_.call.bias;
    const int row = params_.spread ? spread_row(slot, plan_.group) : slot;
    const Query query = plan_.query(from.rows, row);
    gather_rows<kWarpLanes>(pipeline_.queries[number % 2], slot / kWarpLanes * kWarpLanes,
                            query.row_in<T>(plan_.call.q));
    Task& task = pipeline_.tasks[number % 2];
    if (bias.kind == BiasPart::Kind::kCoefficients) {
      copy_profile_row(task.bias_rows[slot], bias, query.row_in<T>(bias.rows), query.real);
    } else if (bias.kind == BiasPart::Kind::kTable) {
      for (BiasRow& row : task.bias_rows[slot]) row = BiasRow::of_table(bias, query);
    }
    task.positions[slot] = query.position;
    task.destinations[slot] = from.partial >= 0 && query.real
                                  ? Destination{plan_.partial(from.partial, false, row), nullptr}
                                  : Destination::of(plan_.call, query);
  }

  const HopperParams& params_;
  const Plan& plan_;
  Pipeline<kDim>& pipeline_;
  WorkCursor<int> cursor_;
  bool among_long_ = false;  // which sequences the cursor counts
  unsigned draws_ = 0;
};

}  // namespace attnkit::cuda::attention
