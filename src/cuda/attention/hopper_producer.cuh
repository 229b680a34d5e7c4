// The warpgroup of Hopper's prefill that takes row tiles from a counter and feeds the others.
#pragma once

#include "cuda/attention/hopper_pipeline.cuh"
#include "cuda/attention/keys.cuh"
#include "cuda/attention/work.cuh"

namespace attnkit::cuda::attention {

template <class T, int kDim>
class Producer {
 public:
  __device__ __forceinline__ Producer(const HopperParams& params, Pipeline<kDim>& pipeline)
      : params_(params), plan_(params.plan), pipeline_(pipeline) {}

  __device__ __forceinline__ void run() {
    RowTile upcoming = next_rows(0);
    send_task(upcoming, 0);
    // Values are needed a step after their keys, so they are fetched after the next keys.
    Origin previous;
    unsigned step = 0;
    for (unsigned number = 1; upcoming.sequence.live(); ++number) {
      const PagedKeys source(plan_, upcoming);
      const Range positions = plan_.positions(upcoming, kPrefillRows);
      const Range tiles = key_tiles(upcoming);
      const int head = upcoming.kv_head;
      // Finding the next task and sending it each take most of a step, so they go into the idle
      // time of two steps. Its buffer is free from this task's third tile on.
      const int send_at = min(max(tiles.end - 3, tiles.begin + 2), tiles.end - 1);
      const int find_at = max(send_at - 1, tiles.begin);
#pragma unroll 1
      for (int at = tiles.begin; at < tiles.end; ++at, ++step) {
        const int key = at * kHopperKeys;
        const Origin origin{source.locate(key + thread()), head,
                            params_.box_rows != 0 && source.all_sound(key, kHopperKeys)};
        send_keys(origin, step, positions, key);
        if (step > 0) send_values(previous, step - 1);
        previous = origin;
        if (at == find_at) upcoming = next_rows(number);
        if (at == send_at) send_task(upcoming, number);
      }
    }
    if (step > 0) send_values(previous, step - 1);
    ptx::wait_for_copies();
  }

 private:
  // Where this thread's row of a key tile lies.
  struct Origin {
    PageSlot slot;
    int head = 0;
    bool by_tma = false;
  };

  __device__ __forceinline__ static int thread() {
    return static_cast<int>(threadIdx.x % kWarpgroup);
  }
  __device__ __forceinline__ static int warp_row() { return thread() / kWarpLanes * kWarpLanes; }

  // Of an empty sequence once the work has run out.
  __device__ __forceinline__ RowTile next_rows(unsigned number) {
    int ticket = static_cast<int>(blockIdx.x);
    if (number > 0) {
      if (thread() == 0) pipeline_.tickets[number % 2] = atomicAdd(plan_.tickets, 1);
      ptx::sync_threads(kProducerBarrier, kWarpgroup);
      ticket = static_cast<int>(gridDim.x) + pipeline_.tickets[number % 2];
    }
    const auto place =
        cursor_.find(plan_.call.sequences, ticket,
                     [&](const PagedSequence& sequence) { return plan_.prefill_work(sequence); });
    return place.index < 0 ? RowTile{} : plan_.prefill_tile(place.index, place.offset);
  }

  __device__ __forceinline__ Range key_tiles(const RowTile& rows) const {
    return rows.sequence.live() ? plan_.prefill_keys(rows).tiles(kHopperKeys) : Range{};
  }

  __device__ __forceinline__ void send_task(const RowTile& rows, unsigned number) {
    const BiasPart& bias = plan_.call.bias;
    const Query query =
        plan_.query(rows, params_.spread ? spread_row(thread(), plan_.group) : thread());
    ptx::Barrier& filled = pipeline_.query_buffers.acquire(number);
    gather_rows<kWarpLanes>(pipeline_.queries[number % 2], warp_row(),
                            query.row_in<T>(plan_.call.q));
    Task& task = pipeline_.tasks[number % 2];
    if (bias.kind == BiasPart::Kind::kCoefficients) {
      copy_profile_row(task.bias_rows[thread()], bias, query.row_in<T>(bias.rows), query.real);
    } else if (bias.kind == BiasPart::Kind::kTable) {
      for (BiasRow& row : task.bias_rows[thread()]) row = BiasRow::of_table(bias, query);
    }
    filled.arrive_after_copies();
    if (thread() == 0) {
      const Range tiles = key_tiles(rows);
      task.keys = {tiles.begin * kHopperKeys, tiles.end * kHopperKeys};
    }
    task.positions[thread()] = query.position;
    task.destinations[thread()] = Destination::of(plan_.call, query);
    filled.arrive();
  }

  __device__ __forceinline__ void send_keys(const Origin& origin, unsigned step, Range positions,
                                            int first_key) {
    ptx::Barrier& filled = pipeline_.key_buffers.acquire(step);
    pipeline_.bands[step % 2].template fetch<kWarpgroup>(plan_.call.bias, positions, first_key);
    fill(pipeline_.keys[step % 2], plan_.call.cache.keys, params_.key_map, origin, filled);
  }

  __device__ __forceinline__ void send_values(const Origin& origin, unsigned step) {
    fill(pipeline_.values[step % 2], plan_.call.cache.values, params_.value_map, origin,
         pipeline_.value_buffers.acquire(step));
  }

  __device__ __forceinline__ void fill(Matrix<kHopperKeys, kDim>& to, const PagedPool& pool,
                                       const CUtensorMap& map, const Origin& origin,
                                       ptx::Barrier& filled) {
    if (origin.by_tma) {
      if (thread() == 0) filled.expect(sizeof(to));
      if ((thread() & (params_.box_rows - 1)) == 0) {
#pragma unroll
        for (int panel = 0; panel < kDim / tile::kTileSize; ++panel) {
          ptx::copy_box(&to.piece(thread(), panel * tile::kRowPieces), &map,
                        {panel * tile::kTileSize, origin.slot.token, origin.head, origin.slot.page},
                        filled);
        }
      }
      filled.arrive_after_copies();
      return;
    }
    gather_cached<kWarpLanes>(to, warp_row(), pool, origin.slot, origin.head);
    if (params_.box_rows == 0 && !is_fp8(pool)) {
      filled.arrive_after_copies();
      return;
    }
    ptx::wait_for_copies();
    if (is_fp8(pool)) widen_fp8_rows<T, kWarpLanes>(to, warp_row());
    ptx::fence_async_proxy();
    filled.arrive();
  }

  const HopperParams& params_;
  const Plan& plan_;
  Pipeline<kDim>& pipeline_;
  WorkCursor<int> cursor_;
};

}  // namespace attnkit::cuda::attention
