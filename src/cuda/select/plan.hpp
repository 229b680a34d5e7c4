// What the host hands to the kernels, and how scorers divide a batch among their blocks. Nothing
// here needs CUDA.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/sparse_calls.hpp"

namespace attnkit::cuda::selection {

/// Hopper's scorer multiplies by this many heads at a time, and holds this many such sets.
constexpr int kProductHeads = 64;
constexpr int kHopperProducts = 21;

/// The portable scorer holds this many heads, and pads each row's to a multiple of the second.
constexpr int kPortableHeads = 256;
constexpr int kMmaHeads = 8;

/// Divides numbers from 0 to 2^31 - 1 with a multiplication and a shift.
class Divider {
 public:
  constexpr explicit Divider(int divisor = 1)
      : shift_(31 + static_cast<int>(std::bit_width(static_cast<unsigned>(divisor) - 1))),
        factor_(static_cast<std::uint32_t>(
            ceil_div<std::uint64_t>(std::uint64_t{1} << shift_, divisor))) {}

  ATTNKIT_HOST_DEVICE int divide(int value) const {
    return static_cast<int>(std::uint64_t{factor_} * static_cast<unsigned>(value) >> shift_);
  }

 private:
  int shift_;
  std::uint32_t factor_;
};

/// Scores for a slab of consecutive rows.
struct ScorePlan {
  Indexer indexer;
  ScoreRows scores;  // its row 0 is `first_row`
  int first_row = 0;
  int end_row = 0;
  int first_position = 0;     // rows at earlier positions are left out
  int group_rows = 1;         // rows that share one pass over the keys
  int free_rows = 1;          // up to this many, the pass takes as long as reading the keys
  bool aligned_keys = false;  // to 16 bytes
  bool whole_runs = false;    // a warp's 32 keys lie together, aligned
  Divider page_divider{1};
};

/// Consecutive rows of one sequence against a range of its keys.
struct Task {
  int sequence = 0;
  int row = 0;
  int position = 0;  // of that row
  int rows = 0;
  int key_begin = 0;
  int key_end = 0;
  std::int64_t cost = 0;
};

/// A sequence's work, laid out on a line: group after group, each key by key. A block can take any
/// stretch of the line, so equal stretches balance prefill, decode and mixed batches alike.
class SequenceWork {
 public:
  static constexpr int kKeyGrain = 128;  // a task starts at a multiple of it

  ATTNKIT_HOST_DEVICE SequenceWork(const ScorePlan& plan, const PagedSequence& sequence)
      : group_rows_(plan.group_rows), free_rows_(plan.free_rows) {
    if (!sequence.live()) return;
    const int skipped =
        std::max({0, plan.first_row - sequence.begin, plan.first_position - sequence.past});
    rows_ = std::max(std::min(sequence.length, plan.end_row - sequence.begin) - skipped, 0);
    row_ = sequence.begin + skipped;
    position_ = sequence.past + skipped;
  }

  ATTNKIT_HOST_DEVICE std::int64_t cost() const {
    const int rest = rows_ % group_rows_;
    return cost_before(rows_ / group_rows_) + (rest == 0 ? 0 : group_cost(rest, position_ + rows_));
  }

  /// What starts at `offset`, which is below cost(), and costs at most `budget`. It may have no
  /// keys.
  ATTNKIT_HOST_DEVICE Task task(int sequence, std::int64_t offset, std::int64_t budget) const {
    const int group =
        last_passing(rows_ / group_rows_ + 1, [&](int at) { return cost_before(at) <= offset; });
    const int passed = group * group_rows_;
    const int rows = std::min(rows_ - passed, group_rows_);
    const int keys = position_ + passed + rows;
    const std::int64_t whole = group_cost(rows, keys);
    const std::int64_t begin = offset - cost_before(group);
    const std::int64_t end = std::min(begin + budget, whole);
    const auto key_at = [&](std::int64_t point) {
      return std::max(static_cast<int>(point / key_cost(rows)) - kSetUpKeys, 0) / kKeyGrain *
             kKeyGrain;
    };
    return {.sequence = sequence,
            .row = row_ + passed,
            .position = position_ + passed,
            .rows = rows,
            .key_begin = key_at(begin),
            .key_end = end == whole ? keys : key_at(end),
            .cost = end - begin};
  }

 private:
  static constexpr int kSetUpKeys = 256;  // take as long as fetching a group's queries

  // In thirds of a row. Fetching a key takes instructions even when memory keeps up.
  ATTNKIT_HOST_DEVICE std::int64_t key_cost(int rows) const {
    return 3 * std::max(rows, free_rows_) + free_rows_;
  }

  ATTNKIT_HOST_DEVICE std::int64_t group_cost(int rows, int keys) const {
    return key_cost(rows) * (keys + kSetUpKeys);
  }

  // Full groups' costs form an arithmetic series.
  ATTNKIT_HOST_DEVICE std::int64_t cost_before(std::int64_t group) const {
    return key_cost(group_rows_) *
           (group * (position_ + kSetUpKeys) + group * (group + 1) / 2 * group_rows_);
  }

  int group_rows_;
  int free_rows_;
  int row_ = 0;
  int position_ = 0;
  int rows_ = 0;
};

/// How the top-k kernel is launched.
struct TopKShape {
  bool wide = false;   // one large block to an SM, rather than several small ones
  int row_blocks = 1;  // a cluster that shares a row
  int capacity = 0;    // candidates that shared memory holds
};

constexpr int kMaxRowBlocks = 8;
constexpr int kTopKFixedBytes = 25 * 1024;  // of shared memory, besides 8 for each candidate

/// Row i of the call is row `first_row` + i of the batch, if there is one. The batch then gives its
/// length, and the scores of a row that sees at most k keys are not read. If there are scores,
/// the launch before is their scorer's.
struct TopKPlan {
  TopKCall call;
  TopKShape shape;
  bool has_batch = false;
  PagedSequences sequences;
  int first_row = 0;
};

}  // namespace attnkit::cuda::selection
