#include "support/host_tensors.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>

#include "core/elements.hpp"
#include "core/fail.hpp"

namespace attnkit::test {

// SplitMix64.
std::uint64_t Random::next() {
  std::uint64_t bits = state_ += 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

double Random::uniform(double low, double high) {
  return low + (high - low) * static_cast<double>(next() >> 11) * 0x1p-53;
}

double Random::log_uniform(double low, double high) {
  return std::exp(uniform(std::log(low), std::log(high)));
}

double Random::normal() {
  const std::uint64_t bits = next();
  int sum = 0;  // of four uniform numbers
  for (int shift = 0; shift < 64; shift += 16) sum += static_cast<std::int16_t>(bits >> shift);
  return (sum + 2) * std::sqrt(3.0) * 0x1p-16;
}

Array::Array(const Dims& shape, double value)
    : shape_(shape), values_(Tensor(nullptr, DType::kF64, shape).numel(), value) {}

Array::Array(const Tensor& source) : Array(source.shape()) { convert(tensor(), source); }

Array Array::normal(Random& random, const Dims& shape, double deviation) {
  Array array(shape);
  for (double& value : array.values_) value = deviation * random.normal();
  return array;
}

Tensor Array::tensor() const { return {const_cast<double*>(values_.data()), DType::kF64, shape_}; }

std::span<double> Array::rows(std::int64_t first, std::int64_t count) {
  const Tensor part = tensor().slice(0, first, count);
  return {static_cast<double*>(part.data()), static_cast<std::size_t>(part.numel())};
}

std::span<const double> Array::rows(std::int64_t first, std::int64_t count) const {
  return const_cast<Array*>(this)->rows(first, count);
}

Array Array::rounded_to(DType dtype) const {
  std::vector<std::byte> memory(values_.size() * size_of(dtype));
  const Tensor rounded(memory.data(), dtype, shape_);
  convert(rounded, tensor());
  return Array(rounded);
}

double root_mean_square(std::span<const double> values) {
  double sum = 0;
  for (const double value : values) sum += value * value;
  return values.empty() ? 0 : std::sqrt(sum / static_cast<double>(values.size()));
}

double relative_error(std::span<const double> actual, std::span<const double> expected,
                      double least_scale) {
  require(actual.size() == expected.size(), "comparing ", actual.size(), " values with ",
          expected.size());
  double sum = 0;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    sum += (actual[i] - expected[i]) * (actual[i] - expected[i]);
  }
  if (sum == 0) return 0;
  return std::sqrt(sum / static_cast<double>(actual.size())) /
         std::max(root_mean_square(expected), least_scale);
}

bool same_values(std::span<const double> a, std::span<const double> b) {
  return std::ranges::equal(
      a, b, [](double x, double y) { return x == y || (std::isnan(x) && std::isnan(y)); });
}

double error_limit(DType dtype) { return size_of(dtype) == 2 ? 1e-2 : 1e-5; }

}  // namespace attnkit::test
