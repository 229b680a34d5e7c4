// Comparisons that say where a result is wrong.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "attnkit/tensor.hpp"

namespace attnkit::test {

/// Gathers the faults of one result, and reports the first few and the rows of all when it ends.
class Faults {
 public:
  explicit Faults(std::string name);
  Faults(const Faults&) = delete;
  Faults& operator=(const Faults&) = delete;
  ~Faults();

  void add(int row, const std::string& what);
  /// One row, [heads, channels] or [channels]. Each head's relative L2 error counts, and one that
  /// is smaller than the row's others is held to their size. NaN must stay NaN.
  void compare_heads(int row, const Tensor& actual, const Tensor& expected, double limit);
  /// One row. Each value must be within limit * (1 + its size / knee), or equal.
  void compare_values(int row, const Tensor& actual, const Tensor& expected, double limit,
                      double knee = 1);
  void compare_lists(int row, std::span<const int> actual, std::span<const int> expected);

 private:
  std::string name_;
  std::vector<int> rows_;
  std::string details_;
};

/// `compare_heads` on every row. FP8 must have the same codes, but for a rare step to a neighbour.
void expect_close(const std::string& name, const Tensor& actual, const Tensor& expected,
                  double limit);

}  // namespace attnkit::test
