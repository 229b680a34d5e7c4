#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "attnkit/context.hpp"
#include "cli/bench/cases.hpp"
#include "cli/bench/machine.hpp"
#include "cli/bench/workload.hpp"

namespace attnkit::cli {

struct GateTime {
  std::string gates;
  double median_us = 0;
};

struct BenchResult {
  BenchCase bench_case;
  double median_us = 0;  // with the slowest gates
  double floor_us = 0;
  double gigabytes_per_second = 0;  // of the compulsory bytes
  double error = 0;                 // of the worst sample
  std::vector<GateTime> times;
  std::vector<std::string> kernels;
  std::vector<Check> checks;  // that `error` still lacks
};

BenchResult measure(Context& context, const Machine& machine, const BenchCase& bench_case);
/// Runs the checks of all these results side by side.
void run_checks(std::span<BenchResult> results);

struct Effort {
  double budget_us;
  std::size_t least_replays;
};

/// Records `launch(index)` for so many calls, and returns the median time of one.
double time_calls(Context& context, Effort effort, std::int64_t calls,
                  const std::function<void(std::int64_t)>& launch);
std::vector<std::string> kernels_that_ran(const Context& context);

}  // namespace attnkit::cli
