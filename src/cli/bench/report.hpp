#pragma once

#include <string>
#include <vector>

#include "cli/bench/cliffs.hpp"
#include "cli/bench/measure.hpp"

namespace attnkit::cli {

std::string table_header(const std::string& hardware, const Machine& machine);
std::string table_row(const BenchResult& result);

/// Each case comes with its sizes, so that other programs can time the same work.
std::string to_json(Device device, const std::string& hardware, const Machine& machine,
                    const std::vector<BenchResult>& results);

std::string sweep_header(const std::string& hardware, const Machine& machine);
/// A line with the series' two ends, and one for each cliff.
std::string sweep_rows(const SweepSeries& series);
std::string to_json(Device device, const std::string& hardware, const Machine& machine,
                    const std::vector<SweepSeries>& results);

}  // namespace attnkit::cli
