// The kernels that keep rings and checkpoints in order, for any head size, order and type. Each
// block serves one head of one sequence, slot or checkpoint.
#include "core/commit.hpp"
#include "cuda/elements.cuh"
#include "cuda/kernels.hpp"
#include "cuda/launch.hpp"
#include "cuda/tails.cuh"
#include "cuda/threads.cuh"

namespace attnkit::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kEntriesInFlight = 8;

struct PoolParams {
  DeltaRuleCall call;
  bool chunked = false;  // the chunked kernels take the sequences that `is_chunked` selects
  bool drafts = false;   // the recurrent kernel cannot fold ahead of drafts
};

__device__ int item_of_block(int heads) { return blockIdx.x / heads; }
__device__ int head_of_block(int heads) { return blockIdx.x % heads; }

// Slot `to` receives the state of slot `from` with its first `pending` updates, or zeros if `from`
// is negative.
__device__ void transfer_state(const DeltaRuleCall& call, int from, int to, int pending) {
  const StatePool& pool = call.state;
  const auto* ring = static_cast<const float*>(call.ring.data);
  const int head = head_of_block(call.value_heads);
  const int size = call.value_dim * call.key_dim;
  const bool keys_last = pool.key_stride == 1;
  const int line = keys_last ? call.key_dim : call.value_dim;
  for (int first = threadIdx.x; first < size; first += kThreads * kEntriesInFlight) {
    int values[kEntriesInFlight];
    int keys[kEntriesInFlight];
    Bits raw[kEntriesInFlight] = {};
#pragma unroll
    for (int i = 0; i < kEntriesInFlight; ++i) {
      const int at = first + i * kThreads;
      values[i] = keys_last ? at / line : at % line;
      keys[i] = keys_last ? at % line : at / line;
      if (at >= size || from < 0) continue;
      raw[i] = load_bits(pool.data, pool.dtype, pool.offset(from, head, values[i], keys[i]));
    }
#pragma unroll
    for (int i = 0; i < kEntriesInFlight; ++i) {
      if (first + i * kThreads >= size) continue;
      float s = widen(raw[i], pool.dtype);
#pragma unroll 1
      for (int index = 0; index < pending; ++index) {
        const RingEntry entry(call, from, head, index);
        s = fmaf(ring[entry.u + values[i]], ring[entry.k + keys[i]],
                 s * ring[entry.decay + keys[i] * entry.decay_stride]);
      }
      store_float(pool.data, pool.dtype, pool.offset(to, head, values[i], keys[i]), s);
    }
  }
}

// The slot that the block has to fold ahead of a batch, or -1.
__device__ int slot_to_fold(const PoolParams& params, bool& fresh) {
  const DeltaRuleCall& call = params.call;
  const int index = item_of_block(call.value_heads);
  const Sequence sequence = sequence_with_drafts(call.sequences, index);
  fresh = sequence.fresh;
  if (params.chunked && is_chunked(sequence)) return sequence.slot;
  if (!params.drafts || !sequence.live()) return -1;
  return RingStep::of(call, index, sequence, head_of_block(call.value_heads)).folds_first
             ? sequence.slot
             : -1;
}

// With neither `chunked` nor `drafts`, it folds every slot that the call lists.
__global__ void __launch_bounds__(kThreads) fold(const __grid_constant__ PoolParams params) {
  const DeltaRuleCall& call = params.call;
  const int head = head_of_block(call.value_heads);
  wait_for_earlier_kernels();
  bool fresh = false;
  const int slot = params.chunked || params.drafts
                       ? slot_to_fold(params, fresh)
                       : call.sequences.slot_at(item_of_block(call.value_heads), 0);
  if (slot < 0) return;
  const RingHeader header = fresh ? RingHeader{} : RingHeader::load(call.ring, slot, head);
  if (header.pending > 0) transfer_state(call, slot, slot, header.pending);
  __syncthreads();
  if (threadIdx.x != 0) return;
  // Drafts do not restart the fold period.
  const bool keeps_phase =
      params.drafts && call.sequences.at(item_of_block(call.value_heads)).speculative;
  RingHeader{0, 0, keeps_phase ? header.phase : 0}.store(call.ring, slot, head);
}

// Here a thread serves a head.
__global__ void __launch_bounds__(kThreads)
    advance_rings(const __grid_constant__ DeltaRuleCall call) {
  const std::int64_t task = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const auto index = static_cast<int>(task / call.value_heads);
  const auto head = static_cast<int>(task % call.value_heads);
  wait_for_earlier_kernels();
  if (index >= call.sequences.count) return;
  const Sequence sequence = sequence_with_drafts(call.sequences, index);
  if (!sequence.live()) return;
  RingStep::of(call, index, sequence, head).after.store(call.ring, sequence.slot, head);
}

// Empties each checkpoint's ring, and gives a tail that the scan never reaches its first state.
__global__ void __launch_bounds__(kThreads)
    start_checkpoints(const __grid_constant__ PoolParams params) {
  const DeltaRuleCall& call = params.call;
  const Sequences& sequences = call.sequences;
  const int number = item_of_block(call.value_heads);
  const int index = number / sequences.checkpoint_columns;
  wait_for_earlier_kernels();
  const Sequence sequence = sequences.at(index);
  const SavePoint point =
      save_point(sequences, index, sequence, number % sequences.checkpoint_columns);
  if (point.length == 0) return;
  if (call.ring.exists() && threadIdx.x == 0) {
    RingHeader().store(call.ring, point.slot, head_of_block(call.value_heads));
  }
  if (params.chunked && is_chunked(sequence) && scanned_length(sequence, point) == 0) {
    transfer_state(call, sequence.fresh ? -1 : sequence.slot, point.slot, 0);
  }
}

__global__ void __launch_bounds__(kThreads) commit(const __grid_constant__ CommitCall call) {
  wait_for_earlier_kernels();
  const HeadCommit part(call, item_of_block(call.heads), head_of_block(call.heads));
  __syncthreads();
  part.apply(threadIdx.x, blockDim.x);
}

std::int64_t pairs_of(const DeltaRuleCall& call) {
  return std::int64_t{call.sequences.count} * call.value_heads;
}

}  // namespace

void load_pool_kernels() {
  load(fold);
  load(advance_rings);
  load(start_checkpoints);
  load(commit);
}

void run_fold(const Step& step, const Gpu& gpu, const FoldCall& call) {
  launch(step, gpu, fold, {pairs_of(call.rule), kThreads}, PoolParams{call.rule});
}

void run_commit(const Step& step, const Gpu& gpu, const CommitCall& call) {
  // Without histories, a chain moves nothing.
  const int threads = call.past > 0 ? 4 * kWarpLanes : kWarpLanes;
  launch(step, gpu, commit, {std::int64_t{call.sequences.count} * call.heads, threads}, call);
}

void prepare_pools(const Step& step, const Gpu& gpu, const DeltaRuleCall& call, RuleRoute route) {
  const PoolParams params{call, route.chunked,
                          call.sequences.drafts && route.recurrent == RecurrentKernel::kGeneral};
  if (call.ring.exists() && (params.chunked || params.drafts)) {
    launch(step, gpu, fold, {pairs_of(call), kThreads}, params);
  }
  if (call.sequences.checkpoint_columns > 0 && (call.ring.exists() || route.chunked)) {
    launch(step, gpu, start_checkpoints,
           {pairs_of(call) * call.sequences.checkpoint_columns, kThreads}, params);
  }
}

void run_advance_rings(const Step& step, const Gpu& gpu, const DeltaRuleCall& call) {
  launch(step, gpu, advance_rings, {ceil_div<std::int64_t>(pairs_of(call), kThreads), kThreads},
         call);
}

}  // namespace attnkit::cuda
