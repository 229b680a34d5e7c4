// Checks a tensor over tokens and heads, and turns it into Rows.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>

#include "ops/checker.hpp"

namespace attnkit::ops {

constexpr std::int64_t kMaxHeads = 4096;

/// A stride over a single entry is arbitrary, and would spoil the kernels' alignment tests.
inline std::int64_t used_stride(const Tensor& tensor, int axis) {
  return tensor.size(axis) > 1 ? tensor.stride(axis) : 0;
}

/// The leading axes of a tensor over heads. With `groups`, the head axis may come split in two.
struct HeadAxes {
  Axis tokens;
  Axis heads;
  std::optional<Axis> groups;
};

Rows check_rows(const Checker& check, const char* name, const Tensor& tensor, const HeadAxes& axes,
                std::optional<Axis> dim);
void check_distinct(const Checker& check, const Tensor& output, const char* name,
                    const Tensor& input);
void check_positive(const Checker& check, const char* name, float value);

struct Named {
  const char* name;
  const Tensor& tensor;
};

/// Parts of one joined row interleave, so only a common start is sure to be a mistake.
void check_apart(const Checker& check, Named written, std::initializer_list<Named> others);

}  // namespace attnkit::ops
