// The online softmax: what each query has gathered from the keys so far.
#if defined(ATTNKIT_CPU_ATTENTION_SOFTMAX_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNKIT_CPU_ATTENTION_SOFTMAX_INL
#undef ATTNKIT_CPU_ATTENTION_SOFTMAX_INL
#else
#define ATTNKIT_CPU_ATTENTION_SOFTMAX_INL
#endif

#include <cmath>
#include <limits>

#include "cpu/attention_rows-inl.hpp"
#include "cpu/math-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {

inline constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

struct KeyRange {
  int begin = 0;
  int end = 0;

  int size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  KeyRange within(KeyRange other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  KeyRange relative_to(int origin) const { return {begin - origin, end - origin}; }
  KeyRange rounded_out(int multiple) const {
    return {begin - begin % multiple, round_up(end, multiple)};
  }
  KeyRange whole_vectors() const { return rounded_out(kLanes); }
  bool equals(KeyRange other) const { return begin == other.begin && end == other.end; }
};

/// A view of rows that each hold, for weights w = exp(logit - shift): the sum of w * value, the sum
/// of w spread over a vector's lanes, and the shift in every lane.
class RunningSoftmax {
 public:
  RunningSoftmax(Arena& arena, int rows, int dim)
      : padded_(round_up(dim, kLanes)), rows_(skewed_matrix(arena, rows, padded_ + 2 * kLanes)) {}

  RunningSoftmax from_row(int row) const {
    RunningSoftmax rest = *this;
    rest.rows_.data = rows_[row];
    return rest;
  }

  const Matrix& value_sums() const { return rows_; }

  void clear(int rows) const {
    for (int row = 0; row < rows; ++row) {
      std::fill(rows_[row], shift(row), 0.0F);
      // Finite, so that a logit of minus infinity has weight zero even if it comes first.
      store(splat(std::numeric_limits<float>::lowest()), shift(row));
    }
  }

  /// Turns the logits in `columns` into weights, and counts them. The caller adds their values.
  HWY_INLINE void weigh(int row, float* logits, KeyRange columns) const {
    const auto [begin, end] = columns.whole_vectors();
    for (int i = begin; i < columns.begin; ++i) logits[i] = kMinusInfinity;
    for (int i = columns.end; i < end; ++i) logits[i] = kMinusInfinity;
    Vec largest = load(logits + begin);
    for (int i = begin + kLanes; i < end; i += kLanes) largest = hn::Max(largest, load(logits + i));
    if (!hn::AllFalse(kFloats, hn::Gt(largest, hn::Add(load(shift(row)), splat(kHeadroom))))) {
      raise_shift(row, hn::MaxOfLanes(kFloats, largest));
    }
    const Vec row_shift = load(shift(row));
    Vec sum = zero();
    for (int i = begin; i < end; i += kLanes) {
      const Vec weights = exp(hn::Sub(load(logits + i), row_shift));
      store(weights, logits + i);
      sum = hn::Add(sum, weights);
    }
    store(hn::Add(load(weight_sums(row)), sum), weight_sums(row));
  }

  /// Takes in what the same query gathered from other keys.
  void merge(int row, const RunningSoftmax& other) const {
    const Vec other_shift = load(other.shift(row));
    raise_shift(row, hn::Max(load(shift(row)), other_shift));
    const Vec factor = exp(hn::Sub(other_shift, load(shift(row))));
    for (int i = 0; i < padded_ + kLanes; i += kLanes) {
      store(hn::MulAdd(load(other.rows_[row] + i), factor, load(rows_[row] + i)), rows_[row] + i);
    }
  }

  /// Turns the row's value sums into `scale` times the output, which is zero if no key had weight.
  /// Returns the log-sum-exp.
  float finish(int row, float scale) const {
    const float sum = hn::GetLane(total(load(weight_sums(row))));
    scale_row(row, padded_, splat(sum == 0 ? 0 : scale / sum));
    return *shift(row) + std::log(sum);
  }

 private:
  // Logits may pass the shift by this much, so after a row's first keys it seldom moves.
  static constexpr float kHeadroom = 4;

  float* weight_sums(int row) const { return rows_[row] + padded_; }
  float* shift(int row) const { return rows_[row] + padded_ + kLanes; }

  void scale_row(int row, int count, Vec factor) const {
    float* const sums = rows_[row];
    for (int i = 0; i < count; i += kLanes) store(hn::Mul(load(sums + i), factor), sums + i);
  }

  void raise_shift(int row, Vec to) const {
    scale_row(row, padded_ + kLanes, exp(hn::Sub(load(shift(row)), to)));
    store(to, shift(row));
  }

  int padded_;
  Matrix rows_;
};

}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
