#include "cli/bench/measure.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cli/bench/data.hpp"
#include "cli/bench/workload.hpp"
#include "core/context_state.hpp"
#include "reference/support.hpp"

namespace attnkit::cli {
namespace {

// A graph takes some microseconds to start, so short calls are repeated within one.
constexpr double kLeastRecordingUs = 400;
constexpr double kGpuBudgetUs = 4e4;
constexpr double kCpuBudgetUs = 1e6;
constexpr std::size_t kLeastReplays = 7;

// The median time of one call. A recording takes every copy through whole periods of calls.
double time_calls(Context& context, Workload& workload, double floor_us, std::int64_t period) {
  const bool on_gpu = context.device().kind == DeviceKind::kCuda;
  const std::int64_t copies = workload.copies();
  const double rounds = on_gpu ? std::ceil(kLeastRecordingUs / (floor_us * copies)) : 1;
  const std::int64_t calls = ceil_div(static_cast<std::int64_t>(rounds), period) * period * copies;
  const auto recording = backend_of(context).record([&](void* stream) {
    context.set_stream(stream);
    for (std::int64_t call = 0; call < calls; ++call) workload.launch(call % copies);
    context.set_stream(nullptr);
  });

  recording->replay();
  std::vector<double> times;
  double spent = 0;
  while (times.size() < kLeastReplays || spent < (on_gpu ? kGpuBudgetUs : kCpuBudgetUs)) {
    spent += times.emplace_back(recording->replay());
  }
  std::ranges::sort(times);
  return times[times.size() / 2] / static_cast<double>(calls);
}

std::vector<std::string> kernels_that_ran(const Context& context) {
  std::vector<std::string> names;
  for (const KernelChoice& choice : context.last_kernels()) {
    if (choice.declined_because == nullptr && std::ranges::count(names, choice.kernel) == 0) {
      names.emplace_back(choice.kernel);
    }
  }
  return names;
}

double worst_error(const std::vector<Check>& checks) {
  std::vector<double> errors(checks.size());
  reference::for_each_task(std::ssize(checks), [&](std::int64_t i) { errors[i] = checks[i](); });
  return std::accumulate(errors.begin(), errors.end(), 0.0, worse_error);
}

}  // namespace

BenchResult measure(Context& context, const Machine& machine, const BenchCase& bench_case) {
  auto make_op = bench_case.inkling ? make_attention_workload : make_op_workload;
  if (bench_case.sparse) make_op = make_sparse_workload;
  auto make_layer = bench_case.llama ? make_static_workload : make_layer_workload;
  if (bench_case.mla) make_layer = make_sparse_layer_workload;
  const auto make = bench_case.scope == Scope::kLayer ? make_layer : make_op;
  const std::unique_ptr<Workload> workload = make(context, bench_case, machine.rotation_bytes);
  BenchResult result{.bench_case = bench_case, .floor_us = machine.floor_us(workload->work())};
  std::vector<Check> checks;
  for (const std::string& gates : workload->gates()) {
    workload->set_gates(gates);
    for (const Check& check : workload->launch_and_sample()) checks.push_back(check);
    result.times.push_back(
        {gates, time_calls(context, *workload, result.floor_us, bench_case.period())});
    result.median_us = std::max(result.median_us, result.times.back().median_us);
  }
  result.gigabytes_per_second = workload->work().bytes / result.median_us / 1e3;
  result.kernels = kernels_that_ran(context);
  result.error = worst_error(checks);
  return result;
}

}  // namespace attnkit::cli
