#include "ops/rows.hpp"

#include <cmath>

namespace attnkit::ops {

Rows check_rows(const Checker& check, const char* name, const Tensor& tensor, const HeadAxes& axes,
                std::optional<Axis> dim) {
  const bool split = axes.groups && tensor.rank() == (dim ? 4 : 3);
  if (split) {
    const Axis members{"heads_per_group", axes.heads.size / axes.groups->size};
    dim ? check.shape(name, tensor, {axes.tokens, *axes.groups, members, *dim})
        : check.shape(name, tensor, {axes.tokens, *axes.groups, members});
  } else {
    dim ? check.shape(name, tensor, {axes.tokens, axes.heads, *dim})
        : check.shape(name, tensor, {axes.tokens, axes.heads});
  }
  check.floating(name, tensor);
  if (dim) check.last_axis_contiguous(name, tensor);
  return {tensor.data(),
          used_stride(tensor, 0),
          used_stride(tensor, 1),
          split ? used_stride(tensor, 2) : 0,
          split ? static_cast<int>(tensor.size(2)) : 1,
          tensor.dtype()};
}

void check_distinct(const Checker& check, const Tensor& output, const char* name,
                    const Tensor& input) {
  check.that(output.numel() == 0 || output.data() == nullptr || output.data() != input.data(),
             "output must not share memory with ", name);
}

void check_positive(const Checker& check, const char* name, float value) {
  check.that(value > 0 && std::isfinite(value), name, " must be positive, got ", value);
}

void check_apart(const Checker& check, Named written, std::initializer_list<Named> others) {
  const Tensor& own = written.tensor;
  if (!own.defined() || own.numel() == 0 || own.data() == nullptr) return;
  for (const Named& other : others) {
    check.that(own.data() != other.tensor.data(), written.name, " must not share memory with ",
               other.name);
  }
}

}  // namespace attnkit::ops
