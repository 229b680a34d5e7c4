// The second chunked kernel, on Hopper. A block takes one slab of 64 value channels, whose state
// one warpgroup carries through wgmma. Two more feed a ring of three stages (factors by TMA, values
// by cp.async) and write the outputs, so the carriers never touch global memory inside the loop.
#include "cuda/chunked/launch.cuh"
#include "cuda/chunked/scan_rows.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/threads.cuh"
#include "cuda/tile/warpgroup.cuh"

namespace attnkit::cuda::chunked {
namespace {

constexpr int kStages = 3;
constexpr int kCarriers = 128;
constexpr int kMovers = 256;
constexpr int kCarrierRegisters = 232;
constexpr int kMoverRegisters = 96;

/// The sums of squares that the other block of a pair has over its channels of the head.
struct Mailbox {
  float squares[kChunk];
  ptx::Barrier delivered;
};

struct Ring {
  struct alignas(1024) Stage {
    ReadFactors read;
    Tile values[1];
    WriteFactors write;
  };

  Stage stages[kStages];
  ptx::Barrier filled[kStages];
  ptx::Barrier consumed[kStages];
  Mailbox mailboxes[kStages];
};

/// WholeHead for a head that may span a pair of blocks. Each waits for the other once a chunk, so
/// neither can overwrite a mailbox that is in use, or exit while mail is on its way.
class SharedHead {
 public:
  __device__ SharedHead(const Plan& plan, Mailbox& mailbox, int phase)
      : paired_(plan.call.rule.value_dim > kSlab), mailbox_(mailbox), phase_(phase) {}

  __device__ void share(int row, float squares) const {
    if (!paired_) return;
    if (row == 0) mailbox_.delivered.arrive_expecting(sizeof(mailbox_.squares));
    ptx::send(&mailbox_.squares[row], squares, mailbox_.delivered, (blockIdx.x + 1) % 2);
  }

  __device__ float others(int row) const {
    if (!paired_) return 0;
    mailbox_.delivered.wait(phase_);
    return mailbox_.squares[row];
  }

 private:
  bool paired_;
  Mailbox& mailbox_;
  int phase_;
};

template <class T, bool kPerChannel>
__device__ __forceinline__ void move(const Plan& plan, const ScanTask& task, Ring& ring) {
  RowMover<T, 1, kMovers> rows(plan, task);
  const auto fetch_factors = [&](int chunk, int slot) {
    if (threadIdx.x != 0 || chunk >= task.chunks) return;
    constexpr int kWriteBytes =
        offsetof(WriteFactors, decay) + sizeof(float) * (kPerChannel ? kKeyDim : kChunk);
    ptx::Barrier& filled = ring.filled[slot];
    filled.arrive_expecting(sizeof(ReadFactors) + kWriteBytes);
    Ring::Stage& stage = ring.stages[slot];
    ptx::copy_bulk(&stage.read, &task.read_factors(plan, chunk), sizeof(ReadFactors), filled);
    ptx::copy_bulk(&stage.write, &task.write_factors(plan, chunk), kWriteBytes, filled);
  };
  const auto fetch_values = [&](int chunk, int slot) {
    if (chunk >= task.chunks) return;
    rows.fetch_values(chunk, ring.stages[slot].values);
    ring.filled[slot].arrive_after_copies();
  };

  wait_for_earlier_kernels();
  for (int chunk = 0; chunk < kStages; ++chunk) {
    fetch_factors(chunk, chunk);
    fetch_values(chunk, chunk);
  }
  rows.fetch_gates(0);
  for (int chunk = 0; chunk < task.chunks; ++chunk) {
    const int slot = chunk % kStages;
    const int phase = chunk / kStages;
    ring.consumed[slot].wait(phase);
    fetch_factors(chunk + kStages, slot);
    rows.store_output(chunk, ring.stages[slot].values,
                      SharedHead(plan, ring.mailboxes[slot], phase));
    rows.fetch_gates(chunk + 1);
    fetch_values(chunk + kStages, slot);
  }
}

template <class T, bool kPerChannel>
__device__ __forceinline__ void carry(const Plan& plan, const ScanTask& task, Ring& ring,
                                      int warp) {
  // The prepare kernel does not write the pool, so this can overlap it.
  CarriedState<T, kPerChannel, tile::WarpgroupEngine> state(plan.call.rule, task, warp);
  state.carry(plan.call.rule, task, [&](int chunk) {
    const int slot = chunk % kStages;
    Ring::Stage& stage = ring.stages[slot];
    ring.filled[slot].wait(chunk / kStages);
    state.read(stage.read, stage.write.decay, stage.values[0]);
    state.write(stage.write.update, stage.write.attention, stage.values[0]);
    ring.consumed[slot].arrive();
  });
}

template <class T, bool kPerChannel>
__global__ void __launch_bounds__(kMovers + kCarriers, 1)
    hopper_scan(const __grid_constant__ Plan plan) {
  extern __shared__ __align__(1024) uint4 shared[];
  auto& ring = *reinterpret_cast<Ring*>(shared);
  const ScanTask task(plan, 1);
  if (task.chunks == 0) {
    // The next kernel waits only for this one, which must therefore outlast the prepare kernel.
    if (blockIdx.x == 0) cudaGridDependencySynchronize();
    return;
  }
  if (threadIdx.x < kStages) {
    ring.filled[threadIdx.x].init(kMovers + 1);
    ring.consumed[threadIdx.x].init(kCarriers);
    ring.mailboxes[threadIdx.x].delivered.init(1);
  }
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
  const int carrier = tile::warp_id() - kMovers / kWarpLanes;
  if (carrier < 0) {
    ptx::shrink_registers<kMoverRegisters>();
    move<T, kPerChannel>(plan, task, ring);
  } else {
    ptx::grow_registers<kCarrierRegisters>();
    carry<T, kPerChannel>(plan, task, ring, carrier);
  }
}

struct Instance {
  template <class T, bool kPerChannel>
  Kernel operator()(T /*type*/, std::bool_constant<kPerChannel> /*decay*/) const {
    return hopper_scan<T, kPerChannel>;
  }
};

}  // namespace

void load_hopper_scan() { load_instances(sizeof(Ring), Instance{}); }

void launch_hopper_scan(const Step& step, const Gpu& gpu, const Plan& plan) {
  const int cluster = plan.mixer ? ScanTask::parts_of_head(plan, 1) : 1;
  const Grid grid{ScanTask::blocks(plan, 1), kMovers + kCarriers, sizeof(Ring), cluster};
  launch_instance(step, gpu, plan, grid, Instance{});
}

}  // namespace attnkit::cuda::chunked
