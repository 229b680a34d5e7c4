// The causal convolution. A task takes one run of channels through one sequence.
#include "cpu/dispatch.hpp"
#include "cpu/kernels.hpp"
#include "cpu/padding.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/conv.cpp"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "cpu/conv-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {
namespace {

constexpr int kRunChannels = 256;

class ConvTask {
 public:
  ConvTask(Arena& arena, const ConvCall& call)
      : call_(call),
        convolver_(arena, call.conv.width, padded(call)),
        output_(arena, kChunkTokens, padded(call)) {}

  void run(int index, const Sequence& sequence, const ChannelRun& run) {
    convolver_.start(call_.conv, call_.input, sequence, Lineage(call_.sequences, sequence), run);
    const int end = sequence.begin + sequence.length;
    for (int first = sequence.begin; first < end; first += kChunkTokens) {
      const int tokens = std::min(kChunkTokens, end - first);
      convolver_.next(first, tokens, output_);
      for (int t = 0; t < tokens; ++t) {
        const int later = std::min(first + t + kChunkTokens, end - 1);
        prefetch_row(row_of(call_.input, later, run.head) + run.first_in_head, run.count);
        store_row(output_[t], run.count,
                  row_of(call_.output, first + t, run.head) + run.first_in_head);
      }
    }
    advance_history(call_.conv, call_.input, call_.sequences, index, run);
  }

 private:
  static int padded(const ConvCall& call) {
    return round_up(std::min(call.dim, kRunChannels), kLanes);
  }

  const ConvCall& call_;
  Convolver convolver_;
  Matrix output_;
};

void run_conv(const Threads& threads, Step& step, const ConvCall& call) {
  const Arena::Scope scope(step.arena);
  const ThreadArenas arenas(step.arena, threads, [&](Arena& arena) { ConvTask(arena, call); });
  if (step.planning) return;

  const int runs_per_head = ceil_div(call.dim, kRunChannels);
  const std::int64_t runs = std::int64_t{call.heads} * runs_per_head;
  threads.parallel_for((call.sequences.count + 1) * runs, 1, [&](std::int64_t task, int thread) {
    const auto index = static_cast<int>(task / runs);
    const Sequence sequence = sequence_or_tail(call.sequences, index);
    const auto head = static_cast<int>(task % runs / runs_per_head);
    const int first = static_cast<int>(task % runs_per_head) * kRunChannels;
    const int count = std::min(kRunChannels, call.dim - first);
    if (sequence.live()) {
      Arena arena = arenas.of(thread);
      ConvTask(arena, call).run(index, sequence, {head, first, head * call.dim + first, count});
    } else {
      zero_rows(call.output, sequence, head, first, count);
    }
  });
}

}  // namespace
}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attnkit::cpu {

void causal_conv(const Machine& machine, Step& step, const ConvCall& call) {
  step.log.ran("cpu_conv");
  ATTNKIT_FOR_TARGET(machine.target, run_conv)(machine.threads, step, call);
}

}  // namespace attnkit::cpu
#endif
