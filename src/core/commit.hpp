// A commit only moves rows, so all back ends run the same code.
#pragma once

#include <cstdint>

#include "core/ring.hpp"

namespace attnkit {

/// One head's part of a sequence's commit: its ring, and an equal share of each history's channels.
/// The ring's header says whether there are drafts to keep, so parts need not meet.
class HeadCommit {
 public:
  ATTNKIT_HOST_DEVICE HeadCommit(const CommitCall& call, int index, int head)
      : call_(call), sequence_(sequence_with_drafts(call.sequences, index)), head_(head) {
    if (!sequence_.live() || !sequence_.speculative) return;
    header_ = RingHeader::load(call.ring, sequence_.slot, head);
    kept_ = call.kept[index];
    possible_ = kept_ >= 0 && kept_ <= sequence_.length && header_.drafts == sequence_.length &&
                header_.pending <= kFoldPeriod;
  }

  /// Workers divide the columns. All must have been constructed before one starts.
  ATTNKIT_HOST_DEVICE void apply(int worker, int workers) const {
    if (!possible_) return;
    const Lineage lineage(call_.sequences, sequence_);
    const DraftSet path = lineage.path(kept_ - 1);
    const RingPool& ring = call_.ring;
    // Rows only move down, so none is overwritten before it has moved.
    int pending = header_.pending;
    for (int token = 0; token < kept_; ++token) {
      if (!contains(path, token)) continue;
      move_row(ring.data, ring.dtype, ring.offset(sequence_.slot, head_, 1 + pending++),
               ring.offset(sequence_.slot, head_, 1 + header_.pending + token),
               {worker, ring.width, workers, 1});
    }
    for (int part = 0; part < CommitCall::kMaxHistories; ++part) {
      const HistoryPool& pool = call_.histories[part];
      const int channels = call_.channels[part];
      const int share = ceil_div(channels, call_.heads);
      const int end = (head_ + 1) * share;
      const Columns columns{head_ * share + worker, end < channels ? end : channels, workers,
                            pool.channel_stride};
      for (int row = 0; row < call_.past && channels > 0; ++row) {
        const int token = lineage.ancestor(kept_ - 1, call_.past - 1 - row);
        move_row(pool.data, pool.dtype, pool.offset(sequence_.slot, row, 0),
                 pool.offset(sequence_.slot, call_.past + token, 0), columns);
      }
    }
    const int phase = (header_.phase + pending - header_.pending) % kFoldPeriod;
    if (worker == 0) RingHeader{pending, 0, phase}.store(ring, sequence_.slot, head_);
  }

 private:
  struct Columns {
    int first, end, step;
    std::int64_t stride;
  };

  static ATTNKIT_HOST_DEVICE void move_row(void* data, DType dtype, std::int64_t to,
                                           std::int64_t from, const Columns& columns) {
    const auto move = [&](auto* elements) {
      for (int i = columns.first; i < columns.end; i += columns.step) {
        elements[to + i * columns.stride] = elements[from + i * columns.stride];
      }
    };
    if (to == from) return;
    if (dtype == DType::kF64) {
      move(static_cast<double*>(data));
    } else if (dtype == DType::kF32) {
      move(static_cast<float*>(data));
    } else {
      move(static_cast<std::uint16_t*>(data));
    }
  }

  const CommitCall& call_;
  Sequence sequence_;
  int head_;
  RingHeader header_;
  int kept_ = 0;
  bool possible_ = false;
};

}  // namespace attnkit
