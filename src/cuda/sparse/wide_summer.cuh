// The wide kernel's two warpgroups that each keep the weighted sums of half the latent values.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "cuda/sparse/wide_loader.cuh"

namespace attnkit::cuda::sparse {

template <class T, bool kFp8, bool kScaled>
class Summer {
 public:
  __device__ __forceinline__ Summer(const Plan& plan, Ring& ring, int warpgroup)
      : plan_(plan), ring_(ring), loader_(plan, ring), first_panel_(warpgroup * kOwnPanels) {}

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) {
      loader_.fill(stage);
      if (stage > 0) loader_.widen(stage - 1);
      if (stage == 1) loader_.publish(0);
    }
    for (;;) {
      ring_.scored[at_.stage].wait(at_.lap);
      const Task task = ring_.tasks[at_.stage];
      loader_.publish(at_.next());
      if (task.work != blockIdx.x) store(plan_.work(task.work - gridDim.x));
      if (task.work >= plan_.work_count) return;
      refill();
#pragma unroll
      for (tile::Block& block : sums_) block = {};
      for (int left = task.keys; left > 0; left -= kListTile) {
        ring_.scored[at_.stage].wait(at_.lap);
        start_products();
        loader_.publish(at_.next());  // only now, or the scorer's products would hold these up
        ptx::wgmma_wait<0>();
        pin_sums();
        refill();
      }
    }
  }

 private:
  static constexpr int kOwnPanels = kLatentPanels / kSummers;
  static constexpr int kOwnBlocks = kOwnPanels * tile::kBlocks;

  __device__ __forceinline__ static int warp() {
    return static_cast<int>(threadIdx.x / kWarpLanes % kWarpgroupWarps);
  }

  __device__ __forceinline__ void refill() {
    ptx::sync_threads(kSummerBarrier, kSummerThreads);
    loader_.fill(at_.stage);
    loader_.widen(at_.previous());
    at_.advance();
  }

  __device__ __forceinline__ void pin_sums() {
#pragma unroll
    for (tile::Block& block : sums_) {
#pragma unroll
      for (float2& pair : block.pairs) {
        ptx::pin(pair.x);
        ptx::pin(pair.y);
      }
    }
  }

  __device__ __forceinline__ tile::Block factors() const {
    return tile::row_factors(ring_.factors[at_.stage] + warp() * tile::kBlockSize);
  }

  __device__ __forceinline__ void start_products() {
    const tile::Block fades = factors();
    if (__any_sync(tile::kWholeWarp, fades.pairs[0].x != 1 || fades.pairs[1].x != 1)) {
#pragma unroll
      for (tile::Block& block : sums_) block = block * fades;
    }
    Stage& stage = ring_.stages[at_.stage];
    const std::uint64_t weights = ptx::wgmma_descriptor(&stage.weights());
    const std::uint64_t values =
        ptx::wgmma_descriptor(&stage.panels[first_panel_], sizeof(tile::Tile));
    pin_sums();
    ptx::wgmma_fence();
#pragma unroll
    for (int depth = 0; depth < tile::kBlocks; ++depth) {
      ptx::wgmma_m64n256k16<T>(sums_, weights + depth * (tile::kBlockSize / tile::kPieceSize),
                               values + depth * (tile::kBlockSize * tile::kRowPieces));
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void store(const Work& work) {
    const tile::Block inverse_sums = factors();
#pragma unroll
    for (tile::Block& block : sums_) block = block * inverse_sums;
    pin_sums();
    plan_.is_whole(work) ? store_result(work) : store_partial(work);
  }

  // The scorer has taken the next queries, so their stage is free to put whole rows together in.
  __device__ __forceinline__ void store_result(const Work& work) {
    tile::Tile* panels = ring_.stages[at_.stage].panels + first_panel_;
#pragma unroll
    for (int block = 0; block < kOwnBlocks; ++block) {
      tile::store(panels[block / tile::kBlocks], warp(), block % tile::kBlocks,
                  tile::pack<T>(sums_[block]));
    }
    __syncwarp();
    const unsigned lane = threadIdx.x % tile::kRowPieces;
#pragma unroll
    for (int i = 0; i < tile::kBlockSize; i += kWarpLanes / tile::kRowPieces) {
      const int member = warp() * tile::kBlockSize + i + tile::lane_id() / tile::kRowPieces;
      const int head = work.first_head + member;
      if (head >= plan_.call.heads) continue;
      auto* to = reinterpret_cast<uint4*>(row_of<T>(plan_.call.output, work.row, head));
#pragma unroll
      for (int panel = 0; panel < kOwnPanels; ++panel) {
        to[(first_panel_ + panel) * tile::kRowPieces + lane] =
            latent_piece<kFp8>(panels, member, panel, lane);
      }
    }
  }

  __device__ __forceinline__ void store_partial(const Work& work) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = work.first_head + warp() * tile::kBlockSize + tile::pair_row(half);
      if (head >= plan_.call.heads) continue;
      float* to = row_of<float>(plan_.partials, plan_.partial_row(work), head) +
                  first_panel_ * tile::kTileSize + tile::pair_column(0);
#pragma unroll
      for (int piece = 0; piece < 2 * kOwnBlocks; ++piece) {
        *reinterpret_cast<float2*>(to + natural_piece<kFp8>(piece) * tile::kPieceSize) =
            sums_[piece / 2].pairs[half + piece % 2 * 2];
      }
    }
  }

  const Plan& plan_;
  Ring& ring_;
  Loader<T, kFp8, kScaled> loader_;
  int first_panel_;
  Cursor at_;
  tile::Block sums_[kOwnBlocks];
};

}  // namespace attnkit::cuda::sparse
