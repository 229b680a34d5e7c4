#pragma once

#include <cstdint>

#include "attnkit/context.hpp"
#include "cli/bench/cases.hpp"

namespace attnkit::cli {

/// The limits that floors come from: an H100's on any GPU, and measured ones on the CPU.
struct Machine {
  double bytes_per_us = 0;
  double flops_per_us = 0;
  double fp8_gain = 1;
  /// Decode cases rotate through at least this much, so that no cache serves them.
  std::int64_t rotation_bytes = 0;
  int threads = 0;       // on the CPU
  double budget_us = 0;  // to spend on each time

  double floor_us(const Work& work) const;
};

/// `threads` is as in ContextOptions.
Machine measure_machine(Context& context, int threads);

}  // namespace attnkit::cli
