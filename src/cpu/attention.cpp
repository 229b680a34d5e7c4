// Paged attention. A task takes a tile of one sequence's tokens through the keys of one KV head.
//
// A sequence with few new tokens would give too few tasks, so its keys are cut into parts, which a
// second pass merges. The sequence alone decides the cuts, and the tiles change no bit.
#include "cpu/dispatch.hpp"
#include "cpu/sparse_kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention.cpp"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "cpu/attention_policies-inl.hpp"
#include "cpu/dense_attention-inl.hpp"  // here, so that the loop is compiled once for both

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {
namespace {

// Keys are cut for at most this many new tokens, into parts of at least this many blocks, until
// the sequence has this many tasks.
constexpr int kMaxCutTokens = 8;
constexpr int kMinPartBlocks = 8;
constexpr int kMaxCutTasks = 128;
// Tiles shrink until each thread has this many tasks.
constexpr int kTasksPerThread = 4;
constexpr int kWaveSequences = 64;

float* log_sum_exp_at(Elements place) { return static_cast<float*>(place.data); }

class TileTask {
 public:
  TileTask(Arena& arena, const PagedAttentionCall& call, TileShape shape)
      : call_(call),
        loop_(arena, shape),
        bias_(arena, call.bias, shape),
        softmax_(arena, shape.rows(), shape.dim) {}

  /// For a tile that sees all its keys in one task.
  const RunningSoftmax& own_softmax() const { return softmax_; }

  void attend(int sequence, const QueryTile& tile, int first_position, KeyRange range,
              const RunningSoftmax& softmax) {
    loop_.set_queries(tile, call_.q, call_.scale * call_.cache.k_scale);
    bias_.start(tile, first_position);
    softmax.clear(tile.rows());
    loop_.attend(range, PagedKeys{call_.cache, sequence, tile.kv_head},
                 CausalWindow{call_, first_position}, bias_, softmax);
  }

 private:
  const PagedAttentionCall& call_;
  AttentionLoop loop_;
  DistanceBias bias_;
  RunningSoftmax softmax_;
};

// A live sequence's share of a wave. It has several tiles or several parts, never both.
struct Job {
  int index;
  PagedSequence sequence;
  int tiles;
  int parts;
  int first_partial;  // in tokens of every head
  std::int64_t first_task;
};

// Sequences run in waves, each as many as the rows for partial results allow.
class PagedAttention {
 public:
  PagedAttention(const Machine& machine, Arena& arena, const PagedAttentionCall& call)
      : threads_(machine.threads),
        call_(call),
        group_(call.heads / call.kv_heads),
        shape_{machine.target, std::min(TileShape::max_tokens(group_), call.sequences.rows), group_,
               call.dim},
        cut_tokens_(std::min(kMaxCutTokens, shape_.tokens)),
        max_parts_(std::max(1, kMaxCutTasks / call.kv_heads)),
        tile_tokens_(choose_tile_tokens()),
        partials_(arena, max_parts_ * cut_tokens_ * call.heads, call.dim),
        arenas_(arena, threads_, [this](Arena& piece) { TileTask(piece, call_, shape_); }) {}

  void run() {
    const PagedSequences& sequences = call_.sequences;
    int next_row = 0;
    for (int index = 0; index < sequences.count; ++index) {
      const PagedSequence sequence = sequences.at(index);
      if (!sequence.live()) continue;
      write_padding(next_row, sequence.begin);
      next_row = sequence.begin + sequence.length;
      enqueue(index, sequence);
    }
    run_wave();
    write_padding(next_row, sequences.rows);
  }

 private:
  int choose_tile_tokens() const {
    const std::int64_t even = std::int64_t{call_.sequences.live_rows} * call_.kv_heads /
                              (kTasksPerThread * threads_.count());
    return static_cast<int>(std::clamp<std::int64_t>(even, cut_tokens_, shape_.tokens));
  }

  KeyRange keys_of(const PagedSequence& sequence) const {
    return {call_.first_key(sequence.past), sequence.context()};
  }

  KeyRange blocks_of(const PagedSequence& sequence) const {
    const KeyRange keys = keys_of(sequence);
    return {keys.begin / kBlockKeys, ceil_div(keys.end, kBlockKeys)};
  }

  void enqueue(int index, const PagedSequence& sequence) {
    const int parts = sequence.length > cut_tokens_
                          ? 1
                          : std::clamp(blocks_of(sequence).size() / kMinPartBlocks, 1, max_parts_);
    const int partials = parts > 1 ? parts * sequence.length : 0;
    if (job_count_ == kWaveSequences || partial_count_ + partials > max_parts_ * cut_tokens_) {
      run_wave();
    }
    const int tiles = ceil_div(sequence.length, tile_tokens_);
    jobs_[job_count_++] = {index, sequence, tiles, parts, partial_count_, task_count_};
    partial_count_ += partials;
    task_count_ += std::int64_t{tiles} * parts * call_.kv_heads;
  }

  void run_wave() {
    threads_.parallel_for(task_count_, 1, [&](std::int64_t task, int thread) {
      const Job& job = *(std::upper_bound(jobs_.begin(), jobs_.begin() + job_count_, task,
                                          [](std::int64_t value, const Job& other) {
                                            return value < other.first_task;
                                          }) -
                         1);
      Arena arena = arenas_.of(thread);
      TileTask worker(arena, call_, shape_);
      const auto piece = static_cast<int>((task - job.first_task) / call_.kv_heads);
      const auto kv_head = static_cast<int>((task - job.first_task) % call_.kv_heads);
      if (job.parts > 1) {
        attend_part(worker, job, piece, kv_head);
      } else {
        attend_tile(worker, job, job.tiles - 1 - piece, kv_head);  // the longest first
      }
    });
    if (partial_count_ > 0) {
      threads_.parallel_for(job_count_ * call_.kv_heads, 1, [&](std::int64_t task, int /*thread*/) {
        merge_parts(jobs_[task / call_.kv_heads], static_cast<int>(task % call_.kv_heads));
      });
    }
    job_count_ = 0;
    partial_count_ = 0;
    task_count_ = 0;
  }

  QueryTile tile_of(const Job& job, int index, int kv_head) const {
    const int done = index * tile_tokens_;
    return {job.sequence.begin + done, std::min(tile_tokens_, job.sequence.length - done), kv_head,
            group_, /*whole=*/job.sequence.length <= cut_tokens_};
  }

  RunningSoftmax partial_of(const Job& job, int part, int kv_head) const {
    const int tokens = job.sequence.length;
    return partials_.from_row((job.first_partial + part * tokens) * call_.heads +
                              kv_head * tokens * group_);
  }

  void attend_tile(TileTask& worker, const Job& job, int index, int kv_head) const {
    const QueryTile tile = tile_of(job, index, kv_head);
    const int position = job.sequence.past + index * tile_tokens_;
    worker.attend(job.index, tile, position, {call_.first_key(position), position + tile.tokens},
                  worker.own_softmax());
    write_output(tile, worker.own_softmax());
  }

  void attend_part(TileTask& worker, const Job& job, int part, int kv_head) const {
    const KeyRange blocks = blocks_of(job.sequence);
    const auto cut = [&](std::int64_t index) {
      return static_cast<int>(blocks.begin + blocks.size() * index / job.parts) * kBlockKeys;
    };
    const KeyRange keys = keys_of(job.sequence).within({cut(part), cut(part + 1)});
    worker.attend(job.index, tile_of(job, 0, kv_head), job.sequence.past, keys,
                  partial_of(job, part, kv_head));
  }

  void merge_parts(const Job& job, int kv_head) const {
    if (job.parts == 1) return;
    const QueryTile tile = tile_of(job, 0, kv_head);
    const RunningSoftmax whole = partial_of(job, 0, kv_head);
    for (int part = 1; part < job.parts; ++part) {
      for (int row = 0; row < tile.rows(); ++row) whole.merge(row, partial_of(job, part, kv_head));
    }
    write_output(tile, whole);
  }

  void write_output(const QueryTile& tile, const RunningSoftmax& softmax) const {
    for (int row = 0; row < tile.rows(); ++row) {
      const float log_sum_exp = softmax.finish(row, call_.cache.v_scale);
      store_row(softmax.value_sums()[row], call_.dim, tile.in(call_.output, row));
      if (call_.has_log_sum_exp) *log_sum_exp_at(tile.in(call_.log_sum_exp, row)) = log_sum_exp;
    }
  }

  void write_padding(int begin, int end) const {
    for (int token = begin; token < end; ++token) {
      for (int head = 0; head < call_.heads; ++head) {
        store_row(kZeroRow.data(), call_.dim, row_of(call_.output, token, head));
        if (!call_.has_log_sum_exp) continue;
        *log_sum_exp_at(row_of(call_.log_sum_exp, token, head)) = kMinusInfinity;
      }
    }
  }

  const Threads& threads_;
  const PagedAttentionCall& call_;
  int group_;
  TileShape shape_;
  int cut_tokens_;
  int max_parts_;
  int tile_tokens_;
  RunningSoftmax partials_;
  ThreadArenas arenas_;

  std::array<Job, kWaveSequences> jobs_;
  int job_count_ = 0;
  int partial_count_ = 0;
  std::int64_t task_count_ = 0;
};

void run_attention(const Machine& machine, Step& step, const PagedAttentionCall& call) {
  const Arena::Scope scope(step.arena);
  PagedAttention attention(machine, step.arena, call);
  if (!step.planning) attention.run();
}

}  // namespace
}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attnkit::cpu {

void paged_attention(const Machine& machine, Step& step, const PagedAttentionCall& call) {
  step.log.ran("cpu_attention");
  ATTNKIT_FOR_TARGET(machine.target, run_attention)(machine, step, call);
}

void dense_attention(const Machine& machine, Step& step, const DenseAttentionCall& call) {
  step.log.ran("cpu_dense_attention");
  ATTNKIT_FOR_TARGET(machine.target, run_dense_attention)(machine, step, call);
}

}  // namespace attnkit::cpu
#endif
