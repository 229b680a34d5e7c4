// What the tensor-core kernels leave over: merging the row tiles that the decode cut, zeroing the
// rows of no sequence, and readying the prefill's schedule.
#include <algorithm>

#include "cuda/attention/choice.hpp"
#include "cuda/attention/cuts.hpp"
#include "cuda/attention/kernels.hpp"
#include "cuda/attention/merge.cuh"
#include "cuda/attention/work.cuh"
#include "cuda/launch.hpp"

namespace attnkit::cuda::attention {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kMaxDim = 128;

// For one warp.
__device__ __forceinline__ void schedule_prefill(const Plan& plan) {
  if (tile::lane_id() == 0) *plan.tickets = 0;
  if (plan.cut_blocks == 0) return;
  const Cuts cuts = choose_cuts(plan, WarpBatch{plan.call.sequences});
  if (tile::lane_id() == 0) *plan.cuts = cuts;
}

__device__ __forceinline__ void schedule_and_zero(const Plan& plan, int block_warps) {
  const PagedAttentionCall& call = plan.call;
  const PagedSequences& sequences = call.sequences;
  if (blockIdx.x + 1 == gridDim.x && tile::warp_id() == 0) schedule_prefill(plan);
  // Padding comes in runs, so neighbouring rows go to different warps.
  const int warps = static_cast<int>(gridDim.x) * block_warps;
  const int lane = tile::lane_id();
  const int pieces = call.dim / tile::kPieceSize;
  for (int first = static_cast<int>(blockIdx.x) * block_warps + tile::warp_id();
       first < sequences.rows; first += warps * kWarpLanes) {
    bool padding = false;
    if (const int row = first + lane * warps; row < sequences.rows) {
      const int owner = sequences.owner_of(row);
      padding = owner < 0 || !sequences.at(owner).live();
    }
    for (unsigned left = __ballot_sync(tile::kWholeWarp, padding); left != 0; left &= left - 1) {
      for (int i = lane; i < call.heads * pieces; i += kWarpLanes) {
        const Query query{
            .token = first + (__ffs(left) - 1) * warps, .head = i / pieces, .real = true};
        const Destination destination = Destination::of(call, query);
        static_cast<uint4*>(destination.output)[i % pieces] = {};
        if (i % pieces == 0) destination.store_log_sum(-INFINITY);
      }
    }
  }
}

// Along y, the first layer of blocks zeroes and the others merge.
__global__ void __launch_bounds__(kThreads) finish(const __grid_constant__ Plan plan) {
  const int block = static_cast<int>(blockIdx.x);
  wait_for_earlier_kernels();
  if (blockIdx.y == 0) {
    schedule_and_zero(plan, kWarps);
    return;
  }
  const int pieces = plan.merges[block].pieces;
  if (pieces == 0) return;
  const RowTile rows = plan.merges[block].tile;
  const int warps = static_cast<int>(gridDim.y - 1) * kWarps;
  for (int row = static_cast<int>(blockIdx.y - 1) * kWarps + tile::warp_id();
       row < plan.real_rows(rows, kDecodeRows); row += warps) {
    MergedRow::of<kMergeBatch>(pieces, plan.call.dim, [&](int piece) {
      return plan.partial(block + piece, piece == 0, row);
    }).store(plan.call, plan.query(rows, row));
  }
}

// Lists the decode's blocks that began a cut row tile, in order, and returns their count.
__device__ __forceinline__ int list_merges(const Plan& plan, int (&blocks)[kTeamThreads]) {
  __shared__ int warp_counts[kMergeTeam];
  const int block = static_cast<int>(threadIdx.x);
  const int own_warp = tile::warp_id();
  const bool began = block < plan.decode_blocks && plan.merges[block].pieces > 0;
  const unsigned lanes = __ballot_sync(tile::kWholeWarp, began);
  if (tile::lane_id() == 0) warp_counts[own_warp] = __popc(lanes);
  __syncthreads();
  int place = __popc(lanes & ((1U << tile::lane_id()) - 1));
  int count = 0;
#pragma unroll
  for (int warp = 0; warp < kMergeTeam; ++warp) {
    if (warp < own_warp) place += warp_counts[warp];
    count += warp_counts[warp];
  }
  if (began) blocks[place] = block;
  __syncthreads();
  return count;
}

// The same for a few row tiles of very many pieces: a block's warps divide those of one row.
__global__ void __launch_bounds__(kTeamThreads, 1)
    finish_in_teams(const __grid_constant__ Plan plan) {
  __shared__ int blocks[kTeamThreads];
  __shared__ __align__(16) float shares[kMergeTeam][partial_floats(kMaxDim)];
  wait_for_earlier_kernels();
  if (blockIdx.y == 0) {
    schedule_and_zero(plan, kMergeTeam);
    return;
  }
  const int dim = plan.call.dim;
  const int warp = tile::warp_id();
  const int merges = list_merges(plan, blocks);
  for (int index = static_cast<int>(blockIdx.x); index < merges;
       index += static_cast<int>(gridDim.x)) {
    const int block = blocks[index];
    const Merge merge = plan.merges[block];
    const int share = ceil_div(merge.pieces, kMergeTeam);
    const int first = warp * share;
    for (int row = static_cast<int>(blockIdx.y - 1); row < plan.real_rows(merge.tile, kDecodeRows);
         row += static_cast<int>(gridDim.y - 1)) {
      if (first < merge.pieces) {
        MergedRow::of<kMergeBatch>(min(share, merge.pieces - first), dim, [&](int piece) {
          return plan.partial(block + first + piece, first + piece == 0, row);
        }).store_partial(shares[warp], dim);
      }
      __syncthreads();
      if (warp == 0) {
        MergedRow::of<kMergeTeam / 2>(ceil_div(merge.pieces, share), dim, [&](int part) {
          return shares[part];
        }).store(plan.call, plan.query(merge.tile, row));
      }
      __syncthreads();
    }
  }
}

}  // namespace

void load_finish() {
  load(finish);
  load(finish_in_teams);
}

void launch_finish(const Step& step, const Gpu& gpu, const Plan& plan) {
  if (const Teams teams = choose_teams(gpu, plan); teams.tiles > 0) {
    launch(step, gpu, finish_in_teams,
           {.blocks = teams.tiles, .threads = kTeamThreads, .blocks_y = 1 + teams.rows}, plan);
    return;
  }
  const int tokens = std::clamp(plan.call.sequences.max_length, 1, kDecodeRows);
  const int rows = plan.decode_length == 0 ? 0 : std::min(tokens * plan.group, kDecodeRows);
  const Grid grid{
      .blocks = plan.decode_blocks, .threads = kThreads, .blocks_y = 1 + ceil_div(rows, kWarps)};
  launch(step, gpu, finish, grid, plan);
}

}  // namespace attnkit::cuda::attention
