#include "cli/bench/measure.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <utility>

#include "cli/bench/data.hpp"
#include "cli/bench/workload.hpp"
#include "core/context_state.hpp"
#include "reference/support.hpp"

namespace attnkit::cli {
namespace {

// A graph takes some microseconds to start, so short calls are repeated within one.
constexpr double kLeastRecordingUs = 400;
constexpr std::size_t kLeastReplays = 7;

// A recording takes every copy through whole periods of calls.
std::int64_t calls_to_record(const Context& context, std::int64_t copies, double floor_us,
                             std::int64_t period) {
  const bool on_gpu = context.device().kind == DeviceKind::kCuda;
  const double rounds = on_gpu ? std::ceil(kLeastRecordingUs / (floor_us * copies)) : 1;
  return ceil_div(static_cast<std::int64_t>(rounds), period) * period * copies;
}

}  // namespace

double time_calls(Context& context, Effort effort, std::int64_t calls,
                  const std::function<void(std::int64_t)>& launch) {
  const auto recording = backend_of(context).record([&](void* stream) {
    context.set_stream(stream);
    for (std::int64_t call = 0; call < calls; ++call) launch(call);
    context.set_stream(nullptr);
  });

  recording->replay();
  std::vector<double> times;
  double spent = 0;
  while (times.size() < effort.least_replays || spent < effort.budget_us) {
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

BenchResult measure(Context& context, const Machine& machine, const BenchCase& bench_case) {
  auto make_op = bench_case.inkling ? make_attention_workload : make_op_workload;
  if (bench_case.sparse) make_op = make_sparse_workload;
  auto make_layer = bench_case.llama ? make_static_workload : make_layer_workload;
  if (bench_case.mla) make_layer = make_sparse_layer_workload;
  const auto make = bench_case.scope == Scope::kLayer ? make_layer : make_op;
  const std::unique_ptr<Workload> workload = make(context, bench_case, machine.rotation_bytes);
  BenchResult result{.bench_case = bench_case, .floor_us = machine.floor_us(workload->work())};
  const std::int64_t copies = workload->copies();
  const std::int64_t calls = calls_to_record(context, copies, result.floor_us, bench_case.period());
  const auto launch = [&](std::int64_t call) { workload->launch(call % copies); };
  for (const std::string& gates : workload->gates()) {
    workload->set_gates(gates);
    for (const Check& check : workload->launch_and_sample()) result.checks.push_back(check);
    result.times.push_back(
        {gates, time_calls(context, {machine.budget_us, kLeastReplays}, calls, launch)});
    result.median_us = std::max(result.median_us, result.times.back().median_us);
  }
  result.gigabytes_per_second = workload->work().bytes / result.median_us / 1e3;
  result.kernels = kernels_that_ran(context);
  return result;
}

void run_checks(std::span<BenchResult> results) {
  std::vector<std::pair<BenchResult*, Check>> checks;
  for (BenchResult& result : results) {
    for (const Check& check : std::exchange(result.checks, {})) checks.emplace_back(&result, check);
  }
  // They differ widely in length, so each task claims the next. A lone one gets all the threads.
  std::vector<double> errors(checks.size());
  std::atomic<std::size_t> next = 0;
  reference::for_each_task(std::ssize(checks), [&](std::int64_t /*task*/) {
    for (std::size_t i = next++; i < checks.size(); i = next++) errors[i] = checks[i].second();
  });
  for (std::size_t i = 0; i < checks.size(); ++i) {
    checks[i].first->error = worse_error(checks[i].first->error, errors[i]);
  }
}

}  // namespace attnkit::cli
