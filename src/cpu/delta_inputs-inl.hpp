// Turns one value head's activations into what the recurrence consumes, a chunk at a time:
// convolution (in the mixer), the norms of q and k, and the gates.
#if defined(ATTNKIT_CPU_DELTA_INPUTS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNKIT_CPU_DELTA_INPUTS_INL
#undef ATTNKIT_CPU_DELTA_INPUTS_INL
#else
#define ATTNKIT_CPU_DELTA_INPUTS_INL
#endif

#include <cmath>
#include <optional>

#include "cpu/conv-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {

/// The value channels that one tile of accumulators spans.
inline constexpr int kStripValues = kTileVectors * kLanes;
/// State rows that are worked on together.
inline constexpr int kRowBlock = 4;

/// A head's sizes, padded so that no loop needs a remainder. The padding holds zeros.
struct HeadShape {
  int keys;
  int values;

  explicit HeadShape(const DeltaRuleCall& call)
      : keys(round_up(call.key_dim, std::max(kLanes, kRowBlock))),
        values(round_up(call.value_dim, std::max(kStripValues, kRowBlock))) {}
};

/// Up to kChunkTokens tokens of one head.
struct Chunk {
  HeadShape shape;
  Matrix q;
  Matrix k;
  Matrix v;
  Matrix decay;      // e^g, per key channel even where the gate is per head
  float* log_decay;  // the sum of g over the tokens
  Matrix output;
  std::array<float, round_up(kChunkTokens, kLanes)> beta{};
  int tokens = 0;

  Chunk(Arena& arena, HeadShape head_shape)
      : shape(head_shape),
        q(arena, kChunkTokens, shape.keys),
        k(arena, kChunkTokens, shape.keys),
        v(arena, kChunkTokens, shape.values),
        decay(arena, kChunkTokens, shape.keys),
        log_decay(arena.take_array<float>(shape.keys)),
        output(arena, kChunkTokens, shape.values) {}
};

inline int key_head_of(const DeltaRuleCall& call, int value_head) {
  return value_head / (call.value_heads / call.key_heads);
}

inline ChannelRun whole_head(int head, int dim) { return {head, 0, head * dim, dim}; }

/// One head of q, k or v, convolved on the way if there is a filter.
class HeadStream {
 public:
  HeadStream(Arena& arena, const Rows& rows, const ConvPart* conv, int dim, int padded)
      : rows_(rows), conv_(conv), dim_(dim), padded_(padded) {
    if (conv != nullptr) convolver_.emplace(arena, conv->width, padded);
  }

  /// Asks for what `start` and the first token will read.
  void prefetch_start(const Sequence& sequence, int head) const {
    prefetch_row(row_of(rows_, sequence.begin, head), dim_);
    if (conv_ == nullptr) return;
    const int taps = dim_ * conv_->width;
    prefetch_row(floats_at(conv_->weight + std::int64_t{head} * taps), taps);
    const HistoryPool& pool = conv_->history;
    if (sequence.fresh || pool.channel_stride != 1) return;
    for (int row = sequence.resume_row; row < sequence.resume_row + conv_->width - 1; ++row) {
      prefetch_row(history_row(pool, sequence.slot, row, whole_head(head, dim_)), dim_);
    }
  }

  void start(const Sequence& sequence, const Lineage& lineage, int head) {
    head_ = head;
    if (convolver_) convolver_->start(*conv_, rows_, sequence, lineage, whole_head(head, dim_));
  }

  void next(int first, int tokens, const Matrix& to) const {
    if (convolver_) {
      convolver_->next(first, tokens, to);
      return;
    }
    for (int t = 0; t < tokens; ++t)
      load_row(row_of(rows_, first + t, head_), dim_, to[t], padded_);
  }

 private:
  const Rows& rows_;
  const ConvPart* conv_;
  std::optional<Convolver> convolver_;
  int dim_;
  int padded_;
  int head_ = 0;
};

class ChunkReader {
 public:
  /// `mixer` is null for the plain rule.
  ChunkReader(Arena& arena, const DeltaRuleCall& call, const MixerCall* mixer, HeadShape shape)
      : call_(call),
        q_(arena, call.q, mixer != nullptr ? &mixer->q_conv : nullptr, call.key_dim, shape.keys),
        k_(arena, call.k, mixer != nullptr ? &mixer->k_conv : nullptr, call.key_dim, shape.keys),
        v_(arena, call.v, mixer != nullptr ? &mixer->v_conv : nullptr, call.value_dim,
           shape.values),
        channel_decay_(arena, call.decay, nullptr, call.key_dim, shape.keys),
        dt_bias_(arena.take_array<float>(shape.keys)),
        keys_(shape.keys) {}

  void start(const Sequence& sequence, int head) {
    head_ = head;
    const int key_head = key_head_of(call_, head);
    // In decode these are all cold, and their misses should overlap.
    q_.prefetch_start(sequence, key_head);
    k_.prefetch_start(sequence, key_head);
    v_.prefetch_start(sequence, head);
    const Lineage lineage(call_.sequences, sequence);
    q_.start(sequence, lineage, key_head);
    k_.start(sequence, lineage, key_head);
    v_.start(sequence, lineage, head);
    channel_decay_.start(sequence, lineage, head);
    const bool gated = call_.decay_gate != ops::DecayGate::kIdentity;
    rate_ = gated ? std::exp(call_.a_log[head]) : 0;
    if (gated && call_.per_channel) {
      const float* bias = call_.dt_bias + std::int64_t{head} * call_.key_dim;
      load_row(floats_at(bias), call_.key_dim, dt_bias_, keys_);
    } else {
      std::fill_n(dt_bias_, keys_, gated ? call_.dt_bias[head] : 0);
    }
  }

  /// Reads the next `tokens`, which begin at row `first`.
  void next(int first, int tokens, Chunk& chunk) const {
    chunk.tokens = tokens;
    q_.next(first, tokens, chunk.q);
    normalise(chunk.q, tokens, 1 / std::sqrt(static_cast<float>(call_.key_dim)));
    k_.next(first, tokens, chunk.k);
    normalise(chunk.k, tokens, 1);
    v_.next(first, tokens, chunk.v);
    call_.per_channel ? read_channel_decay(first, chunk) : read_head_decay(first, chunk);
    chunk.beta = read_scalars(call_.beta, first, tokens);
    if (call_.beta_sigmoid) activate<sigmoid>(chunk.beta.data(), tokens);
  }

 private:
  using PerToken = decltype(Chunk::beta);

  void normalise(const Matrix& rows, int tokens, float length) const {
    const int keys = keys_;
    PerToken scales{};
    for (int t = 0; t < tokens; ++t) scales[t] = hn::GetLane(dot(rows[t], rows[t], keys));
    for (int t = 0; t < tokens; t += kLanes) {
      const Vec squares = hn::Add(load(&scales[t]), splat(static_cast<float>(kL2NormEpsilon)));
      store(hn::Div(splat(length), hn::Sqrt(squares)), &scales[t]);
    }
    for (int t = 0; t < tokens; ++t) {
      float* row = rows[t];
      const Vec scale = splat(scales[t]);
      for (int i = 0; i < keys; i += kLanes) store(hn::Mul(load(row + i), scale), row + i);
    }
  }

  PerToken read_scalars(const Rows& rows, int first, int tokens) const {
    PerToken gathered{};
    PerToken values{};
    copy_strided(row_of(rows, first, head_), rows.token_stride, gathered.data(), 1, tokens);
    load_row({gathered.data(), rows.dtype}, values.size(), values.data(), values.size());
    return values;
  }

  // Turns rows of `width` gate inputs into log-decays. A head's gate is one row along the tokens.
  void apply_gate(float* values, int rows, int width) const {
    if (call_.decay_gate == ops::DecayGate::kIdentity) return;
    const bool bounded = call_.decay_gate == ops::DecayGate::kBounded;
    const Vec before = splat(bounded ? rate_ : 1);
    const Vec after = splat(bounded ? call_.lower_bound : -rate_);
    const int count = rows * width;
    for (int i = 0; i < width; i += kLanes) {
      const Vec bias = load(dt_bias_ + (call_.per_channel ? i : 0));
      for (int at = i; at < count; at += width) {
        store(hn::Mul(hn::Add(load(values + at), bias), before), values + at);
      }
    }
    bounded ? activate<sigmoid>(values, count) : activate<softplus>(values, count);
    for (int i = 0; i < count; i += kLanes) store(hn::Mul(load(values + i), after), values + i);
  }

  void read_channel_decay(int first, Chunk& chunk) const {
    const Matrix decay = chunk.decay;
    const int tokens = chunk.tokens;
    channel_decay_.next(first, tokens, decay);
    apply_gate(decay.data, tokens, keys_);
    for (int i = 0; i < keys_; i += kLanes) {
      Vec sum = zero();
      for (int t = 0; t < tokens; ++t) {
        const Vec g = load(decay[t] + i);
        sum = hn::Add(sum, g);
        store(exp(g), decay[t] + i);
      }
      store(sum, chunk.log_decay + i);
    }
  }

  void read_head_decay(int first, Chunk& chunk) const {
    PerToken logs = read_scalars(call_.decay, first, chunk.tokens);
    apply_gate(logs.data(), 1, chunk.tokens);
    PerToken factors{};
    for (int t = 0; t < chunk.tokens; t += kLanes) store(exp(load(&logs[t])), &factors[t]);
    float sum = 0;
    for (int t = 0; t < chunk.tokens; ++t) {
      sum += logs[t];
      for (int i = 0; i < keys_; i += kLanes) store(splat(factors[t]), chunk.decay[t] + i);
    }
    for (int i = 0; i < keys_; i += kLanes) store(splat(sum), chunk.log_decay + i);
  }

  const DeltaRuleCall& call_;
  HeadStream q_;
  HeadStream k_;
  HeadStream v_;
  HeadStream channel_decay_;
  float* dt_bias_;
  int keys_;
  int head_ = 0;
  float rate_ = 0;  // e^a_log
};

}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
