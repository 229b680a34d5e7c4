#include "cli/bench/report.hpp"

#include <array>
#include <iomanip>
#include <nlohmann/json.hpp>
#include <sstream>

#include "core/fail.hpp"

namespace attnkit::cli {
namespace {

using Json = nlohmann::ordered_json;

// In the order of the enumerations.
constexpr std::array kScopeNames = {"core", "mixer", "layer"};
constexpr std::array kPhaseNames = {"prefill", "decode", "verify"};
constexpr std::array kCliffNames = {"jump", "inversion", "far"};

std::string fixed(double value) {
  return concat(std::fixed, std::setprecision(value < 10 ? 2 : value < 1000 ? 1 : 0), value);
}

std::string line(const std::string& name, const std::array<std::string, 4>& numbers,
                 const std::string& gates, const std::string& kernels) {
  std::ostringstream text;
  text << std::left << std::setw(26) << name << std::right;
  for (const std::string& number : numbers) text << std::setw(10) << number;
  text << "  " << std::left << std::setw(24) << gates << kernels << '\n';
  return text.str();
}

Json work_json(const BenchCase& c) {
  Json work = {{"kind", c.is_kda ? "kda" : "gdn"},
               {"scope", kScopeNames.at(static_cast<std::size_t>(c.scope))},
               {"phase", kPhaseNames.at(static_cast<std::size_t>(c.phase))},
               {"hidden", c.hidden()},
               {"lengths", c.lengths}};
  if (c.inkling) {
    const InklingConfig& s = *c.inkling;
    work.update(Json{{"kind", "inkling"},
                     {"heads", s.heads},
                     {"kv_heads", s.kv_heads},
                     {"dim", s.dim},
                     {"profiles", s.profiles},
                     {"extent", s.extent},
                     {"conv_width", s.conv_width},
                     {"local", s.local},
                     {"past", c.past},
                     {"kv_dtype", to_string(c.kv_dtype)}});
  } else if (c.mla) {
    work.update(Json{{"kind", "sparse_mla"},
                     {"heads", c.mla->heads},
                     {"top_k", c.mla->top_k},
                     {"past", c.past}});
  } else if (c.sparse) {
    work.update(Json{{"kind", c.sparse->selects ? "select" : "sparse_attention"},
                     {"heads", c.sparse->heads},
                     {"top_k", SparseOp::kTopK},
                     {"past", c.past},
                     {"kv_dtype", to_string(c.kv_dtype)}});
  } else if (c.llama) {
    work.update(Json{{"kind", "static"},
                     {"heads", c.llama->heads},
                     {"kv_heads", c.llama->kv_heads},
                     {"dim", c.llama->dim},
                     {"slots", c.slots},
                     {"past", c.past}});
  } else {
    const DeltaSizes& s = c.sizes;
    work.update(Json{{"key_heads", s.key_heads},
                     {"value_heads", s.value_heads},
                     {"key_dim", s.key_dim},
                     {"value_dim", s.value_dim},
                     {"conv_width", s.conv_width}});
  }
  return work;
}

Json case_json(const BenchResult& result) {
  const BenchCase& c = result.bench_case;
  Json gates = Json::object();
  for (const GateTime& time : result.times) {
    if (!time.gates.empty()) gates[time.gates] = time.median_us;
  }
  return {{"name", c.name},
          {"median_us", result.median_us},
          {"floor_us", result.floor_us},
          {"error", result.error},
          {"gb_per_s", result.gigabytes_per_second},
          {"gates_us", gates},
          {"kernels", result.kernels},
          {"work", work_json(c)}};
}

std::string joined(const std::vector<std::string>& kernels) {
  std::string text;
  for (const std::string& kernel : kernels) text += (text.empty() ? "" : " ") + kernel;
  return text;
}

std::string describe(const SweepPoint& point) {
  return concat(fixed(point.median_us), " (", fixed(point.floor_us), ") at ", point.size);
}

Json run_json(Device device, const std::string& hardware, const Machine& machine) {
  return {{"device", to_string(device)},
          {"hardware", hardware},
          {"threads", machine.threads},
          {"floor_gb_per_s", machine.bytes_per_us / 1e3},
          {"floor_gflop_per_s", machine.flops_per_us / 1e3},
          {"rotation_bytes", machine.rotation_bytes},
          {"budget_us", machine.budget_us}};
}

std::string preamble(const std::string& hardware, const Machine& machine) {
  const std::string bandwidth = fixed(machine.bytes_per_us / 1e3);
  const std::string floors =
      machine.threads == 0
          ? concat("an H100's ", bandwidth, " GB/s and ", machine.flops_per_us / 1e6, " TFLOP/s")
          : concat(bandwidth, " GB/s and ", fixed(machine.flops_per_us / 1e3),
                   " GFLOP/s, as these threads read and multiplied just now");
  return concat(hardware, "\nFloors are at ", floors, ". Times are medians in microseconds.\n");
}

}  // namespace

std::string table_header(const std::string& hardware, const Machine& machine) {
  return preamble(hardware, machine) + "\n" +
         line("case", {"time", "floor", "GB/s", "error"}, "fast/slow/mixed gates", "kernels");
}

std::string table_row(const BenchResult& result) {
  std::string gates;
  for (const GateTime& time : result.times)
    gates += (gates.empty() ? "" : "/") + fixed(time.median_us);
  return line(result.bench_case.name,
              {fixed(result.median_us), fixed(result.floor_us), fixed(result.gigabytes_per_second),
               concat(std::scientific, std::setprecision(1), result.error)},
              result.times.size() > 1 ? gates : "", joined(result.kernels));
}

std::string to_json(Device device, const std::string& hardware, const Machine& machine,
                    const std::vector<BenchResult>& results) {
  Json cases = Json::array();
  for (const BenchResult& result : results) cases.push_back(case_json(result));
  Json report = run_json(device, hardware, machine);
  report["cases"] = cases;
  return report.dump(1) + "\n";
}

std::string sweep_header(const std::string& hardware, const Machine& machine) {
  return preamble(hardware, machine) + "A point reads: time (floor) at size.\n\n";
}

std::string sweep_rows(const SweepSeries& series) {
  std::string text = concat(series.name, ": ", describe(series.points.front()), " to ",
                            describe(series.points.back()), "\n");
  for (const auto& [kind, first, second, factor] : find_cliffs(series.points)) {
    text += concat("  ", kCliffNames.at(static_cast<std::size_t>(kind)), " ", fixed(factor),
                   "x: ", describe(first), " to ", describe(second), "; ", joined(first.kernels),
                   first.kernels == second.kernels ? "" : " to " + joined(second.kernels), "\n");
  }
  return text;
}

std::string to_json(Device device, const std::string& hardware, const Machine& machine,
                    const std::vector<SweepSeries>& results) {
  Json report = run_json(device, hardware, machine);
  for (const SweepSeries& series : results) {
    Json& points = report["series"][series.name];
    for (const SweepPoint& point : series.points) {
      points.push_back({{"size", point.size},
                        {"median_us", point.median_us},
                        {"floor_us", point.floor_us},
                        {"kernels", point.kernels},
                        {"copies", point.copies}});
      if (point.core) points.back()["work"] = work_json(*point.core);
    }
  }
  return report.dump() + "\n";
}

}  // namespace attnkit::cli
