#include "core/drafts.hpp"
#include "reference/operations.hpp"
#include "reference/support.hpp"

namespace attnkit::reference {
namespace {

void convolve_channel(const ConvCall& call, int sequence_index, int channel) {
  const Sequence sequence = sequence_with_drafts(call.sequences, sequence_index);
  if (!sequence.live()) return;
  const Lineage lineage(call.sequences, sequence);
  const ConvPart& conv = call.conv;
  const HistoryPool& pool = conv.history;
  const int past = conv.width - 1;
  const auto index_in = [&](const Rows& rows, int token) {
    return rows.offset(sequence.begin + token, channel / call.dim) + channel % call.dim;
  };

  // The history, then the new inputs.
  Vector signal(past + sequence.length);
  for (int row = 0; row < past && !sequence.fresh; ++row) {
    const std::int64_t index = pool.offset(sequence.slot, sequence.resume_row + row, channel);
    signal[row] = load_element(pool.data, pool.dtype, index);
  }
  for (int token = 0; token < sequence.length; ++token) {
    const double input =
        load_element(call.input.data, call.input.dtype, index_in(call.input, token));
    signal[past + token] = rounded_to(pool.dtype, input);
  }

  const float* taps = conv.weight + std::int64_t{channel} * conv.width;
  for (int token = 0; token < sequence.length; ++token) {
    double sum = conv.bias != nullptr ? conv.bias[channel] : 0;
    for (int tap = 0; tap < conv.width; ++tap) {
      sum += taps[tap] * signal[past + lineage.ancestor(token, past - tap)];
    }
    store_element(call.output.data, call.output.dtype, index_in(call.output, token),
                  conv.silu ? silu(sum) : sum);
  }

  const auto store = [&](int slot, int dropped, int rows) {
    for (int row = 0; row < rows; ++row) {
      store_element(pool.data, pool.dtype, pool.offset(slot, row, channel), signal[dropped + row]);
    }
  };
  for_each_save_point(call.sequences, sequence_index, sequence,
                      [&](const SavePoint& point) { store(point.slot, point.length, past); });
  // A speculative sequence must be able to resume after any token. It is only sure of its first
  // one, and of none if they are drafts for a commit.
  const int certain = lineage.of_drafts() ? 0 : 1;
  const int dropped = sequence.speculative ? certain : sequence.length;
  store(sequence.slot, dropped, past + sequence.length - dropped);
}

}  // namespace

void causal_conv(const ConvCall& call) {
  clear_rows(call.output, call.sequences.rows, call.heads, call.dim);
  const int channels = call.heads * call.dim;
  for_each_task(std::int64_t{call.sequences.count} * channels, [&](std::int64_t task) {
    convolve_channel(call, static_cast<int>(task / channels), static_cast<int>(task % channels));
  });
}

}  // namespace attnkit::reference
