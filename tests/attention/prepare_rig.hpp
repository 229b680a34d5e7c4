#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "attention/paging.hpp"
#include "attention/staged_call.hpp"

namespace attnkit::test {

enum class Scaling : std::uint8_t { kNone, kNoneWithoutR, kByPosition, kGiven };

/// How new tokens are told where to go.
enum class Stores : std::uint8_t {
  kByTable,
  kLastHistoryOnly,  // by table, with -1 for the history that the next call will not read
  kSlots32,
  kSlots64,
  kNegativeSlots,  // 64 bits; a third of the KV slots and each sequence's last history slot are -1
};

struct PrepareCase {
  std::string name;
  BatchShape batch;
  DType dtype = DType::kBF16;
  std::optional<DType> cache_dtype;
  std::optional<DType> history_dtype;
  int heads = 8;
  int kv_heads = 2;
  int dim = 128;
  int profiles = 16;
  int width = 4;
  int page_size = 16;
  int history_page_size = 4;
  PoolLayout layout = PoolLayout::kTokenMajor;
  Scaling scaling = Scaling::kByPosition;
  int floor = 20;
  Stores stores = Stores::kByTable;
  bool in_place = true;
  Where where = Where::kEverywhere;
};

/// Runs Inkling's preparation on random data, and compares it with the formulas written out here,
/// on whole sequences and without pages.
class PrepareRig : public StagedCall<ops::InklingPrepareArgs> {
 public:
  using StagedCall::StagedCall;

  void stage(const PrepareCase& c);
  void check() const;

 private:
  /// The raw k or v of one sequence, from width - 1 positions before its first new token.
  using Signal = Array;

  void stage_pools();
  void stage_inputs(Random& random);
  void stage_signals(Random& random);
  void stage_stores();
  bool stores_history(const LiveRow& row) const;
  bool stores_kv(const LiveRow& row) const;
  double factor(const LiveRow& row) const;
  void check_queries(const LiveRow& row) const;
  void check_stream(const LiveRow& row, bool keys) const;

  PrepareCase case_;
  Pages kv_;
  Pages history_;
  Array q_;
  Array r_;
  std::vector<Signal> k_signals_;
  std::vector<Signal> v_signals_;
};

}  // namespace attnkit::test
