#include "cli/bench/machine.hpp"

#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "cli/bench/measure.hpp"
#include "cli/bench/sweep_calls.hpp"

namespace attnkit::cli {
namespace {

constexpr std::int64_t kMebibyte = 1 << 20;
constexpr std::int64_t kLeastRotation = 200 * kMebibyte;  // four times an H100's L2
constexpr std::int64_t kMostRotation = 1536 * kMebibyte;
constexpr Machine kH100{.bytes_per_us = 3e6,
                        .flops_per_us = 8e8,
                        .fp8_gain = 1500.0 / 800,
                        .rotation_bytes = kLeastRotation,
                        .budget_us = 4e4};
constexpr double kCpuBudgetUs = 1e6;

struct alignas(64) CacheLine {
  std::uint64_t word;
};

std::int64_t last_level_cache_bytes() {
#ifdef _SC_LEVEL3_CACHE_SIZE
  return sysconf(_SC_LEVEL3_CACHE_SIZE);
#else
  return 0;
#endif
}

// Each thread reads `streams` runs side by side. One word fetches a whole line, so the vector
// width does not matter.
double microseconds_to_read(const CacheLine* lines, std::int64_t count, int streams, int threads) {
  const std::int64_t run = count / streams;
  std::uint64_t sum = 0;
  const double start = omp_get_wtime();
#pragma omp parallel for num_threads(threads) schedule(static) reduction(+ : sum)
  for (std::int64_t line = 0; line < run; ++line) {
    for (int stream = 0; stream < streams; ++stream) sum += lines[stream * run + line].word;
  }
  [[maybe_unused]] const volatile std::uint64_t kept = sum;
  return (omp_get_wtime() - start) * 1e6;
}

double read_bandwidth(Context& context, std::int64_t bytes, int threads) {
  const Buffer buffer = context.allocate(DType::kBool, {bytes});
  auto* lines = static_cast<CacheLine*>(buffer.tensor().data());
  const std::int64_t count = bytes / static_cast<std::int64_t>(sizeof(CacheLine));
  // Pages that were never written would all be one page of zeros.
#pragma omp parallel for num_threads(threads) schedule(static)
  for (std::int64_t line = 0; line < count; ++line) lines[line].word = line;

  double least = INFINITY;
  for (int repeat = 0; repeat < 3; ++repeat) {
    for (const int streams : {1, 2, 4, 8}) {
      least = std::min(least, microseconds_to_read(lines, count, streams, threads));
    }
  }
  return static_cast<double>(bytes) / least;
}

// A projection whose operands stay in the caches is the nearest that we have to a peak.
double product_rate(Context& context) {
  SweepCalls calls(context, /*rotation_bytes=*/1);
  const SweepCall call = calls.projection(/*tokens=*/240, /*inputs=*/1024, /*outputs=*/4096);
  double least = INFINITY;
  for (int repeat = 0; repeat < 5; ++repeat) {
    least = std::min(least,
                     time_calls(context, {.budget_us = 2e4, .least_replays = 1}, 1, call.launch));
  }
  return call.work.flops / least;
}

}  // namespace

double Machine::floor_us(const Work& work) const {
  return std::max(work.bytes / bytes_per_us,
                  work.flops / (flops_per_us * (work.in_fp8 ? fp8_gain : 1)));
}

Machine measure_machine(Context& context, int threads) {
  if (context.device().kind == DeviceKind::kCuda) return kH100;
  if (threads == 0) threads = omp_get_max_threads();
  const std::int64_t rotation =
      std::clamp(3 * last_level_cache_bytes(), kLeastRotation, kMostRotation);
  return {.bytes_per_us = read_bandwidth(context, rotation, threads),
          .flops_per_us = product_rate(context),
          .rotation_bytes = rotation,
          .threads = threads,
          .budget_us = kCpuBudgetUs};
}

}  // namespace attnkit::cli
