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
  const std::vector<BenchCase> cases = select_cases(options.filter, device.kind);
  if (!options.json_path.empty()) require_writable(options.json_path);

  Context context(device, {.threads = options.threads, .batch_invariant = options.batch_invariant});
  const Machine machine = measure_machine(context, options.threads);
  const std::string hardware = backend_of(context).description();
  std::cout << table_header(hardware, machine) << std::flush;

  std::vector<BenchResult> results;
  std::string wrong;
  Progress progress("bench", std::ssize(cases), "cases");
  for (const BenchCase& bench_case : cases) {
    const BenchResult& result = results.emplace_back(measure(context, machine, bench_case));
    if (!(result.error <= kErrorLimit)) wrong += " " + bench_case.name;
    progress.clear();
    std::cout << table_row(result) << std::flush;
    progress.advance();
  }
  if (!options.json_path.empty()) {
    write_file_atomically(options.json_path, to_json(device, hardware, machine, results));
  }
  if (wrong.empty()) return 0;
  std::cerr << "attnkit: the error is over " << kErrorLimit << " in" << wrong << '\n';
  return 1;
}

}  // namespace attnkit::cli
