// What the tensor-core kernels leave over: merging the row tiles that the decode cut, zeroing the
// rows of no sequence, and resetting the prefill's counter.
#include <algorithm>

#include "cuda/attention/kernels.hpp"
#include "cuda/attention/merge.cuh"
#include "cuda/launch.hpp"

namespace attnkit::cuda::attention {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kMergeBatch = 12;

__device__ __forceinline__ void zero_padding(const PagedAttentionCall& call) {
  const PagedSequences& sequences = call.sequences;
  // Padding comes in runs, so neighbouring rows go to different warps.
  const int warps = static_cast<int>(gridDim.x) * kWarps;
  const int lane = tile::lane_id();
  const int pieces = call.dim / tile::kPieceSize;
  for (int first = static_cast<int>(blockIdx.x) * kWarps + tile::warp_id(); first < sequences.rows;
       first += warps * kWarpLanes) {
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
    if (block == 0 && threadIdx.x == 0) *plan.tickets = 0;
    zero_padding(plan.call);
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

}  // namespace

void load_finish() { load(finish); }

void launch_finish(const Step& step, const Gpu& gpu, const Plan& plan) {
  const int tokens = std::clamp(plan.call.sequences.max_length, 1, kDecodeRows);
  const int rows = plan.decode_length == 0 ? 0 : std::min(tokens * plan.group, kDecodeRows);
  const Grid grid{
      .blocks = plan.decode_blocks, .threads = kThreads, .blocks_y = 1 + ceil_div(rows, kWarps)};
  launch(step, gpu, finish, grid, plan);
}

}  // namespace attnkit::cuda::attention
