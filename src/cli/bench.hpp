// `attnkit bench`: times each case and measures its error against the reference.
#pragma once

#include <optional>
#include <string>

#include "attnkit/tensor.hpp"

namespace attnkit::cli {

struct BenchOptions {
  std::optional<Device> device;  // the fastest one present unless set
  std::string filter;            // a part of a case's name, or several with commas between
  std::string json_path;         // empty for no file
  int threads = 0;               // as ContextOptions::threads
  bool batch_invariant = false;
  int milliseconds = 0;  // to spend on each time; 0 for the default
  bool sweep = false;
};

/// Prints a table and returns the exit status: 1 if a case's error is over its limit.
int run_bench(const BenchOptions& options);
/// What `run_bench` does for a sweep: prints the cliffs of each series.
int run_sweep(const BenchOptions& options, Device device);

}  // namespace attnkit::cli
