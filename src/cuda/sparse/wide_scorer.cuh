// The wide kernel's warpgroup that keeps the queries in registers, and turns keys into weights.
#pragma once

#include "cuda/sparse/softmax.cuh"
#include "cuda/sparse/wide_ring.cuh"
#include "cuda/threads.cuh"
#include "cuda/tile/warpgroup.cuh"

namespace attnkit::cuda::sparse {

template <class T>
class Scorer {
 public:
  __device__ __forceinline__ Scorer(const Plan& plan, Ring& ring) : plan_(plan), ring_(ring) {}

  __device__ __forceinline__ void run() {
    wait_for_earlier_kernels();
    for (;;) {
      ring_.filled[at_.stage].wait(at_.lap);
      const Task task = ring_.tasks[at_.stage];
      if (task.work != blockIdx.x) finish(plan_.work(task.work - gridDim.x));
      load_queries();
      hand_over(at_.stage);
      if (task.work >= plan_.work_count) return;
      ptx::sync_threads(kScorerBarrier, kWarpgroup);
      at_.advance();
      for (RunningSoftmax& softmax : softmax_) softmax = {};
      bool holds_tile = false;
      for (int left = task.keys; left > 0; left -= kListTile) {
        score(left, holds_tile);
        at_.advance();
        holds_tile = left > kListTile && ring_.filled[at_.stage].has_passed(at_.lap);
        holds_tile = __all_sync(tile::kWholeWarp, holds_tile);
        if (!holds_tile) hand_over(at_.previous());
      }
    }
  }

 private:
  using Engine = tile::WarpgroupEngine;
  using Scores = tile::Strip<tile::Block>;

  static constexpr int kHeldSteps = kLatent / tile::kBlockSize - 1;
  static constexpr int kStepPieces = tile::kBlockSize / tile::kPieceSize;

  __device__ __forceinline__ static int warp() {
    return static_cast<int>(threadIdx.x / kWarpLanes % kWarpgroupWarps);
  }
  __device__ __forceinline__ static int member(int half) {
    return warp() * tile::kBlockSize + tile::pair_row(half);
  }
  __device__ __forceinline__ static bool leads_row() { return threadIdx.x % 4 == 0; }

  __device__ __forceinline__ void hand_over(int stage) { ring_.scored[stage].arrive(); }

  __device__ __forceinline__ void load_queries() {
    const tile::Tile* panels = ring_.stages[at_.stage].panels;
#pragma unroll
    for (int block = 0; block < tile::kBlocks; ++block) {
      tile::store(ring_.rotary_queries, warp(), block,
                  tile::load(panels[kLatentPanels], warp(), block));
    }
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) {
      queries_[step] = tile::load(panels[step / tile::kBlocks], warp(), step % tile::kBlocks);
    }
    const int row = warp() * tile::kBlockSize + tile::lane_id() % 16;
    const int half = tile::lane_id() / 16;
    ring_.last_queries[row / 8][half][row % 8] =
        panels[kLatentPanels - 1].piece(row, tile::kRowPieces - kStepPieces + half);
    ptx::fence_async_proxy();
  }

  __device__ __forceinline__ void finish(const Work& work) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = sum_lanes(softmax_[half].sum(), 4);
      const float factor = softmax_[half].finish(plan_, work, member(half), total, leads_row());
      if (leads_row()) ring_.factors[at_.stage][member(half)] = factor;
    }
  }

  // The previous tile goes to the summers only after these products are queued. Their products then
  // keep the tensor cores busy during the softmax.
  __device__ __forceinline__ void score(int keys, bool holds_tile) {
    Stage& stage = ring_.stages[at_.stage];
    ring_.filled[at_.stage].wait(at_.lap);
    ptx::fence_async_proxy();
    const std::uint64_t first_keys = ptx::wgmma_descriptor(&stage);
    const auto keys_at = [&](int step) {
      return first_keys + step / tile::kBlocks * (sizeof(tile::Tile) / sizeof(uint4)) +
             step % tile::kBlocks * kStepPieces;
    };
    Scores scores;
    tile::Block(&blocks)[tile::kBlocks] = scores.blocks;
    ptx::wgmma_fence();
    ptx::wgmma_from_shared<T>(blocks, ptx::unswizzled_descriptor(ring_.last_queries),
                              keys_at(kHeldSteps), false);
#pragma unroll
    for (int step = 0; step < tile::kBlocks; ++step) {
      ptx::wgmma_from_shared<T>(blocks,
                                ptx::wgmma_descriptor(&ring_.rotary_queries) + step * kStepPieces,
                                keys_at(kHeldSteps + 1 + step), true);
    }
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) {
      ptx::wgmma_m64n64k16<T>(blocks[0].pairs, blocks[1].pairs, blocks[2].pairs, blocks[3].pairs,
                              queries_[step].pairs, keys_at(step), true);
    }
    Engine::commit();
    if (holds_tile) hand_over(at_.previous());
    Engine::wait<0>(scores);
    if (keys < kListTile) mask(scores, keys);
    ptx::sync_threads(kScorerBarrier, kWarpgroup);  // every warp has read the rotary values
    follow(scores);
#pragma unroll
    for (int half = 0; half < 2; ++half) weigh(scores, half);
    const tile::Strip<tile::Fragment> weights = tile::pack<T>(scores);
#pragma unroll
    for (int block = 0; block < tile::kBlocks; ++block) {
      tile::store(stage.weights(), warp(), block, weights.blocks[block]);
    }
    ptx::fence_async_proxy();
  }

  __device__ __forceinline__ static void mask(Scores& scores, int keys) {
    const int own = keys - tile::pair_column(0);
#pragma unroll
    for (int block = 0; block < tile::kBlocks; ++block) {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const int column = block * tile::kBlockSize + pair / 2 * 8;
        float2& values = scores.blocks[block].pairs[pair];
        if (column >= own) values.x = -INFINITY;
        if (column + 1 >= own) values.y = -INFINITY;
      }
    }
  }

  __device__ __forceinline__ float advance(const Scores& scores, int half) {
    float largest = -INFINITY;
#pragma unroll
    for (const tile::Block& block : scores.blocks) {
      const float2 left = block.pairs[half];
      const float2 right = block.pairs[half + 2];
      largest = fmaxf(largest, fmaxf(fmaxf(left.x, left.y), fmaxf(right.x, right.y)));
    }
    return softmax_[half].advance(max_lanes(largest, 4), plan_.logit_scale);
  }

  // The summers wait for the softmax, and few tiles move a shift.
  __device__ __forceinline__ void follow(const Scores& scores) {
    const float2 tops = tile::positive_tops(scores.blocks);
    const bool covered = softmax_[0].covers(tops.x, plan_.logit_scale) &&
                         softmax_[1].covers(tops.y, plan_.logit_scale);
    float2 fades = {1, 1};
    if (!__all_sync(tile::kWholeWarp, covered)) fades = {advance(scores, 0), advance(scores, 1)};
    if (!leads_row()) return;
    ring_.factors[at_.stage][member(0)] = fades.x;
    ring_.factors[at_.stage][member(1)] = fades.y;
  }

  __device__ __forceinline__ void weigh(Scores& scores, int half) {
    RunningSoftmax& softmax = softmax_[half];
#pragma unroll
    for (tile::Block& block : scores.blocks) {
#pragma unroll
      for (int pair = half; pair < 4; pair += 2) {
        float2& values = block.pairs[pair];
        values = {softmax.weigh(values.x, plan_.logit_scale),
                  softmax.weigh(values.y, plan_.logit_scale)};
      }
    }
  }

  const Plan& plan_;
  Ring& ring_;
  Cursor at_;
  tile::Fragment queries_[kHeldSteps];
  RunningSoftmax softmax_[2];
};

}  // namespace attnkit::cuda::sparse
