// The operations of the Llama and Qwen layers as plain data, under the rules of core/calls.hpp.
#pragma once

#include <cstdint>

#include "core/attention_calls.hpp"
#include "core/rope.hpp"

namespace attnkit {

/// A pool whose channels need not be contiguous. In a step, each sequence is one page.
struct StridedPool : PagedPool {
  std::int64_t channel_stride = 1;
};

enum class HeadNorm : std::uint8_t { kNone, kBeforeRope, kAfterRope };

/// Norms and rotates q in place, and stores k likewise and v as it is.
struct RotateCall {
  int rows = 0;
  int heads = 0;
  int kv_heads = 0;
  int dim = 0;
  Rows q, k, v;  // of one type
  HeadNorm norm = HeadNorm::kNone;
  const float* q_norm = nullptr;  // [dim], in the input's layout
  const float* k_norm = nullptr;
  float epsilon = 0;
  RopeLayout input_layout = RopeLayout::kHalfSplit;
  RopeLayout output_layout = RopeLayout::kHalfSplit;
  StridedPool keys, values;  // of one type; the values' channels are contiguous

  bool paged = false;
  // In a step, each sequence has `length` rows. Column i of the tables belongs to pair i.
  int length = 1;
  Rows cos, sin;
  // Over a paged cache, the angles follow from the positions.
  PagedSequences sequences;
  PageMap pages;
  bool has_first_positions = false;
  const std::int32_t* first_positions = nullptr;
  const double* frequencies = nullptr;  // [dim / 2]

  struct Place {
    bool live = false;          // a row that is not is left alone
    std::int64_t position = 0;  // in a step, the row of the tables
    PageSlot slot;
  };

  ATTNKIT_HOST_DEVICE Place place(int row) const {
    if (!paged) return {true, row % length, {row / length, row % length}};
    const int index = sequences.owner_of(row);
    const PagedSequence sequence = index < 0 ? PagedSequence{} : sequences.at(index);
    if (!sequence.live()) return {};
    const int position = sequence.past + row - sequence.begin;
    const std::int64_t first = has_first_positions ? first_positions[index] : 0;
    return {true, first + position, pages.destination(index, row, position)};
  }
};

/// Attention of a step's rows to the cache's slots and then to the step's own keys.
struct MaskedAttentionCall {
  /// How far below a row's lowest score the masked softmax puts its hidden columns.
  static constexpr float kHiddenMargin = 20;

  struct Segment {
    StridedPool keys, values;  // the values' channels are contiguous
    int first_column = 0;      // in the mask
    int size = 0;
  };

  int batch = 0;
  int length = 0;
  int heads = 0;
  int kv_heads = 0;
  int dim = 0;
  Rows q, output;         // [batch * length, heads, dim], of one type
  Segment cached, fresh;  // of one type
  Rows mask;              // [length, columns]; 0 shows a column
  float scale = 0;
  bool masked_softmax = false;

  ATTNKIT_HOST_DEVICE int columns() const { return cached.size + fresh.size; }
  ATTNKIT_HOST_DEVICE const Segment& segment_of(int column) const {
    return column < cached.size ? cached : fresh;
  }
};

}  // namespace attnkit
