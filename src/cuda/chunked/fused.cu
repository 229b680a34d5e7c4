// The whole delta rule with a head decay in one block per (sequence, head), on Hopper. Only q, k, v
// and the output touch memory. Four warpgroups work on successive chunks:
//
//   inverters  make T
//   movers     load the rows and the gates, make B, and store the output
//   carriers   two, each with a slab of the state
#define ATTNKIT_RECOMPUTE_ADDRESSES
#include "cuda/attention/tensor_map.hpp"
#include "cuda/chunked/fused_rows.cuh"
#include "cuda/chunked/scan_state.cuh"
#include "cuda/chunked/tickets.cuh"
#include "cuda/launch.hpp"

namespace attnkit::cuda::chunked {
namespace {

constexpr int kTeam = kPrepareThreads;
constexpr int kThreads = 4 * kTeam;
constexpr int kHelperRegisters = 64;
constexpr int kCarrierRegisters = 192;
constexpr int kStages = 3;

struct FusedParams {
  CUtensorMap q, k, v, output;
  Plan plan;
};

/// A ring, indexed by the chunks that the block has been through.
template <class Item, int kCount = kStages>
struct Slots {
  Item items[kCount];

  __device__ Item& operator[](unsigned step) { return items[step % kCount]; }
  __device__ void wait(unsigned step) { (*this)[step].wait(static_cast<int>(step / kCount)); }
};

struct Stage {
  ReadFactors rows;
  HeadTiles values;  // and then the output
  Inverse inverse;
};

struct Shared {
  Slots<Stage> stages;
  Slots<Tile, 2> attention;  // the movers make one only when the second before is consumed
  Tile system;
  Slots<TokenScales> scales;
  Slots<ptx::Barrier> loaded;
  Slots<ptx::Barrier> ready;  // T and B
  Slots<ptx::Barrier> consumed;
  ScanTickets tickets;
};
static_assert(sizeof(Shared) <= 227 * 1024 && kMaxSlabs == kKeyTiles);

__device__ __forceinline__ void invert(const ScanTask& task, int first_step, int warp,
                                       Shared& shared) {
#pragma unroll 1
  for (int step = first_step; step < first_step + task.end; ++step) {
    Stage& stage = shared.stages[step];
    shared.loaded.wait(step);
    make_inverse(stage.rows.keys, shared.scales[step], shared.system, stage.inverse, warp);
    shared.ready[step].arrive();
  }
}

// Warp 0 also reads the gates and warp 1 drives TMA, since they have the least of B to make.
class Mover {
 public:
  static constexpr int kArrivals = kWarpLanes + 1;

  __device__ __forceinline__ Mover(const FusedParams& params, const ScanTask& task, int warp,
                                   Shared& shared)
      : plan_(params.plan),
        task_(task),
        shared_(shared),
        warp_(warp),
        gates_(rule(), task.head),
        q_(rule().q, params.q, task.head / plan_.group, rule().key_dim),
        k_(rule().k, params.k, task.head / plan_.group, rule().key_dim),
        v_(rule().v, params.v, task.head, rule().value_dim),
        output_(rule().output, params.output, task.head, rule().value_dim) {}

  /// Each round drains a stage and refills it, and then makes B in the one that was filled before.
  __device__ __forceinline__ void run(int first_step) {
    if (warp_ == 0) gates_.fetch(chunk_at(0));
#pragma unroll 1
    for (int next = 0; next < task_.end + kStages; ++next) {
      const int step = first_step + next;
      if (next >= kStages) {
        shared_.consumed.wait(step - kStages);
        drain(chunk_at(next - kStages), shared_.stages[step]);
      }
      if (next < task_.end) fill(next, step);
      // The first loads must not wait for each other.
      const int last = min(next < kStages - 1 ? 0 : next, task_.end);
#pragma unroll 1
      for (int chunk = next < kStages ? 0 : next - 1; chunk < last; ++chunk) {
        attend(first_step + chunk);
      }
    }
    if (drives()) ptx::wait_for_box_reads();
  }

 private:
  __device__ const DeltaRuleCall& rule() const { return plan_.call.rule; }
  __device__ bool drives() const { return warp_ == 1 && tile::lane_id() == 0; }

  __device__ __forceinline__ Chunk chunk_at(int position) const {
    return {.begin = task_.sequence.begin + position * kChunk,
            .length = min(kChunk, task_.sequence.length - position * kChunk)};
  }

  __device__ __forceinline__ void drain(const Chunk& chunk, Stage& stage) const {
    if (chunk.length < kChunk) {
      output_.store_part(chunk, stage.values);
    } else if (drives()) {
      ptx::fence_async_proxy();
      output_.store_whole(chunk.begin, stage.values);
    }
  }

  __device__ __forceinline__ void fill(int position, int step) {
    const Chunk chunk = chunk_at(position);
    Stage& stage = shared_.stages[step];
    ptx::Barrier& loaded = shared_.loaded[step];
    if (chunk.length < kChunk) {
      if (drives()) ptx::wait_for_box_reads();
      sync_preparers();
      k_.load_part(chunk, stage.rows.keys);
      q_.load_part(chunk, stage.rows.queries);
      v_.load_part(chunk, stage.values);
      ptx::wait_for_copies();
      ptx::fence_async_proxy();
      sync_preparers();
      if (drives()) loaded.arrive();
    } else if (drives()) {
      loaded.arrive_expecting(sizeof(stage.rows) + sizeof(stage.values));
      k_.load_whole(chunk.begin, stage.rows.keys, loaded);
      q_.load_whole(chunk.begin, stage.rows.queries, loaded);
      ptx::wait_for_box_reads();
      v_.load_whole(chunk.begin, stage.values, loaded);
    }
    __syncwarp();
    if (warp_ != 0) return;
    store_gates(gates_, chunk, shared_.scales[step]);
    loaded.arrive();
    if (position + 1 < task_.end) gates_.fetch(chunk_at(position + 1));
  }

  __device__ __forceinline__ void attend(int step) {
    shared_.loaded.wait(step);
    make_attention(shared_.stages[step].rows, plan_.query_scale, shared_.scales[step],
                   shared_.attention[step], warp_);
    shared_.ready[step].arrive();
  }

  const Plan& plan_;
  const ScanTask& task_;
  Shared& shared_;
  int warp_;
  HeadGateReader gates_;
  MappedRows q_, k_, v_, output_;
};

__device__ __forceinline__ void carry(const Plan& plan, const ScanTask& task, int first_step,
                                      int warp, Shared& shared) {
  CarriedState<Fused, false, tile::WarpgroupEngine> state(plan, task, warp);
  state.carry(plan, task, [&](int chunk) {
    const int step = first_step + chunk;
    Stage& stage = shared.stages[step];
    const TokenScales& scales = shared.scales[step];
    shared.ready.wait(step);
    ptx::fence_async_proxy();
    state.solve_and_advance(stage.rows, stage.inverse, shared.attention[step],
                            {&scales.chunk_decay, scales.key_from_start, scales.query_from_start},
                            scales.to_end, stage.values[warp / kBlocks]);
    shared.consumed[step].arrive();
  });
}

__global__ void __launch_bounds__(kThreads, 1) fused(const __grid_constant__ FusedParams params) {
  extern __shared__ __align__(1024) uint4 memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  const Plan& plan = params.plan;
  if (threadIdx.x < kStages) {
    shared.loaded[threadIdx.x].init(Mover::kArrivals);
    shared.ready[threadIdx.x].init(2 * kTeam);
    shared.consumed[threadIdx.x].init(2 * kTeam);
  }
  if (threadIdx.x == 0) shared.tickets.init();
  __syncthreads();
  wait_for_earlier_kernels();
  const auto for_each_task = [&](auto part) { for_each_scan(plan, shared.tickets, part); };
  const int warp = tile::warp_id();
  if (warp >= 2 * kBlocks) {
    ptx::grow_registers<kCarrierRegisters>();
    for_each_task([&](const ScanTask& task, int step) {
      carry(plan, task, step, warp - 2 * kBlocks, shared);
    });
  } else if (warp >= kBlocks) {
    ptx::shrink_registers<kHelperRegisters>();
    for_each_task([&](const ScanTask& task, int step) {
      Mover(params, task, warp - kBlocks, shared).run(step);
    });
  } else {
    ptx::shrink_registers<kHelperRegisters>();
    for_each_task([&](const ScanTask& task, int step) { invert(task, step, warp, shared); });
  }
}

}  // namespace

void load_fused() { load(fused, sizeof(Shared)); }

void launch_fused(const Step& step, const Gpu& gpu, const Plan& plan) {
  const DeltaRuleCall& rule = plan.call.rule;
  const auto describe = [&](const Rows& rows, int heads, int dim) {
    if (step.planning) return CUtensorMap{};
    return attention::describe_rows(rows.data, dim, {rule.sequences.rows, rows.token_stride},
                                    {rows.heads_per_group, rows.head_stride},
                                    {heads / rows.heads_per_group, rows.group_stride}, kChunk);
  };
  launch(step, gpu, fused, {gpu.multiprocessors, kThreads, sizeof(Shared)},
         FusedParams{describe(rule.q, rule.key_heads, rule.key_dim),
                     describe(rule.k, rule.key_heads, rule.key_dim),
                     describe(rule.v, rule.value_heads, rule.value_dim),
                     describe(rule.output, rule.value_heads, rule.value_dim), plan});
}

}  // namespace attnkit::cuda::chunked
