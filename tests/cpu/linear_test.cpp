#include <cmath>
#include <memory>

#include "core/elements.hpp"
#include "cpu/instruction_sets.hpp"
#include "cpu/packed_weights.hpp"
#include "ops/step_ops.hpp"
#include "support/host_tensors.hpp"

namespace attnkit::test {
namespace {

Buffer upload(Context& context, const Tensor& values, DType dtype) {
  Buffer buffer = context.allocate(dtype, values.shape());
  convert(buffer.tensor(), values);
  return buffer;
}

std::unique_ptr<PackedMatrix> pack(Context& context, const Array& weights, DType stored,
                                   DType activations) {
  const Buffer block = upload(context, weights.tensor(), stored);
  return backend_of(context).pack({&block.tensor(), 1}, activations);
}

Array project(Context& context, const Tensor& input, const PackedMatrix& weights, DType dtype) {
  const Buffer x = upload(context, input, dtype);
  const Buffer y = context.allocate(dtype, {input.size(0), weights.outputs()});
  const auto body = [&](Step& step) { ops::linear(step, x.tensor(), weights, y.tensor()); };
  // NaN in the workspace shows any padding that is read without having been written.
  const auto words = static_cast<std::int64_t>(plan_step(context, body) / sizeof(float));
  const Buffer workspace = context.allocate(DType::kI32, {words});
  std::fill_n(static_cast<std::int32_t*>(workspace.tensor().data()), words, -1);
  context.use_workspace(workspace.tensor().data(), words * sizeof(float));
  run_step(context, "linear", body);
  return Array(y.tensor());
}

// Sums of these are exact in fp32, in any order.
Array small_integers(Random& random, const Dims& shape) {
  Array array(shape);
  for (double& value : array.values()) value = std::round(random.uniform(-3, 3));
  return array;
}

struct Shape {
  int rows;
  int inputs;
  int outputs;
};

class CpuLinear : public InstructionSetTest {
 protected:
  static void expect_exact(Shape shape) {
    Random random(1);
    Array weights = small_integers(random, {shape.outputs, shape.inputs});
    const Array input = small_integers(random, {shape.rows, shape.inputs});
    Context reference(Device{DeviceKind::kReference});
    Context cpu = context(2);
    // Weights are packed on the baseline, since every target must read them.
    Context packer = context_on(cpu::Target::kBaseline, 2);
    for (const auto& [stored, dtype] : {std::pair{DType::kBF16, DType::kBF16},
                                        {DType::kBF16, DType::kF32},
                                        {DType::kBF16, DType::kF16},
                                        {DType::kF16, DType::kF16},
                                        {DType::kF32, DType::kF32}}) {
      if (stored == DType::kF32) weights.values().back() = 1025;  // bf16 cannot hold it
      const Array exact =
          project(reference, input.tensor(), *pack(reference, weights, stored, dtype), DType::kF64);
      const Array actual =
          project(cpu, input.tensor(), *pack(packer, weights, stored, dtype), dtype);
      EXPECT_TRUE(same_values(actual.values(), exact.rounded_to(dtype).values()))
          << concat(shape.rows, " x ", shape.inputs, " -> ", shape.outputs, ", ", stored,
                    " weights, ", dtype, " activations");
    }
  }
};

TEST_P(CpuLinear, EdgesOfTilesBandsAndSlabs) {
  for (const int rows :
       {1, 2, 3, 4, 5, 6, 7, 11, 16, 17, 33, 95, 96, 258, 259, 517, 1032, 1033, 2100}) {
    expect_exact({rows, 5, 3});
  }
  expect_exact({1040, 259, 2});
  expect_exact({97, 259, 70});  // every panel of a widened block
}

TEST_P(CpuLinear, EdgesOfStepsAndBlocks) {
  for (const int inputs : {1, 2, 3, 17, 255, 256, 257, 511, 513, 1025}) {
    for (const int rows : {1, 8, 17}) expect_exact({rows, inputs, 18});
  }
}

TEST_P(CpuLinear, EdgesOfPanelsAndGroups) {
  for (const int outputs : {1, 15, 16, 17, 63, 64, 65, 200}) {
    for (const int rows : {1, 2, 9}) expect_exact({rows, 35, outputs});
  }
  expect_exact({40, 1100, 600});  // several spans and blocks of AMX
}

TEST_P(CpuLinear, Bf16WeightsMeetEveryBitOfWiderInputs) {
  constexpr int kSize = 40;
  Random random(4);
  Array identity({kSize, kSize});
  for (int i = 0; i < kSize; ++i) identity.rows(i)[i] = 1;
  Context cpu = context();
  for (const DType dtype : {DType::kF32, DType::kF16}) {
    const auto packed = pack(cpu, identity, DType::kBF16, dtype);
    for (const int rows : {2, 30}) {
      const Array input = Array::normal(random, {rows, kSize}).rounded_to(dtype);
      EXPECT_TRUE(
          same_values(project(cpu, input.tensor(), *packed, dtype).values(), input.values()));
    }
    const auto ones = pack(cpu, Array({1, 1}, 1), DType::kBF16, dtype);
    EXPECT_EQ(project(cpu, Array({1, 1}, INFINITY).tensor(), *ones, dtype).values()[0], INFINITY);
  }
}

TEST_P(CpuLinear, RowsDependOnNeitherOtherRowsNorThreads) {
  constexpr int kRows = 265;
  Random random(2);
  const Array weights = Array::normal(random, {130, 601});
  Array input = Array::normal(random, {kRows, 601});
  std::ranges::fill(input.rows(kRows - 1), NAN);
  Context one = context(1);
  Context seven = context(7);
  for (const DType dtype : {DType::kBF16, DType::kF32}) {
    const auto packed = pack(seven, weights, DType::kBF16, dtype);
    const Array whole = project(seven, input.tensor(), *packed, dtype);
    for (int rows = 1; rows <= 7; ++rows) {
      const int first = kRows - 1 - rows;
      const Array part = project(one, input.tensor().slice(0, first, rows), *packed, dtype);
      EXPECT_TRUE(same_values(part.values(), whole.rows(first, rows))) << rows << " rows";
      EXPECT_TRUE(std::isfinite(root_mean_square(part.values())));
    }
  }
}

ATTNKIT_ON_EVERY_INSTRUCTION_SET(CpuLinear);

TEST(CpuPacking, KeepsTheNarrowestExactType) {
  Context cpu(Device{DeviceKind::kCpu});
  Random random(3);
  Array weights = small_integers(random, {20, 300});
  const auto kept = [&](DType stored, DType activations) {
    return dynamic_cast<cpu::PackedWeights&>(*pack(cpu, weights, stored, activations)).dtype();
  };
  EXPECT_EQ(kept(DType::kF32, DType::kF32), DType::kBF16);
  EXPECT_EQ(kept(DType::kBF16, DType::kF16), DType::kBF16);
  weights.values().back() = 1025;
  EXPECT_EQ(kept(DType::kF32, DType::kF32), DType::kF32);
  EXPECT_EQ(kept(DType::kF16, DType::kF32), DType::kF16);
  EXPECT_EQ(kept(DType::kF32, DType::kBF16), DType::kBF16);
}

}  // namespace
}  // namespace attnkit::test
