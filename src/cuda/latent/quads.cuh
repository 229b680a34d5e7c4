// Rows of any floating type or FP8, four neighbouring values to a lane. A warp then holds an
// indexer's head or one block of an fp8_ds_mla row, whatever the type.
#pragma once

#include "core/sparse_rules.hpp"
#include "cuda/fp8.cuh"
#include "cuda/latent/choice.hpp"
#include "cuda/threads.cuh"

namespace attnkit::cuda::latent {

constexpr int kWarpValues = kQuad * kWarpLanes;

struct Quad {
  float at[kQuad];
};

/// Applies `function` to the matching values of some quads.
template <class Function, class... Quads>
__device__ __forceinline__ Quad each(const Function& function, const Quads&... quads) {
  return {{function(quads.at[0]...), function(quads.at[1]...), function(quads.at[2]...),
           function(quads.at[3]...)}};
}

__device__ __forceinline__ Quad operator*(const Quad& x, float factor) {
  return each([&](float value) { return value * factor; }, x);
}

/// A true division, which rounds as other writers of FP8 caches do. It is slow enough to skip.
__device__ __forceinline__ Quad operator/(const Quad& x, float divisor) {
  if (divisor == 1) return x;
  return each([&](float value) { return value / divisor; }, x);
}

__device__ __forceinline__ float sum_of_squares(const Quad& x) {
  return x.at[0] * x.at[0] + x.at[1] * x.at[1] + x.at[2] * x.at[2] + x.at[3] * x.at[3];
}

/// Over the whole warp, passing over NaN.
__device__ __forceinline__ float largest_magnitude(const Quad& x) {
  float largest = 0;
#pragma unroll
  for (const float value : x.at) largest = fmaxf(largest, fabsf(value));
  return __uint_as_float(__reduce_max_sync(~0U, __float_as_uint(largest)));
}

/// Exact, for a power of two between 2^-126 and 2^126.
__device__ __forceinline__ float inverse_of_power(float power) {
  return __uint_as_float(2 * __float_as_uint(1.0F) - __float_as_uint(power));
}

/// A run of values in global memory.
struct Row {
  char* data;
  DType dtype;
  int size;

  __device__ __forceinline__ static Row of(const Rows& rows, std::int64_t token, int head,
                                           int size) {
    const Row first{static_cast<char*>(rows.data), rows.dtype, size};
    return {first.at(token * rows.token_stride + head * rows.group_stride), rows.dtype, size};
  }

  __device__ __forceinline__ static Row of(const float* weights, int size) {
    return {reinterpret_cast<char*>(const_cast<float*>(weights)), DType::kF32, size};
  }

  __device__ __forceinline__ int value_bytes() const {
    return dtype == DType::kF32 ? 4 : dtype == DType::kF8E4M3 ? 1 : 2;
  }
  __device__ __forceinline__ char* at(std::int64_t index) const {
    return data + index * value_bytes();
  }
};

/// The two parts of a token's row in the latent cache.
__device__ __forceinline__ Row latent_part(const LatentPool& pool, PageSlot slot) {
  return {pool.row(slot), pool.dtype == DType::kU8 ? DType::kF8E4M3 : pool.dtype, pool.latent};
}

__device__ __forceinline__ Row rotary_part(const LatentPool& pool, PageSlot slot) {
  if (pool.dtype == DType::kU8) {
    return {pool.row(slot) + BlockScaledRow::kRotaryAt, DType::kBF16, pool.rotary};
  }
  return {latent_part(pool, slot).at(pool.latent), pool.dtype, pool.rotary};
}

__device__ __forceinline__ float* block_scales(const LatentPool& pool, PageSlot slot) {
  return reinterpret_cast<float*>(pool.row(slot) + BlockScaledRow::kScalesAt);
}

/// How a kernel reaches its activations. With vectors their type is fixed too, since choosing it
/// for every quad would take longer than memory does.
template <Access kHow, DType kType>
struct Activations {
  static constexpr Access kAccess = kHow;

  __device__ __forceinline__ static DType dtype(const Rows& rows) {
    return kAccess == Access::kVector ? kType : rows.dtype;
  }

  __device__ __forceinline__ static Row row(Rows rows, int token, int head, int size) {
    rows.dtype = dtype(rows);
    return Row::of(rows, token, head, size);
  }
};

/// Calls `body` with the Activations for a call.
template <class Body>
void with_activations(Access access, DType dtype, const Body& body) {
  if (access == Access::kScalar) return body(Activations<Access::kScalar, DType::kF32>());
  if (dtype == DType::kF32) return body(Activations<Access::kVector, DType::kF32>());
  if (dtype == DType::kF16) return body(Activations<Access::kVector, DType::kF16>());
  return body(Activations<Access::kVector, DType::kBF16>());
}

template <class Body>
void for_all_activations(const Body& body) {
  with_activations(Access::kScalar, DType::kF32, body);
  for (const DType dtype : {DType::kF32, DType::kBF16, DType::kF16}) {
    with_activations(Access::kVector, dtype, body);
  }
}

/// A quad's bytes as they lie in memory, from the low end.
using RawQuad = uint4;

// Byte by byte and out of line, which keeps the kernels for odd layouts small.
__device__ __noinline__ inline RawQuad load_bytes(const char* from, int count) {
  std::uint32_t words[kQuad] = {};
#pragma unroll
  for (int i = 0; i < static_cast<int>(sizeof(words)); ++i) {
    if (i < count) words[i / 4] |= std::uint32_t{static_cast<std::uint8_t>(from[i])} << i % 4 * 8;
  }
  return {words[0], words[1], words[2], words[3]};
}

__device__ __noinline__ inline void store_bytes(char* to, int count, RawQuad raw) {
  const std::uint32_t words[] = {raw.x, raw.y, raw.z, raw.w};
#pragma unroll
  for (int i = 0; i < static_cast<int>(sizeof(words)); ++i) {
    if (i < count) to[i] = static_cast<char>(words[i / 4] >> i % 4 * 8);
  }
}

/// The values from `first` on; those past the row's end are zero. Widening is apart, so that a
/// kernel can start all its loads before it waits for one.
template <Access kAccess>
__device__ __forceinline__ RawQuad load_quad(const Row& row, int first) {
  RawQuad raw = {};
  if (first >= row.size) return raw;
  const char* from = row.at(first);
  if constexpr (kAccess == Access::kScalar) {
    raw = load_bytes(from, min(row.size - first, kQuad) * row.value_bytes());
  } else if (row.dtype == DType::kF32) {
    raw = *reinterpret_cast<const uint4*>(from);
  } else if (row.dtype == DType::kF8E4M3) {
    raw.x = *reinterpret_cast<const std::uint32_t*>(from);
  } else {
    const uint2 pairs = *reinterpret_cast<const uint2*>(from);
    raw = {pairs.x, pairs.y};
  }
  return raw;
}

__device__ __forceinline__ Quad widen_quad(RawQuad raw, DType dtype) {
  if (dtype == DType::kF32) return tile::same_bits<Quad>(raw);
  if (dtype == DType::kF8E4M3) {
    const uint4 halves = widen_fp8<__half>(raw.x, 0);
    raw = {halves.x, halves.y};
  }
  return {{widen_half(raw.x, 0, dtype), widen_half(raw.x, 1, dtype), widen_half(raw.y, 0, dtype),
           widen_half(raw.y, 1, dtype)}};
}

/// Leaves out the values past the row's end.
template <Access kAccess>
__device__ __forceinline__ void store_quad(const Row& row, int first, const Quad& x) {
  if (first >= row.size) return;
  char* to = row.at(first);
  const auto store = [&]<class Packed>(const Packed& packed) {
    if constexpr (kAccess == Access::kScalar) {
      RawQuad raw = {};
      memcpy(&raw, &packed, sizeof(packed));
      store_bytes(to, min(row.size - first, kQuad) * row.value_bytes(), raw);
    } else {
      *reinterpret_cast<Packed*>(to) = packed;
    }
  };
  if (row.dtype == DType::kF32) {
    store(tile::same_bits<uint4>(x));
  } else if (row.dtype == DType::kF8E4M3) {
    const std::uint32_t word =
        narrow_fp8_pair(x.at[0], x.at[1]) | std::uint32_t{narrow_fp8_pair(x.at[2], x.at[3])} << 16;
    store(word);
  } else {
    const uint2 pairs = {narrow_pair(x.at[0], x.at[1], row.dtype),
                         narrow_pair(x.at[2], x.at[3], row.dtype)};
    store(pairs);
  }
}

}  // namespace attnkit::cuda::latent
