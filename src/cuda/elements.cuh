// Floating values whose type is known only at run time, which keeps instantiations few.
//
// Loading and widening are separate steps. A thread stalls at the first use of a load, so kernels
// issue all their loads before they widen any.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "attnkit/tensor.hpp"

namespace attnkit::cuda {

/// One value of any floating type, in the low bits.
using Bits = std::uint32_t;

__device__ __forceinline__ char* address_of(void* data, DType dtype, std::int64_t offset) {
  return static_cast<char*>(data) + offset * (dtype == DType::kF32 ? 4 : 2);
}

__device__ __forceinline__ Bits load_bits(void* data, DType dtype, std::int64_t offset) {
  const char* address = address_of(data, dtype, offset);
  if (dtype == DType::kF32) return *reinterpret_cast<const std::uint32_t*>(address);
  return *reinterpret_cast<const std::uint16_t*>(address);
}

__device__ __forceinline__ float widen(Bits bits, DType dtype) {
  if (dtype == DType::kF16) return __half2float(__ushort_as_half(bits));
  return __uint_as_float(dtype == DType::kBF16 ? bits << 16 : bits);
}

/// One of two values of a 16-bit type; the first is in the low bits.
__device__ __forceinline__ float widen_half(Bits pair, int index, DType dtype) {
  if (dtype == DType::kBF16) return __uint_as_float(index == 0 ? pair << 16 : pair & 0xFFFF0000);
  return __half2float(__ushort_as_half(pair >> 16 * index));
}

/// Two values of a 16-bit type, the first in the low bits.
__device__ __forceinline__ Bits narrow_pair(float first, float second, DType dtype) {
  if (dtype == DType::kBF16) {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(first, second);
    return pair.x | Bits{pair.y} << 16;
  }
  const __half2_raw pair = __floats2half2_rn(first, second);
  return pair.x | Bits{pair.y} << 16;
}

__device__ __forceinline__ float round_to(float value, DType dtype) {
  return dtype == DType::kF32 ? value : widen(narrow_pair(value, 0, dtype), dtype);
}

__device__ __forceinline__ float load_float(void* data, DType dtype, std::int64_t offset) {
  return widen(load_bits(data, dtype, offset), dtype);
}

__device__ __forceinline__ void store_float(void* data, DType dtype, std::int64_t offset,
                                            float value) {
  char* address = address_of(data, dtype, offset);
  if (dtype == DType::kF32) {
    *reinterpret_cast<float*>(address) = value;
  } else {
    *reinterpret_cast<std::uint16_t*>(address) = narrow_pair(value, 0, dtype);
  }
}

// Vector and Scalar are the two ways in which the element-wise kernels reach their rows.

/// 16 aligned bytes of one type.
template <DType kType>
struct Vector {
  static constexpr int kLength = kType == DType::kF32 ? 4 : 8;
  using Raw = uint4;

  static __device__ Raw load(void* data, DType /*dtype*/, std::int64_t offset) {
    return *reinterpret_cast<const uint4*>(address_of(data, kType, offset));
  }

  static __device__ float element(const Raw& raw, DType /*dtype*/, int index) {
    const Bits words[] = {raw.x, raw.y, raw.z, raw.w};
    return kLength == 4 ? __uint_as_float(words[index])
                        : widen_half(words[index / 2], index % 2, kType);
  }

  static __device__ void store(void* data, DType /*dtype*/, std::int64_t offset,
                               const float (&values)[kLength]) {
    const auto word = [&](int index) {
      if constexpr (kLength == 4) {
        return __float_as_uint(values[index]);
      } else {
        return narrow_pair(values[2 * index], values[2 * index + 1], kType);
      }
    };
    *reinterpret_cast<uint4*>(address_of(data, kType, offset)) = {word(0), word(1), word(2),
                                                                  word(3)};
  }
};

/// One element of any type.
struct Scalar {
  static constexpr int kLength = 1;
  using Raw = Bits;

  static __device__ Raw load(void* data, DType dtype, std::int64_t offset) {
    return load_bits(data, dtype, offset);
  }

  static __device__ float element(Raw raw, DType dtype, int /*index*/) { return widen(raw, dtype); }

  static __device__ void store(void* data, DType dtype, std::int64_t offset,
                               const float (&values)[kLength]) {
    store_float(data, dtype, offset, values[0]);
  }
};

/// Calls `body` with the Vector of a type.
template <class Body>
void with_vector(DType dtype, const Body& body) {
  if (dtype == DType::kF32) return body(Vector<DType::kF32>());
  if (dtype == DType::kBF16) return body(Vector<DType::kBF16>());
  return body(Vector<DType::kF16>());
}

/// Calls `body` with Scalar and with every Vector.
template <class Body>
void for_each_access(const Body& body) {
  body(Scalar());
  for (const DType dtype : {DType::kF32, DType::kBF16, DType::kF16}) with_vector(dtype, body);
}

}  // namespace attnkit::cuda
