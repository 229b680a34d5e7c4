// Attention in the latent space. A task takes a group of one row's heads through its list, a block
// of keys at a time. A block is staged once, and serves as both keys and values:
//
//   logits' = keys * queries'    weights = exp(logits - shift)    sums += weights * keys
//
// Every list is cut into the same parts, whose results are merged in order. With few rows the parts
// are tasks of their own, and otherwise one task takes them all, which gives the same bits.
#include "cpu/dispatch.hpp"
#include "cpu/sparse_kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/sparse_attention.cpp"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "cpu/attention_softmax-inl.hpp"
#include "cpu/sparse_blocks-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {
namespace {

// A group's queries and sums, and a block of keys, stay in an L2 of 512 KB.
constexpr int kGroupHeads = 64;
constexpr int kMinPartEntries = 256;
constexpr int kMaxParts = 8;
// Parts become tasks if the rows alone would give each thread fewer than this.
constexpr int kTasksPerThread = 4;

static_assert(kGroupHeads % kLanes == 0);

int part_count(const SparseAttentionCall& call) {
  return std::clamp(call.indices.k / kMinPartEntries, 1, kMaxParts);
}

KeyRange entries_of(const SparseAttentionCall& call, int part) {
  const int size = round_up(ceil_div(call.indices.k, part_count(call)), kListedKeys);
  return {part * size, std::min((part + 1) * size, call.indices.k)};
}

// A short context leaves most parts without keys. The first is kept, as the others merge into it.
bool is_skipped(const SparseAttentionCall& call, int row, int part) {
  if (part == 0) return false;
  const SparseAttentionCall::Reach reach = call.reach(row);
  for (KeyRange entries = entries_of(call, part); !entries.empty(); ++entries.begin) {
    if (call.locate(reach, call.indices.row(row)[entries.begin]).valid()) return false;
  }
  return true;
}

// Some heads of one row.
struct HeadGroup {
  int row;
  int first;
  int heads;

  HeadGroup(const SparseAttentionCall& call, std::int64_t index)
      : row(static_cast<int>(index / ceil_div(call.heads, kGroupHeads))),
        first(static_cast<int>(index % ceil_div(call.heads, kGroupHeads)) * kGroupHeads),
        heads(std::min(kGroupHeads, call.heads - first)) {}
};

void merge_heads(const HeadGroup& group, const RunningSoftmax& whole, const RunningSoftmax& part) {
  for (int head = 0; head < group.heads; ++head) whole.merge(head, part);
}

void write_output(const SparseAttentionCall& call, const HeadGroup& group,
                  const RunningSoftmax& softmax) {
  for (int i = 0; i < group.heads; ++i) {
    const int head = group.first + i;
    const float log_sum_exp = softmax.finish(i, 1);
    store_row(softmax.value_sums()[i], call.cache.latent, row_of(call.output, group.row, head));
    if (!call.has_log_sum_exp) continue;
    *static_cast<float*>(address_of(call.log_sum_exp, group.row, head)) = log_sum_exp;
  }
}

template <class StagedBlock>
class GroupTask {
 public:
  GroupTask(Arena& arena, const SparseAttentionCall& call)
      : call_(call),
        most_heads_(round_up(std::min(call.heads, kGroupHeads), kLanes)),
        staged_(arena, call, most_heads_),
        logits_(arena, kListedKeys, most_heads_),
        weights_(arena, most_heads_, kListedKeys),
        whole_(arena, most_heads_, call.cache.latent),
        part_(arena, most_heads_, call.cache.latent) {}

  void run_part(const HeadGroup& group, int part, const RunningSoftmax& softmax) {
    if (is_skipped(call_, group.row, part)) return;
    start(group);
    attend(entries_of(call_, part), {}, softmax);
  }

  void run_whole(const HeadGroup& group) {
    start(group);
    attend(entries_of(call_, 0), entries_of(call_, 1), whole_);
    for (int part = 1; part < part_count(call_); ++part) {
      if (is_skipped(call_, group.row, part)) continue;
      attend(entries_of(call_, part), entries_of(call_, part + 1), part_);
      merge_heads(group, whole_, part_);
    }
    write_output(call_, group, whole_);
  }

 private:
  struct Block {
    std::array<const void*, kListedKeys> rows;
    int count;

    std::span<const void* const> listed() const { return std::span(rows).first(count); }
  };

  void start(const HeadGroup& group) {
    heads_ = group.heads;
    list_ = call_.indices.row(group.row);
    reach_ = call_.reach(group.row);
    if (reach_.end != 0) staged_.set_queries(group.row, group.first, group.heads);
  }

  // The next keys among the entries that are left, which it shortens.
  Block next_block(KeyRange& entries) const {
    Block block{};
    while (!entries.empty() && block.count < kListedKeys) {
      const PageSlot slot = call_.locate(reach_, list_[entries.begin++]);
      if (slot.valid()) block.rows[block.count++] = call_.cache.row(slot);
    }
    return block;
  }

  // `following` are the entries that the task takes next, whose first block is prefetched too.
  void attend(KeyRange entries, KeyRange following, const RunningSoftmax& softmax) {
    softmax.clear(heads_);
    for (Block block = next_block(entries); block.count > 0;) {
      staged_.stage(block.listed());
      const int count = block.count;
      block = next_block(entries);
      const Block upcoming = block.count > 0 ? block : next_block(following);
      // The last row is asked for well before the products end, in either form.
      Lookahead ahead(upcoming.listed(), latent_row_bytes(call_.cache),
                      heads_ * count * call_.cache.latent / kLanes);
      staged_.score(logits_, ahead);
      transpose_matrix(logits_, count, heads_, weights_);
      for (int head = 0; head < heads_; ++head) softmax.weigh(head, weights_[head], {0, count});
      staged_.add_values(weights_, softmax.value_sums(), ahead);
    }
  }

  const SparseAttentionCall& call_;
  int most_heads_;
  StagedBlock staged_;
  Matrix logits_;   // [key][head]
  Matrix weights_;  // [head][key]
  RunningSoftmax whole_;
  RunningSoftmax part_;
  int heads_ = 0;
  const std::int32_t* list_ = nullptr;
  SparseAttentionCall::Reach reach_;
};

template <class Task>
void run_tasks(const Threads& threads, Step& step, const SparseAttentionCall& call) {
  const Arena::Scope scope(step.arena);
  const std::int64_t groups = std::int64_t{call.sequences.rows} * ceil_div(call.heads, kGroupHeads);
  const int parts = part_count(call);
  const int heads = std::min(call.heads, kGroupHeads);
  const std::int64_t most_cut =
      parts > 1 && threads.count() > 1 ? kTasksPerThread * threads.count() - 1 : 0;
  const RunningSoftmax partials(
      step.arena, static_cast<int>(std::min(groups, most_cut)) * parts * heads, call.cache.latent);
  const ThreadArenas arenas(step.arena, threads, [&](Arena& piece) { Task(piece, call); });
  if (step.planning) return;
  if (groups > most_cut) {
    threads.parallel_for(groups, 1, [&](std::int64_t group, int thread) {
      Arena arena = arenas.of(thread);
      Task(arena, call).run_whole({call, group});
    });
    return;
  }
  const auto partial = [&](std::int64_t task) {
    return partials.from_row(static_cast<int>(task) * heads);
  };
  threads.parallel_for(groups * parts, 1, [&](std::int64_t task, int thread) {
    Arena arena = arenas.of(thread);
    Task(arena, call).run_part({call, task / parts}, static_cast<int>(task % parts), partial(task));
  });
  threads.parallel_for(groups, 1, [&](std::int64_t index, int /*thread*/) {
    const HeadGroup group(call, index);
    const RunningSoftmax whole = partial(index * parts);
    for (int part = 1; part < parts; ++part) {
      if (is_skipped(call, group.row, part)) continue;
      merge_heads(group, whole, partial(index * parts + part));
    }
    write_output(call, group, whole);
  });
}

void run_attention(const Machine& machine, Step& step, const SparseAttentionCall& call) {
#if HWY_TARGET == HWY_AVX3
  if (multiplies_pairs(machine.target, call.q_latent.dtype, call.cache.dtype)) {
    return run_tasks<GroupTask<PairedBlock>>(machine.threads, step, call);
  }
#endif
  run_tasks<GroupTask<WidenedBlock>>(machine.threads, step, call);
}

}  // namespace
}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attnkit::cpu {

void sparse_attention(const Machine& machine, Step& step, const SparseAttentionCall& call) {
  step.log.ran("cpu_sparse_attention");
  ATTNKIT_FOR_TARGET(machine.target, run_attention)(machine, step, call);
}

}  // namespace attnkit::cpu
#endif
