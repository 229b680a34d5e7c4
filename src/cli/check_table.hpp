// What the checks of every kind of layer share.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "attnkit/context.hpp"

namespace attnkit::cli {

struct Schedule {
  const char* name;
  std::vector<std::int64_t> chunks;
  std::int64_t page_size;  // if the layer has pages
};

/// Relative L2; NaN if either side has one. `name` stands for `expected` in errors.
double relative_error(Context& context, const char* name, const Tensor& actual,
                      const Tensor& expected);

std::string scientific(double value);
void print_row(const std::string& device, const std::string& dtype, const std::string& schedule,
               const std::vector<std::string>& cells, const std::string& limit,
               const char* verdict);

}  // namespace attnkit::cli
