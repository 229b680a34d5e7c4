// What a ring holds, and when it is folded, for all back ends.
//
// A head's row 0 is a RingHeader. Each further row is one token's update, as [u | k | decay]:
//
//   S <- S diag(decay) + u k^T
//
// The head's state is the recurrent pool's with the pending updates applied in order. Drafts follow
// those. Kernels replay an update with the very operations that first applied it, so with an fp32
// pool no result depends on when a fold happens.
#pragma once

#include <cstdint>

#include "core/calls.hpp"
#include "core/drafts.hpp"

namespace attnkit {

/// Decode writes a head's state once in this many steps. A longer period saves fewer bytes than
/// reading its updates costs.
constexpr int kFoldPeriod = 8;

/// A head's decay is repeated to fill 32 bytes, which keeps the rows aligned.
ATTNKIT_HOST_DEVICE int ring_width(int key_dim, int value_dim, bool per_channel) {
  constexpr int kCopies = 8;
  return value_dim + key_dim + (per_channel || key_dim < kCopies ? key_dim : kCopies);
}

ATTNKIT_HOST_DEVICE constexpr int ring_rows(int drafts) { return 1 + kFoldPeriod + drafts; }
ATTNKIT_HOST_DEVICE int draft_room(const RingPool& ring) { return ring.rows - ring_rows(0); }

/// Where the parts of one head's update begin in the ring.
struct RingEntry {
  std::int64_t u, k, decay;
  int decays;
  int decay_stride;  // from one key channel to the next

  ATTNKIT_HOST_DEVICE RingEntry(const DeltaRuleCall& call, int slot, int head, int entry)
      : u(call.ring.offset(slot, head, 1 + entry)),
        k(u + call.value_dim),
        decay(k + call.key_dim),
        decays(call.ring.width - call.value_dim - call.key_dim),
        decay_stride(decays == call.key_dim ? 1 : 0) {}
};

/// Stored as numbers of the ring's type, so that a slot can be copied like any other tensor.
struct RingHeader {
  int pending = 0;
  int drafts = 0;  // verified, and not yet committed
  int phase = 0;   // tokens since the last prefill, modulo kFoldPeriod

  /// Whatever the ring holds, the counts stay within it.
  template <class T>
  static ATTNKIT_HOST_DEVICE RingHeader from(T pending, T drafts, T phase, int rows) {
    const auto count = [=](T x) {
      return x > 0 && x < static_cast<T>(rows) ? static_cast<int>(x) : 0;
    };
    return {count(pending), count(drafts), count(phase)};
  }

  static ATTNKIT_HOST_DEVICE RingHeader load(const RingPool& ring, int slot, int head) {
    RingHeader header;
    visit(ring, slot, head,
          [&](const auto* row) { header = from(row[0], row[1], row[2], ring.rows); });
    return header;
  }

  ATTNKIT_HOST_DEVICE void store(const RingPool& ring, int slot, int head) const {
    visit(ring, slot, head, [&]<class T>(T* row) {
      row[0] = static_cast<T>(pending);
      row[1] = static_cast<T>(drafts);
      row[2] = static_cast<T>(phase);
    });
  }

 private:
  template <class Body>
  static ATTNKIT_HOST_DEVICE void visit(const RingPool& ring, int slot, int head,
                                        const Body& body) {
#ifndef __CUDA_ARCH__
    if (ring.dtype == DType::kF64) {
      body(static_cast<double*>(ring.data) + ring.offset(slot, head, 0));
      return;
    }
#endif
    body(static_cast<float*>(ring.data) + ring.offset(slot, head, 0));
  }
};

/// What a call does with one head's ring. It depends on nothing but the sequence's own past.
struct RingStep {
  int pending = 0;           // updates to replay on the pool's state
  bool folds_first = false;  // the result of that is stored, to make room for drafts
  bool appends = false;      // the tokens go to the ring, and not to the pool
  int first_entry = 0;       // if so, from here on
  RingHeader after;

  /// For a call without a ring.
  RingStep() = default;

  /// A sequence that `saves` a checkpoint writes its state anyway.
  ATTNKIT_HOST_DEVICE RingStep(const RingHeader& stored, const Sequence& sequence, int head,
                               bool saves) {
    const RingHeader before = sequence.fresh ? RingHeader{} : stored;
    pending = before.pending;
    // Heads take turns at folding, so that every step costs the same.
    if (sequence.speculative) {
      const int since_turn = (before.phase + kFoldPeriod - head % kFoldPeriod) % kFoldPeriod;
      folds_first = sequence.fresh || pending > since_turn;
      appends = true;
      first_entry = folds_first ? 0 : pending;
      after = {first_entry, sequence.length, before.phase};
    } else if (sequence.length == 1 && !sequence.fresh) {
      const int phase = (before.phase + 1) % kFoldPeriod;
      appends = !saves && pending < kFoldPeriod && phase != head % kFoldPeriod;
      first_entry = pending;
      after = {appends ? pending + 1 : 0, 0, phase};
    }
  }

  static ATTNKIT_HOST_DEVICE RingStep of(const DeltaRuleCall& call, int index,
                                         const Sequence& sequence, int head) {
    if (!call.ring.exists()) return {};
    return {RingHeader::load(call.ring, sequence.slot, head), sequence, head,
            saves_checkpoints(call.sequences, index, sequence)};
  }
};

/// Of `rule`, only the head sizes, the pools and the slots of its sequences are set.
struct FoldCall {
  DeltaRuleCall rule;
};

/// A history keeps draft t in row `past + t`, after the inputs before the call.
struct CommitCall {
  static constexpr int kMaxHistories = 3;

  Sequences sequences;
  const std::int32_t* kept = nullptr;
  int heads = 0;
  RingPool ring;
  int past = 0;
  HistoryPool histories[kMaxHistories];
  int channels[kMaxHistories] = {};  // 0 for a history that is left out
};

}  // namespace attnkit
