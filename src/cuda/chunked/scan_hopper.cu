// The scans that run after the prepare kernel, on Hopper. One has a block for each slab, which
// makes a chunk as quick as it can be. The other sums pieces up, and has a block for both slabs.
#include "cuda/chunked/launch.cuh"
#include "cuda/chunked/scan_ring.cuh"
#include "cuda/threads.cuh"

namespace attnkit::cuda::chunked {
namespace {

// Movers, a carrier, and one thread that fetches the factors. As a mover it would hold up the norm
// of both blocks of a pair.
constexpr int kScanThreads = 4 * kWarpgroup;
constexpr int kSummaryThreads = 3 * kWarpgroup;

template <class T, bool kPerChannel>
using ScanRing = Ring<T, kPerChannel, 1, 2 * kWarpgroup>;

template <class T, bool kPerChannel>
using SummaryRing = Ring<T, kPerChannel, kMaxSlabs, kWarpgroup, false>;

/// The next kernel waits only for this one, which must therefore outlast the one before.
__device__ __forceinline__ void leave() {
  if (blockIdx.x == 0) cudaGridDependencySynchronize();
}

template <class T, bool kPerChannel, bool kLanes>
__global__ void __launch_bounds__(kScanThreads, 1) hopper_scan(const __grid_constant__ Plan plan) {
  constexpr int kCarrierRegisters = 232;
  constexpr int kMoverRegisters = 112;
  constexpr int kFetcherRegisters = 56;
  extern __shared__ __align__(1024) uint4 shared[];
  auto& ring = *reinterpret_cast<ScanRing<T, kPerChannel>*>(shared);
  __builtin_assume(kLanes == (plan.lanes != 0));
  const ScanTask first = ScanTask::piece(plan, 1);
  if (first.empty()) return leave();
  ring.init();
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
  const int carrier = tile::warp_id() - 2 * kBlocks;
  if (carrier < 0) {
    ptx::shrink_registers<kMoverRegisters>();
    wait_for_earlier_kernels();
    for_each_piece<kLanes>(plan, 1, first, [&](const ScanTask& task, int step) {
      ring.template feed<false>(plan, task, step, [](int /*chunk*/) {});
    });
  } else if (carrier >= kBlocks) {
    ptx::shrink_registers<kFetcherRegisters>();
    wait_for_earlier_kernels();
    if (carrier != kBlocks || tile::lane_id() != 0) return;
    for_each_piece<kLanes>(plan, 1, first, [&](const ScanTask& task, int step) {
      ring.feed_factors(plan, task, step);
    });
  } else {
    ptx::grow_registers<kCarrierRegisters>();
    for_each_piece<kLanes>(plan, 1, first, [&](const ScanTask& task, int step) {
      // The kernel before writes no state but the cuts', so this can overlap it.
      if (task.source.of_cuts) wait_for_earlier_kernels();
      ring.carry(plan, task, step, carrier);
    });
  }
}

template <class T, bool kPerChannel>
__global__ void __launch_bounds__(kSummaryThreads, 1)
    hopper_summary(const __grid_constant__ Plan plan) {
  extern __shared__ __align__(1024) uint4 shared[];
  auto& ring = *reinterpret_cast<SummaryRing<T, kPerChannel>*>(shared);
  const ScanTask task = ScanTask::summary(plan);
  if (task.empty()) return leave();
  ring.init();
  __syncthreads();
  const int carrier = tile::warp_id() - kBlocks;
  if (carrier < 0) {
    wait_for_earlier_kernels();
    ring.feed(plan, task, 0, [](int /*chunk*/) {});
  } else {
    ring.carry(plan, task, 0, carrier);
  }
}

constexpr int kScanBytes = sizeof(ScanRing<__half, false>);

template <bool kLanes>
struct Scan {
  template <class T, bool kPerChannel>
  Kernel operator()(T /*type*/, std::bool_constant<kPerChannel> /*decay*/) const {
    return hopper_scan<T, kPerChannel, kLanes>;
  }
};

struct Summary {
  static constexpr int kSharedBytes = sizeof(SummaryRing<__half, false>);

  template <class T, bool kPerChannel>
  Kernel operator()(T /*type*/, std::bool_constant<kPerChannel> /*decay*/) const {
    return hopper_summary<T, kPerChannel>;
  }
};

}  // namespace

void load_hopper_scan() {
  load_instances(kScanBytes, Scan<false>{});
  load_instances(kScanBytes, Scan<true>{});
  load_instances(Summary::kSharedBytes, Summary{});
}

void launch_hopper_scan(const Step& step, const Gpu& gpu, const Plan& plan) {
  if (plan.summarises) {
    const Grid grid{ScanTask::summary_blocks(plan), kSummaryThreads, Summary::kSharedBytes};
    return launch_instance(step, gpu, plan, grid, Summary{});
  }
  const int cluster = plan.mixer ? ScanTask::parts_of_head(plan, 1) : 1;
  const Grid grid{ScanTask::piece_blocks(plan, 1), kScanThreads, kScanBytes, cluster};
  plan.lanes == 0 ? launch_instance(step, gpu, plan, grid, Scan<false>{})
                  : launch_instance(step, gpu, plan, grid, Scan<true>{});
}

}  // namespace attnkit::cuda::chunked
