#include <cstddef>

#include "core/context_state.hpp"
#include "core/elements.hpp"
#include "ops/step_ops.hpp"
#include "support/host_tensors.hpp"
#include "support/staging.hpp"
#include "support/targets.hpp"

namespace attnkit::test {
namespace {

struct Block {
  int rows;
  DType dtype;
};

struct LinearCase {
  DType dtype = DType::kBF16;
  std::vector<int> tokens = {1, 5};
  int inputs = 192;
  std::vector<Block> blocks = {{96, DType::kBF16}};
  int gap = 0;       // elements between rows; an odd one also misaligns the tensors
  int unwanted = 0;  // outputs at the end
};

// Packs seeded blocks that lie at odd addresses with gaps between rows, as a checkpoint's may, and
// frees them. `weights` receives their values.
std::unique_ptr<PackedMatrix> pack_random(Context& context, const LinearCase& c, Random& random,
                                          std::vector<double>& weights) {
  std::vector<std::vector<std::byte>> memory;
  std::vector<Tensor> blocks;
  for (const Block& block : c.blocks) {
    const Array values =
        Array::normal(random, {block.rows, c.inputs}, 0.05).rounded_to(block.dtype);
    weights.insert(weights.end(), values.values().begin(), values.values().end());
    memory.emplace_back(block.rows * (c.inputs + 3) * size_of(block.dtype) + 1, std::byte{0xFF});
    blocks.push_back(Tensor(memory.back().data() + 1, block.dtype, {block.rows, c.inputs + 3})
                         .slice(1, 0, c.inputs));
    convert(blocks.back(), values.tensor());
  }
  return backend_of(context).pack(blocks, c.dtype);
}

Array product(const Array& input, const std::vector<double>& weights, std::int64_t outputs) {
  const std::int64_t tokens = input.tensor().size(0);
  Array result(Dims{tokens, outputs});
  for (std::int64_t token = 0; token < tokens; ++token) {
    const std::span<const double> x = input.rows(token);
    const double* weight = weights.data();
    for (double& sum : result.rows(token)) {
      for (const double value : x) sum += value * *weight++;
    }
  }
  return result;
}

void expect_linear_matches(Context& context, const LinearCase& c) {
  Random random(4);
  std::vector<double> weights;
  const std::unique_ptr<PackedMatrix> packed = pack_random(context, c, random, weights);
  const std::int64_t outputs = std::ssize(weights) / c.inputs - c.unwanted;
  ASSERT_EQ(packed->outputs(), outputs + c.unwanted);
  ASSERT_EQ(packed->inputs(), c.inputs);
  Staging staging(context);
  for (const int tokens : c.tokens) {
    SCOPED_TRACE(concat(c.dtype, " ", tokens, " x ", c.inputs, " -> ", outputs, ", gap ", c.gap));
    staging.clear();
    const auto place = [&](const char* name, std::int64_t columns) {
      return staging.allocate(name, c.dtype, {tokens, columns + c.gap}, c.gap % 2)
          .slice(1, 0, columns);
    };
    const Tensor x = place("the input", c.inputs);
    const Tensor y = place("the output", outputs);
    convert(x, Array::normal(random, x.shape()).tensor());
    staging.upload();
    const auto body = [&](Step& step) {
      ops::linear(step, staging.on_device(x), *packed, staging.on_device(y));
    };
    context.reserve_workspace(plan_step(context, body));
    run_step(context, "linear", body);
    EXPECT_TRUE(staging.download({y}));
    EXPECT_LE(relative_error(Array(y).values(), product(Array(x), weights, outputs).values()),
              error_limit(c.dtype))
        << describe_kernels(context);
    if (context.device().kind == DeviceKind::kCuda && tokens > 0 &&
        !ran_kernel(context, "ordered_linear")) {
      const bool skinny =
          tokens <= 16 && size_of(c.dtype) == 2 && c.inputs % 8 == 0 && c.gap % 8 == 0;
      EXPECT_EQ(ran_kernel(context, "skinny_linear"), skinny) << describe_kernels(context);
    }
  }
}

using Linear = TargetTest;

TEST_P(Linear, TokenCounts) {
  for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF32}) {
    expect_linear_matches(
        context(), {.dtype = dtype, .tokens = {0, 1, 2, 3, 4, 7, 8, 9, 12, 16, 17, 32, 65, 300}});
  }
}

TEST_P(Linear, Sizes) {
  for (const auto& [inputs, outputs] :
       {std::pair{1, 1}, {7, 33}, {129, 5}, {128, 1000}, {2304, 136}, {8, 17}, {4104, 21}}) {
    for (const DType dtype : {DType::kBF16, DType::kF32}) {
      expect_linear_matches(context(), {dtype, {1, 3, 13, 19}, inputs, {{outputs, DType::kBF16}}});
    }
  }
}

// With fp32 activations, no weight may be rounded.
TEST_P(Linear, StacksBlocksOfMixedTypes) {
  for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF32}) {
    expect_linear_matches(context(),
                          {.dtype = dtype,
                           .tokens = {1, 21},
                           .blocks = {{37, DType::kBF16}, {3, DType::kF32}, {50, DType::kF16}}});
  }
}

TEST_P(Linear, RowStrides) {
  for (const int gap : {8, 3}) {
    for (const DType dtype : {DType::kBF16, DType::kF32}) {
      expect_linear_matches(context(), {.dtype = dtype, .tokens = {1, 4, 11, 21}, .gap = gap});
    }
  }
}

TEST_P(Linear, OnlyTheFirstOutputs) {
  for (const int unwanted : {3, 32, 88}) {
    expect_linear_matches(context(), {.tokens = {1, 11, 70}, .gap = 8, .unwanted = unwanted});
  }
}

Context invariant_gpu(const Target& target) {
  return Context({target.kind}, {.portable = target.portable, .batch_invariant = true});
}

TEST_P(Linear, InTheInvariantMode) {
  if (GetParam().kind != DeviceKind::kCuda) GTEST_SKIP() << "it has the same kernels";
  Context gpu = invariant_gpu(GetParam());
  for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF32}) {
    expect_linear_matches(gpu, {dtype, {1, 70, 600, 2200}, 72, {{1304, dtype}}});
    expect_linear_matches(gpu, {dtype, {1, 65}, 1000, {{72, dtype}}, /*gap=*/3});
    expect_linear_matches(gpu, {dtype, {3}, 129, {{5, dtype}}});
    expect_linear_matches(gpu, {.dtype = dtype, .tokens = {70}, .gap = 8, .unwanted = 32});
  }
}

// These counts take tiles of each size, and an odd start takes the unaligned loads.
TEST_P(Linear, InvariantRowsKeepTheirBits) {
  if (GetParam().kind != DeviceKind::kCuda) GTEST_SKIP() << "the CPU has its own test";
  Context gpu = invariant_gpu(GetParam());
  for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF32}) {
    const LinearCase c{dtype, {}, 520, {{1304, dtype}}};
    Random random(4);
    std::vector<double> weights;
    const std::unique_ptr<PackedMatrix> packed = pack_random(gpu, c, random, weights);
    const Array input = Array::normal(random, {2200, c.inputs});
    const auto last_rows = [&](std::int64_t tokens, int misalignment) {
      Staging staging(gpu);
      const Tensor x = staging.add("the input", dtype,
                                   input.tensor().slice(0, 2200 - tokens, tokens), misalignment);
      const Tensor y = staging.allocate("the output", dtype, {tokens, packed->outputs()});
      staging.upload();
      run_step(gpu, "linear", [&](Step& step) {
        ops::linear(step, staging.on_device(x), *packed, staging.on_device(y));
      });
      EXPECT_TRUE(staging.download({y}));
      return Array(y);
    };
    const Array all = last_rows(2200, 0);
    for (const int tokens : {1, 70, 599, 600}) {
      EXPECT_TRUE(same_values(last_rows(tokens, tokens == 599 ? 1 : 0).values(),
                              all.rows(2200 - tokens, tokens)))
          << dtype << ", " << tokens << " tokens";
    }
  }
}

ATTNKIT_ON_EVERY_TARGET(Linear);

}  // namespace
}  // namespace attnkit::test
