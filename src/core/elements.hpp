// Single values of each floating type on the CPU, for loading, copying and the reference.
#pragma once

#include <bit>
#include <cstdint>

#include "attnkit/tensor.hpp"

namespace attnkit {

/// The types to compute on, which FP8 is not.
inline bool is_floating(DType dtype) {
  return dtype == DType::kF32 || dtype == DType::kBF16 || dtype == DType::kF16 ||
         dtype == DType::kF64;
}

/// The types that load_element, store_element and conversions take.
inline bool is_convertible(DType dtype) { return is_floating(dtype) || dtype == DType::kF8E4M3; }

inline float bf16_to_float(std::uint16_t bits) {
  return std::bit_cast<float>(std::uint32_t{bits} << 16);
}

/// Rounds to nearest, ties to even.
inline std::uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return static_cast<std::uint16_t>((bits >> 16) | 0x40);
  return static_cast<std::uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

float f16_to_float(std::uint16_t bits);
/// Rounds to nearest, ties to even.
std::uint16_t float_to_f16(float value);

constexpr float kF8Max = 448;

float f8_to_float(std::uint8_t bits);
/// Rounds to nearest, ties to even, and saturates to kF8Max.
std::uint8_t float_to_f8(float value);

/// Element `index` of floating data, which need not be aligned.
double load_element(const void* data, DType dtype, std::int64_t index);
void store_element(void* data, DType dtype, std::int64_t index, double value);

/// Copies between CPU tensors of one shape and any strides, converting between floating types.
void convert(const Tensor& to, const Tensor& from);

}  // namespace attnkit
