// The arguments of attnkit/sparse_mla.hpp as plain data, under the rules of core/calls.hpp. No head
// axis is split, so a Rows' `group_stride` is its stride between heads. `sequences.capacity` is cut
// to `sequences.max_context`, so no live context is longer than that.
#pragma once

#include <cstdint>

#include "attnkit/rope.hpp"
#include "core/calls.hpp"
#include "core/paged_sequences.hpp"

namespace attnkit {

constexpr int kMaxLatentDim = 1024;
constexpr int kMaxRotaryDim = 128;
constexpr int kMaxLowRank = 8192;
constexpr int kMaxIndexDim = 128;
constexpr int kMaxIndexHeads = 128;
constexpr int kMaxTopK = 1 << 20;
constexpr float kIndexNormEpsilon = 1e-6F;

/// The bytes of an fp8_ds_mla row, which starts on a multiple of 4.
struct BlockScaledRow {
  static constexpr int kLatent = 512;
  static constexpr int kRotary = 64;
  static constexpr int kBlock = 128;
  static constexpr int kScalesAt = 512;
  static constexpr int kRotaryAt = 528;
  static constexpr int kBytes = 656;
};

/// [pages, page_size, row]. Strides count bytes, and the PageMap has the sizes.
struct LatentPool {
  void* data = nullptr;
  std::int64_t page_bytes = 0;
  std::int64_t token_bytes = 0;
  DType dtype = DType::kBF16;  // kU8 for BlockScaledRow
  float scale = 1;             // a value is this times what is stored; 1 unless FP8
  int latent = 0;
  int rotary = 0;

  ATTNKIT_HOST_DEVICE char* row(PageSlot slot) const {
    return static_cast<char*>(data) + slot.page * page_bytes + slot.token * token_bytes;
  }
};

/// Pages start on multiples of 4 bytes.
struct IndexPool {
  void* data = nullptr;
  std::int64_t page_bytes = 0;
  int key_bytes = 0;
  int page_size = 0;
  int dim = 0;
  DType dtype = DType::kU8;  // kU8: FP8 with scales

  ATTNKIT_HOST_DEVICE bool quantised() const { return dtype == DType::kU8; }
  ATTNKIT_HOST_DEVICE char* key(PageSlot slot) const {
    return static_cast<char*>(data) + slot.page * page_bytes + std::int64_t{slot.token} * key_bytes;
  }
  /// Only if quantised.
  ATTNKIT_HOST_DEVICE float* scale(PageSlot slot) const {
    return reinterpret_cast<float*>(key({slot.page, page_size})) + slot.token;
  }
};

/// [rows, k] int32.
struct IndexLists {
  std::int32_t* data = nullptr;
  std::int64_t row_stride = 0;
  int k = 0;

  ATTNKIT_HOST_DEVICE std::int32_t* row(int index) const { return data + index * row_stride; }
};

/// [rows, columns] fp32.
struct ScoreRows {
  float* data = nullptr;
  std::int64_t row_stride = 0;
  int columns = 0;

  ATTNKIT_HOST_DEVICE float* row(int index) const { return data + index * row_stride; }
};

struct RopePart {
  const float* frequencies = nullptr;  // [dim / 2]
  int dim = 0;
  float amplitude = 1;
  RopeLayout index_layout = RopeLayout::kHalfSplit;
};

/// A token is stored at pages.destination(). Rows that belong to no live sequence store nothing,
/// and get a zero low_rank_q.
struct MlaKeysCall {
  PagedSequences sequences;
  PageMap pages;
  Rows latent, rotary, index_key, low_rank_q;  // one head each, of one type
  int low_rank = 0;                            // 0 if low_rank_q is left out
  bool has_index = false;
  const float* latent_norm = nullptr;
  const float* index_norm_scale = nullptr;
  const float* index_norm_bias = nullptr;
  const float* low_rank_q_norm = nullptr;
  float epsilon = 0;
  RopePart rope;
  LatentPool cache;
  IndexPool index_cache;
};

struct IndexQueryPart {
  int heads = 0;
  int dim = 0;
  Rows q;        // FP8 or floating
  Rows weights;  // fp32; one head of `heads` values
};

struct MlaQueriesCall {
  PagedSequences sequences;
  int heads = 0;
  Rows q_rotary;
  RopePart rope;
  Rows index_q, index_weights;  // of q_rotary's type, shaped like the output's
  IndexQueryPart index_output;  // no heads if the indexer's part is left out
  int latent = 0;               // 0 if the next three are left out
  Rows q_latent, fp8_output;
  float q_scale = 1;
};

/// What scores come from. A key whose page lies outside the pool, which the CPU's checks refuse, is
/// not read, and its score is unspecified.
struct Indexer {
  PagedSequences sequences;
  PageMap pages;
  IndexQueryPart queries;
  IndexPool cache;
};

struct IndexScoresCall {
  Indexer indexer;
  ScoreRows scores;  // at least sequences.capacity columns
};

struct TopKCall {
  int rows = 0;
  ScoreRows scores;
  bool has_lengths = false;
  const std::int32_t* lengths = nullptr;
  IndexLists indices;

  ATTNKIT_HOST_DEVICE int length(int row) const {
    return has_lengths ? bounded_row(lengths[row], scores.columns) : scores.columns;
  }
};

/// A row at a position below k lists every position up to its own, unscored. While planning, the
/// back end takes the least workspace that serves; when running, it may take all that is spare.
/// Its scores have the bits of those of IndexScoresCall, whatever the batch and the workspace.
struct SelectCall {
  Indexer indexer;
  IndexLists indices;
};

/// logit = scale * cache.scale * (q . stored row), where `scale` includes that of FP8 queries.
struct SparseAttentionCall {
  PagedSequences sequences;  // with `by_slot`, only `rows` is set
  PageMap pages;             // with `by_slot`, only `page_size` and `pool_pages`
  bool by_slot = false;
  int heads = 0;
  Rows q_latent, q_rotary;  // both of the output's type, or both FP8
  LatentPool cache;
  IndexLists indices;
  float scale = 0;
  Rows output;
  bool has_log_sum_exp = false;
  Rows log_sum_exp;  // fp32, dim 1

  /// The entries of a row's list that count are those below `end`, and not negative.
  struct Reach {
    int sequence = 0;
    int end = 0;
  };

  ATTNKIT_HOST_DEVICE Reach reach(int row) const {
    if (by_slot) return {0, pages.pool_pages * pages.page_size};
    const int index = sequences.owner_of(row);
    if (index < 0) return {};
    const PagedSequence sequence = sequences.at(index);
    return {index, sequence.live() ? sequence.context() : 0};
  }

  /// Not valid if the entry is to be skipped.
  ATTNKIT_HOST_DEVICE PageSlot locate(Reach reach, int entry) const {
    if (entry < 0 || entry >= reach.end) return {};
    if (by_slot) return {entry / pages.page_size, entry % pages.page_size};
    return pages.locate(reach.sequence, entry);
  }
};

struct MergeCall {
  int parts = 0;
  int rows = 0;
  int heads = 0;
  int dim = 0;
  Rows first_part, first_log_sum_exp;
  std::int64_t part_stride = 0;
  std::int64_t log_sum_exp_stride = 0;
  Rows output;
  bool has_log_sum_exp = false;
  Rows log_sum_exp;
};

// A short prefill costs less with a key and a value per head. It gathers each context, projects it
// and attends densely. Position p of sequence i is then row i * sequences.capacity + p.

/// Rows that hold no token of a live sequence become zero.
struct GatherLatentCall {
  PagedSequences sequences;
  PageMap pages;
  LatentPool cache;
  Rows output;  // one head of latent + rotary values, with the cache's scales applied
};

/// Causal attention: logit = scale * (q . key + q_rotary . key_rotary). All rows have one type, and
/// all keys and values are finite. Rows that belong to no live sequence get zeros.
struct DenseAttentionCall {
  PagedSequences sequences;
  int heads = 0;
  int dim = 0;
  int rotary = 0;
  int value_dim = 0;
  Rows q, q_rotary;
  Rows keys, values;
  Rows key_rotary;  // one head, which all share
  float scale = 0;
  Rows output;
};

}  // namespace attnkit
