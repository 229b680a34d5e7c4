// The causal convolution of a run of channels, shared by its own kernel and the mixer.
#if defined(ATTNKIT_CPU_CONV_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNKIT_CPU_CONV_INL
#undef ATTNKIT_CPU_CONV_INL
#else
#define ATTNKIT_CPU_CONV_INL
#endif

#include "core/drafts.hpp"
#include "cpu/math-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {

/// The most tokens that a kernel holds at a time.
inline constexpr int kChunkTokens = 12;

/// Neighbouring channels of one head.
struct ChannelRun {
  int head = 0;
  int first_in_head = 0;
  int first_channel = 0;  // in the filter and the history
  int count = 0;          // at most kMaxHeadDim
};

inline Elements history_row(const HistoryPool& pool, int slot, int row, const ChannelRun& run) {
  return Elements{pool.data, pool.dtype} + pool.offset(slot, row, run.first_channel);
}

/// Copies `count` elements of one type between strided places.
inline void copy_strided(Elements from, std::int64_t from_stride, void* to, std::int64_t to_stride,
                         int count) {
  from.visit([=]<class T>(const T* source) {
    for (int i = 0; i < count; ++i) static_cast<T*>(to)[i * to_stride] = source[i * from_stride];
  });
}

/// Entry `index` of the sequence's history, which is zero if it is fresh.
inline void load_history(const HistoryPool& pool, const Sequence& sequence, int index,
                         const ChannelRun& run, float* to, int padded) {
  if (sequence.fresh) {
    std::fill_n(to, padded, 0.0F);
    return;
  }
  Elements row = history_row(pool, sequence.slot, sequence.resume_row + index, run);
  std::array<float, kMaxHeadDim> gathered;
  if (pool.channel_stride != 1) {
    copy_strided(row, pool.channel_stride, gathered.data(), 1, run.count);
    row.data = gathered.data();
  }
  load_row(row, run.count, to, padded);
}

/// Of the old history followed by the sequence's inputs, entries [first, end) go to the rows of
/// `slot` that lie `dropped` earlier.
struct HistorySpan {
  int slot, first, end, dropped;
};

inline void store_history(const ConvPart& conv, const Rows& input, const Sequence& sequence,
                          const ChannelRun& run, const HistorySpan& span) {
  const HistoryPool& pool = conv.history;
  const int old_rows = conv.width - 1;
  const int padded = round_up(run.count, kLanes);
  std::array<float, kMaxHeadDim> values;
  std::array<float, kMaxHeadDim> narrowed;
  for (int index = span.first; index < span.end; ++index) {
    if (index < old_rows) {
      load_history(pool, sequence, index, run, values.data(), padded);
    } else {
      const Elements row = row_of(input, sequence.begin + index - old_rows, run.head);
      load_row(row + run.first_in_head, run.count, values.data(), padded);
    }
    const Elements row = history_row(pool, span.slot, index - span.dropped, run);
    if (pool.channel_stride == 1) {
      store_row(values.data(), run.count, row);
    } else {
      const Elements staged{narrowed.data(), pool.dtype};
      store_row(values.data(), run.count, staged);
      copy_strided(staged, 1, row.data, pool.channel_stride, run.count);
    }
  }
}

/// Saves the checkpoints of a live sequence, and moves its history past its tokens. Every reader of
/// the old one must have finished.
inline void advance_history(const ConvPart& conv, const Rows& input, const Sequences& sequences,
                            int index, const ChannelRun& run) {
  const Sequence sequence = sequence_with_drafts(sequences, index);
  const int old_rows = conv.width - 1;
  for_each_save_point(sequences, index, sequence, [&](const SavePoint& point) {
    store_history(conv, input, sequence, run,
                  {point.slot, point.length, point.length + old_rows, point.length});
  });
  const int dropped = sequence.speculative ? 1 : sequence.length;
  HistorySpan span{sequence.slot, dropped, old_rows + sequence.length, dropped};
  if (has_drafts(sequences, sequence)) {
    span.first = sequence.fresh ? 0 : old_rows;
    span.dropped = 0;
  }
  store_history(conv, input, sequence, run, span);
}

/// Slides along a sequence a chunk at a time. It only reads the history.
class Convolver {
 public:
  /// `padded` is the stride of the output: a multiple of kLanes that holds any run.
  Convolver(Arena& arena, int width, int padded)
      : padded_(padded),
        taps_(arena, width + 1, padded),
        window_(arena, width - 1 + kChunkTokens, padded) {}

  void start(const ConvPart& conv, const Rows& input, const Sequence& sequence,
             const Lineage& lineage, const ChannelRun& run) {
    conv_ = &conv;
    input_ = &input;
    run_ = run;
    sequence_ = sequence;
    lineage_ = lineage;
    load_taps();
    for (int index = 0; index < conv.width - 1; ++index) {
      load_history(conv.history, sequence, index, run, window_[index], padded_);
    }
  }

  /// Convolves the next `tokens`, which begin at row `first`. Only the last chunk may be short.
  void next(int first, int tokens, const Matrix& output) const {
    const int old_rows = conv_->width - 1;
    for (int t = 0; t < tokens; ++t) load_input(first + t, window_[old_rows + t]);
    for (int t = 0; t < tokens; ++t) {
      if (lineage_.of_drafts()) load_ancestors(first + t - sequence_.begin, t);
      conv_->width == kCommonWidth ? filter(kCommonWidth, window_[t], output[t])
                                   : filter(conv_->width, window_[t], output[t]);
    }
    if (conv_->silu) activate<silu>(output.data, tokens * padded_);
    if (first + tokens < sequence_.begin + sequence_.length) {
      std::copy(window_[tokens], window_[tokens + old_rows], window_[0]);
    }
  }

 private:
  static constexpr int kCommonWidth = 4;

  Elements input_row(int row) const { return row_of(*input_, row, run_.head) + run_.first_in_head; }

  // Turns the weights so that channels lie along the lanes. The bias follows the last tap.
  void load_taps() const {
    const int width = conv_->width;
    const float* weight = conv_->weight + std::int64_t{run_.first_channel} * width;
    std::int64_t i = 0;
    for (; width == kCommonWidth && i + kLanes <= run_.count; i += kLanes) {
      Vec taps[kCommonWidth];
      hn::LoadInterleaved4(kFloats, weight + i * width, taps[0], taps[1], taps[2], taps[3]);
      for (int j = 0; j < kCommonWidth; ++j) store(taps[j], taps_[j] + i);
    }
    for (; i < padded_; ++i) {
      for (int j = 0; j < width; ++j) taps_[j][i] = i < run_.count ? weight[i * width + j] : 0;
    }
    if (conv_->bias != nullptr) {
      load_row(floats_at(conv_->bias + run_.first_channel), run_.count, taps_[width], padded_);
    } else {
      std::fill_n(taps_[width], padded_, 0.0F);
    }
  }

  // Rounds as the history would, so that it does not matter where a sequence is cut.
  void load_input(int row, float* to) const {
    load_row(input_row(row), run_.count, to, padded_);
    const DType stored = conv_->history.dtype;
    if (stored == input_->dtype || stored == DType::kF32) return;
    std::array<std::uint16_t, kMaxHeadDim> narrowed;
    store_row(to, run_.count, {narrowed.data(), stored});
    load_row({narrowed.data(), stored}, run_.count, to, padded_);
  }

  // A draft that starts another branch needs other rows before it than the window holds.
  void load_ancestors(int token, int first_row) const {
    if (lineage_.parent(token) == token - 1) return;
    const int old_rows = conv_->width - 1;
    for (int row = first_row + old_rows - 1; row >= first_row; --row) {
      token = lineage_.parent(token);
      token >= 0
          ? load_input(sequence_.begin + token, window_[row])
          : load_history(conv_->history, sequence_, old_rows + token, run_, window_[row], padded_);
    }
  }

  HWY_INLINE void filter(int width, const float* window, float* HWY_RESTRICT output) const {
    const std::int64_t padded = padded_;
    const float* taps = taps_.data;
    for (std::int64_t i = 0; i < padded; i += kLanes) {
      Vec sum = load(taps + width * padded + i);
      for (int j = 0; j < width; ++j) {
        sum = hn::MulAdd(load(taps + j * padded + i), load(window + j * padded + i), sum);
      }
      store(sum, output + i);
    }
  }

  int padded_;
  Matrix taps_;
  Matrix window_;  // the history, then the chunk's inputs
  const ConvPart* conv_ = nullptr;
  const Rows* input_ = nullptr;
  ChannelRun run_;
  Sequence sequence_;
  Lineage lineage_;
};

}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
