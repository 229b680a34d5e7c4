#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "core/fail.hpp"
#include "reference/operations.hpp"
#include "reference/support.hpp"

namespace attnkit::reference {
namespace {

// One output's weights in the checkpoint's own type: as doubles they would take four times more.
struct WeightRow {
  DType dtype;
  std::vector<std::byte> bytes;
};

class ExactMatrix final : public PackedMatrix {
 public:
  ExactMatrix(std::vector<WeightRow> rows, std::int64_t inputs)
      : PackedMatrix(static_cast<std::int64_t>(rows.size()), inputs), rows_(std::move(rows)) {}

  Vector row(std::int64_t output) const {
    const WeightRow& stored = rows_[output];
    Vector values(inputs());
    if (stored.dtype == DType::kBF16) {  // the usual type, and most of a decode step's time
      const auto* bits = reinterpret_cast<const std::uint16_t*>(stored.bytes.data());
      std::transform(bits, bits + inputs(), values.begin(),
                     [](auto it) { return bf16_to_float(it); });
      return values;
    }
    for (std::int64_t i = 0; i < inputs(); ++i) {
      values[i] = load_element(stored.bytes.data(), stored.dtype, i);
    }
    return values;
  }

 private:
  std::vector<WeightRow> rows_;
};

}  // namespace

std::unique_ptr<PackedMatrix> pack(std::span<const Tensor> blocks) {
  require(!blocks.empty(), "a projection needs at least one block of weights");
  const std::int64_t inputs = blocks.front().size(1);
  std::vector<WeightRow> rows;
  for (const Tensor& block : blocks) {
    for (std::int64_t i = 0; i < block.size(0); ++i) {
      rows.push_back({block.dtype(), std::vector<std::byte>(inputs * size_of(block.dtype()))});
      convert(Tensor(rows.back().bytes.data(), block.dtype(), {inputs}), block.select(0, i));
    }
  }
  return std::make_unique<ExactMatrix>(std::move(rows), inputs);
}

void linear(const LinearCall& call) {
  const auto& matrix = static_cast<const ExactMatrix&>(*call.weight);
  const std::int64_t inputs = matrix.inputs();
  Vector x(call.input.numel());
  convert(Tensor(x.data(), DType::kF64, call.input.shape()), call.input);
  const Tensor& y = call.output;
  for_each_task(y.size(1), [&](std::int64_t output) {
    const Vector weights = matrix.row(output);
    const double bias =
        call.bias.defined() ? load_element(call.bias.data(), call.bias.dtype(), output) : 0;
    for (std::int64_t token = 0; token < y.size(0); ++token) {
      store_element(y.data(), y.dtype(), token * y.stride(0) + output,
                    bias + dot(weights.data(), x.data() + token * inputs, inputs));
    }
  });
}

}  // namespace attnkit::reference
