#pragma once

#include <string>
#include <vector>

#include "attnkit/layer.hpp"
#include "cli/check_table.hpp"
#include "io/safetensors.hpp"

namespace attnkit::cli {

std::vector<std::string> sparse_columns();
/// Prints a row for each schedule and cache format, and says whether all passed.
bool check_sparse(Context& context, const Layer& layer, const SafetensorsFile& io,
                  const std::string& io_path, const std::vector<Schedule>& schedules, double limit);

}  // namespace attnkit::cli
