// `attnkit bench --sweep`: each core over lengths and batches, with the heads that a rank holds of
// each released model, and the projections over small batches.
#include <algorithm>
#include <cmath>
#include <iostream>
#include <sstream>

#include "cli/bench.hpp"
#include "cli/bench/report.hpp"
#include "cli/bench/sweep_calls.hpp"
#include "core/context_state.hpp"
#include "io/atomic_file.hpp"
#include "layers/seeded.hpp"

namespace attnkit::cli {
namespace {

constexpr int kLongest = 131072;
constexpr int kLargestBatch = 512;
constexpr int kChunk = 4096;       // of a prompt whose cost grows with its square
constexpr int kShortPrompt = 256;  // in a batch of prefills
constexpr int kTinyPrompt = 16;    // in one whose chunks are mostly padding
constexpr int kLongContext = 8192;
constexpr double kLongestCallUs = 1e5;
constexpr double kLeastRecordingUs = 100;
constexpr double kMostRepeats = 16;
// Calls rotate through no more copies than their products take this long for, or a sweep takes
// hours.
constexpr double kLongestCpuRoundUs = 1e4;

struct Plan {
  std::string name;
  int largest;
  std::function<SweepCall(SweepCalls&, int size)> call;
};

// `context` counts the new tokens too.
BenchCase shaped(BenchCase c, int sequences, int length, int context) {
  c.phase = length == 1 ? Phase::kDecode : Phase::kPrefill;
  c.lengths.assign(sequences, length);
  c.past = context - length;
  if (c.sparse) c.kv_dtype = c.sparse->selects || length == 1 ? DType::kU8 : DType::kBF16;
  return c;
}

void add_core(std::vector<Plan>& plans, const std::string& family, const BenchCase& base) {
  const auto add = [&](const char* axis, int largest, const auto& case_at) {
    plans.push_back({concat(family, "-", axis), largest,
                     [=](SweepCalls& calls, int size) { return calls.core(case_at(size)); }});
  };
  const bool paged = base.inkling || base.sparse;
  const int context = base.sparse ? kLongContext : 2048;
  add("length", kLongest,
      [=](int size) { return shaped(base, 1, paged ? std::min(size, kChunk) : size, size); });
  add("decode", kLargestBatch, [=](int size) { return shaped(base, size, 1, context); });
  if (!base.sparse) {
    add("prompts", kLargestBatch,
        [=](int size) { return shaped(base, size, kShortPrompt, kShortPrompt); });
  }
  if (paged) {
    add("context", kLongest, [=](int size) { return shaped(base, 1, 1, size); });
    add("chunk", kChunk, [=](int size) { return shaped(base, 1, size, kLongContext); });
    return;
  }
  add("tiny", kLargestBatch,
      [=](int size) { return shaped(base, size, kTinyPrompt, kTinyPrompt); });
  BenchCase on_ring = base;
  on_ring.deferred = true;
  add("ring", kLargestBatch, [=](int size) { return shaped(on_ring, size, 1, 1); });
}

void add_projection(std::vector<Plan>& plans, std::int64_t inputs, std::int64_t outputs) {
  plans.push_back(
      {concat("linear-", inputs, "x", outputs), kLargestBatch,
       [=](SweepCalls& calls, int size) { return calls.projection(size, inputs, outputs); }});
}

std::vector<Plan> all_plans() {
  std::vector<Plan> plans;
  for (const int ranks : {1, 2, 4, 8}) {
    for (const int value_heads : {16, 32, 48, 64}) {
      DeltaSizes sizes = kQwen3Next80B;
      sizes.key_heads /= ranks;
      sizes.value_heads = value_heads / ranks;
      add_core(plans, concat("gdn-k", sizes.key_heads, "v", sizes.value_heads), {.sizes = sizes});
    }
    DeltaSizes kimi = kKimiLinear48B;
    kimi.key_heads = kimi.value_heads /= ranks;
    add_core(plans, concat("kda-h", kimi.value_heads), {.is_kda = true, .sizes = kimi});

    InklingConfig small = kInklingGlobalLayer;
    small.heads = 32;
    for (const InklingConfig& whole : {kInklingGlobalLayer, small, kInklingLocalLayer}) {
      const InklingConfig s = whole.share(ranks);
      add_core(plans, concat(s.local ? "inkling-local-h" : "inkling-h", s.heads, "kv", s.kv_heads),
               {.inkling = s});
    }

    const DeltaSizes& gdn = kQwen3Next80B;
    add_projection(plans, gdn.hidden, (gdn.channels() + gdn.values()) / ranks);
    add_projection(plans, gdn.values() / ranks, gdn.hidden);
    const InklingConfig s = kInklingGlobalLayer.share(ranks);
    add_projection(plans, s.hidden, s.heads * (s.dim + s.profiles) + 2 * s.kv_heads * s.dim);
    add_projection(plans, s.heads * s.dim, s.hidden);
  }
  // Every rank holds the whole indexer.
  for (const SparseMlaSizes& model : {kDeepSeekV32, kGlm5}) {
    add_core(plans, concat("select-h", model.index_heads),
             {.sparse = SparseOp{true, model.index_heads}});
  }
  for (const int heads : {128, 64, 32, 16, 8}) {
    add_core(plans, concat("mla-h", heads), {.sparse = SparseOp{false, heads}});
  }
  return plans;
}

std::vector<Plan> select_plans(const std::string& filter) {
  std::vector<Plan> plans = all_plans();
  const std::vector<std::string> parts = filter_parts(filter);
  for (const std::string& part : parts) {
    require(std::ranges::any_of(plans, [&](const Plan& plan) { return matches(plan.name, part); }),
            "no series' name contains '", part, "'; they are named like ", plans.front().name,
            " and ", plans.back().name);
  }
  std::erase_if(plans, [&](const Plan& plan) {
    return std::ranges::none_of(parts, [&](const auto& part) { return matches(plan.name, part); });
  });
  return plans;
}

// 1, 2, 3, 4, 6, 8, 12 and so on.
int next_size(int size) { return size + std::max(1, (size & -size) / (size % 3 == 0 ? 1 : 2)); }

SweepPoint time_point(Context& context, const Machine& machine, const SweepCall& call, int size) {
  const double floor_us = machine.floor_us(call.work);
  const auto repeats =
      static_cast<std::int64_t>(std::min(std::ceil(kLeastRecordingUs / floor_us), kMostRepeats));
  std::int64_t copies = call.copies;
  const double arithmetic_us = call.work.flops / machine.flops_per_us;
  if (context.device().kind == DeviceKind::kCpu && arithmetic_us * copies > kLongestCpuRoundUs) {
    copies = static_cast<std::int64_t>(std::ceil(kLongestCpuRoundUs / arithmetic_us));
  }
  const std::int64_t round = copies * call.period;
  const double median_us = time_calls(context, {.budget_us = machine.budget_us, .least_replays = 3},
                                      ceil_div(repeats, round) * round,
                                      [&](std::int64_t index) { call.launch(index % copies); });
  return {size, median_us, floor_us, kernels_that_ran(context), call.core, copies};
}

}  // namespace

int run_sweep(const BenchOptions& options, Device device) {
  const std::vector<Plan> plans = select_plans(options.filter);
  Context context(device, {.threads = options.threads, .batch_invariant = options.batch_invariant});
  Machine machine = measure_machine(context, options.threads);
  machine.budget_us = 1e3 * options.milliseconds;
  const std::string hardware = backend_of(context).description();
  std::cout << sweep_header(hardware, machine) << std::flush;

  SweepCalls calls(context, machine.rotation_bytes);
  std::vector<SweepSeries> results;
  for (const Plan& plan : plans) {
    SweepSeries& series = results.emplace_back(SweepSeries{plan.name});
    for (int size = 1; size <= plan.largest; size = next_size(size)) {
      series.points.push_back(time_point(context, machine, plan.call(calls, size), size));
      if (series.points.back().median_us > kLongestCallUs) break;
    }
    std::cout << sweep_rows(series) << std::flush;
  }
  if (!options.json_path.empty()) {
    write_file_atomically(options.json_path, to_json(device, hardware, machine, results));
  }
  return 0;
}

}  // namespace attnkit::cli
