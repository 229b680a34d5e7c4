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
    // Values are needed a step after their keys, so they are fetched after the next keys.
    Origin previous;
    unsigned step = 0;
    for (unsigned number = 0;; ++number) {
      const RowTile rows = next_rows(number);
      const Range tiles =
          rows.sequence.live() ? plan_.prefill_keys(rows).tiles(kHopperKeys) : Range{};
      const Range keys{tiles.begin * kHopperKeys, tiles.end * kHopperKeys};
      send_task(rows, keys, number);
      if (keys.size() == 0) break;
      const PagedKeys source(plan_, rows);
      const int first_position = plan_.query(rows, 0).position;
#pragma unroll 1
      for (int key = keys.begin; key < keys.end; key += kHopperKeys, ++step) {
        const Origin origin{source.locate(key + thread()), rows.kv_head,
                            params_.box_rows != 0 && source.all_sound(key, kHopperKeys)};
        send_keys(origin, step, first_position, key);
        if (step > 0) send_values(previous, step - 1);
        previous = origin;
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

  __device__ __forceinline__ void send_task(const RowTile& rows, Range keys, unsigned number) {
    const BiasPart& bias = plan_.call.bias;
    const Query query =
        plan_.query(rows, params_.spread ? spread_row(thread(), plan_.group) : thread());
    ptx::Barrier& filled = pipeline_.query_buffers.acquire(number);
    gather_rows<kWarpLanes>(pipeline_.queries[number % 2], warp_row(),
                            query.row_in<T>(plan_.call.q));
    Task& task = pipeline_.tasks[number % 2];
    if (bias.kind == BiasPart::Kind::kCoefficients) {
      copy_profile_row(task.bias_rows[thread()], query.row_in<T>(bias.rows), query.real);
    } else if (bias.kind == BiasPart::Kind::kTable) {
      for (BiasRow& row : task.bias_rows[thread()]) row = BiasRow::of_table(bias, query);
    }
    filled.arrive_after_copies();
    if (thread() == 0) task.keys = keys;
    task.positions[thread()] = query.position;
    task.destinations[thread()] = Destination::of(plan_.call, query);
    filled.arrive();
  }

  __device__ __forceinline__ void copy_profile_row(void* to, const T* from, bool wanted) {
    ptx::copy_async(to, from, wanted);
    ptx::copy_async(static_cast<uint4*>(to) + 1, from + tile::kPieceSize,
                    wanted && plan_.call.bias.profiles > tile::kPieceSize);
  }

  __device__ __forceinline__ void send_keys(const Origin& origin, unsigned step, int first_position,
                                            int first_key) {
    const BiasPart& bias = plan_.call.bias;
    ptx::Barrier& filled = pipeline_.key_buffers.acquire(step);
    if (params_.spread && within_extent(bias, first_position, first_key + kHopperKeys - 1)) {
      for (int row = thread(); row < ProfileBand::kRows; row += kWarpgroup) {
        const int distance = first_position - first_key + ProfileBand::kLead - row;
        const bool inside = distance >= 0 && distance < bias.extent;
        copy_profile_row(
            pipeline_.bands[step % 2].shares[row],
            static_cast<const T*>(bias.profile_rows) + (inside ? distance : 0) * bias.profiles,
            inside);
      }
    }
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
