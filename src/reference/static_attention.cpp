#include <algorithm>
#include <complex>

#include "core/static_calls.hpp"
#include "reference/operations.hpp"
#include "reference/support.hpp"

namespace attnkit::reference {
namespace {

using Pairs = std::vector<std::complex<double>>;

Pairs as_pairs(const Vector& head, RopeLayout layout) {
  const std::size_t half = head.size() / 2;
  Pairs pairs;
  for (std::size_t i = 0; i < half; ++i) {
    layout == RopeLayout::kInterleaved ? pairs.emplace_back(head[2 * i], head[2 * i + 1])
                                       : pairs.emplace_back(head[i], head[i + half]);
  }
  return pairs;
}

Vector as_channels(const Pairs& pairs, RopeLayout layout) {
  Vector head;
  for (const std::complex<double>& pair : pairs) {
    head.push_back(pair.real());
    if (layout == RopeLayout::kInterleaved) head.push_back(pair.imag());
  }
  for (const std::complex<double>& pair : pairs) {
    if (layout == RopeLayout::kHalfSplit) head.push_back(pair.imag());
  }
  return head;
}

Pairs turns_at(const RotateCall& call, std::int64_t position) {
  Pairs turns;
  for (int i = 0; i < call.dim / 2; ++i) {
    const auto entry = [&](const Rows& table) {
      return load_element(table.data, table.dtype, table.offset(position, 0) + i);
    };
    turns.push_back(call.paged
                        ? std::polar(1.0, static_cast<double>(position) * call.frequencies[i])
                        : std::complex(entry(call.cos), entry(call.sin)));
  }
  return turns;
}

Vector finish_head(const RotateCall& call, Vector head, const float* gain, const Pairs& turns) {
  const auto normalize = [&] {
    const double root = std::sqrt(sum_of_squares(head) / call.dim + call.epsilon);
    for (int i = 0; i < call.dim; ++i) head[i] *= gain[i] / root;
  };
  if (call.norm == HeadNorm::kBeforeRope) normalize();
  Pairs pairs = as_pairs(head, call.input_layout);
  for (std::size_t i = 0; i < pairs.size(); ++i) pairs[i] *= turns[i];
  head = as_channels(pairs, call.input_layout);
  if (call.norm == HeadNorm::kAfterRope) normalize();
  return as_channels(as_pairs(head, call.input_layout), call.output_layout);
}

void attend(const MaskedAttentionCall& call, int sequence, int row, int head) {
  const int token = sequence * call.length + row;
  const int kv_head = head / (call.heads / call.kv_heads);
  const auto slot_of = [&](int column) {
    return PageSlot{sequence, column - call.segment_of(column).first_column};
  };
  const auto hidden = [&](int column) {
    return load_element(call.mask.data, call.mask.dtype, call.mask.offset(row, 0) + column) != 0;
  };

  const Vector query = load_head(call.q, token, head, call.dim);
  std::vector<int> columns;
  Vector weights;
  for (int column = 0; column < call.columns(); ++column) {
    if (hidden(column) && !call.masked_softmax) continue;
    const StridedPool& keys = call.segment_of(column).keys;
    const std::int64_t first = keys.offset(slot_of(column), kv_head);
    double score = 0;
    for (int i = 0; i < call.dim; ++i) {
      score += query[i] * load_element(keys.data, keys.dtype, first + i * keys.channel_stride);
    }
    columns.push_back(column);
    weights.push_back(score * call.scale);
  }
  const double lowest = std::ranges::min(weights);
  for (std::size_t i = 0; i < columns.size(); ++i) {
    if (hidden(columns[i])) weights[i] = lowest - MaskedAttentionCall::kHiddenMargin;
  }
  softmax(weights);

  Vector sum(call.dim);
  for (std::size_t i = 0; i < columns.size(); ++i) {
    const Vector value =
        load_slot(call.segment_of(columns[i]).values, slot_of(columns[i]), kv_head, call.dim);
    for (int channel = 0; channel < call.dim; ++channel)
      sum[channel] += weights[i] * value[channel];
  }
  store_head(call.output, token, head, sum);
}

}  // namespace

void rotate(const RotateCall& call) {
  for_each_task(call.rows, [&](std::int64_t row) {
    const RotateCall::Place place = call.place(static_cast<int>(row));
    if (!place.live) return;
    const Pairs turns = turns_at(call, place.position);
    for (int head = 0; head < call.heads; ++head) {
      store_head(call.q, row, head,
                 finish_head(call, load_head(call.q, row, head, call.dim), call.q_norm, turns));
    }
    for (int head = 0; head < call.kv_heads && place.slot.valid(); ++head) {
      std::int64_t offset = call.keys.offset(place.slot, head);
      for (const double value :
           finish_head(call, load_head(call.k, row, head, call.dim), call.k_norm, turns)) {
        store_element(call.keys.data, call.keys.dtype, offset, value);
        offset += call.keys.channel_stride;
      }
      store_slot(call.values, place.slot, head, load_head(call.v, row, head, call.dim));
    }
  });
}

void masked_attention(const MaskedAttentionCall& call) {
  for_each_task(std::int64_t{call.batch} * call.length * call.heads, [&](std::int64_t task) {
    const auto token = static_cast<int>(task / call.heads);
    attend(call, token / call.length, token % call.length, static_cast<int>(task % call.heads));
  });
}

}  // namespace attnkit::reference
