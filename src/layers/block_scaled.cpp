#include "layers/block_scaled.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "core/elements.hpp"
#include "core/fail.hpp"
#include "core/sequences.hpp"

namespace attnkit {

BlockScaledMatrix::BlockScaledMatrix(const Checkpoint& checkpoint, const std::string& name,
                                     const Tensor& matrix, const Dims& block)
    : matrix_(matrix), block_(block), blocks_per_row_(ceil_div(matrix.size(1), block[1])) {
  const std::string scales_name = name + kBlockScalesSuffix;
  const Dims shape = {ceil_div(matrix.size(0), block[0]), blocks_per_row_};
  require(checkpoint.contains(scales_name), "tensor '", name,
          "' is FP8, but the checkpoint has no '", scales_name, "'; expected one of shape ", shape);
  const Tensor scales = checkpoint.tensor(scales_name);
  require(is_floating(scales.dtype()) && scales.shape() == shape, "tensor '", scales_name,
          "' must be f32 of shape ", shape, " for blocks of ", block, ", got ", scales.dtype(), " ",
          scales.shape());
  scales_.resize(scales.numel());
  convert(Tensor(scales_.data(), DType::kF32, shape), scales);
  for (const float scale : scales_) {
    require(std::isfinite(scale), "tensor '", scales_name, "' holds the scale ", scale);
    int exponent = 0;
    powers_of_two_ = powers_of_two_ && std::frexp(scale, &exponent) == 0.5F;
  }
}

template <class Value, class Round>
void BlockScaledMatrix::multiply(const Tensor& rectangle, Value* out, const Round& round) const {
  std::array<float, 256> values{};
  for (int code = 0; code < std::ssize(values); ++code) values[code] = f8_to_float(code);
  const auto* origin = static_cast<const std::uint8_t*>(matrix_.data());
  const std::int64_t offset = static_cast<const std::uint8_t*>(rectangle.data()) - origin;
  const std::int64_t first_row = offset / matrix_.size(1);
  const std::int64_t first_column = offset % matrix_.size(1);
  const std::int64_t end_column = first_column + rectangle.size(1);
  for (std::int64_t row = first_row; row < first_row + rectangle.size(0); ++row) {
    const std::uint8_t* codes = origin + row * matrix_.size(1);
    const float* row_scales = &scales_[row / block_[0] * blocks_per_row_];
    for (std::int64_t column = first_column; column < end_column;) {
      const std::int64_t block = column / block_[1];
      const float scale = row_scales[block];
      const std::int64_t end = std::min((block + 1) * block_[1], end_column);
      for (; column < end; ++column) *out++ = round(values[codes[column]] * scale);
    }
  }
}

Buffer BlockScaledMatrix::dequantise(const Tensor& rectangle, DType activations) const {
  const bool narrow = powers_of_two_ || activations == DType::kBF16;
  Buffer weights = Context({DeviceKind::kReference})
                       .allocate(narrow ? DType::kBF16 : DType::kF32, rectangle.shape());
  void* out = weights.tensor().data();
  if (narrow) {
    multiply(rectangle, static_cast<std::uint16_t*>(out),
             [](float value) { return float_to_bf16(value); });
  } else {
    multiply(rectangle, static_cast<float*>(out), [](float value) { return value; });
  }
  return weights;
}

}  // namespace attnkit
