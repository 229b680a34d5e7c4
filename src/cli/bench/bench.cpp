#include "cli/bench.hpp"

#include <iostream>

#include "cli/bench/report.hpp"
#include "cli/progress.hpp"
#include "core/context_state.hpp"
#include "io/atomic_file.hpp"

namespace attnkit::cli {
namespace {

constexpr double kErrorLimit = 1e-2;  // for bf16 activations

}  // namespace

int run_bench(const BenchOptions& options) {
  const Device device = options.device ? *options.device : best_device();
  require(device.kind != DeviceKind::kReference, "bench times cpu or cuda, not the reference");
  if (!options.json_path.empty()) require_writable(options.json_path);
  if (options.sweep) return run_sweep(options, device);
  const std::vector<BenchCase> cases = select_cases(options.filter, device.kind);

  Context context(device, {.threads = options.threads, .batch_invariant = options.batch_invariant});
  Machine machine = measure_machine(context, options.threads);
  if (options.milliseconds > 0) machine.budget_us = 1e3 * options.milliseconds;
  const std::string hardware = backend_of(context).description();
  std::cout << table_header(hardware, machine) << std::flush;

  std::vector<BenchResult> results;
  std::string wrong;
  Progress progress("bench", std::ssize(cases), "cases");
  // On a GPU a check takes longer than the timing, so cases in a row are checked together.
  // The check of a layer keeps every thread busy by itself.
  const auto joins = [&](std::size_t index) {
    return device.kind == DeviceKind::kCuda && index < cases.size() &&
           cases[index].scope != Scope::kLayer;
  };
  std::size_t printed = 0;
  for (std::size_t index = 0; index < cases.size(); ++index) {
    results.push_back(measure(context, machine, cases[index]));
    progress.advance();
    if (joins(index) && joins(index + 1)) continue;
    run_checks(std::span(results).subspan(printed));
    progress.clear();
    for (; printed <= index; ++printed) {
      if (!(results[printed].error <= kErrorLimit)) wrong += " " + cases[printed].name;
      std::cout << table_row(results[printed]) << std::flush;
    }
  }
  if (!options.json_path.empty()) {
    write_file_atomically(options.json_path, to_json(device, hardware, machine, results));
  }
  if (wrong.empty()) return 0;
  std::cerr << "attnkit: the error is over " << kErrorLimit << " in" << wrong << '\n';
  return 1;
}

}  // namespace attnkit::cli
