#pragma once

#include "cuda/chunked/chunks.cuh"
#include "cuda/chunked/factors.cuh"
#include "cuda/tails.cuh"

namespace attnkit::cuda::chunked {

/// A slot of the state pool, or of the cuts' own.
struct StateSlot {
  int slot = -1;  // none if negative
  bool of_cuts = false;
};

/// What one block of a scan kernel carries: some slabs of one head, through some chunks of one
/// sequence.
struct ScanTask {
  Sequence sequence;
  int index = 0;
  int head = 0;
  int first_value = 0;
  int begin = 0;  // counts the sequence's chunks
  int end = 0;
  StateSlot source;
  int summary_slot = -1;  // if set, the task leaves nothing but its last state, in the cuts' pool
  bool is_map = false;    // it starts from the identity, and its values are zero
  std::int64_t first_chunk = 0;

  ScanTask() = default;

  /// A whole sequence.
  __device__ ScanTask(const Plan& plan, int sequence_index, int value_head)
      : sequence(plan.call.rule.sequences.at(sequence_index)),
        index(sequence_index),
        head(value_head),
        end(chunks_of(sequence)),
        source{sequence.fresh ? -1 : sequence.slot},
        first_chunk(plan.first_chunk(sequence_index)) {}

  /// One of the block's pieces, in a grid of `piece_blocks`; they end with the first that is empty.
  /// The blocks that start at cuts come first. Only those of lanes have more than one round.
  static __device__ ScanTask piece(const Plan& plan, int slabs, int round = 0) {
    const int parts = parts_of_head(plan, slabs);
    const int heads = plan.call.rule.value_heads;
    const int pair = static_cast<int>(blockIdx.x) / parts;
    const int number = pair / heads;
    const bool at_cut = number < plan.cuts.count;
    if (round > 0 && at_cut) return {};
    const int index = at_cut ? 0 : sequence_of(plan, number - plan.cuts.count, round);
    if (index < 0) return {};
    ScanTask task =
        at_cut ? from_cut(plan, number, pair % heads) : up_to_cut(plan, index, pair % heads);
    task.first_value = static_cast<int>(blockIdx.x) % parts * slabs * kSlab;
    return task;
  }

  /// The block's summary, in a grid of `summary_blocks`. The piece that ends at a cut takes a state
  /// S to S M + B; one block finds M and one B. A sequence's first piece knows S, and needs no M.
  static __device__ ScanTask summary(const Plan& plan) {
    const int heads = plan.call.rule.value_heads;
    const int pair = static_cast<int>(blockIdx.x) / 2;
    const bool is_map = blockIdx.x % 2 != 0;
    const int cut = pair / heads;
    const Chunk after = chunk_after(plan, cut);
    if (after.length == 0 || (is_map && is_first_cut(plan, after))) return {};
    ScanTask task(plan, after.index, pair % heads);
    task.begin = max(0, after.position - plan.cuts.span);
    task.end = after.position;
    if (task.begin > 0) task.source = {};
    task.summary_slot = is_map ? Cuts::map_slot(cut) : Cuts::state_slot(cut);
    task.is_map = is_map;
    return task;
  }

  static std::int64_t piece_blocks(const Plan& plan, int slabs) {
    const DeltaRuleCall& rule = plan.call.rule;
    const std::int64_t lanes = plan.lanes > 0 ? plan.lanes : rule.sequences.count;
    return (lanes + plan.cuts.count) * rule.value_heads * parts_of_head(plan, slabs);
  }
  static std::int64_t summary_blocks(const Plan& plan) {
    return std::int64_t{2} * plan.cuts.count * plan.call.rule.value_heads;
  }
  __host__ __device__ static int parts_of_head(const Plan& plan, int slabs) {
    return ceil_div(plan.call.rule.value_dim, slabs * kSlab);
  }

  __device__ bool empty() const { return begin >= end; }
  __device__ bool is_summary() const { return summary_slot >= 0; }

  __device__ std::int64_t read_index(const Plan& plan, int chunk) const {
    const int read_head = plan.call.rule.per_channel ? head : head / plan.group;
    return (first_chunk + chunk) * plan.read_heads + read_head;
  }
  __device__ const ReadFactors& read_factors(const Plan& plan, int chunk) const {
    return plan.read[read_index(plan, chunk)];
  }
  __device__ const WriteFactors& write_factors(const Plan& plan, int chunk) const {
    return plan.write[(first_chunk + chunk) * plan.call.rule.value_heads + head];
  }

  /// The chunks that the scan covers of a checkpoint; 0 if there is none.
  __device__ int chunks_before(const SavePoint& point) const {
    return ceil_div(scanned_length(sequence, point), kChunk);
  }

 private:
  // Negative for none. The list is final before the prepare kernel lets a scan start, but these
  // reads may precede the scan's own wait, so they bypass L1.
  static __device__ int sequence_of(const Plan& plan, int lane, int round) {
    if (plan.lanes == 0) return lane;
    const int rank = round * plan.lanes + lane;
    const Schedule& schedule = plan.schedule;
    return rank < __ldcg(&schedule.counts->sequences) ? __ldcg(schedule.sequences + rank) : -1;
  }

  static __device__ ScanTask from_cut(const Plan& plan, int cut, int head) {
    const Chunk after = chunk_after(plan, cut);
    if (after.length == 0) return {};
    ScanTask task(plan, after.index, head);
    task.begin = after.position;
    task.end = min(task.end, task.begin + plan.cuts.span);
    task.source = {Cuts::state_slot(cut), true};
    return task;
  }

  static __device__ ScanTask up_to_cut(const Plan& plan, int index, int head) {
    ScanTask task(plan, index, head);
    if (plan.cuts.count == 0) return task;
    const int first = task.sequence.begin / kChunk;
    const int cut = first / plan.cuts.span;
    const int length = (cut + 1) * plan.cuts.span - first;
    if (length >= task.end) return task;
    task.end = length;
    // The sequence's last piece may already have replaced the pool's state.
    if (!task.sequence.fresh) task.source = {Cuts::first_state_slot(cut), true};
    return task;
  }
};

/// Calls `scan(task, step)` for `task` and the block's later pieces. `step` counts the chunks of
/// those before. Without kLanes the plan has none, which the compiler then knows.
template <bool kLanes, class Scan>
__device__ __forceinline__ void for_each_piece(const Plan& plan, int slabs, ScanTask task,
                                               const Scan& scan) {
  int step = 0;
#pragma unroll 1
  for (int round = 1; !task.empty(); ++round) {
    scan(task, step);
    if (!kLanes || plan.lanes == 0 || task.is_summary()) return;
    step += task.end - task.begin;
    task = ScanTask::piece(plan, slabs, round);
  }
}

}  // namespace attnkit::cuda::chunked
