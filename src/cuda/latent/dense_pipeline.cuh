// The shared memory of Hopper's dense attention, and the warp that fills it.
#pragma once

#include "cuda/attention/hopper_pipeline.cuh"
#include "cuda/latent/dense.cuh"

namespace attnkit::cuda::latent {

using attention::kConsumers;
using attention::kWarpgroup;
static_assert(attention::kConsumerWarps == kDenseWarps);

struct DenseParams {
  CUtensorMap q, q_rotary, keys, key_rotary, values;
  DenseAttentionCall call;
};

template <class Shape>
struct DensePipeline {
  static constexpr int kKeys = Shape::kValueDim > 128 ? 64 : 128;  // what registers can score

  // There is room for one tile of queries only. Each warpgroup gives back its half as soon as its
  // last scores are done, and the next arrives behind their softmax.
  Matrix<kTileSize, Shape::kKeyDim> queries[kConsumers];
  Matrix<kKeys, Shape::kKeyDim> keys[2];
  Matrix<kKeys, Shape::kValueDim> values[2];
  Matrix<kDenseRows, kTileSize> outputs;
  RowTile tasks[kConsumers];  // with the queries
  ptx::Barrier queries_filled[kConsumers];
  ptx::Barrier queries_emptied[kConsumers];
  attention::DoubleBuffer key_buffers;
  attention::DoubleBuffer value_buffers;

  __device__ __forceinline__ void init() {
    for (ptx::Barrier& barrier : queries_filled) barrier.init(1);
    for (ptx::Barrier& barrier : queries_emptied) barrier.init(kWarpgroup);
    key_buffers.init(1);
    value_buffers.init(1);
  }
};

/// Blocks take row tiles in pairs, one from each end of a sequence. Its pairs all cost the same, so
/// dealing them out in turn balances the SMs without a counter, and a head's keys stay in L2.
class PairedTiles {
 public:
  /// The whole warp calls it.
  __device__ __forceinline__ RowTile next(const DenseAttentionCall& call) {
    const auto pairs_of = [](const PagedSequence& sequence) {
      return (row_tiles(sequence) + 1) / 2;
    };
    const auto place = cursor_.find(call.sequences, pair_, [&](const PagedSequence& sequence) {
      return pairs_of(sequence) * call.heads;
    });
    if (place.index < 0) return {};
    const PagedSequence sequence = call.sequences.at(place.index);
    const int early = place.offset % pairs_of(sequence);
    const int late = row_tiles(sequence) - 1 - early;
    const int number = halfway_ ? early : late;
    halfway_ = number != early;
    if (!halfway_) pair_ += static_cast<int>(gridDim.x);
    return RowTile::of(sequence, place.index, place.offset / pairs_of(sequence), number);
  }

 private:
  attention::WorkCursor<int> cursor_;
  int pair_ = static_cast<int>(blockIdx.x);
  bool halfway_ = false;
};

template <class Shape>
class DenseProducer {
 public:
  __device__ __forceinline__ DenseProducer(const DenseParams& params,
                                           DensePipeline<Shape>& pipeline)
      : params_(params), pipeline_(pipeline) {}

  __device__ __forceinline__ void run() {
    PairedTiles tiles;
    RowTile upcoming = tiles.next(params_.call);
    // Values are needed a step after their keys, so they are fetched after the next keys.
    int4 previous = {};
    unsigned step = 0;
    unsigned task = 0;
    for (; upcoming.rows > 0; ++task) {
      const RowTile rows = upcoming;
#pragma unroll 1
      for (int key = 0; key < rows.end_key(); key += DensePipeline<Shape>::kKeys, ++step) {
        const int4 corner = {0, key, rows.head, rows.sequence};
        send_keys(corner, step);
        if (step > 0) send_values(previous, step - 1);
        previous = corner;
        if (key > 0) continue;
        send_queries(rows, task);
        upcoming = tiles.next(params_.call);
        prefetch_queries(upcoming);
      }
    }
    if (step > 0) send_values(previous, step - 1);
    send_queries({}, task);
  }

 private:
  // Fills `to` from column `begin` on with `dim` channels.
  template <int kRows, int kDim>
  __device__ __forceinline__ static void copy(Matrix<kRows, kDim>& to, int begin, int dim,
                                              const CUtensorMap& map, int4 corner,
                                              ptx::Barrier& filled) {
#pragma unroll
    for (int channel = 0; channel < dim; channel += kTileSize) {
      corner.x = channel;
      ptx::copy_box(to.tiles[(begin + channel) / kTileSize], &map, corner, filled);
    }
  }

  __device__ __forceinline__ void send_keys(int4 corner, unsigned step) {
    ptx::Barrier& filled = pipeline_.key_buffers.acquire(step);
    auto& keys = pipeline_.keys[step % 2];
    __syncwarp();
    if (tile::lane_id() != 0) return;
    filled.arrive_expecting(sizeof(keys));
    copy(keys, 0, Shape::kDim, params_.keys, corner, filled);
    corner.z = 0;
    copy(keys, Shape::kDim, Shape::kRotary, params_.key_rotary, corner, filled);
  }

  __device__ __forceinline__ void send_values(int4 corner, unsigned step) {
    ptx::Barrier& filled = pipeline_.value_buffers.acquire(step);
    auto& values = pipeline_.values[step % 2];
    __syncwarp();
    if (tile::lane_id() != 0) return;
    filled.arrive_expecting(sizeof(values));
    copy(values, 0, Shape::kValueDim, params_.values, corner, filled);
  }

  // A tile without rows tells the consumers to stop.
  __device__ __forceinline__ void send_queries(const RowTile& rows, unsigned task) {
#pragma unroll 1
    for (int half = 0; half < kConsumers; ++half) {
      pipeline_.queries_emptied[half].wait(static_cast<int>(task) + 1);  // as in DoubleBuffer
      __syncwarp();
      if (tile::lane_id() != 0) continue;
      ptx::Barrier& filled = pipeline_.queries_filled[half];
      auto& queries = pipeline_.queries[half];
      pipeline_.tasks[half] = rows;
      filled.arrive_expecting(rows.rows > 0 ? sizeof(queries) : 0);
      if (rows.rows == 0) continue;
      const int4 corner = {0, rows.first_row + half * kTileSize, rows.head, 0};
      copy(queries, 0, Shape::kDim, params_.q, corner, filled);
      copy(queries, Shape::kDim, Shape::kRotary, params_.q_rotary, corner, filled);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void prefetch_queries(const RowTile& rows) const {
#pragma unroll 1
    for (int row = tile::lane_id(); row < rows.rows; row += kWarpLanes) {
      const auto* plain = rows.row_in<std::uint16_t>(params_.call.q, row);
#pragma unroll
      for (int channel = 0; channel < Shape::kDim; channel += kTileSize) {
        ptx::prefetch_l2(plain + channel);
      }
      ptx::prefetch_l2(rows.row_in<std::uint16_t>(params_.call.q_rotary, row));
    }
  }

  const DenseParams& params_;
  DensePipeline<Shape>& pipeline_;
};

}  // namespace attnkit::cuda::latent
