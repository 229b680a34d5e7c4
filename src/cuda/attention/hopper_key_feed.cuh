// Sends tiles of keys and values to the consumers of Hopper's prefill.
#pragma once

#include "cuda/attention/hopper_pipeline.cuh"
#include "cuda/attention/keys.cuh"

namespace attnkit::cuda::attention {

/// With kTma the pools have tensor maps, and so are not FP8.
template <class T, int kDim, bool kTma>
class KeyFeed {
 public:
  __device__ __forceinline__ KeyFeed(const HopperParams& params, Pipeline<kDim>& pipeline)
      : params_(params), plan_(params.plan), pipeline_(pipeline) {}

  /// Sends a task's tiles, and after each calls `sent(tile, tiles)`. Values are needed a step after
  /// their keys, so they follow the next keys. FP8 is widened while the next copies are in flight.
  template <class Sent>
  __device__ __forceinline__ void send(const PrefillTask task, const Sent& sent) {
    const RowTile& rows = task.rows;
    const PagedKeys source(plan_, rows);
    const Range positions = plan_.positions(rows, kPrefillRows);
    const Range keys = task.keys;
    const int tiles = ceil_div(keys.size(), kHopperKeys);
#pragma unroll 1
    for (int at = 0; at < tiles; ++at) {
      const int key = keys.begin + at * kHopperKeys;
      const int size = is_short_tile(key, keys.end) ? kHopperShortKeys : kHopperKeys;
      Origin origin{.head = rows.kv_head, .boxed = kTma && source.all_sound(key, size) ? size : 0};
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        origin.slots[round] = source.locate(key + row(round));
      }
      ptx::Barrier& filled = pipeline_.key_buffers.acquire(step_);
      pipeline_.bands[step_ % 2].template fetch<kThreads>(plan_.call.bias, positions, key);
      fill(pipeline_.keys[step_ % 2], plan_.call.cache.keys, params_.key_map, origin, filled);
      widen_values<1>();
      start_previous_values();
      if (widens()) widen<1>(pipeline_.keys[step_ % 2], filled);
      previous_ = origin;
      ++step_;
      sent(at, tiles);
    }
  }

  /// Sees to it that the consumers get the values of all tiles but the latest.
  __device__ __forceinline__ void flush() { widen_values<0>(); }

  /// After the last task.
  __device__ __forceinline__ void finish() {
    flush();
    start_previous_values();
    ++step_;
    flush();
  }

 private:
  using Tile = Matrix<kHopperKeys, kDim>;
  static constexpr int kThreads = feeders(kTma);
  static constexpr int kRounds = kHopperKeys / kThreads;
  static_assert(kRounds == 1 || (kRounds == 2 && kTma));

  // Where this thread's rows of a tile lie.
  struct Origin {
    PageSlot slots[kRounds];
    int head = 0;
    int boxed = 0;  // the rows that TMA copies, or 0 to gather the tile
  };

  __device__ __forceinline__ static int row(int round) {
    return round * kThreads + static_cast<int>(threadIdx.x % kThreads);
  }
  __device__ __forceinline__ static int warp_row(int round) {
    return row(round) / kWarpLanes * kWarpLanes;
  }
  __device__ __forceinline__ bool widens() const { return !kTma && is_fp8(plan_.call.cache.keys); }

  __device__ __forceinline__ void start_previous_values() {
    if (step_ == 0) {
      if (widens()) ptx::commit_copies();
      return;
    }
    fill(pipeline_.values[(step_ - 1) % 2], plan_.call.cache.values, params_.value_map, previous_,
         pipeline_.value_buffers.acquire(step_ - 1));
    has_narrow_values_ = widens();
  }

  // `kPending` groups of copies were started after the tile's.
  template <int kPending>
  __device__ __forceinline__ void widen(Tile& rows, ptx::Barrier& filled) const {
    ptx::wait_for_copy_groups<kPending>();
    widen_fp8_rows<T, kWarpLanes>(rows, warp_row(0));
    ptx::fence_async_proxy();
    filled.arrive();
  }

  template <int kPending>
  __device__ __forceinline__ void widen_values() {
    if (kTma || !has_narrow_values_) return;
    widen<kPending>(pipeline_.values[step_ % 2], pipeline_.value_buffers.filled(step_));
    has_narrow_values_ = false;
  }

  __device__ __forceinline__ void fill(Tile& to, const PagedPool& pool, const CUtensorMap& map,
                                       const Origin& origin, ptx::Barrier& filled) const {
    if (kTma && origin.boxed > 0) {
      copy_boxes(to, map, origin, filled);
      filled.arrive_after_copies();
      return;
    }
    if (widens()) {
      gather_fp8_rows<kWarpLanes>(to, warp_row(0),
                                  cached_row(pool, origin.slots[0], origin.head, 1));
      ptx::commit_copies();
      return;
    }
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      const PageSlot slot = round == 0 ? origin.slots[0] : origin.slots[kRounds - 1];
      gather_rows<kWarpLanes>(to, warp_row(round), cached_row(pool, slot, origin.head, sizeof(T)));
    }
    if (!kTma) {
      filled.arrive_after_copies();
      return;
    }
    ptx::wait_for_copies();
    ptx::fence_async_proxy();
    filled.arrive();
  }

  __device__ __forceinline__ void copy_boxes(Tile& to, const CUtensorMap& map, const Origin& origin,
                                             ptx::Barrier& filled) const {
    if (row(0) == 0) filled.expect(origin.boxed * kDim * sizeof(T));
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if ((row(round) & (params_.box_rows - 1)) != 0 || row(round) >= origin.boxed) continue;
      const PageSlot slot = origin.slots[round];
#pragma unroll
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        ptx::copy_box(&to.piece(row(round), panel * tile::kRowPieces), &map,
                      {panel * tile::kTileSize, slot.token, origin.head, slot.page}, filled);
      }
    }
  }

  const HopperParams& params_;
  const Plan& plan_;
  Pipeline<kDim>& pipeline_;
  Origin previous_;
  unsigned step_ = 0;
  bool has_narrow_values_ = false;  // those of two steps before are still FP8
};

}  // namespace attnkit::cuda::attention
