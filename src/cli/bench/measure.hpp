#pragma once

#include <string>
#include <vector>

#include "attnkit/context.hpp"
#include "cli/bench/cases.hpp"
#include "cli/bench/machine.hpp"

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
};

BenchResult measure(Context& context, const Machine& machine, const BenchCase& bench_case);

}  // namespace attnkit::cli
