#include "ops/draft_checks.hpp"

#include <algorithm>

#include "core/ring.hpp"
#include "ops/rows.hpp"

namespace attnkit::ops {

RingPool check_ring(const Checker& check, const Tensor& ring, Axis slots, Axis heads, Axis width) {
  check.shape("ring", ring, {slots, heads, {"rows"}, width});
  check.that(ring.dtype() == DType::kF32 || ring.dtype() == DType::kF64,
             "ring must have type f32, got ", ring.dtype());
  check.floating("ring", ring);
  check.writable("ring", ring);
  const int rows =
      check.count("the ring's rows", ring.size(2), ring_rows(1), ring_rows(kMaxDrafts));
  const int columns = check.count("the ring's width", ring.size(3), ring_width(1, 1, true),
                                  ring_width(kMaxHeadDim, kMaxHeadDim, true));
  check.that(ring.size(0) == 0 || ring.select(0, 0).is_contiguous(),
             "ring must be contiguous within a slot, got strides ", ring.strides());
  return {ring.data(), used_stride(ring, 0), rows, columns, ring.dtype()};
}

void limit_drafts(const Checker& check, Sequences& sequences, const char* pool, std::int64_t room) {
  if (!sequences.drafts) return;
  sequences.max_drafts = static_cast<int>(std::min<std::int64_t>(sequences.max_drafts, room));
  for (int i = 0; i < sequences.count && check.reads_contents(); ++i) {
    const Sequence sequence = sequences.at(i);
    check.that(
        !sequence.speculative || sequence.slot < 0 || sequence.length <= sequences.max_drafts,
        "speculative sequence ", i, " has ", sequence.length, " tokens, but ", pool,
        " has room for ", sequences.max_drafts);
  }
}

void check_draft_contents(const Checker& check, const Sequences& sequences, int index) {
  const Sequence sequence = sequences.at(index);
  for (int token = 0; token < sequence.length && has_drafts(sequences, sequence); ++token) {
    const int row = sequence.begin + token;
    check.that(sequences.parents[row] >= -1 && sequences.parents[row] < token, "batch.parents[",
               row, "] must be from -1 to ", token - 1, ", got ", sequences.parents[row]);
  }
  for (int column = 0; column < sequences.checkpoint_columns; ++column) {
    const std::int64_t at = std::int64_t{index} * sequences.checkpoint_columns + column;
    const int length = sequences.checkpoint_lengths[at];
    const int slot = sequences.checkpoint_slots[at];
    if (length < 1 || slot < sequences.first_slot) continue;
    check.that(!sequence.speculative, "sequence ", index,
               " is speculative, so it cannot save a checkpoint");
    check.that(length <= sequence.length, "batch.checkpoint_lengths asks sequence ", index, " for ",
               length, " tokens, but it has ", sequence.length);
    check.that(slot < sequences.pool_slots, "batch.checkpoint_slots gives sequence ", index,
               " slot ", slot, ", but the pool has ", sequences.pool_slots, " slots");
  }
}

}  // namespace attnkit::ops
