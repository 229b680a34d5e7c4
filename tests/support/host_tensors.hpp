// Making, filling and comparing tensors in CPU memory.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "attnkit/tensor.hpp"

namespace attnkit::test {

/// The same numbers on every platform, which <random>'s distributions do not give.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}

  double uniform(double low, double high);
  double log_uniform(double low, double high);
  /// Close to a standard normal, within 3.5 of zero.
  double normal();

 private:
  std::uint64_t next();

  std::uint64_t state_;
};

/// A contiguous fp64 tensor that owns its values.
class Array {
 public:
  Array() = default;
  explicit Array(const Dims& shape, double value = 0);
  explicit Array(const Tensor& source);
  static Array normal(Random& random, const Dims& shape, double deviation = 1);

  Tensor tensor() const;
  std::span<double> values() { return values_; }
  std::span<const double> values() const { return values_; }
  /// `count` entries of the first axis.
  std::span<double> rows(std::int64_t first, std::int64_t count = 1);
  std::span<const double> rows(std::int64_t first, std::int64_t count = 1) const;

  Array rounded_to(DType dtype) const;

 private:
  Dims shape_;
  std::vector<double> values_;
};

double root_mean_square(std::span<const double> values);

/// The relative L2 error, or NaN if either side has one. `least_scale` bounds the expected values'
/// root mean square from below.
double relative_error(std::span<const double> actual, std::span<const double> expected,
                      double least_scale = 0);

/// Equal, counting NaN as equal to NaN.
bool same_values(std::span<const double> a, std::span<const double> b);

/// The largest relative L2 error allowed where values are stored in `dtype`.
double error_limit(DType dtype);

}  // namespace attnkit::test
