// The one reading of a batch's drafts and checkpoints that all back ends share.
#pragma once

#include <cstdint>

#include "core/sequences.hpp"

// Unrolled, these short loops would take registers from the kernels around them.
#ifdef __CUDA_ARCH__
#define ATTNKIT_ROLLED _Pragma("unroll 1")
#else
#define ATTNKIT_ROLLED
#endif

namespace attnkit {

/// A set of one sequence's drafts: bit t stands for token t. Parents come before their children,
/// so a path's order is that of its bits.
using DraftSet = std::uint64_t;
constexpr int kMaxDrafts = 64;

ATTNKIT_HOST_DEVICE bool contains(DraftSet set, int token) { return (set >> token & 1) != 0; }

ATTNKIT_HOST_DEVICE bool has_drafts(const Sequences& sequences, const Sequence& sequence) {
  return sequences.drafts && sequence.speculative;
}

/// Sequences::at, for kernels that know drafts.
ATTNKIT_HOST_DEVICE Sequence sequence_with_drafts(const Sequences& sequences, int index) {
  Sequence sequence = sequences.at(index);
  if (!has_drafts(sequences, sequence) || sequence.slot < 0 ||
      sequence.length > sequences.max_drafts) {
    return sequence;
  }
  bool impossible = false;
  for (int token = 0; token < sequence.length; ++token) {
    const int parent = sequences.parents[sequence.begin + token];
    impossible |= parent < -1 || parent >= token;
  }
  sequence.padding = impossible;
  return sequence;
}

/// Which token of a live sequence follows which. Those before the call count down from -1.
class Lineage {
 public:
  Lineage() = default;
  ATTNKIT_HOST_DEVICE Lineage(const Sequences& sequences, const Sequence& sequence)
      : parents_(has_drafts(sequences, sequence) ? sequences.parents + sequence.begin : nullptr) {}

  ATTNKIT_HOST_DEVICE bool of_drafts() const { return parents_ != nullptr; }

  ATTNKIT_HOST_DEVICE int parent(int token) const {
    return of_drafts() && token >= 0 ? parents_[token] : token - 1;
  }

  ATTNKIT_HOST_DEVICE int ancestor(int token, int generations) const {
    for (; generations > 0; --generations) token = parent(token);
    return token;
  }

  /// The draft `last` with its ancestors; empty for -1.
  ATTNKIT_HOST_DEVICE DraftSet path(int last) const {
    DraftSet set = 0;
    for (; last >= 0; last = parent(last)) set |= DraftSet{1} << last;
    return set;
  }

 private:
  const std::int32_t* parents_ = nullptr;
};

/// Where a sequence saves its state after `length` of the call's tokens.
struct SavePoint {
  int length = 0;  // 0 if there is none
  int slot = -1;
};

ATTNKIT_HOST_DEVICE SavePoint save_point(const Sequences& sequences, int index,
                                         const Sequence& sequence, int column) {
  const std::int64_t at = std::int64_t{index} * sequences.checkpoint_columns + column;
  const SavePoint point{sequences.checkpoint_lengths[at], sequences.checkpoint_slots[at]};
  const bool possible = !sequence.padding && !sequence.speculative && point.length >= 1 &&
                        point.length <= sequence.length && point.slot >= sequences.first_slot &&
                        point.slot < sequences.pool_slots;
  return possible ? point : SavePoint{};
}

/// Calls `visit(point)` for each of the sequence's checkpoints.
template <class Visit>
ATTNKIT_HOST_DEVICE void for_each_save_point(const Sequences& sequences, int index,
                                             const Sequence& sequence, const Visit& visit) {
  ATTNKIT_ROLLED
  for (int column = 0; column < sequences.checkpoint_columns; ++column) {
    const SavePoint point = save_point(sequences, index, sequence, column);
    if (point.length > 0) visit(point);
  }
}

ATTNKIT_HOST_DEVICE bool saves_checkpoints(const Sequences& sequences, int index,
                                           const Sequence& sequence) {
  bool saves = false;
  for_each_save_point(sequences, index, sequence,
                      [&](const SavePoint& /*point*/) { saves = true; });
  return saves;
}

}  // namespace attnkit
