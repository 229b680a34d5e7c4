// Inkling's steps before attention. A task takes a chunk of rows through one KV head and its query
// heads. Taps inside the call read the inputs, never the history, so tasks need no order.
#include "cpu/dispatch.hpp"
#include "cpu/kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention_prepare.cpp"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "cpu/attention_rows-inl.hpp"
#include "cpu/math-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {
namespace {

constexpr int kChunkRows = 32;
// Fewer rows of one KV head are not worth handing to another thread.
constexpr int kGrainRows = 16;

// Keys or values.
struct Stream {
  const Rows& input;
  const float* filter;
  const PagedPool& history;
  const PagedPool& cache;
  float cache_scale;
  const float* norm;  // padded, or null for none
};

// Rows [first, first + count) of a live sequence.
struct Span {
  int index;
  PagedSequence sequence;
  int first;
  int count;

  int position(int row) const { return sequence.past + (row - sequence.begin); }
};

class PrepareTask {
 public:
  PrepareTask(Arena& arena, const InklingPrepareCall& call)
      : call_(call),
        group_(call.heads / call.kv_heads),
        padded_(round_up(call.dim, kLanes)),
        norms_(arena, 2, padded_),
        taps_(arena, kMaxConvWidth, padded_),
        inputs_(arena, kMaxConvWidth - 1 + kChunkRows, padded_),
        scratch_(arena.take_array<float>(kMaxHeadDim)) {}

  void run(int first, int end, int kv_head) {
    kv_head_ = kv_head;
    load_row(floats_at(call_.q_norm), call_.dim, norms_[0], padded_);
    load_row(floats_at(call_.k_norm), call_.dim, norms_[1], padded_);
    const KvPools& cache = call_.cache;
    for (int row = first; row < end;) {
      const int index = call_.sequences.owner_of(row);
      const PagedSequence sequence = index < 0 ? PagedSequence{} : call_.sequences.at(index);
      if (!sequence.live()) {
        write_padding(row++);
        continue;
      }
      const Span span{index, sequence, row, std::min(end, sequence.begin + sequence.length) - row};
      convolve({call_.k, call_.k_filter, call_.k_history, cache.keys, cache.k_scale, norms_[1]},
               span);
      convolve({call_.v, call_.v_filter, call_.v_history, cache.values, cache.v_scale, nullptr},
               span);
      for (; row < span.first + span.count; ++row) {
        scale_queries(row, call_.factors.at(row, span.position(row)));
      }
    }
  }

 private:
  static_assert(kMaxProfiles <= kMaxHeadDim);

  Elements slot_of(const PagedPool& pool, PageSlot slot) const {
    return Elements{pool.data, pool.dtype} + pool.offset(slot, kv_head_);
  }

  // The input of a row, which may lie before the call, as the history holds it.
  void load_input(const Stream& stream, const Span& span, int row, float* to) const {
    if (row < span.sequence.begin) {
      const PageSlot slot = call_.conv_pages.locate(span.index, span.position(row));
      load_row(slot.valid() ? slot_of(stream.history, slot) : floats_at(kZeroRow.data()), call_.dim,
               to, padded_);
      return;
    }
    load_row(row_of(stream.input, row, kv_head_), call_.dim, to, padded_);
    if (stream.history.dtype != stream.input.dtype) {
      const Elements rounded{scratch_, stream.history.dtype};
      store_row(to, call_.dim, rounded);
      load_row(rounded, call_.dim, to, padded_);
    }
  }

  void load_taps(const float* filter) const {
    const float* of_head = filter + std::int64_t{kv_head_} * call_.dim * call_.width;
    for (int tap = 0; tap < call_.width; ++tap) {
      for (int i = 0; i < call_.dim; ++i) taps_[tap][i] = of_head[i * call_.width + tap];
      std::fill(taps_[tap] + call_.dim, taps_[tap] + padded_, 0.0F);
    }
  }

  void convolve(const Stream& stream, const Span& span) const {
    const int before = call_.width - 1;
    load_taps(stream.filter);
    for (int t = 0; t < before + span.count; ++t) {
      load_input(stream, span, span.first - before + t, inputs_[t]);
    }
    for (int t = 0; t < span.count; ++t) {
      const int row = span.first + t;
      const PageSlot raw = call_.history_slot(span.index, row, span.position(row));
      if (raw.valid()) store_row(inputs_[before + t], call_.dim, slot_of(stream.history, raw));
      const PageSlot cached = call_.cache_slot(span.index, row, span.position(row));
      if (!cached.valid()) continue;
      for (int i = 0; i < padded_; i += kLanes) {
        Vec sum = load(inputs_[before + t] + i);
        for (int tap = 0; tap <= before; ++tap) {
          sum = hn::MulAdd(load(taps_[tap] + i), load(inputs_[t + tap] + i), sum);
        }
        store(sum, scratch_ + i);
      }
      if (stream.norm != nullptr) normalize(stream.norm, 1);
      store_in_cache(stream, cached);
    }
  }

  void store_in_cache(const Stream& stream, PageSlot slot) const {
    if (stream.cache.dtype != DType::kF8E4M3) {
      store_row(scratch_, call_.dim, slot_of(stream.cache, slot));
      return;
    }
    auto* to = static_cast<std::uint8_t*>(stream.cache.data) + stream.cache.offset(slot, kv_head_);
    for (int i = 0; i < call_.dim; ++i) to[i] = float_to_f8(scratch_[i] / stream.cache_scale);
  }

  void normalize(const float* weight, float factor) const {
    float* const x = scratch_;
    const Vec mean = hn::Div(dot(x, x, padded_), splat(static_cast<float>(call_.dim)));
    const Vec scale = hn::Div(splat(factor), hn::Sqrt(hn::Add(mean, splat(call_.epsilon))));
    for (int i = 0; i < padded_; i += kLanes) {
      store(hn::Mul(hn::Mul(load(x + i), scale), load(weight + i)), x + i);
    }
  }

  void scale_queries(int row, float factor) const {
    for (int head = kv_head_ * group_; head < (kv_head_ + 1) * group_; ++head) {
      load_row(row_of(call_.q, row, head), call_.dim, scratch_, padded_);
      normalize(norms_[0], factor);
      store_row(scratch_, call_.dim, row_of(call_.q_output, row, head));
      if (call_.profiles == 0) continue;
      load_row(row_of(call_.r, row, head), call_.profiles, scratch_, 0);
      for (int i = 0; i < call_.profiles; i += kLanes) {
        store(hn::Mul(load(scratch_ + i), splat(factor)), scratch_ + i);
      }
      store_row(scratch_, call_.profiles, row_of(call_.r_output, row, head));
    }
  }

  void write_padding(int row) const {
    for (int head = kv_head_ * group_; head < (kv_head_ + 1) * group_; ++head) {
      store_row(kZeroRow.data(), call_.dim, row_of(call_.q_output, row, head));
      if (call_.profiles == 0) continue;
      store_row(kZeroRow.data(), call_.profiles, row_of(call_.r_output, row, head));
    }
  }

  const InklingPrepareCall& call_;
  int group_;
  int padded_;
  Matrix norms_;   // of q and of k
  Matrix taps_;    // [tap][channel]
  Matrix inputs_;  // a span, after the width - 1 rows before it
  float* scratch_;
  int kv_head_ = 0;
};

void run_prepare(const Threads& threads, Step& step, const InklingPrepareCall& call) {
  const Arena::Scope scope(step.arena);
  const ThreadArenas arenas(step.arena, threads, [&](Arena& arena) { PrepareTask(arena, call); });
  if (step.planning) return;

  const int rows = call.sequences.rows;
  const std::int64_t tasks = ceil_div<std::int64_t>(rows, kChunkRows) * call.kv_heads;
  threads.parallel_for(tasks, ceil_div(kGrainRows, rows), [&](std::int64_t task, int thread) {
    const int first = static_cast<int>(task / call.kv_heads) * kChunkRows;
    Arena arena = arenas.of(thread);
    PrepareTask(arena, call)
        .run(first, first + std::min(kChunkRows, rows - first),
             static_cast<int>(task % call.kv_heads));
  });
}

}  // namespace
}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attnkit::cpu {

void inkling_prepare(const Machine& machine, Step& step, const InklingPrepareCall& call) {
  step.log.ran("cpu_inkling_prepare");
  ATTNKIT_FOR_TARGET(machine.target, run_prepare)(machine.threads, step, call);
}

}  // namespace attnkit::cpu
#endif
