#include <algorithm>
#include <cmath>

#include "attnkit/ops.hpp"
#include "core/elements.hpp"
#include "core/fail.hpp"
#include "support/host_tensors.hpp"
#include "support/staging.hpp"
#include "support/targets.hpp"

namespace attnkit::test {
namespace {

using ops::GateActivation;

struct NormCase {
  DType dtype = DType::kBF16;
  int tokens = 37;
  int heads = 4;
  int dim = 128;
  GateActivation activation = GateActivation::kSilu;
  double deviation = 1;
  int gap = 0;  // elements between heads; an odd one also misaligns the tensors
  bool in_place = false;
  bool split_gate = false;
};

void expect_norm_matches(Context& context, const NormCase& c) {
  SCOPED_TRACE(concat(c.dtype, " ", Dims{c.tokens, c.heads, c.dim}, " gap ", c.gap));
  Random random(3);
  const Dims shape{c.tokens, c.heads, c.dim};
  Array input = Array::normal(random, shape, c.deviation).rounded_to(c.dtype);
  Array gate = Array::normal(random, shape, 3).rounded_to(c.dtype);
  const int padding_row = c.tokens / 2;
  std::ranges::fill(input.rows(padding_row), 0);
  std::ranges::fill(gate.rows(padding_row), NAN);
  gate.values()[0] = -200;  // where a careless exponential overflows
  gate.values()[1] = 200;
  std::vector<float> weight(c.dim);
  for (float& value : weight) value = static_cast<float>(random.uniform(0.5, 1.5));
  const Tensor weight_view(weight.data(), DType::kF32, {c.dim});

  const Array expected(shape);
  ops::gated_norm(
      reference_context(),
      {input.tensor(), {gate.tensor(), weight_view, 1e-5F, c.activation}, expected.tensor()});

  Staging staging(context);
  const auto place = [&](const char* name) {
    return staging.allocate(name, c.dtype, {c.tokens, c.heads, c.dim + c.gap}, c.gap % 2)
        .slice(2, 0, c.dim);
  };
  const Tensor x = place("the input");
  const Tensor y = c.in_place ? x : place("the output");
  const Tensor z = c.split_gate
                       ? staging.allocate("the gate", c.dtype, {c.tokens, 2, c.heads, c.dim})
                             .slice(2, c.heads / 2, c.heads / 2)
                       : place("the gate");
  const Tensor w = staging.add("the weight", DType::kF32, weight_view, c.gap % 2);
  convert(x, input.tensor());
  convert(z, gate.tensor().reshape(z.shape()));
  staging.upload();
  ops::gated_norm(context, {staging.on_device(x),
                            {staging.on_device(z), staging.on_device(w), 1e-5F, c.activation},
                            staging.on_device(y)});
  EXPECT_TRUE(staging.download({y}));
  const Array actual(y);
  EXPECT_LE(relative_error(actual.values(), expected.values()), error_limit(c.dtype))
      << describe_kernels(context);
  // Again without the first row, whose huge gate dominates the norm.
  EXPECT_LE(relative_error(actual.rows(1, c.tokens - 1), expected.rows(1, c.tokens - 1)),
            error_limit(c.dtype));
  EXPECT_EQ(root_mean_square(actual.rows(padding_row)), 0);
}

using GatedNorm = TargetTest;

TEST_P(GatedNorm, TypesAndActivations) {
  for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF32}) {
    for (const GateActivation activation : {GateActivation::kSilu, GateActivation::kSigmoid}) {
      expect_norm_matches(context(), {.dtype = dtype, .activation = activation});
      expect_norm_matches(context(), {.dtype = dtype, .activation = activation, .deviation = 3e-3});
    }
  }
}

TEST_P(GatedNorm, Sizes) {
  for (const int dim : {1, 7, 64, 96, 130, 256, 512}) {
    expect_norm_matches(context(), {.heads = 3, .dim = dim});
    expect_norm_matches(context(), {.dtype = DType::kF32, .tokens = 3, .heads = 2, .dim = dim});
  }
  expect_norm_matches(context(), {.tokens = 700, .heads = 1});
}

TEST_P(GatedNorm, Layouts) {
  for (const DType dtype : {DType::kBF16, DType::kF32}) {
    expect_norm_matches(context(), {.dtype = dtype, .gap = 8});
    expect_norm_matches(context(), {.dtype = dtype, .gap = 3});
    expect_norm_matches(context(), {.dtype = dtype, .in_place = true});
    expect_norm_matches(context(), {.dtype = dtype, .split_gate = true});
  }
}

ATTNKIT_ON_EVERY_TARGET(GatedNorm);

}  // namespace
}  // namespace attnkit::test
