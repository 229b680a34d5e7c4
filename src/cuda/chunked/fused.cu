// The whole delta rule with a head decay in one block per (sequence, head), on Hopper. Only q, k, v
// and the output touch memory. Four warpgroups work on successive chunks:
//
//   inverters  make T
//   movers     draw the tasks, load the rows and the gates, make B, and store the output
//   carriers   two, each with a slab of the state
//
// The chunks of all a block's tasks form one stream, so the ring never runs dry between two. The
// three loops together must fit the instruction cache, which holds about 2000 instructions.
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

/// Whose chunk a stage holds.
struct Label {
  int index;
  int head;
  int begin;
  int length;  // 0 ends the stream
  HeadPlace output_head;
};

struct Shared {
  Slots<Stage> stages;
  Slots<Tile, 2> attention;  // the movers make one only when the second before is consumed
  Tile system;
  Slots<ChunkGates, kStages - 1 + kBlocks> gates;  // each mover warp reads a chunk's, all at once
  Slots<TokenScales> scales;
  Slots<Label, 8> labels;      // one mover may be a round ahead of the others
  Slots<ptx::Barrier> loaded;  // q, k, the gates and the label
  Slots<ptx::Barrier> ready;   // T, B and v
  Slots<ptx::Barrier> consumed;
  Tickets tickets;

  /// Waits for a step's rows. The shuffle tells the compiler that the warp stays together.
  __device__ __forceinline__ bool has_chunk(int step) {
    loaded.wait(step);
    return __shfl_sync(tile::kWholeWarp, labels[step].length, 0) > 0;
  }
};
static_assert(sizeof(Shared) <= 227 * 1024 && kMaxSlabs == kKeyTiles);

__device__ __forceinline__ void invert(int warp, Shared& shared) {
  clear_upper_blocks(shared.system, warp);
#pragma unroll 1
  for (int part = 0; part < 2 * kStages; ++part) {
    clear_upper_blocks(shared.stages[part / 2].inverse[part % 2], warp);
  }
#pragma unroll 1
  for (int step = 0; shared.has_chunk(step); ++step) {
    Stage& stage = shared.stages[step];
    make_inverse(stage.rows.keys, shared.gates[step], shared.scales[step], shared.system,
                 stage.inverse, warp);
    shared.ready[step].arrive();
  }
}

class Mover {
 public:
  __device__ __forceinline__ Mover(const FusedParams& params, int warp, Shared& shared)
      : params_(params), shared_(shared), warp_(warp) {}

  /// Each round drains a stage and refills it, and then makes B in the one that was filled before.
  __device__ __forceinline__ void run() const {
    for (Tile& attention : shared_.attention.items) clear_upper_blocks(attention, warp_);
    const int steps = for_each_scan(
        params_.plan, shared_.tickets, prepare_thread() == 0,
        [](int /*turn*/) { sync_preparers(); },
        [&](const ScanTask& task, int first_step) { feed(task, first_step); });
    drain(steps - kStages);
    if (has(Duty::kLabels)) shared_.labels[steps] = {};
    shared_.loaded[steps].arrive();
    attend(steps - 1);
#pragma unroll 1
    for (int step = steps - kStages + 1; step < steps; ++step) drain(step);
    if (has(Duty::kValues)) ptx::wait_for_box_reads();
  }

 private:
  __device__ const DeltaRuleCall& rule() const { return params_.plan.call.rule; }

  // One lane drives TMA for each. A product waits for the slowest warp, so they are spread over
  // all.
  enum class Duty : std::uint8_t { kValues, kKeys, kQueries, kLabels };  // values and the output
  __device__ bool has(Duty duty) const {
    return warp_ == static_cast<int>(duty) && tile::lane_id() == 0;
  }

  __device__ __forceinline__ void feed(const ScanTask& task, int first_step) const {
    const auto chunk_at = [&](int position) {
      return Chunk{.begin = task.sequence.begin + position * kChunk,
                   .length = min(kChunk, task.sequence.length - position * kChunk)};
    };
    const int key_head = task.head / params_.plan.group;
    const MappedRows q(rule().q, params_.q, {rule().q, key_head}, rule().key_dim);
    const MappedRows k(rule().k, params_.k, {rule().k, key_head}, rule().key_dim);
    const MappedRows v(rule().v, params_.v, {rule().v, task.head}, rule().value_dim);
    const HeadPlace output_head(rule().output, task.head);
    HeadGateReader gates(rule(), task.head);
    if (warp_ < task.end) gates.fetch(chunk_at(warp_));
    prefetch_state(task);
#pragma unroll 1
    for (int position = 0; position < task.end; ++position) {
      const int step = first_step + position;
      const Chunk chunk = chunk_at(position);
      Stage& stage = shared_.stages[step];
      drain(step - kStages);
      if (chunk.length < kChunk) {
        fill_part(stage, chunk, q, k, v);
      } else if (has(Duty::kKeys)) {
        k.load_whole(chunk.begin, stage.rows.keys, shared_.loaded[step]);
      } else if (has(Duty::kQueries)) {
        q.load_whole(chunk.begin, stage.rows.queries, shared_.loaded[step]);
      }
      if (has(Duty::kLabels)) {
        shared_.labels[step] = {task.index, task.head, chunk.begin, chunk.length, output_head};
      }
      __syncwarp();
      if (const int own = position + warp_; position % kBlocks == 0 && own < task.end) {
        store_gates(gates, chunk_at(own), shared_.gates[step + warp_]);
        if (own + kBlocks < task.end) gates.fetch(chunk_at(own + kBlocks));
      }
      shared_.loaded[step].arrive();
      attend(step - 1);
      // By now the output has left the place of v.
      if (chunk.length == kChunk && has(Duty::kValues)) {
        ptx::wait_for_box_reads();
        v.load_whole(chunk.begin, stage.values, shared_.ready[step]);
      }
      __syncwarp();
    }
  }

  /// Covers the usual pool, whose rows are four lines.
  __device__ __forceinline__ void prefetch_state(const ScanTask& task) const {
    constexpr int kLineValues = 32;
    const StatePool& pool = rule().state;
    if (task.source.slot < 0 || prepare_thread() >= rule().value_dim) return;
#pragma unroll 1
    for (int key = 0; key < rule().key_dim; key += kLineValues) {
      ptx::prefetch_l2(address_of(pool.data, pool.dtype,
                                  pool.offset(task.source.slot, task.head, prepare_thread(), key)));
    }
  }

  __device__ __forceinline__ void drain(int step) const {
    if (step < 0) return;
    const Label label = shared_.labels[step];
    const bool whole = __shfl_sync(tile::kWholeWarp, label.length, 0) == kChunk;
    const MappedRows output(rule().output, params_.output, label.output_head, rule().value_dim);
    HeadTiles& values = shared_.stages[step].values;
    shared_.consumed.wait(step);
    if (!whole) {
      output.store_part({.begin = label.begin, .length = label.length}, values);
      sync_preparers();
    } else if (has(Duty::kValues)) {
      ptx::fence_async_proxy();
      output.store_whole(label.begin, values);
    }
  }

  __device__ __forceinline__ void fill_part(Stage& stage, const Chunk& chunk, const MappedRows& q,
                                            const MappedRows& k, const MappedRows& v) const {
    if (has(Duty::kValues)) ptx::wait_for_box_reads();
    sync_preparers();
    k.load_part(chunk, stage.rows.keys);
    q.load_part(chunk, stage.rows.queries);
    v.load_part(chunk, stage.values);
    ptx::wait_for_copies();
    ptx::fence_async_proxy();
  }

  __device__ __forceinline__ void attend(int step) const {
    if (step < 0) return;
    shared_.loaded.wait(step);
    make_attention(shared_.stages[step].rows, params_.plan.query_scale, shared_.gates[step],
                   shared_.scales[step], shared_.attention[step], warp_);
    shared_.ready[step].arrive();
  }

  const FusedParams& params_;
  Shared& shared_;
  int warp_;
};

__device__ __forceinline__ void carry(const Plan& plan, int warp, Shared& shared) {
  for (int first_step = 0; shared.has_chunk(first_step);) {
    const Label& label = shared.labels[first_step];
    const ScanTask task(plan, __shfl_sync(tile::kWholeWarp, label.index, 0),
                        __shfl_sync(tile::kWholeWarp, label.head, 0));
    CarriedState<Fused, false, tile::WarpgroupEngine> state(plan, task, warp);
    state.carry(plan, task, [&](int chunk) {
      const int step = first_step + chunk;
      Stage& stage = shared.stages[step];
      const ChunkGates& gates = shared.gates[step];
      const TokenScales& scales = shared.scales[step];
      shared.loaded.wait(step);
      state.solve_and_advance(stage.rows, stage.inverse, shared.attention[step],
                              {&gates.chunk_decay, scales.key_from_start, scales.query_from_start},
                              gates.to_end, stage.values[warp / kBlocks], [&] {
                                shared.ready.wait(step);
                                ptx::fence_async_proxy();
                              });
      shared.consumed[step].arrive();
    });
    first_step += task.end;
  }
}

__global__ void __launch_bounds__(kThreads, 1) fused(const __grid_constant__ FusedParams params) {
  extern __shared__ __align__(1024) uint4 memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x < kStages) {
    shared.loaded[threadIdx.x].init(kTeam);
    shared.ready[threadIdx.x].init(2 * kTeam);
    shared.consumed[threadIdx.x].init(2 * kTeam);
  }
  __syncthreads();
  wait_for_earlier_kernels();
  const int warp = tile::warp_id();
  if (warp >= 2 * kBlocks) {
    ptx::grow_registers<kCarrierRegisters>();
    carry(params.plan, warp - 2 * kBlocks, shared);
  } else if (warp >= kBlocks) {
    ptx::shrink_registers<kHelperRegisters>();
    Mover(params, warp - kBlocks, shared).run();
  } else {
    ptx::shrink_registers<kHelperRegisters>();
    invert(warp, shared);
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
