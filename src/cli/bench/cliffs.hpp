// Where a series of times, over rising sizes, is out of line.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cli/bench/cases.hpp"

namespace attnkit::cli {

struct SweepPoint {
  std::int64_t size = 0;
  double median_us = 0;
  double floor_us = 0;
  std::vector<std::string> kernels;
  std::optional<BenchCase> core;  // none for a projection
  std::int64_t copies = 1;        // that its calls rotate through
};

struct Cliff {
  enum class Kind : std::uint8_t {
    kJump,       // from one point to the next, the time grows faster than the work
    kInversion,  // the first point takes longer than the second, which is larger
    kFar,        // from the first point to the second, the time is far from the floor
  };

  Kind kind;
  SweepPoint first, second;
  double factor;  // by how much, at the worst
};

struct SweepSeries {
  std::string name;
  std::vector<SweepPoint> points;
};

inline std::vector<Cliff> find_cliffs(const std::vector<SweepPoint>& points) {
  constexpr double kJump = 1.25;
  constexpr double kInversion = 1.15;
  constexpr double kFar = 5;
  constexpr double kNoiseUs = 2;
  constexpr double kLatencyUs = 5;  // of a few launches, which no floor counts
  std::vector<Cliff> cliffs;
  for (auto point = points.begin(); points.end() - point > 1; ++point) {
    const SweepPoint& next = point[1];
    const double fair_us = point->median_us * std::max(1.0, next.floor_us / point->floor_us);
    if (next.median_us > std::max(kJump * fair_us, fair_us + kNoiseUs)) {
      cliffs.push_back({Cliff::Kind::kJump, *point, next, next.median_us / fair_us});
    }
    if (point->median_us > std::max(kInversion * next.median_us, next.median_us + kNoiseUs)) {
      cliffs.push_back({Cliff::Kind::kInversion, *point, next, point->median_us / next.median_us});
    }
  }
  bool was_far = false;
  for (const SweepPoint& point : points) {
    const double factor = point.median_us / (point.floor_us + kLatencyUs);
    if (factor > kFar && !was_far) cliffs.push_back({Cliff::Kind::kFar, point, point, factor});
    was_far = factor > kFar;
    if (!was_far) continue;
    cliffs.back().second = point;
    cliffs.back().factor = std::max(cliffs.back().factor, factor);
  }
  return cliffs;
}

}  // namespace attnkit::cli
