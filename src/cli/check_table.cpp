#include "cli/check_table.hpp"

#include <cmath>
#include <iomanip>
#include <iostream>

#include "core/elements.hpp"
#include "core/fail.hpp"

namespace attnkit::cli {

double relative_error(Context& context, const char* name, const Tensor& actual,
                      const Tensor& expected) {
  require(expected.shape() == actual.shape() && is_floating(expected.dtype()), "tensor '", name,
          "' must be floating-point of shape ", actual.shape(), ", got ", expected.dtype(), " ",
          expected.shape());
  std::vector<double> values(actual.numel());
  context.copy(Tensor(values.data(), DType::kF64, actual.shape()), actual);
  double error = 0;
  double norm = 0;
  for (std::int64_t i = 0; i < actual.numel(); ++i) {
    const double wanted = load_element(expected.data(), expected.dtype(), i);
    error += (values[i] - wanted) * (values[i] - wanted);
    norm += wanted * wanted;
  }
  return error == 0 ? 0 : std::sqrt(error / norm);
}

std::string scientific(double value) {
  return concat(std::scientific, std::setprecision(1), value);
}

void print_row(const std::string& device, const std::string& dtype, const std::string& schedule,
               const std::vector<std::string>& cells, const std::string& limit,
               const char* verdict) {
  std::cout << std::left << "  " << std::setw(11) << device << std::setw(7) << dtype
            << std::setw(25) << schedule;
  for (const std::string& cell : cells) std::cout << std::setw(17) << cell;
  std::cout << std::setw(9) << limit << verdict << "\n" << std::flush;
}

}  // namespace attnkit::cli
