#include <algorithm>

#include "reference/operations.hpp"
#include "reference/support.hpp"

namespace attnkit::reference {
namespace {

// A new token of a live sequence.
struct Token {
  int index;
  PagedSequence sequence;
  int row;
  int position;
};

// One of the two convolved signals.
struct Stream {
  const Rows& input;
  const float* filter;
  const PagedPool& history;
};

Vector normalized(const Vector& values, const float* weight, double epsilon) {
  const double rms =
      std::sqrt(sum_of_squares(values) / static_cast<double>(values.size()) + epsilon);
  Vector result = scaled(values, 1 / rms);
  for (double& value : result) value *= *weight++;
  return result;
}

double length_factor(const LengthFactors& factors, const Token& token) {
  if (factors.source == LengthFactors::Source::kNone) return 1;
  if (factors.source == LengthFactors::Source::kGiven) return factors.given[token.row];
  return 1 + factors.alpha * std::log(std::max(1.0, (token.position + 1.0) / factors.floor));
}

// The stream's input `back` positions before the token, as the history holds it or will.
Vector raw_input(const InklingPrepareCall& call, const Stream& stream, const Token& token, int head,
                 int back) {
  if (token.position - back < token.sequence.past) {
    const PageSlot slot = call.conv_pages.locate(token.index, token.position - back);
    return slot.valid() ? load_slot(stream.history, slot, head, call.dim) : Vector(call.dim);
  }
  Vector values = load_head(stream.input, token.row - back, head, call.dim);
  for (double& value : values) value = rounded_to(stream.history.dtype, value);
  return values;
}

// Stores the token's input, and returns it plus its convolution.
Vector convolve(const InklingPrepareCall& call, const Stream& stream, const Token& token,
                int head) {
  Vector sum = raw_input(call, stream, token, head, 0);
  store_slot(stream.history, call.history_slot(token.index, token.row, token.position), head, sum);
  for (int tap = 0; tap < call.width; ++tap) {
    const Vector input = raw_input(call, stream, token, head, call.width - 1 - tap);
    for (int i = 0; i < call.dim; ++i) {
      sum[i] += stream.filter[(head * call.dim + i) * call.width + tap] * input[i];
    }
  }
  return sum;
}

void prepare_token(const InklingPrepareCall& call, const Token& token) {
  const KvPools& cache = call.cache;
  const PageSlot slot = call.cache_slot(token.index, token.row, token.position);
  for (int head = 0; head < call.kv_heads; ++head) {
    const Vector k = convolve(call, {call.k, call.k_filter, call.k_history}, token, head);
    const Vector v = convolve(call, {call.v, call.v_filter, call.v_history}, token, head);
    store_slot(cache.keys, slot, head,
               scaled(normalized(k, call.k_norm, call.epsilon), 1.0 / cache.k_scale));
    store_slot(cache.values, slot, head, scaled(v, 1.0 / cache.v_scale));
  }
  const double factor = length_factor(call.factors, token);
  for (int head = 0; head < call.heads; ++head) {
    const Vector q = load_head(call.q, token.row, head, call.dim);
    const Vector r = load_head(call.r, token.row, head, call.profiles);
    store_head(call.q_output, token.row, head,
               scaled(normalized(q, call.q_norm, call.epsilon), factor));
    store_head(call.r_output, token.row, head, scaled(r, factor));
  }
}

}  // namespace

void inkling_prepare(const InklingPrepareCall& call) {
  for_each_task(call.sequences.rows, [&](std::int64_t task) {
    const auto row = static_cast<int>(task);
    const int index = call.sequences.owner_of(row);
    const PagedSequence sequence = index < 0 ? PagedSequence{} : call.sequences.at(index);
    if (sequence.live()) {
      prepare_token(call, {index, sequence, row, sequence.past + row - sequence.begin});
      return;
    }
    for (int head = 0; head < call.heads; ++head) {
      store_head(call.q_output, row, head, Vector(call.dim));
      store_head(call.r_output, row, head, Vector(call.profiles));
    }
  });
}

}  // namespace attnkit::reference
