// The second chunked kernel, on Hopper. One warpgroup per slab of 64 value channels carries the
// state through wgmma. One more feeds a ring of three stages (factors by TMA, values by cp.async)
// and writes the outputs, so the carriers never touch global memory inside the loop.
#include "cuda/chunked/launch.cuh"
#include "cuda/chunked/scan_rows.cuh"
#include "cuda/tile/warpgroup.cuh"

namespace attnkit::cuda::chunked {
namespace {

constexpr int kStages = 3;
constexpr int kWarpgroup = 128;
constexpr int kCarrierRegisters = 208;
constexpr int kMoverRegisters = 88;
static_assert((kMaxSlabs * kCarrierRegisters + kMoverRegisters) * kWarpgroup <= 65536);

template <int kSlabs>
struct Ring {
  struct alignas(1024) Stage {
    ReadFactors read;
    Tile values[kSlabs];
    WriteFactors write;
  };

  Stage stages[kStages];
  ptx::Barrier filled[kStages];
  ptx::Barrier consumed[kStages];
};

template <class T, bool kPerChannel, int kSlabs>
__device__ __forceinline__ void move(const Plan& plan, const ScanTask& task, Ring<kSlabs>& ring) {
  const int thread = static_cast<int>(threadIdx.x % kWarpgroup);
  RowMover<T, kSlabs, kWarpgroup> rows(plan, task, thread);
  const auto fetch_factors = [&](int chunk, int slot) {
    if (thread != 0 || chunk >= task.chunks) return;
    constexpr int kWriteBytes =
        offsetof(WriteFactors, decay) + sizeof(float) * (kPerChannel ? kKeyDim : kChunk);
    ptx::Barrier& filled = ring.filled[slot];
    filled.arrive_expecting(sizeof(ReadFactors) + kWriteBytes);
    auto& stage = ring.stages[slot];
    ptx::copy_bulk(&stage.read, &task.read_factors(plan, chunk), sizeof(ReadFactors), filled);
    ptx::copy_bulk(&stage.write, &task.write_factors(plan, chunk), kWriteBytes, filled);
  };
  const auto fetch_values = [&](int chunk, int slot) {
    if (chunk >= task.chunks) return;
    rows.fetch_values(chunk, ring.stages[slot].values);
    ring.filled[slot].arrive_after_copies();
  };

  cudaGridDependencySynchronize();
  for (int chunk = 0; chunk < kStages; ++chunk) {
    fetch_factors(chunk, chunk);
    fetch_values(chunk, chunk);
  }
  for (int chunk = 0; chunk < task.chunks; ++chunk) {
    const int slot = chunk % kStages;
    rows.fetch_gates(chunk);
    ring.consumed[slot].wait(chunk / kStages);
    fetch_factors(chunk + kStages, slot);
    rows.store_output(chunk, ring.stages[slot].values);
    fetch_values(chunk + kStages, slot);
  }
}

template <class T, bool kPerChannel, int kSlabs>
__device__ __forceinline__ void carry(const Plan& plan, const ScanTask& task, Ring<kSlabs>& ring) {
  // The prepare kernel does not write the pool, so this can overlap it.
  CarriedState<T, kPerChannel, tile::WarpgroupEngine> state(plan.call.rule, task, tile::warp_id());
  const int slab = tile::warp_id() / kBlocks;
  for (int chunk = 0; chunk < task.chunks; ++chunk) {
    const int slot = chunk % kStages;
    auto& stage = ring.stages[slot];
    ring.filled[slot].wait(chunk / kStages);
    state.read(stage.read, stage.write.decay, stage.values[slab]);
    state.write(stage.write.update, stage.write.attention, stage.write.decay, stage.values[slab]);
    ring.consumed[slot].arrive();
  }
  state.store(plan.call.rule, task);
}

template <class T, bool kPerChannel, int kSlabs>
__global__ void __launch_bounds__((kSlabs + 1) * kWarpgroup, 1)
    hopper_scan(const __grid_constant__ Plan plan) {
  extern __shared__ __align__(1024) uint4 shared[];
  auto& ring = *reinterpret_cast<Ring<kSlabs>*>(shared);
  const ScanTask task(plan);
  if (task.chunks == 0) return;
  if (threadIdx.x < kStages) {
    ring.filled[threadIdx.x].init(kWarpgroup + 1);
    ring.consumed[threadIdx.x].init(kSlabs * kWarpgroup);
  }
  __syncthreads();
  if (tile::warp_id() >= kSlabs * kBlocks) {
    if constexpr (kSlabs > 1) ptx::shrink_registers<kMoverRegisters>();
    move<T, kPerChannel>(plan, task, ring);
  } else {
    if constexpr (kSlabs > 1) ptx::grow_registers<kCarrierRegisters>();
    carry<T, kPerChannel>(plan, task, ring);
  }
}

template <int kSlabs>
struct Instance {
  template <class T, bool kPerChannel>
  Kernel operator()(T /*type*/, std::bool_constant<kPerChannel> /*decay*/) const {
    return hopper_scan<T, kPerChannel, kSlabs>;
  }
};

template <int kSlabs>
void launch(const Plan& plan, void* stream) {
  launch_kernel(plan, {ScanTask::grid(plan), (kSlabs + 1) * kWarpgroup, sizeof(Ring<kSlabs>), true},
                stream, Instance<kSlabs>{});
}

}  // namespace

void load_hopper_scan() {
  load_kernels(sizeof(Ring<1>), Instance<1>{});
  load_kernels(sizeof(Ring<kMaxSlabs>), Instance<kMaxSlabs>{});
}

void launch_hopper_scan(const Plan& plan, void* stream) {
  plan.slabs == 1 ? launch<1>(plan, stream) : launch<kMaxSlabs>(plan, stream);
}

}  // namespace attnkit::cuda::chunked
