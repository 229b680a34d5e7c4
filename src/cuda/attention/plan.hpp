// What the attention kernels are told, and how they number their work. It includes nothing of
// CUDA, so the index arithmetic is tested without a GPU.
#pragma once

#include <cstdint>

#include "core/attention_calls.hpp"

namespace attnkit::cuda::attention {

/// Query rows per block.
constexpr int kPrefillRows = 128;
constexpr int kDecodeRows = 64;
/// Keys per step of the loop.
constexpr int kHopperKeys = 128;
constexpr int kPortableKeys = 64;
/// Hopper's tiles start at multiples of this, and a last one of so few keys takes a cheaper step.
constexpr int kHopperAlignment = 32;
constexpr int kHopperShortKeys = kHopperAlignment;  // so that it is whole TMA boxes
/// Decode blocks that an SM holds, if its shared memory has room for them.
constexpr int kDecodeBlocksPerSm = 3;
constexpr int kDecodeSharedBytes = 73 * 1024;
/// In the batch-invariant mode, decode cuts a sequence's keys into pieces of at least this many
/// tiles, until the sequence has this many blocks.
constexpr int kMinPieceTiles = 8;
constexpr int kMaxSequenceBlocks = 384;
/// A warp that merges loads this many pieces at a time.
constexpr int kMergeBatch = 12;
/// The warps that share a row of very many pieces.
constexpr int kMergeTeam = 16;
/// Each looks at one of the decode's blocks.
constexpr int kTeamThreads = kMergeTeam * 32;
/// The depth of one tensor-core product, which forms the bias.
constexpr int kMaxFusedProfiles = 16;

/// Half-open.
struct Range {
  int begin = 0;
  int end = 0;

  ATTNKIT_HOST_DEVICE int size() const { return end - begin; }
  ATTNKIT_HOST_DEVICE bool contains(int value) const { return value >= begin && value < end; }
  /// The aligned tiles of `size` that it touches.
  ATTNKIT_HOST_DEVICE Range tiles(int size) const { return {begin / size, ceil_div(end, size)}; }
};

/// Whether Hopper's tile at `key` is a short one.
ATTNKIT_HOST_DEVICE bool is_short_tile(int key, int end_key) {
  return end_key - key <= kHopperShortKeys;
}

/// Consecutive rows of the matrix that holds a sequence's queries for one KV head. That matrix has
/// a row for each new token and each head of the group, token by token.
struct RowTile {
  int index = 0;  // of the sequence
  PagedSequence sequence;
  int kv_head = 0;
  int first_row = 0;
};

/// One row of a RowTile.
struct Query {
  int token = 0;  // the row of the call's activations
  int head = 0;
  int position = 0;
  bool real = false;  // false past the sequence's end

  /// Its row of `rows`, or null if it is not real.
  template <class T>
  ATTNKIT_HOST_DEVICE T* row_in(const Rows& rows) const {
    if (!real) return nullptr;
    return static_cast<T*>(rows.data) + token * rows.token_stride + head * rows.group_stride;
  }
};

/// A row tile whose keys were cut into `pieces` consecutive partial results.
struct Merge {
  RowTile tile;
  int pieces = 0;
};

struct Cuts;

/// A partial result is a normalised output row and then its log-sum-exp in base 2, padded to keep
/// rows aligned to 16 bytes.
ATTNKIT_HOST_DEVICE constexpr int partial_floats(int dim) { return dim + 4; }

struct Plan {
  PagedAttentionCall call;
  int group = 1;          // query heads per KV head
  int decode_length = 0;  // longer sequences go to the prefill kernel
  int decode_blocks = 0;
  int partial_rows = 0;
  Merge* merges = nullptr;    // [decode_blocks]: the cut tile that each block began, if any
  float* partials = nullptr;  // [decode_blocks, 2, partial_rows, partial_floats]

  // Only for Hopper's prefill, which follows the decode and its merge.
  int* tickets = nullptr;  // counts the tasks that it has handed out
  int cut_blocks = 0;      // among which it may cut row tiles; 0 rules that out
  Cuts* cuts = nullptr;    // chosen on the device, if it may

  // Only in the batch-invariant mode, where a launch of the decode serves some of the sequences.
  // Each KV head of those gets `max_pieces` blocks, and each block one partial result.
  int max_pieces = 0;
  int first_sequence = 0;

  /// What turns q . k, on the keys as they are stored, into a logit.
  ATTNKIT_HOST_DEVICE float score_scale() const { return call.scale * call.cache.k_scale; }

  ATTNKIT_HOST_DEVICE Query query(const RowTile& tile, int row) const {
    const int token = (tile.first_row + row) / group;
    const int member = tile.first_row + row - token * group;
    return {tile.sequence.begin + token, tile.kv_head * group + member, tile.sequence.past + token,
            token < tile.sequence.length};
  }

  /// How many of the tile's first `rows` rows are real.
  ATTNKIT_HOST_DEVICE int real_rows(const RowTile& tile, int rows) const {
    const int left = tile.sequence.length * group - tile.first_row;
    return left < rows ? left : rows;
  }

  /// Those of the tile's first `rows` rows, real or not.
  ATTNKIT_HOST_DEVICE Range positions(const RowTile& tile, int rows) const {
    return {query(tile, 0).position, query(tile, rows - 1).position + 1};
  }

  /// The keys that any new token of the sequence sees. Other cache rows may hold NaN.
  ATTNKIT_HOST_DEVICE Range keys(const PagedSequence& sequence) const {
    return {call.first_key(sequence.past), sequence.context()};
  }

  ATTNKIT_HOST_DEVICE Range prefill_keys(const RowTile& tile) const {
    const int last_row = real_rows(tile, kPrefillRows) - 1;
    return {call.first_key(query(tile, 0).position), query(tile, last_row).position + 1};
  }

  /// Hopper's tiles count from the start of this range.
  ATTNKIT_HOST_DEVICE Range hopper_keys(const RowTile& tile) const {
    const Range keys = prefill_keys(tile);
    return {keys.begin / kHopperAlignment * kHopperAlignment, keys.end};
  }

  ATTNKIT_HOST_DEVICE bool is_prefilled(const PagedSequence& sequence) const {
    return sequence.live() && sequence.length > decode_length;
  }

  /// The prefill's unit of work is a row tile.
  ATTNKIT_HOST_DEVICE int prefill_work(const PagedSequence& sequence) const {
    if (!is_prefilled(sequence)) return 0;
    return ceil_div(sequence.length * group, kPrefillRows) * call.kv_heads;
  }

  /// Late rows come first, since they see the most keys. Heads go side by side if their keys fit in
  /// L2 together, and otherwise one after another.
  ATTNKIT_HOST_DEVICE RowTile prefill_tile(int index, int work) const {
    constexpr std::int64_t kCachedElements = 4 << 20;
    const PagedSequence sequence = call.sequences.at(index);
    const int tiles = ceil_div(sequence.length * group, kPrefillRows);
    const int span = sequence.context() < call.window ? sequence.context() : call.window;
    const bool side_by_side = std::int64_t{span} * call.kv_heads * call.dim <= kCachedElements;
    const int from_end = side_by_side ? work / call.kv_heads : work % tiles;
    const int kv_head = side_by_side ? work % call.kv_heads : work / tiles;
    return {index, sequence, kv_head, (tiles - 1 - from_end) * kPrefillRows};
  }

  /// The decode's unit of work is one key tile of one row tile.
  ATTNKIT_HOST_DEVICE std::int64_t decode_work(const PagedSequence& sequence) const {
    if (!sequence.live() || sequence.length > decode_length) return 0;
    const int row_tiles = ceil_div(sequence.length * group, kDecodeRows) * call.kv_heads;
    return std::int64_t{row_tiles} * keys(sequence).tiles(kPortableKeys).size();
  }

  /// How many pieces a sequence's keys have in the batch-invariant mode; 0 if it is not decoded.
  /// As long as the batch's hints are true, the sequence alone decides.
  ATTNKIT_HOST_DEVICE int own_pieces(const PagedSequence& sequence) const {
    if (!sequence.live() || sequence.length > decode_length) return 0;
    const int wanted = keys(sequence).tiles(kPortableKeys).size() / kMinPieceTiles;
    if (wanted < 1 || sequence.length * group > partial_rows) return 1;
    return wanted < max_pieces ? wanted : max_pieces;
  }

  /// A decode block cuts two row tiles at most: one that it continues, and one that it `began`.
  /// A piece of the prefill has twice the rows, and fills both places.
  ATTNKIT_HOST_DEVICE float* partial(int block, bool began, int row) const {
    const std::int64_t slot = max_pieces > 0 ? block : 2 * block + (began ? 1 : 0);
    return partials + (slot * partial_rows + row) * partial_floats(call.dim);
  }
};

/// Which row of its tile a prefill block holds in `slot`, 16 to a warp, if the positions of each
/// warp are to lie 8 apart. `group` is 4 or 8.
ATTNKIT_HOST_DEVICE int spread_row(int slot, int group) {
  const int warp = slot / 16;
  const int half = slot / 8 % 2;
  const int member = slot % 8 & (group - 1);
  const int pass = slot % 8 >= group ? 1 : 0;
  return (warp + 8 * half + 16 * pass) * group + member;
}

}  // namespace attnkit::cuda::attention
