// Prefill for sm_80 and later: a block for each row tile, a warp for each 16 of its rows. Every
// warp reads every key and value from shared memory, which bounds its speed.
#include "cuda/attention/instances.cuh"
#include "cuda/attention/kernels.hpp"
#include "cuda/attention/portable.cuh"
#include "cuda/attention/work.cuh"
#include "cuda/launch.hpp"

namespace attnkit::cuda::attention {
namespace {

constexpr int kWarps = kPrefillRows / kBlockSize;
constexpr int kThreads = kWarps * kWarpLanes;

template <class T, int kDim>
using Stages = Ring<WideningTile<T, kDim>, kPrefillRows>;

template <class T, int kDim>
__global__ void __launch_bounds__(kThreads, 1) portable_prefill(const __grid_constant__ Plan plan) {
  extern __shared__ __align__(1024) uint4 shared[];
  wait_for_earlier_kernels();
  const auto place = WorkCursor<int>().find(
      plan.call.sequences, static_cast<int>(blockIdx.x),
      [&](const PagedSequence& sequence) { return plan.prefill_work(sequence); });
  if (place.index < 0) return;
  const RowTile rows = plan.prefill_tile(place.index, place.offset);
  const int first_row = tile::warp_id() * kBlockSize;

  WarpAttention<T, WideningTile<T, kDim>> warp(plan, rows, first_row);
  stream_keys(plan, rows, plan.prefill_keys(rows).tiles(kPortableKeys),
              *reinterpret_cast<Stages<T, kDim>*>(shared), [&](const auto& stage, int first_key) {
                warp.template attend<tile::kBlocks>(stage, first_key, 0);
              });
  const Query query = plan.query(rows, first_row + tile::lane_id() % kBlockSize);
  store_output<T>(plan.call, Destination::of(plan.call, query), warp.softmax, warp.output,
                  *reinterpret_cast<Matrix<kPrefillRows, kDim>*>(shared), first_row);
}

}  // namespace

void load_portable_prefill() {
  for_each_instance([]<class T, int kDim>(Instance<T, kDim>) {
    load(portable_prefill<T, kDim>, sizeof(Stages<T, kDim>));
  });
}

void launch_portable_prefill(const Step& step, const Gpu& gpu, const Plan& plan) {
  with_instance(plan.call.q.dtype, plan.call.dim, [&]<class T, int kDim>(Instance<T, kDim>) {
    const Grid grid{max_prefill_work(plan), kThreads, sizeof(Stages<T, kDim>)};
    launch(step, gpu, portable_prefill<T, kDim>, grid, plan);
  });
}

}  // namespace attnkit::cuda::attention
