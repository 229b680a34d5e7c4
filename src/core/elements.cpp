#include "core/elements.hpp"

#include <cmath>
#include <cstddef>
#include <cstring>
#include <limits>

#include "core/fail.hpp"

namespace attnkit {
namespace {

template <class T>
T read(const void* data, std::int64_t index) {
  T value;
  std::memcpy(&value, static_cast<const std::byte*>(data) + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void write(void* data, std::int64_t index, T value) {
  std::memcpy(static_cast<std::byte*>(data) + index * sizeof(T), &value, sizeof(T));
}

void convert_row(const Tensor& to, const Tensor& from) {
  const std::int64_t count = to.size(0);
  const std::int64_t to_stride = to.stride(0);
  const std::int64_t from_stride = from.stride(0);
  if (to.dtype() != from.dtype()) {
    for (std::int64_t i = 0; i < count; ++i) {
      store_element(to.data(), to.dtype(), i * to_stride,
                    load_element(from.data(), from.dtype(), i * from_stride));
    }
    return;
  }
  const std::size_t size = size_of(to.dtype());
  for (std::int64_t i = 0; i < count; ++i) {
    std::memmove(static_cast<std::byte*>(to.data()) + i * to_stride * size,
                 static_cast<const std::byte*>(from.data()) + i * from_stride * size, size);
  }
}

}  // namespace

float f16_to_float(std::uint16_t bits) {
  const std::uint32_t sign = std::uint32_t{bits & 0x8000U} << 16;
  const std::uint32_t magnitude = bits & 0x7FFFU;
  if (magnitude >= 0x7C00) return std::bit_cast<float>(sign | 0x7F800000 | (magnitude << 13));
  if (magnitude >= 0x400) {
    return std::bit_cast<float>(sign | ((magnitude << 13) + ((127 - 15) << 23)));
  }
  const float subnormal = static_cast<float>(magnitude) * 0x1p-24F;
  return sign != 0 ? -subnormal : subnormal;
}

std::uint16_t float_to_f16(float value) {
  const std::uint32_t sign = (std::bit_cast<std::uint32_t>(value) >> 16) & 0x8000;
  const float magnitude = std::fabs(value);
  std::uint32_t result = 0;
  if (std::isnan(value)) {
    result = 0x7E00;
  } else if (magnitude >= 65520.0F) {
    result = 0x7C00;
  } else if (magnitude < 0x1p-14F) {
    result = static_cast<std::uint32_t>(std::nearbyint(magnitude * 0x1p24F));
  } else {
    const std::uint32_t rebased = std::bit_cast<std::uint32_t>(magnitude) - ((127 - 15) << 23);
    result = (rebased + 0xFFF + ((rebased >> 13) & 1)) >> 13;
  }
  return static_cast<std::uint16_t>(sign | result);
}

float f8_to_float(std::uint8_t bits) {
  const std::uint32_t magnitude = bits & 0x7FU;
  if (magnitude == 0x7F) return std::numeric_limits<float>::quiet_NaN();
  const float value = magnitude < 8 ? static_cast<float>(magnitude) * 0x1p-9F
                                    : std::bit_cast<float>((magnitude << 20) + ((127 - 7) << 23));
  return (bits & 0x80U) != 0 ? -value : value;
}

std::uint8_t float_to_f8(float value) {
  if (std::isnan(value)) return 0x7F;
  const std::uint32_t sign = (std::bit_cast<std::uint32_t>(value) >> 24) & 0x80;
  const float magnitude = std::fmin(std::fabs(value), kF8Max);
  if (magnitude < 0x1p-6F) {
    return static_cast<std::uint8_t>(
        sign | static_cast<std::uint32_t>(std::nearbyint(magnitude * 0x1p9F)));
  }
  const std::uint32_t rebased = std::bit_cast<std::uint32_t>(magnitude) - ((127 - 7) << 23);
  return static_cast<std::uint8_t>(sign | ((rebased + 0x7FFFF + ((rebased >> 20) & 1)) >> 20));
}

double load_element(const void* data, DType dtype, std::int64_t index) {
  switch (dtype) {
    case DType::kF32:
      return read<float>(data, index);
    case DType::kBF16:
      return bf16_to_float(read<std::uint16_t>(data, index));
    case DType::kF16:
      return f16_to_float(read<std::uint16_t>(data, index));
    case DType::kF64:
      return read<double>(data, index);
    case DType::kF8E4M3:
      return f8_to_float(read<std::uint8_t>(data, index));
    default:
      fail(ErrorKind::kInvalidArgument, "expected a floating type, got ", dtype);
  }
}

void store_element(void* data, DType dtype, std::int64_t index, double value) {
  switch (dtype) {
    case DType::kF32:
      write(data, index, static_cast<float>(value));
      return;
    case DType::kBF16:
      write(data, index, float_to_bf16(static_cast<float>(value)));
      return;
    case DType::kF16:
      write(data, index, float_to_f16(static_cast<float>(value)));
      return;
    case DType::kF64:
      write(data, index, value);
      return;
    case DType::kF8E4M3:
      write(data, index, float_to_f8(static_cast<float>(value)));
      return;
    default:
      fail(ErrorKind::kInvalidArgument, "expected a floating type, got ", dtype);
  }
}

void convert(const Tensor& to, const Tensor& from) {
  require(to.shape() == from.shape(), "copy: shapes differ: to ", to.shape(), ", from ",
          from.shape());
  const std::int64_t count = to.numel();
  if (count == 0) return;
  if (to.is_contiguous() && from.is_contiguous()) {
    if (to.dtype() == from.dtype()) {
      std::memmove(to.data(), from.data(), count * size_of(to.dtype()));
    } else {
      convert_row(to.reshape({count}), from.reshape({count}));
    }
  } else if (to.rank() == 1) {
    convert_row(to, from);
  } else {
    for (std::int64_t i = 0; i < to.size(0); ++i) convert(to.select(0, i), from.select(0, i));
  }
}

}  // namespace attnkit
