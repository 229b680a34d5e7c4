// 16-bit values packed two to a register and eight to a 16-byte piece. T is __half or
// __nv_bfloat16.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

namespace attnkit::cuda::tile {

template <class To, class From>
__device__ __forceinline__ To same_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof(To));
  return to;
}

template <class T>
__device__ __forceinline__ std::uint32_t pack(float2 pair) {
  if constexpr (std::is_same_v<T, __half>) {
    return same_bits<std::uint32_t>(__float22half2_rn(pair));
  } else {
    return same_bits<std::uint32_t>(__float22bfloat162_rn(pair));
  }
}

template <class T>
__device__ __forceinline__ float2 unpack(std::uint32_t pair) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half22float2(same_bits<__half2>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000U)};
  }
}

constexpr int kPieceSize = 8;

/// The values of one piece, widened.
struct Piece {
  float at[kPieceSize];
};

template <class T>
__device__ __forceinline__ uint4 pack(const Piece& x) {
  return {pack<T>(float2{x.at[0], x.at[1]}), pack<T>(float2{x.at[2], x.at[3]}),
          pack<T>(float2{x.at[4], x.at[5]}), pack<T>(float2{x.at[6], x.at[7]})};
}

template <class T>
__device__ __forceinline__ Piece unpack(const uint4& bits) {
  const float2 a = unpack<T>(bits.x);
  const float2 b = unpack<T>(bits.y);
  const float2 c = unpack<T>(bits.z);
  const float2 d = unpack<T>(bits.w);
  return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
}

/// Eight floats from a 16-byte aligned address.
__device__ __forceinline__ Piece load_floats(const float* from) {
  const float4 low = *reinterpret_cast<const float4*>(from);
  const float4 high = *reinterpret_cast<const float4*>(from + 4);
  return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

__device__ __forceinline__ void store_floats(float* to, const Piece& x) {
  *reinterpret_cast<float4*>(to) = {x.at[0], x.at[1], x.at[2], x.at[3]};
  *reinterpret_cast<float4*>(to + 4) = {x.at[4], x.at[5], x.at[6], x.at[7]};
}

/// A piece from read-only global memory, or zeros without reading if not `wanted`.
__device__ __forceinline__ uint4 load_piece(const void* from, bool wanted) {
  return wanted ? __ldg(static_cast<const uint4*>(from)) : uint4{};
}

__device__ __forceinline__ Piece operator*(Piece x, const Piece& y) {
#pragma unroll
  for (int i = 0; i < kPieceSize; ++i) x.at[i] *= y.at[i];
  return x;
}

__device__ __forceinline__ Piece splat(float x) { return {{x, x, x, x, x, x, x, x}}; }

__device__ __forceinline__ float dot(const Piece& x, const Piece& y) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kPieceSize; ++i) sum = fmaf(x.at[i], y.at[i], sum);
  return sum;
}

constexpr unsigned kWholeWarp = 0xFFFFFFFF;

}  // namespace attnkit::cuda::tile
