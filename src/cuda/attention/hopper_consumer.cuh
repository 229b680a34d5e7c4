// A warpgroup of Hopper's prefill that attends with 64 rows.
//
// Each step starts the scores of one key tile and the output of the tile before, and computes the
// softmax of the first while the second runs. The steps go on from one task into the next without a
// pause, which matters when a window leaves each task only a few.
#pragma once

#include "cuda/attention/hopper_pipeline.cuh"
#include "cuda/tile/warpgroup.cuh"

namespace attnkit::cuda::attention {

template <class T, int kDim>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const HopperParams& params, Pipeline<kDim>& pipeline)
      : params_(params),
        call_(params.plan.call),
        pipeline_(pipeline),
        to_log2_(params.plan.score_scale() * kLog2E),
        bias_unit_(1 / params.plan.score_scale()),
        warp_(tile::warp_id()) {}

  __device__ __forceinline__ void run() {
    unsigned task = 0;
    if (!begin_task(task)) return;
    if (warpgroup() == 1) pass_turn();
    start_scores(task, 0, seed_scores(0));
    await_scores<0>(0);
    weigh_scores();
    pack_weights();

    bool output_begun = false;
    unsigned step = 1;
    for (;; ++step) {
      first_key_ += kHopperKeys;
      const bool new_task = first_key_ == end_key_;
      if (new_task && !begin_task(++task)) break;
      const bool seeded = seed_scores(step);
      await_turn();
      start_scores(task, step, seeded);
      start_output(step - 1, output_begun);
      pass_turn();
      await_scores<1>(step);
      const RunningSoftmax finished = softmax_;
      if (new_task) softmax_ = {};
      const Rescale rescale = weigh_scores();
      await_output(step - 1);
      pack_weights();
      if (new_task) {
        finish_task(task - 1, finished);
      } else if (rescale.needed) {
        scale_rows(output_, rescale.factors);
      }
      output_begun = !new_task;
    }
    if (warpgroup() == 0) await_turn();  // takes up the other's last pass
    start_output(step - 1, output_begun);
    await_output(step - 1);
    finish_task(task - 1, softmax_);
  }

 private:
  static constexpr int kKeyBlocks = kHopperKeys / kBlockSize;
  static constexpr int kDimBlocks = kDim / kBlockSize;
  static constexpr int kPanelBytes = kHopperKeys / tile::kTileSize * sizeof(tile::Tile);

  __device__ __forceinline__ int warpgroup() const { return warp_ / tile::kBlocks; }

  // The warpgroups take turns at the tensor cores, so that one's softmax meets the other's
  // products.
  __device__ __forceinline__ void await_turn() const {
    ptx::sync_threads(kFirstTurnBarrier + warpgroup(), kConsumers * kWarpgroup);
  }
  __device__ __forceinline__ void pass_turn() const {
    ptx::arrive_threads(kFirstTurnBarrier + 1 - warpgroup(), kConsumers * kWarpgroup);
  }

  // Says whether there is such a task.
  __device__ __forceinline__ bool begin_task(unsigned number) {
    pipeline_.query_buffers.wait(number);
    ptx::fence_async_proxy();
    const Task& task = pipeline_.tasks[number % 2];
    // The shuffles tell the compiler that branches on these do not diverge.
    first_key_ = __shfl_sync(tile::kWholeWarp, task.keys.begin, 0);
    end_key_ = __shfl_sync(tile::kWholeWarp, task.keys.end, 0);
    first_position_ = __shfl_sync(tile::kWholeWarp, task.positions[0], 0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int slot = warp_ * kBlockSize + tile::pair_row(half);
      positions_[half] = task.positions[slot];
      bias_rows_[half] = task.bias_rows[slot][tile::lane_id() % 4];
    }
    return first_key_ < end_key_;
  }

  __device__ __forceinline__ void finish_task(unsigned number, const RunningSoftmax& softmax) {
    // Unpinned, the addresses would be worked out before the loop and crowd its registers.
    std::uint32_t row = warp_ * kBlockSize;
    ptx::pin(row);
    const int first = static_cast<int>(row % kPrefillRows);
    const Task& task = pipeline_.tasks[number % 2];
    store_output<T>(call_, task.destinations[first + tile::lane_id() % kBlockSize], softmax,
                    output_, pipeline_.queries[number % 2], first);
    __syncwarp();
    pipeline_.query_buffers.release(number);
  }

  __device__ __forceinline__ void await_tile(DoubleBuffer& buffers, unsigned step) const {
    buffers.wait(step);
    if (params_.box_rows == 0) ptx::fence_async_proxy();  // the producer did not wait to do so
  }

  // Waits for the keys, and says whether the scores now hold a bias.
  __device__ __forceinline__ bool seed_scores(unsigned step) {
    await_tile(pipeline_.key_buffers, step);
    if (!within_extent(call_.bias, first_position_, first_key_ + kHopperKeys - 1)) return false;
    const auto& band = pipeline_.bands[step % 2];
    if (!params_.spread) {
      const auto profiles = [&](int position, int column) {
        return band.octet(position - first_position_, column);
      };
      seed_bias<T>(scores_, call_.bias, profiles, bias_rows_, positions_, first_key_, bias_unit_);
    } else if (params_.plan.group == 8) {
      seed_spread_rows<T, 1>(scores_, band, bias_rows_, warp_, bias_unit_);
    } else {
      seed_spread_rows<T, 2>(scores_, band, bias_rows_, warp_, bias_unit_);
    }
    return true;
  }

  __device__ __forceinline__ void start_scores(unsigned task, unsigned step, bool seeded) {
    const std::uint64_t queries =
        ptx::wgmma_descriptor(&pipeline_.queries[task % 2].tiles[0][warpgroup()]);
    const std::uint64_t keys = ptx::wgmma_descriptor(&pipeline_.keys[step % 2]);
    tile::pin(scores_);
    ptx::wgmma_fence();
#pragma unroll
    for (int depth = 0; depth < kDimBlocks; ++depth) {
      const int bytes = depth / tile::kBlocks * kPanelBytes + depth % tile::kBlocks * 32;
      ptx::wgmma_m64n128k16<T>(scores_, queries + bytes / 16, keys + bytes / 16,
                               seeded || depth > 0);
    }
    ptx::wgmma_commit();
  }

  template <int kPending>
  __device__ __forceinline__ void await_scores(unsigned step) {
    ptx::wgmma_wait<kPending>();
    tile::pin(scores_);
    pipeline_.key_buffers.release(step);
  }

  __device__ __forceinline__ Rescale weigh_scores() {
    mask(scores_, positions_, first_key_, call_.window);
    const Rescale rescale = softmax_.weigh(scores_, to_log2_);
    tile::pin(scores_);
    return rescale;
  }

  __device__ __forceinline__ void pack_weights() {
#pragma unroll
    for (int block = 0; block < kKeyBlocks; ++block) {
      weights_[block] = tile::pack<T>(scores_[block]);
    }
  }

  __device__ __forceinline__ void start_output(unsigned step, bool accumulate) {
    await_tile(pipeline_.value_buffers, step);
    const std::uint64_t values = ptx::wgmma_descriptor(&pipeline_.values[step % 2], kPanelBytes);
    tile::pin(output_);
    tile::pin(weights_);
    ptx::wgmma_fence();
#pragma unroll
    for (int block = 0; block < kKeyBlocks; ++block) {
      ptx::wgmma_by_rows<T>(output_, weights_[block].pairs,
                            values + block * kBlockSize * tile::kRowPieces,
                            accumulate || block > 0);
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void await_output(unsigned step) {
    // This passes at once. Its loop keeps ptxas from moving the wait ahead of the softmax.
    pipeline_.value_buffers.wait(step);
    ptx::wgmma_wait<0>();
    tile::pin(output_);
    pipeline_.value_buffers.release(step);
  }

  const HopperParams& params_;
  const PagedAttentionCall& call_;
  Pipeline<kDim>& pipeline_;
  float to_log2_;
  float bias_unit_;
  int warp_;

  int first_key_ = 0;  // of the current tile
  int end_key_ = 0;
  int first_position_ = 0;  // of the whole block
  int positions_[2] = {};
  BiasRow bias_rows_[2] = {};
  RunningSoftmax softmax_;
  Block scores_[kKeyBlocks] = {};
  Fragment weights_[kKeyBlocks] = {};
  Block output_[kDimBlocks] = {};
};

}  // namespace attnkit::cuda::attention
