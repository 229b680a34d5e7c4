#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "attention/paging.hpp"
#include "attention/staged_call.hpp"

namespace attnkit::test {

enum class Bias : std::uint8_t { kNone, kCoefficients, kTable, kF32Table };

struct AttentionCase {
  std::string name;
  BatchShape batch;
  DType dtype = DType::kBF16;
  std::optional<DType> cache_dtype;
  int heads = 8;
  int kv_heads = 2;
  int dim = 128;
  std::optional<std::int64_t> window;
  Bias bias = Bias::kCoefficients;
  int extent = 48;
  int profiles = 16;
  int page_size = 64;
  PoolLayout layout = PoolLayout::kTokenMajor;
  bool log_sum_exp = true;
  /// Of the scaled scores. Softmax is then peaked enough for a single wrong key to show.
  double score_deviation = 2;
  /// Only every so many rows are compared, and those at both ends of each sequence.
  int row_step = 1;
  Where where = Where::kEverywhere;
  const char* gpu_kernel = nullptr;       // a part of the name of one that must run there
  const char* hopper_kernel = nullptr;    // likewise, with Hopper's kernels
  const char* portable_kernel = nullptr;  // likewise, without them
};

/// Runs paged attention on random data, and compares each row with the reference's result for
/// that row decoded alone.
class AttentionRig : public StagedCall<ops::PagedAttentionArgs> {
 public:
  using StagedCall::StagedCall;

  /// `zeroed` clears the slots that no query sees, which are otherwise NaN.
  void stage(const AttentionCase& c, bool zeroed = false);
  void check() const;

 private:
  void stage_cache(Random& random, bool zeroed);
  void stage_queries(Random& random);
  void check_padding() const;

  AttentionCase case_;
};

}  // namespace attnkit::test
