// The arguments of attnkit/attention.hpp as plain data, under the rules of core/calls.hpp. No head
// axis is split here, so a Rows' `group_stride` is its stride between heads.
//
// The workspace of either call may depend on its rows, sequences, head sizes and activation type,
// and must not shrink as rows or sequences are added. It must not depend on anything else (hints,
// pools, strides, extent), so that a layer can name one bound for every batch and cache.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/calls.hpp"
#include "core/paged_sequences.hpp"

namespace attnkit {

constexpr int kMaxProfiles = 256;
constexpr int kMaxExtent = 1 << 20;

/// [pages, kv_heads, page_size, dim], with dim contiguous. The PageMap has the sizes.
struct PagedPool {
  void* data = nullptr;
  std::int64_t page_stride = 0;
  std::int64_t head_stride = 0;
  std::int64_t token_stride = 0;
  DType dtype = DType::kF32;

  ATTNKIT_HOST_DEVICE std::int64_t offset(PageSlot slot, int head) const {
    return slot.page * page_stride + head * head_stride + slot.token * token_stride;
  }
};

struct KvPools {
  PageMap pages;
  PagedPool keys, values;  // of one type
  float k_scale = 1;       // a key is k_scale times what is stored; 1 unless FP8
  float v_scale = 1;
};

struct LengthFactors {
  enum class Source : std::uint8_t { kNone, kPosition, kGiven };

  Source source = Source::kNone;
  const float* given = nullptr;  // [rows]
  int floor = 0;
  float alpha = 0;

  ATTNKIT_HOST_DEVICE float at(int row, int position) const {
    if (source == Source::kGiven) return given[row];
    if (source == Source::kNone || position < floor) return 1;
    return 1 + alpha * logf(static_cast<float>(position + 1) / static_cast<float>(floor));
  }
};

/// Rows that belong to no live sequence get zeros in q_output and r_output. A tap whose token is
/// in this call reads k or v, rounded to the history's type (as is the residual); an older tap
/// reads conv_pages.locate(), or is zero if that is not valid. No slot is both read and written.
struct InklingPrepareCall {
  PagedSequences sequences;
  int heads = 0;
  int kv_heads = 0;
  int dim = 0;
  int profiles = 0;  // 0 if r and r_output are left out
  int width = 0;
  Rows q, k, v, r, q_output, r_output;  // of one type; an output may be its input
  const float* k_filter = nullptr;      // [kv_heads * dim, width]
  const float* v_filter = nullptr;
  const float* q_norm = nullptr;  // [dim]
  const float* k_norm = nullptr;
  float epsilon = 0;
  LengthFactors factors;
  PageMap conv_pages;
  PagedPool k_history, v_history;  // of one type, never FP8
  KvPools cache;

  /// Where a row of a live sequence stores its raw k and v, if anywhere.
  ATTNKIT_HOST_DEVICE PageSlot history_slot(int index, int row, int position) const {
    return conv_pages.destination(index, row, position);
  }

  /// Where it stores its key and value, if anywhere.
  ATTNKIT_HOST_DEVICE PageSlot cache_slot(int index, int row, int position) const {
    if (conv_pages.has_token_slots && conv_pages.token_slot(row) < 0) return {};
    return cache.pages.destination(index, row, position);
  }
};

struct BiasPart {
  enum class Kind : std::uint8_t { kNone, kCoefficients, kTable };

  Kind kind = Kind::kNone;
  int extent = 0;    // 0 for kNone
  int profiles = 0;  // only for kCoefficients
  /// The coefficients, of q's type, or the table, of q's type or fp32.
  Rows rows;
  const void* profile_rows = nullptr;  // [extent, profiles], contiguous, of q's type
};

/// logit = scale * k_scale * (q . stored key) + bias. Rows that belong to no live sequence get a
/// zero output and a log-sum-exp of -inf. Slots that a query does not see may hold NaN, even in a
/// page that it reads.
struct PagedAttentionCall {
  static constexpr int kNoWindow = 1 << 30;  // more than any distance

  PagedSequences sequences;
  int heads = 0;
  int kv_heads = 0;
  int dim = 0;
  Rows q, output;  // of one type
  KvPools cache;
  float scale = 0;
  int window = kNoWindow;
  BiasPart bias;
  bool has_log_sum_exp = false;
  Rows log_sum_exp;  // fp32, dim 1; the natural logarithm

  /// The query at `position` sees the keys from this one to its own.
  ATTNKIT_HOST_DEVICE int first_key(int position) const {
    return position < window ? 0 : position - window + 1;
  }
};

}  // namespace attnkit
