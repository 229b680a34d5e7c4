// The delta rule, and the mixer that fuses the convolution and the gated norm into it.
//
// A task takes one value head through one sequence, a chunk at a time, so its workspace does not
// grow with the sequence. The sequence alone decides between the token and the chunk form.
#include "core/commit.hpp"
#include "cpu/dispatch.hpp"
#include "cpu/kernels.hpp"
#include "cpu/padding.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/delta_rule.cpp"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "cpu/delta_chunk-inl.hpp"
#include "cpu/delta_state-inl.hpp"
#include "cpu/delta_token-inl.hpp"
#include "cpu/norm-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {
namespace {

// From here on, the chunk form repays the transposes of the state.
constexpr int kMinChunkedTokens = 8;
// Heads whose histories are worth handing to another thread.
constexpr int kHistoryGrain = 8;

class HeadTask {
 public:
  HeadTask(Arena& arena, const DeltaRuleCall& call, const MixerCall* mixer)
      : call_(call),
        mixer_(mixer),
        chunk_(arena, HeadShape(call)),
        reader_(arena, call, mixer, chunk_.shape),
        chunk_step_(arena, chunk_.shape),
        state_(arena, chunk_.shape),
        branch_(arena, chunk_.shape),
        updates_(arena, call) {}

  void run(int index, const Sequence& sequence, int head) {
    index_ = index;
    head_ = head;
    if (mixer_ != nullptr) norm_.emplace(mixer_->norm, call_.value_dim);
    const PoolState resumed(call_, sequence.resume_slot, head);
    if (!sequence.fresh) resumed.prefetch_rows(TokenStep::kRowsAhead);
    ring_ = RingStep::of(call_, index, sequence, head);
    updates_.start(sequence.slot, head);
    updates_.prefetch_entries(ring_.pending + (ring_.appends ? 1 : 0));
    reader_.start(sequence, head);
    if (ring_.appends && !sequence.speculative && fits_pool()) {
      defer_token(sequence, resumed);
    } else if (ring_.appends) {
      defer_tokens_on_copy(sequence, resumed);
    } else if (!sequence.speculative && sequence.length >= kMinChunkedTokens) {
      run_chunks(sequence, resumed);
    } else if (can_stay_in_pool(sequence) && ring_.pending == 0) {
      run_tokens_in_pool(sequence, resumed);
    } else if (can_stay_in_pool(sequence) && can_fold_in_pool(sequence)) {
      fold_token(sequence, resumed);
    } else {
      run_tokens_on_copy(sequence, resumed);
    }
    if (call_.ring.exists()) ring_.after.store(call_.ring, sequence.slot, head);
  }

 private:
  // The slot that takes the state after the sequence's token, or -1.
  int slot_after(const Sequence& sequence, int token) const {
    return sequence.speculative ? call_.sequences.slot_at(index_, token) : sequence.slot;
  }

  bool fits_pool() const {
    return chunk_.shape.keys == call_.key_dim && chunk_.shape.values == call_.value_dim;
  }

  // The pool has to carry the state from token to token without loss.
  bool can_stay_in_pool(const Sequence& sequence) const {
    for (int t = 0; t < sequence.length; ++t) {
      if (slot_after(sequence, t) < 0) return false;
    }
    return !sequence.fresh && (sequence.length == 1 || call_.state.dtype == DType::kF32) &&
           fits_pool() && !saves_checkpoints(call_.sequences, index_, sequence);
  }

  bool can_fold_in_pool(const Sequence& sequence) const {
    return sequence.length == 1 && call_.state.dtype == DType::kF32 && ring_.pending <= kFoldPeriod;
  }

  void start_copy(const Sequence& sequence, const PoolState& resumed, bool keys_last) {
    state_.start(resumed, sequence.fresh, keys_last);
    updates_.replay(ring_.pending, 0, state_);
  }

  // `state` is the one after `length` tokens.
  void save_checkpoints(const Sequence& sequence, int length, const WorkingState& state) const {
    for_each_save_point(call_.sequences, index_, sequence, [&](const SavePoint& point) {
      if (point.length != length) return;
      state.save(PoolState(call_, point.slot, head_));
      if (call_.ring.exists()) RingHeader().store(call_.ring, point.slot, head_);
    });
  }

  // The chunk form skips the states within a chunk, so a copy steps to those that are wanted.
  void save_checkpoints_within_chunk(const Sequence& sequence, int done) {
    int tokens = 0;
    for_each_save_point(call_.sequences, index_, sequence, [&](const SavePoint& point) {
      if (point.length < done + chunk_.tokens) tokens = std::max(tokens, point.length - done);
    });
    if (tokens > 0) branch_.copy(state_);
    for (int t = 0; t < tokens; ++t) {
      TokenStep(chunk_, t).apply(branch_);
      save_checkpoints(sequence, done + t + 1, branch_);
    }
  }

  // What this chunk's output and the next chunk's input will touch.
  UpcomingRows upcoming_rows(const Sequence& sequence, int done) const {
    UpcomingRows rows;
    const int first = sequence.begin + done;
    if (norm_) rows.add(mixer_->norm.gate, first, chunk_.tokens, head_, call_.value_dim);
    rows.add(call_.output, first, chunk_.tokens, head_, call_.value_dim);
    const int next = first + kChunkTokens;
    const int tokens = std::min(kChunkTokens, sequence.length - done - kChunkTokens);
    rows.add(call_.q, next, tokens, key_head_of(call_, head_), call_.key_dim);
    rows.add(call_.k, next, tokens, key_head_of(call_, head_), call_.key_dim);
    rows.add(call_.v, next, tokens, head_, call_.value_dim);
    rows.add(call_.decay, next, tokens, head_, call_.per_channel ? call_.key_dim : 1);
    return rows;
  }

  void run_chunks(const Sequence& sequence, const PoolState& resumed) {
    start_copy(sequence, resumed, /*keys_last=*/false);
    for_each_chunk(sequence, [&](int done) {
      save_checkpoints_within_chunk(sequence, done);
      UpcomingRows upcoming = upcoming_rows(sequence, done);
      chunk_step_.apply(chunk_, state_.matrix(), upcoming);
      save_checkpoints(sequence, done + chunk_.tokens, state_);
    });
    state_.save(resumed);
  }

  void run_tokens_in_pool(const Sequence& sequence, const PoolState& resumed) {
    Elements from = resumed.data;
    for_each_chunk(sequence, [&](int done) {
      for (int t = 0; t < chunk_.tokens; ++t) {
        const Elements to = PoolState(call_, slot_after(sequence, done + t), head_).data;
        TokenStep(chunk_, t).apply(from, to, resumed.stride, resumed.keys_last);
        from = to;
      }
    });
  }

  void run_tokens_on_copy(const Sequence& sequence, const PoolState& resumed) {
    start_copy(sequence, resumed, resumed.keys_last);
    for_each_chunk(sequence, [&](int done) {
      for (int t = 0; t < chunk_.tokens; ++t) {
        TokenStep(chunk_, t).apply(state_);
        save_checkpoints(sequence, done + t + 1, state_);
        const int slot = slot_after(sequence, done + t);
        if (slot >= 0 && (sequence.speculative || done + t + 1 == sequence.length)) {
          state_.save(PoolState(call_, slot, head_));
        }
      }
    });
  }

  // A decode step that only reads the state.
  void defer_token(const Sequence& sequence, const PoolState& resumed) {
    updates_.hold(ring_.pending);
    for_each_chunk(sequence, [&](int /*done*/) {
      TokenStep token(chunk_, 0);
      token.peek(resumed, updates_);
      token.append(updates_, ring_.first_entry);
    });
  }

  // The decode step in which it is this head's turn to write.
  void fold_token(const Sequence& sequence, const PoolState& resumed) {
    updates_.hold(ring_.pending);
    for_each_chunk(sequence, [&](int /*done*/) { TokenStep(chunk_, 0).fold(resumed, updates_); });
  }

  void defer_tokens_on_copy(const Sequence& sequence, const PoolState& resumed) {
    start_copy(sequence, resumed, resumed.keys_last);
    if (ring_.folds_first) state_.save(resumed);
    const Lineage lineage(call_.sequences, sequence);
    for_each_chunk(sequence, [&](int done) {
      for (int t = 0; t < chunk_.tokens; ++t) {
        if (const int parent = lineage.parent(done + t); parent != done + t - 1) {
          state_.start(resumed, /*fresh=*/false, resumed.keys_last);
          updates_.replay(ring_.first_entry, lineage.path(parent), state_);
        }
        TokenStep token(chunk_, t);
        token.apply(state_);
        token.append(updates_, ring_.first_entry + done + t);
      }
    });
  }

  // Reads each chunk, calls `recur(tokens before it)`, and writes its output.
  template <class Recur>
  void for_each_chunk(const Sequence& sequence, const Recur& recur) {
    for (int done = 0; done < sequence.length; done += kChunkTokens) {
      const int first = sequence.begin + done;
      reader_.next(first, std::min(kChunkTokens, sequence.length - done), chunk_);
      recur(done);
      for (int t = 0; t < chunk_.tokens; ++t) {
        if (norm_) norm_->apply(chunk_.output[t], first + t, head_);
        store_row(chunk_.output[t], call_.value_dim, row_of(call_.output, first + t, head_));
      }
    }
  }

  std::optional<GatedNorm> norm_;
  const DeltaRuleCall& call_;
  const MixerCall* mixer_;
  Chunk chunk_;
  ChunkReader reader_;
  ChunkStep chunk_step_;
  WorkingState state_;
  WorkingState branch_;
  RingUpdates updates_;
  RingStep ring_;
  int index_ = 0;
  int head_ = 0;
};

// A row of the pool at a time, so that it needs no workspace.
void fold_head(const DeltaRuleCall& call, int slot, int head) {
  const int pending = RingHeader::load(call.ring, slot, head).pending;
  const PoolState pool(call, slot, head);
  const int padded = round_up(pool.columns, kLanes);
  const auto* ring = static_cast<const float*>(call.ring.data);
  std::array<float, kMaxHeadDim> line;
  std::array<float, kMaxHeadDim> along;  // the update's factor that runs along the row
  std::array<float, kMaxHeadDim> decay;
  for (int row = 0; row < pool.rows && pending > 0; ++row) {
    load_row(pool.row(row), pool.columns, line.data(), padded);
    for (int index = 0; index < pending; ++index) {
      const RingEntry entry(call, slot, head, index);
      const Vec across = splat(ring[(pool.keys_last ? entry.u : entry.k) + row]);
      load_row(floats_at(ring + (pool.keys_last ? entry.k : entry.u)), pool.columns, along.data(),
               padded);
      const bool varies = pool.keys_last && entry.decay_stride == 1;
      if (varies) load_row(floats_at(ring + entry.decay), pool.columns, decay.data(), padded);
      const Vec same = splat(ring[entry.decay + (pool.keys_last ? 0 : row * entry.decay_stride)]);
      for (int i = 0; i < padded; i += kLanes) {
        const Vec decayed = hn::Mul(varies ? load(&decay[i]) : same, load(&line[i]));
        store(hn::MulAdd(load(&along[i]), across, decayed), &line[i]);
      }
    }
    store_row(line.data(), pool.columns, pool.row(row));
  }
  RingHeader().store(call.ring, slot, head);
}

void run_fold(const Threads& threads, const DeltaRuleCall& call) {
  const std::int64_t heads = call.value_heads;
  threads.parallel_for(call.sequences.count * heads, 1, [&](std::int64_t task, int /*thread*/) {
    const int slot = call.sequences.slot_at(static_cast<int>(task / heads), 0);
    if (slot >= 0) fold_head(call, slot, static_cast<int>(task % heads));
  });
}

// A pass of its own, because several value heads read one key head's history.
void advance_histories(const Threads& threads, const MixerCall& mixer) {
  const DeltaRuleCall& call = mixer.rule;
  const std::int64_t heads = call.value_heads;
  const auto advance = [&](std::int64_t task, int /*thread*/) {
    const Sequences& sequences = call.sequences;
    const auto index = static_cast<int>(task / heads);
    const auto head = static_cast<int>(task % heads);
    if (!sequence_with_drafts(sequences, index).live()) return;
    advance_history(mixer.v_conv, call.v, sequences, index, whole_head(head, call.value_dim));
    if (head >= call.key_heads) return;
    advance_history(mixer.q_conv, call.q, sequences, index, whole_head(head, call.key_dim));
    advance_history(mixer.k_conv, call.k, sequences, index, whole_head(head, call.key_dim));
  };
  threads.parallel_for(call.sequences.count * heads, kHistoryGrain, advance);
}

void run_rule(const Threads& threads, Step& step, const DeltaRuleCall& call,
              const MixerCall* mixer) {
  const Arena::Scope scope(step.arena);
  const ThreadArenas arenas(step.arena, threads,
                            [&](Arena& arena) { HeadTask(arena, call, mixer); });
  if (step.planning) return;

  const std::int64_t heads = call.value_heads;
  threads.parallel_for((call.sequences.count + 1) * heads, 1, [&](std::int64_t task, int thread) {
    const auto index = static_cast<int>(task / heads);
    const auto head = static_cast<int>(task % heads);
    const Sequence sequence = sequence_or_tail(call.sequences, index);
    if (sequence.live()) {
      Arena arena = arenas.of(thread);
      HeadTask(arena, call, mixer).run(index, sequence, head);
    } else {
      zero_rows(call.output, sequence, head, 0, call.value_dim);
    }
  });
  if (mixer != nullptr) advance_histories(threads, *mixer);
}

}  // namespace
}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attnkit::cpu {

void delta_rule(const Machine& machine, Step& step, const DeltaRuleCall& call) {
  step.log.ran("cpu_delta_rule");
  ATTNKIT_FOR_TARGET(machine.target, run_rule)(machine.threads, step, call, nullptr);
}

void delta_mixer(const Machine& machine, Step& step, const MixerCall& call) {
  step.log.ran("cpu_delta_mixer");
  ATTNKIT_FOR_TARGET(machine.target, run_rule)(machine.threads, step, call.rule, &call);
}

void commit(const Machine& machine, Step& step, const CommitCall& call) {
  constexpr int kHeadsWorthAThread = 32;
  step.log.ran("cpu_commit");
  if (step.planning) return;
  const std::int64_t heads = call.heads;
  const auto keep = [&](std::int64_t task, int /*thread*/) {
    HeadCommit(call, static_cast<int>(task / heads), static_cast<int>(task % heads)).apply(0, 1);
  };
  machine.threads.parallel_for(call.sequences.count * heads, kHeadsWorthAThread, keep);
}

void fold(const Machine& machine, Step& step, const FoldCall& call) {
  step.log.ran("cpu_fold");
  if (!step.planning) ATTNKIT_FOR_TARGET(machine.target, run_fold)(machine.threads, call.rule);
}

}  // namespace attnkit::cpu
#endif
