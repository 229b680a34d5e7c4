// Preparing and scanning with a channel decay in one launch, on Hopper. Most blocks prepare until
// no chunk is left, and then scan. A few scan from the start, and find their factors in L2.
//
// Preparers never wait, and the first block to start is one. So the kernel ends however few of its
// blocks the GPU runs at a time.
#define ATTNKIT_RECOMPUTE_ADDRESSES
#include "cuda/chunked/launch.cuh"
#include "cuda/chunked/prepare_task.cuh"
#include "cuda/chunked/scan_ring.cuh"
#include "cuda/chunked/tickets.cuh"
#include "cuda/ptx/ordering.cuh"

namespace attnkit::cuda::chunked {
namespace {

constexpr int kTeams = 4;  // as many as have enough registers to prepare

template <class T>
struct Shared {
  using ScanRing = Ring<T, true, kMaxSlabs, (kTeams - kMaxSlabs) * kWarpgroup>;

  union {
    uint4 team_memory[kTeams][prepare_bytes(1) / sizeof(uint4)];
    ScanRing ring;
  };
  Tickets team_tickets[kTeams];
  Tickets role_tickets;
  Tickets scan_tickets;
  ptx::Barrier met;  // by all threads, from different places in the code
};

/// A team prepares until no task is left.
template <class T>
__device__ __forceinline__ void prepare(const Plan& plan, Tickets& tickets, void* shared) {
  Schedule::Counts& counts = *plan.schedule.counts;
  const int heads = plan.call.rule.value_heads;
  int* finished = nullptr;
  for (int turn = 0;; ++turn) {
    const int ticket =
        tickets.take(counts.tasks_taken, turn, prepare_thread() == 0, sync_preparers);
    // Not the leader, whose ticket all would wait for.
    if (finished != nullptr && prepare_thread() == kWarpLanes) ptx::count_and_release(finished);
    if (ticket >= counts.chunks * heads) return;
    const Schedule::Entry entry = plan.schedule.chunks[ticket / heads];
    const Chunk chunk = chunk_at(plan, entry.index, entry.position);
    finished = plan.schedule.prepared + chunk.number * heads + ticket % heads;
    prepare_task<T, true>(plan, chunk, ticket % heads, shared);
  }
}

/// How far a warp knows a task's chunks to be prepared. Its lanes look at successive ones.
class Progress {
 public:
  __device__ Progress(const Plan& plan, const ScanTask& task) : plan_(plan), task_(task) {}

  __device__ __forceinline__ void operator()(int chunk) {
    if (chunk < known_) return;
    constexpr int kPauseNs = 200;
    while (true) {
      const int own = min(known_ + tile::lane_id(), task_.end - 1);
      const int done =
          ptx::load_and_acquire(plan_.schedule.prepared + task_.read_index(plan_, own));
      const unsigned missing = __ballot_sync(tile::kWholeWarp, done == 0);
      known_ += __clz(static_cast<int>(__brev(missing)));
      if (chunk < known_) break;
      __nanosleep(kPauseNs);
    }
    __syncwarp();
    if (threadIdx.x == 0) ptx::fence_async_proxy_global();
  }

 private:
  const Plan& plan_;
  const ScanTask& task_;
  int known_ = 0;
};

template <class T>
__global__ void __launch_bounds__(kTeams* kWarpgroup, 1)
    pipeline(const __grid_constant__ Plan plan) {
  constexpr int kCarrierRegisters = 176;
  constexpr int kMoverRegisters = 80;
  extern __shared__ __align__(1024) uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<T>*>(memory);
  if (threadIdx.x == 0) shared.met.init(kTeams * kWarpgroup);
  wait_for_earlier_kernels();
  const int arrival = shared.role_tickets.take(plan.schedule.counts->blocks_started, 0,
                                               threadIdx.x == 0, [] { __syncthreads(); });
  const int team = tile::warp_id() / kBlocks;
  if (arrival + plan.scanners < gridDim.x) {
    prepare<T>(plan, shared.team_tickets[team], shared.team_memory[team]);
  }
  ptx::fence_async_proxy();
  __syncthreads();
  shared.ring.init();
  const int carrier = tile::warp_id() - (kTeams - kMaxSlabs) * kBlocks;
  const auto for_each_task = [&](auto part) {
    const auto meet = [&](int turn) {
      shared.met.arrive();
      shared.met.wait(turn);
    };
    for_each_scan(plan, shared.scan_tickets, threadIdx.x == 0, meet, part);
  };
  if (carrier < 0) {
    ptx::shrink_registers<kMoverRegisters>();
    for_each_task([&](const ScanTask& task, int step) {
      shared.ring.feed(plan, task, step, Progress(plan, task));
    });
  } else {
    ptx::grow_registers<kCarrierRegisters>();
    for_each_task(
        [&](const ScanTask& task, int step) { shared.ring.carry(plan, task, step, carrier); });
  }
}

constexpr int kSharedBytes = sizeof(Shared<__half>);

}  // namespace

void load_pipeline() {
  for (const Kernel kernel : {pipeline<__half>, pipeline<__nv_bfloat16>})
    load(kernel, kSharedBytes);
}

void launch_pipeline(const Step& step, const Gpu& gpu, const Plan& plan) {
  const bool half = plan.call.rule.q.dtype == DType::kF16;
  launch(step, gpu, half ? pipeline<__half> : pipeline<__nv_bfloat16>,
         {gpu.multiprocessors, kTeams * kWarpgroup, kSharedBytes}, plan);
}

}  // namespace attnkit::cuda::chunked
