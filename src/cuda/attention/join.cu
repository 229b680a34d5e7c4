// Joins the pieces of the row tiles that Hopper's prefill cut. A warp takes a row.
#include "cuda/attention/cuts.hpp"
#include "cuda/attention/kernels.hpp"
#include "cuda/attention/merge.cuh"
#include "cuda/launch.hpp"

namespace attnkit::cuda::attention {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kBlocksPerSm = 8;

__global__ void __launch_bounds__(kThreads, kBlocksPerSm) join(const __grid_constant__ Plan plan) {
  constexpr int kBatch = 8;
  wait_for_earlier_kernels();
  const Cuts cuts = *plan.cuts;
  const int warps = static_cast<int>(gridDim.x) * kWarps;
  for (int at = tile::warp_id() * static_cast<int>(gridDim.x) + static_cast<int>(blockIdx.x);
       at < cuts.count * kPrefillRows; at += warps) {
    const int cut = at / kPrefillRows;
    const int row = at % kPrefillRows;
    const Merge merge = plan.merges[cut];
    const Query query = plan.query(merge.tile, row);
    if (!query.real) continue;
    MergedRow::of<kBatch>(merge.pieces, plan.call.dim, [&](int piece) {
      return plan.partial(cut * cuts.pieces + piece, false, row);
    }).store(plan.call, query);
  }
}

}  // namespace

void load_join() { load(join); }

void launch_join(const Step& step, const Gpu& gpu, const Plan& plan) {
  launch(step, gpu, join, {.blocks = kBlocksPerSm * gpu.multiprocessors, .threads = kThreads},
         plan);
}

}  // namespace attnkit::cuda::attention
