// The delta rule for a chunk of tokens at once, on a state S of [keys, values]. Let D(j, i) be the
// product of the decays of the tokens after j up to i, and D(i) that from the chunk's start:
//
//   u_i = beta_i (v_i - S'(D(i) k_i) - sum over j <  i of (k_i . D(j, i) k_j) u_j)
//   o_i =               S'(D(i) q_i) + sum over j <= i of (q_i . D(j, i) k_j) u_j
//   S   = diag(D(last)) S + sum over j of (D(j, last) k_j) u_j'
//
// Decays are only ever multiplied, so no gate can overflow, and u comes by forward substitution.
// Nearly all the work is two matrix products, which take the state through L1 a strip at a time.
#if defined(ATTNKIT_CPU_DELTA_CHUNK_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNKIT_CPU_DELTA_CHUNK_INL
#undef ATTNKIT_CPU_DELTA_CHUNK_INL
#else
#define ATTNKIT_CPU_DELTA_CHUNK_INL
#endif

#include "cpu/delta_inputs-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {

/// A register tile of a matrix product, one strip wide.
template <int kRows>
struct StripTile {
  Vec sums[kRows][kTileVectors];

  HWY_INLINE StripTile() {
    for (auto& row : sums) {
      for (Vec& sum : row) sum = zero();
    }
  }

  /// Adds a[row * a_row_stride + i * a_step] * b[i][column] for i in [0, depth).
  HWY_INLINE void accumulate(const float* a, std::int64_t a_row_stride, std::int64_t a_step,
                             const float* b, std::int64_t b_stride, int depth) {
    for (int i = 0; i < depth; ++i, a += a_step, b += b_stride) {
      Vec right[kTileVectors];
      for (int c = 0; c < kTileVectors; ++c) right[c] = load(b + c * kLanes);
      for (int r = 0; r < kRows; ++r) {
        const Vec left = splat(a[r * a_row_stride]);
        for (int c = 0; c < kTileVectors; ++c) sums[r][c] = hn::MulAdd(left, right[c], sums[r][c]);
      }
    }
  }

  HWY_INLINE void save(float* to, std::int64_t stride) const {
    for (int r = 0; r < kRows; ++r, to += stride) {
      for (int c = 0; c < kTileVectors; ++c) store(sums[r][c], to + c * kLanes);
    }
  }
};

/// Rows that will be needed soon. Asked for all at once they would stall the core, so the products
/// ask for one now and then.
class UpcomingRows {
 public:
  void add(const Rows& tensor, int first, int tokens, int head, int dim) {
    const Elements row = row_of(tensor, first, head);
    for (int t = 0; t < tokens; ++t) rows_[size_++] = {row + t * tensor.token_stride, dim};
  }

  HWY_INLINE void prefetch_one() {
    if (next_ == size_) return;
    prefetch_row(rows_[next_].start, rows_[next_].count);
    ++next_;
  }

 private:
  static constexpr int kMaxTensors = 6;
  struct Row {
    Elements start;
    int count;
  };

  std::array<Row, kMaxTensors * kChunkTokens> rows_;
  int size_ = 0;
  int next_ = 0;
};

class ChunkStep {
 public:
  ChunkStep(Arena& arena, HeadShape shape)
      : probes_(arena, 2 * kChunkTokens, shape.keys),
        faded_k_(arena, kChunkTokens, shape.keys),
        overlaps_(arena, 2 * kChunkTokens, kChunkTokens),
        readings_(arena, 2 * kChunkTokens, kStripValues),
        u_(arena, kChunkTokens, kStripValues),
        state_decay_(arena.take_array<float>(shape.keys)) {}

  void apply(const Chunk& chunk, const Matrix& state, UpcomingRows& upcoming) const {
    decay_from_start(chunk);
    find_overlaps(chunk);
    for (int value = 0; value < chunk.shape.values; value += kStripValues) {
      read_strip(chunk, state.data + value, state.stride);
      substitute(chunk, value);
      update_strip(chunk, state.data + value, state.stride, upcoming);
    }
  }

 private:
  static_assert(2 * kChunkTokens % kTileRows == 0);

  HWY_NOINLINE void decay_from_start(const Chunk& chunk) const {
    for (int i = 0; i < chunk.shape.keys; i += kLanes) {
      Vec decay = splat(1);
      for (std::int64_t t = 0; t < chunk.tokens; ++t) {
        decay = hn::Mul(decay, load(chunk.decay[t] + i));
        store(hn::Mul(decay, load(chunk.k[t] + i)), probes_[2 * t] + i);
        store(hn::Mul(decay, load(chunk.q[t] + i)), probes_[2 * t + 1] + i);
      }
      // The state meets this factor again and again, so it is rounded once instead of per token.
      store(exp(load(chunk.log_decay + i)), state_decay_ + i);
    }
  }

  // Fades each key token by token, taking its products with the k and q that it passes.
  HWY_NOINLINE void find_overlaps(const Chunk& chunk) const {
    const int keys = chunk.shape.keys;
    for (std::int64_t t = 0; t < chunk.tokens; ++t) {
      const float* k = chunk.k[t];
      const float* q = chunk.q[t];
      const float* decay = chunk.decay[t];
      for (int j = 0; j < t; ++j) {
        float* earlier = faded_k_[j];
        Vec with_k = zero();
        Vec with_q = zero();
        for (int i = 0; i < keys; i += kLanes) {
          const Vec faded = hn::Mul(load(earlier + i), load(decay + i));
          store(faded, earlier + i);
          with_k = hn::MulAdd(faded, load(k + i), with_k);
          with_q = hn::MulAdd(faded, load(q + i), with_q);
        }
        overlaps_[2 * t][j] = hn::GetLane(total(with_k));
        overlaps_[2 * t + 1][j] = hn::GetLane(total(with_q));
      }
      overlaps_[2 * t + 1][t] = hn::GetLane(dot(k, q, keys));
      for (int i = 0; i < keys; i += kLanes) store(load(k + i), faded_k_[t] + i);
    }
  }

  // A short chunk's last tile also multiplies stale rows, whose results are never read.
  HWY_NOINLINE void read_strip(const Chunk& chunk, const float* strip, std::int64_t stride) const {
    for (int row = 0; row < 2 * chunk.tokens; row += kTileRows) {
      StripTile<kTileRows> tile;
      tile.accumulate(probes_[row], probes_.stride, 1, strip, stride, chunk.shape.keys);
      tile.save(readings_[row], kStripValues);
    }
  }

  HWY_NOINLINE void substitute(const Chunk& chunk, int value) const {
    for (std::int64_t t = 0; t < chunk.tokens; ++t) {
      StripTile<2> tile;
      for (int r = 0; r < 2; ++r) {
        for (int c = 0; c < kTileVectors; ++c) {
          tile.sums[r][c] = load(readings_[2 * t + r] + c * kLanes);
        }
      }
      tile.accumulate(overlaps_[2 * t], kChunkTokens, 1, u_[0], kStripValues, static_cast<int>(t));
      const Vec beta = splat(chunk.beta[t]);
      const Vec k_dot_q = splat(overlaps_[2 * t + 1][t]);
      for (int c = 0; c < kTileVectors; ++c) {
        const int at = c * kLanes;
        const Vec u = hn::Mul(beta, hn::Sub(load(chunk.v[t] + value + at), tile.sums[0][c]));
        store(u, u_[t] + at);
        store(hn::MulAdd(k_dot_q, u, tile.sums[1][c]), chunk.output[t] + value + at);
      }
    }
  }

  HWY_NOINLINE void update_strip(const Chunk& chunk, float* strip, std::int64_t stride,
                                 UpcomingRows& upcoming) const {
    for (int key = 0; key < chunk.shape.keys; key += kRowBlock, strip += kRowBlock * stride) {
      upcoming.prefetch_one();
      StripTile<kRowBlock> tile;
      const float* row = strip;
      for (int r = 0; r < kRowBlock; ++r, row += stride) {
        const Vec decay = splat(state_decay_[key + r]);
        for (int c = 0; c < kTileVectors; ++c) {
          tile.sums[r][c] = hn::Mul(decay, load(row + c * kLanes));
        }
      }
      tile.accumulate(faded_k_[0] + key, 1, faded_k_.stride, u_[0], kStripValues, chunk.tokens);
      tile.save(strip, stride);
    }
  }

  // Matrices of 2 * kChunkTokens rows hold a token's row for k, then its row for q.
  Matrix probes_;    // D(i) k_i and D(i) q_i
  Matrix faded_k_;   // D(j, last) k_j
  Matrix overlaps_;  // their coefficients of u_j
  Matrix readings_;  // the probes times one strip of the state
  Matrix u_;         // for that strip
  float* state_decay_;
};

}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
