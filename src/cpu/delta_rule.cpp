// The delta rule, and the mixer that fuses the convolution and the gated norm into it.
//
// A task takes one value head through one sequence, a chunk at a time, so its workspace does not
// grow with the sequence. The sequence alone decides between the token and the chunk form.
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
        state_(arena, chunk_.shape) {}

  void run(int index, const Sequence& sequence, int head) {
    head_ = head;
    if (mixer_ != nullptr) norm_.emplace(mixer_->norm, call_.value_dim);
    reader_.start(sequence, head);
    const PoolState resumed(call_, sequence.resume_slot, head);
    if (!sequence.speculative && sequence.length >= kMinChunkedTokens) {
      run_chunks(sequence, resumed);
    } else if (can_stay_in_pool(index, sequence)) {
      run_tokens_in_pool(index, sequence, resumed);
    } else {
      run_tokens_on_copy(index, sequence, resumed);
    }
  }

 private:
  // The slot that takes the state after the sequence's token, or -1.
  int slot_after(int index, const Sequence& sequence, int token) const {
    return sequence.speculative ? call_.sequences.slot_at(index, token) : sequence.slot;
  }

  // The pool has to carry the state from token to token without loss.
  bool can_stay_in_pool(int index, const Sequence& sequence) const {
    for (int t = 0; t < sequence.length; ++t) {
      if (slot_after(index, sequence, t) < 0) return false;
    }
    return !sequence.fresh && (sequence.length == 1 || call_.state.dtype == DType::kF32) &&
           chunk_.shape.keys == call_.key_dim && chunk_.shape.values == call_.value_dim;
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
    state_.start(resumed, sequence.fresh, /*keys_last=*/false);
    for_each_chunk(sequence, [&](int done) {
      UpcomingRows upcoming = upcoming_rows(sequence, done);
      chunk_step_.apply(chunk_, state_.matrix(), upcoming);
    });
    state_.save(resumed);
  }

  void run_tokens_in_pool(int index, const Sequence& sequence, const PoolState& resumed) {
    Elements from = resumed.data;
    for_each_chunk(sequence, [&](int done) {
      for (int t = 0; t < chunk_.tokens; ++t) {
        const Elements to = PoolState(call_, slot_after(index, sequence, done + t), head_).data;
        TokenStep(chunk_, t).apply(from, to, resumed.stride, resumed.keys_last);
        from = to;
      }
    });
  }

  void run_tokens_on_copy(int index, const Sequence& sequence, const PoolState& resumed) {
    state_.start(resumed, sequence.fresh, resumed.keys_last);
    const Elements copy = floats_at(state_.matrix().data);
    for_each_chunk(sequence, [&](int done) {
      for (int t = 0; t < chunk_.tokens; ++t) {
        TokenStep(chunk_, t).apply(copy, copy, state_.matrix().stride, resumed.keys_last);
        const int slot = slot_after(index, sequence, done + t);
        if (slot >= 0 && (sequence.speculative || done + t + 1 == sequence.length)) {
          state_.save(PoolState(call_, slot, head_));
        }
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
  int head_ = 0;
};

// A pass of its own, because several value heads read one key head's history.
void advance_histories(const Threads& threads, const MixerCall& mixer) {
  const DeltaRuleCall& call = mixer.rule;
  const std::int64_t heads = call.value_heads;
  const auto advance = [&](std::int64_t task, int /*thread*/) {
    const Sequence sequence = call.sequences.at(static_cast<int>(task / heads));
    const auto head = static_cast<int>(task % heads);
    if (!sequence.live()) return;
    advance_history(mixer.v_conv, call.v, sequence, whole_head(head, call.value_dim));
    if (head >= call.key_heads) return;
    advance_history(mixer.q_conv, call.q, sequence, whole_head(head, call.key_dim));
    advance_history(mixer.k_conv, call.k, sequence, whole_head(head, call.key_dim));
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

}  // namespace attnkit::cpu
#endif
