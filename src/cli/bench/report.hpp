#pragma once

#include <string>
#include <vector>

#include "cli/bench/measure.hpp"

namespace attnkit::cli {

std::string table_header(const std::string& hardware, const Machine& machine);
std::string table_row(const BenchResult& result);

/// Each case comes with its sizes, so that other programs can time the same work.
std::string to_json(Device device, const std::string& hardware, const Machine& machine,
                    const std::vector<BenchResult>& results);

}  // namespace attnkit::cli
