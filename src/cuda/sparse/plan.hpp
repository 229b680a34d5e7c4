// How the tensor-core kernels share out a call. Nothing here needs CUDA.
#pragma once

#include <cstdint>

#include "core/sparse_calls.hpp"

namespace attnkit::cuda::sparse {

constexpr int kLatent = BlockScaledRow::kLatent;
constexpr int kRotary = BlockScaledRow::kRotary;
constexpr int kScaleBlocks = kLatent / BlockScaledRow::kBlock;

/// A list is cut into pieces, and padded, in multiples of this many keys.
constexpr int kListTile = 64;
constexpr int kMaxPieces = 32;
/// A listed key is the offset of its row in the cache, in these units.
constexpr int kOffsetBytes = 16;

constexpr int kWideHeads = 64;
constexpr int kNarrowHeads = 16;  // or twice that
constexpr int kNarrowBlocksPerSm = 2;

template <class Element>
ATTNKIT_HOST_DEVICE Element* row_of(const Rows& rows, int row, int head) {
  return static_cast<Element*>(rows.data) + row * rows.token_stride + head * rows.group_stride;
}

/// Some heads of a row, with a piece of its list.
struct Work {
  int row = 0;
  int first_head = 0;
  int piece = 0;
};

struct KeyRange {
  const std::uint32_t* offsets = nullptr;
  int count = 0;
};

struct Plan {
  SparseAttentionCall call;
  /// Each row's keys without the skipped ones. Its first key repeats to the end of the last tile.
  std::uint32_t* offsets = nullptr;
  int* counts = nullptr;
  int list_stride = 0;

  int group_heads = 0;
  int groups = 0;
  int whole_rows = 0;  // the lists of later rows are cut into `pieces`
  int pieces = 1;
  int work_count = 0;

  /// An fp32 result for each piece, in the rows that `partial_row` gives.
  Rows partials, partial_log_sums;
  float logit_scale = 0;  // in base 2
  int row_bytes = 0;

  /// Neighbours share their keys, so that they find each other's in L2.
  ATTNKIT_HOST_DEVICE Work work(unsigned index) const {
    const int list = static_cast<int>(index / groups);
    const int first_head = static_cast<int>(index % groups) * group_heads;
    if (list < whole_rows) return {list, first_head};
    const unsigned cut = list - whole_rows;
    return {whole_rows + static_cast<int>(cut / pieces), first_head,
            static_cast<int>(cut % pieces)};
  }

  ATTNKIT_HOST_DEVICE bool is_whole(const Work& work) const { return work.row < whole_rows; }
  ATTNKIT_HOST_DEVICE int cut_rows() const { return call.sequences.rows - whole_rows; }

  ATTNKIT_HOST_DEVICE KeyRange keys(const Work& work) const {
    const int count = counts[work.row];
    const std::uint32_t* list = offsets + std::int64_t{work.row} * list_stride;
    if (is_whole(work)) return {list, count};
    const unsigned tiles = ceil_div(count, kListTile);
    const auto boundary = [&](int piece) {
      const int key = static_cast<int>(piece * tiles / pieces) * kListTile;
      return key < count ? key : count;
    };
    const int begin = boundary(work.piece);
    return {list + begin, boundary(work.piece + 1) - begin};
  }

  ATTNKIT_HOST_DEVICE const char* cached_row(std::uint32_t offset) const {
    return static_cast<const char*>(call.cache.data) + std::uint64_t{offset} * kOffsetBytes;
  }

  ATTNKIT_HOST_DEVICE int partial_row(const Work& work) const {
    return work.piece * cut_rows() + work.row - whole_rows;
  }

  /// Null if nothing needs it.
  ATTNKIT_HOST_DEVICE float* log_sum_exp(const Work& work, int head) const {
    if (!is_whole(work)) return row_of<float>(partial_log_sums, partial_row(work), head);
    return call.has_log_sum_exp ? row_of<float>(call.log_sum_exp, work.row, head) : nullptr;
  }
};

}  // namespace attnkit::cuda::sparse
