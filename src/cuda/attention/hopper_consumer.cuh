// A warpgroup of Hopper's prefill that attends with 64 rows.
//
// Each step starts the scores of one key tile and the output of the tile before, and computes the
// softmax of the first while the second runs. The steps go on from one task into the next without a
// pause, which matters when a window leaves each task only a few.
#pragma once

#include "cuda/attention/hopper_pipeline.cuh"
#include "cuda/tile/warpgroup.cuh"

namespace attnkit::cuda::attention {

/// kSpreadPasses is that of seed_spread_rows, or 0 for rows in their natural order.
template <class T, int kDim, int kSpreadPasses>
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
    with_scores([&](auto& scores) {
      start_scores(scores, task, 0, seed_scores(scores, 0));
      await_scores<0>(scores, 0);
      weigh(scores);
      pack_weights(scores);
    });

    bool output_begun = false;
    unsigned step = 1;
    for (;; ++step) {
      first_key_ += kHopperKeys;
      const bool new_task = first_key_ >= end_key_;
      if (new_task && !begin_task(++task)) break;
      const RunningSoftmax finished = softmax_;
      if (new_task) softmax_ = {};
      Rescale rescale;
      with_scores([&](auto& scores) {
        start_scores(scores, task, step, seed_scores(scores, step));
        start_output(step - 1, output_begun);
        await_scores<1>(scores, step);
        rescale = weigh(scores);
        await_output(step - 1);
        pack_weights(scores);
      });
      if (new_task) {
        finish_task(task - 1, finished);
      } else if (rescale.needed) {
        scale_rows(output_, rescale.factors);
      }
      output_begun = !new_task;
    }
    start_output(step - 1, output_begun);
    await_output(step - 1);
    finish_task(task - 1, softmax_);
  }

 private:
  static constexpr int kKeyBlocks = kHopperKeys / kBlockSize;
  static constexpr int kShortBlocks = kHopperShortKeys / kBlockSize;
  static constexpr int kDimBlocks = kDim / kBlockSize;
  static constexpr int kPanelBytes = kHopperKeys / tile::kTileSize * sizeof(tile::Tile);

  __device__ __forceinline__ int warpgroup() const { return warp_ / tile::kBlocks; }

  // Says whether there is such a task.
  __device__ __forceinline__ bool begin_task(unsigned number) {
    pipeline_.query_buffers.wait(number);
    ptx::fence_async_proxy();
    const Task& task = pipeline_.tasks[number % 2];
    // The shuffles tell the compiler that branches on these do not diverge.
    first_key_ = __shfl_sync(tile::kWholeWarp, task.keys.begin, 0);
    end_key_ = __shfl_sync(tile::kWholeWarp, task.keys.end, 0);
    first_position_ = __shfl_sync(tile::kWholeWarp, task.positions[0], 0);
    first_biased_key_ = first_biased_key(call_.bias, first_position_);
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
    if (__builtin_expect(__shfl_sync(tile::kWholeWarp, task.is_piece, 0), 0) != 0) {
      store_partial(call_, &task.destinations[first], softmax, output_);
    } else {
      store_output<T>(call_, task.destinations[first + tile::lane_id() % kBlockSize], softmax,
                      output_, pipeline_.queries[number % 2], first);
    }
    pipeline_.query_buffers.release(number);
  }

  __device__ __forceinline__ void await_tile(DoubleBuffer& buffers, unsigned step) const {
    buffers.wait(step);
    if (params_.box_rows == 0) ptx::fence_async_proxy();  // the producer did not wait to do so
  }

  // Calls `body` with as many blocks of scores as the current tile has.
  template <class Body>
  __device__ __forceinline__ void with_scores(const Body& body) {
    is_short_tile(first_key_, end_key_) ? body(reinterpret_cast<Block(&)[kShortBlocks]>(scores_))
                                        : body(scores_);
  }

  // Waits for the keys, and says whether the scores now hold a bias.
  template <int kCount>
  __device__ __forceinline__ bool seed_scores(Block (&scores)[kCount], unsigned step) {
    await_tile(pipeline_.key_buffers, step);
    if (first_key_ + kCount * kBlockSize <= first_biased_key_) return false;
    const auto& band = pipeline_.bands[step % 2];
    if constexpr (kSpreadPasses == 0) {
      const auto profiles = [&](int position, int column) {
        return band.octet(position - first_position_, column);
      };
      seed_bias<T>(scores, call_.bias, profiles, bias_rows_, positions_, first_key_, bias_unit_);
    } else {
      seed_spread_rows<T, kSpreadPasses>(scores, band, bias_rows_, warp_, bias_unit_);
    }
    return true;
  }

  template <int kCount>
  __device__ __forceinline__ void start_scores(Block (&scores)[kCount], unsigned task,
                                               unsigned step, bool seeded) {
    const std::uint64_t queries =
        ptx::wgmma_descriptor(&pipeline_.queries[task % 2].tiles[0][warpgroup()]);
    const std::uint64_t keys = ptx::wgmma_descriptor(&pipeline_.keys[step % 2]);
    tile::pin(scores);
    ptx::wgmma_fence();
#pragma unroll
    for (int depth = 0; depth < kDimBlocks; ++depth) {
      const int bytes = depth / tile::kBlocks * kPanelBytes + depth % tile::kBlocks * 32;
      ptx::wgmma_from_shared<T>(scores, queries + bytes / 16, keys + bytes / 16,
                                seeded || depth > 0);
    }
    ptx::wgmma_commit();
  }

  template <int kPending, int kCount>
  __device__ __forceinline__ void await_scores(Block (&scores)[kCount], unsigned step) {
    ptx::wgmma_wait<kPending>();
    tile::pin(scores);
    pipeline_.key_buffers.release(step);
  }

  template <int kCount>
  __device__ __forceinline__ Rescale weigh(Block (&scores)[kCount]) {
    mask(scores, positions_, first_key_, call_.window);
    const Rescale rescale = softmax_.weigh(scores, to_log2_);
    tile::pin(scores);
    return rescale;
  }

  template <int kCount>
  __device__ __forceinline__ void pack_weights(Block (&scores)[kCount]) {
#pragma unroll
    for (int block = 0; block < kCount; ++block) weights_[block] = tile::pack<T>(scores[block]);
    few_weights_ = kCount < kKeyBlocks;
  }

  __device__ __forceinline__ void start_output(unsigned step, bool accumulate) {
    await_tile(pipeline_.value_buffers, step);
    few_weights_ ? add_values<kShortBlocks>(step, accumulate)
                 : add_values<kKeyBlocks>(step, accumulate);
  }

  template <int kCount>
  __device__ __forceinline__ void add_values(unsigned step, bool accumulate) {
    const std::uint64_t values = ptx::wgmma_descriptor(&pipeline_.values[step % 2], kPanelBytes);
    tile::pin(output_);
    tile::pin(weights_);
    ptx::wgmma_fence();
#pragma unroll
    for (int block = 0; block < kCount; ++block) {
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
  int first_biased_key_ = 0;
  int positions_[2] = {};
  BiasRow bias_rows_[2] = {};
  RunningSoftmax softmax_;
  Block scores_[kKeyBlocks] = {};
  Fragment weights_[kKeyBlocks] = {};
  bool few_weights_ = false;  // they are a short tile's
  Block output_[kDimBlocks] = {};
};

}  // namespace attnkit::cuda::attention
