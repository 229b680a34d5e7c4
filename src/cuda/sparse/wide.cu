// Sparse attention for 64 heads at a time on Hopper. One block on each SM takes work after work
// without draining its ring: a warpgroup scores keys, and two sum them and fetch more.
#define ATTNKIT_RECOMPUTE_ADDRESSES
#include <algorithm>

#include "cuda/launch.hpp"
#include "cuda/sparse/instances.cuh"
#include "cuda/sparse/kernels.hpp"
#include "cuda/sparse/wide_scorer.cuh"
#include "cuda/sparse/wide_summer.cuh"

namespace attnkit::cuda::sparse {
namespace {

constexpr int kThreads = kSummerThreads + kWarpgroup;
constexpr int kScorerRegisters = 184;
constexpr int kSummerRegisters = 160;
static_assert(kScorerRegisters * kWarpgroup + kSummerRegisters * kSummerThreads <= 168 * kThreads);
static_assert(sizeof(Ring) <= 227 * 1024);

template <class T, bool kFp8, bool kScaled = false>
__global__ void __launch_bounds__(kThreads, 1) wide_attention(const __grid_constant__ Plan plan) {
  extern __shared__ __align__(1024) uint4 shared[];
  auto& ring = *reinterpret_cast<Ring*>(shared);
  if (threadIdx.x < kStages) {
    ring.filled[threadIdx.x].init(Loader<T, kFp8, kScaled>::kArrivals);
    ring.scored[threadIdx.x].init(kWarpgroup);
  }
  __syncthreads();
  const int warpgroup = tile::warp_id() / kWarpgroupWarps;
  if (warpgroup < kSummers) {
    ptx::shrink_registers<kSummerRegisters>();
    Summer<T, kFp8, kScaled>(plan, ring, warpgroup).run();
  } else {
    ptx::grow_registers<kScorerRegisters>();
    Scorer<T>(plan, ring).run();
  }
}

// The summers have too few registers to tell the two FP8 formats apart as they go.
constexpr auto kBlockScaledKernel = wide_attention<__nv_bfloat16, true, true>;

}  // namespace

void load_wide() {
  load(kBlockScaledKernel, sizeof(Ring));
  for_each_instance(
      []<class T, bool kFp8>(Instance<T, kFp8>) { load(wide_attention<T, kFp8>, sizeof(Ring)); });
}

void launch_wide(const Step& step, const Gpu& gpu, const Plan& plan) {
  const Grid grid{std::min(plan.work_count, gpu.multiprocessors), kThreads, sizeof(Ring)};
  if (plan.call.cache.dtype == DType::kU8) return launch(step, gpu, kBlockScaledKernel, grid, plan);
  with_instance(plan.call.output.dtype, plan.call.cache.dtype,
                [&]<class T, bool kFp8>(Instance<T, kFp8>) {
                  launch(step, gpu, wide_attention<T, kFp8>, grid, plan);
                });
}

}  // namespace attnkit::cuda::sparse
