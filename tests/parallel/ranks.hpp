// Runs the same calls on a layer's ranks, as threads, and on one rank alone.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "layers/fixtures.hpp"
#include "parallel/layout.hpp"
#include "support/targets.hpp"

namespace attnkit::test {

using Lengths = std::vector<std::int64_t>;
using parallel::Layout;

struct Call {
  Lengths lengths;
  Pieces::Cuts cuts;
  Lengths kept;  // if given, the rows are drafts
};

struct Job {
  std::string config;
  DType dtype = DType::kF32;
  std::vector<Call> calls;
  CacheOptions cache{.page_size = 8};
  std::int64_t interleave = 1;
  bool batch_invariant = false;
  bool partial_output = false;
  /// Lists for all rows of all calls, which the layer then reuses.
  std::vector<int> lists;
};

/// What one rank saw.
struct Outcome {
  Array output;                         // of all calls, with NaN in the rows that it did not hold
  std::vector<int> lists;               // likewise, with kNotHeld
  std::map<std::string, Array> states;  // by pool and sequence
  std::int64_t bytes_in_last_call = 0;  // from other ranks
};

constexpr int kNotHeld = -2;

Context rank_context(const Target& target, bool batch_invariant = false);

/// Every call has exactly the workspace that the layer asks for.
std::vector<Outcome> run_job(const Target& target, const Job& job, const Layout& layout = {});

/// Every rank's rows are those of the one rank, and every row is on some rank. In the
/// batch-invariant mode the lists are identical.
testing::AssertionResult reproduce(const std::vector<Outcome>& ranks, const Outcome& alone,
                                   const Job& job);

/// Runs `work(rank)` on a thread each, and gives the message that each threw, if any.
std::vector<std::string> errors_of_threads(int ranks, const std::function<void(int)>& work);

}  // namespace attnkit::test
