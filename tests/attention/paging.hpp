// Lays out paged batches, pools and page tables. Whatever a call may not use is left as NaN, or
// as a wild table entry.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "attnkit/batch.hpp"
#include "support/host_tensors.hpp"
#include "support/staging.hpp"

namespace attnkit::test {

enum class Flaw : std::uint8_t {
  kNone,
  kPadding,      // a context length of 0
  kTooLong,      // a context longer than the table; padding on a GPU, an error elsewhere
  kPageOutside,  // every page lies outside the pool; likewise only for a GPU
};

/// One sequence of a call.
struct Tokens {
  int length = 0;
  int past = 0;
  Flaw flaw = Flaw::kNone;

  bool live() const { return length > 0 && flaw != Flaw::kPadding && flaw != Flaw::kTooLong; }
};

enum class Hints : std::uint8_t { kExact, kNone, kTooSmall };

struct BatchShape {
  std::vector<Tokens> sequences;
  int spare_rows = 0;  // that belong to no sequence
  int cut_rows = 0;    // of the last sequence, dropped by `live_tokens`
  Hints hints = Hints::kExact;
  /// If not 0, tables and pools have room for this context in every sequence, so that calls of
  /// other lengths get the same addresses.
  int capacity = 0;

  int rows() const;
  int longest_context() const;
};

/// A row that has a result.
struct LiveRow {
  int row;
  int sequence;
  int position;
};

std::vector<LiveRow> live_rows(const BatchShape& shape);

/// All but the page tables.
Batch stage_batch(Staging& staging, const BatchShape& shape);

enum class PoolLayout : std::uint8_t {
  kTokenMajor,  // [page, token, head, k | v]
  kHeadMajor,   // [page, head, token, k | v]
  kWideRows,    // head-major, with someone else's data after k and v, and between pages
  kSeparate,    // two pools [page, token, head, dim]
  kUnaligned,   // token-major with odd strides, at an odd address
};

struct PoolShape {
  PoolLayout layout;
  DType dtype;
  int heads;
  int page_size;
  int dim;
};

/// Two pools, and a table that gives the sequences their pages in no order.
class Pages {
 public:
  Pages() = default;
  /// Sequence i has pages for its positions from first_needed(tokens) on. Page 0 is never used.
  Pages(Staging& staging, const std::string& name, const BatchShape& batch, const PoolShape& shape,
        const std::function<int(const Tokens&)>& first_needed);

  std::int32_t& entry(int sequence, int position) const;
  std::int64_t slot(int sequence, int position) const;
  /// The [heads, dim] view of a position in `keys` or `values`.
  Tensor token(const Tensor& pool, int sequence, int position) const;

  Tensor keys;
  Tensor values;
  Tensor table;
};

/// Fills views with normal values far faster than drawing each, by copying runs from a bank.
class Filler {
 public:
  Filler(Random& random, DType dtype, double deviation);
  /// The view has the bank's type, and a contiguous last axis.
  void fill(const Tensor& view);

 private:
  Random& random_;
  std::vector<std::byte> bank_;
};

/// [rows, heads, dim] parts of one matrix, as after a joined projection, or tensors of their own.
std::vector<Tensor> stage_activations(Staging& staging, const std::string& name, DType dtype,
                                      int rows, const std::vector<Dims>& parts, PoolLayout layout);

}  // namespace attnkit::test
