// Vectors of floats, and their loads and stores in each storage type. Like every -inl header, it is
// compiled once per target.
#if defined(ATTNKIT_CPU_SIMD_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNKIT_CPU_SIMD_INL
#undef ATTNKIT_CPU_SIMD_INL
#else
#define ATTNKIT_CPU_SIMD_INL
#endif

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "core/calls.hpp"
#include "core/elements.hpp"
#include "core/step.hpp"
#include "cpu/dispatch.hpp"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using Vec = hn::Vec<FloatTag>;
inline constexpr FloatTag kFloats;
inline constexpr hn::RebindToUnsigned<FloatTag> kWords;
inline constexpr int kLanes = static_cast<int>(hn::MaxLanes(kFloats));
inline constexpr int kCacheLineBytes = 64;

/// The accumulators of a matrix product: with their operands, they fill the register file.
inline constexpr int kTileRows = 6;
inline constexpr int kTileVectors = HWY_ARCH_ARM_A64 || kLanes == 16 ? 4 : 2;

/// Storage types, told apart for overloading.
enum class Bf16 : std::uint16_t {};
enum class F16 : std::uint16_t {};

template <class Int>
constexpr Int round_up(Int value, Int multiple) {
  return ceil_div(value, multiple) * multiple;
}

HWY_INLINE Vec zero() { return hn::Zero(kFloats); }
HWY_INLINE Vec splat(float value) { return hn::Set(kFloats, value); }
/// The sum of the lanes, in every lane.
HWY_INLINE Vec total(Vec value) { return hn::SumOfLanes(kFloats, value); }

HWY_INLINE Vec load(const float* from) { return hn::LoadU(kFloats, from); }
HWY_INLINE void store(Vec value, float* to) { hn::StoreU(value, kFloats, to); }

/// Leaves the total of vector i in place i of `totals`, which has room for whole vectors.
template <int kCount, int kSpread = kLanes>
HWY_INLINE void store_totals(const Vec (&sums)[kCount], float* totals) {
  if constexpr (kSpread == 1) {
    for (int i = 0; i < kCount; ++i) store(sums[i], totals + i * kLanes);
  } else {
#if HWY_TARGET != HWY_SCALAR
    Vec folded[ceil_div(kCount, 2)];
    for (int i = 0; i < kCount; i += 2) {
      const Vec upper = sums[std::min(i + 1, kCount - 1)];
      folded[i / 2] =
          hn::Add(hn::ConcatEven(kFloats, upper, sums[i]), hn::ConcatOdd(kFloats, upper, sums[i]));
    }
    store_totals<ceil_div(kCount, 2), kSpread / 2>(folded, totals);
#endif
  }
}

HWY_INLINE Vec load(const Bf16* from) {
  const hn::Rebind<std::uint16_t, FloatTag> halves;
  const auto bits = hn::LoadU(halves, reinterpret_cast<const std::uint16_t*>(from));
  return hn::BitCast(kFloats, hn::ShiftLeft<16>(hn::PromoteTo(kWords, bits)));
}

/// Rounds to nearest, ties to even.
HWY_INLINE void store(Vec value, Bf16* to) {
  const hn::Rebind<std::uint16_t, FloatTag> halves;
  const auto bits = hn::BitCast(kWords, value);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kWords, 1));
  const auto rounded = hn::ShiftRight<16>(hn::Add(hn::Add(bits, hn::Set(kWords, 0x7FFF)), odd));
  const auto result =
      hn::IfThenElse(hn::RebindMask(kWords, hn::IsNaN(value)), hn::Set(kWords, 0x7FC0), rounded);
  hn::StoreU(hn::DemoteTo(halves, hn::BitCast(hn::RebindToSigned<FloatTag>(), result)), halves,
             reinterpret_cast<std::uint16_t*>(to));
}

#if HWY_ARCH_ARM_A64 || HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
HWY_INLINE Vec load(const F16* from) {
  const hn::Rebind<hwy::float16_t, FloatTag> halves;
  return hn::PromoteTo(kFloats, hn::LoadU(halves, reinterpret_cast<const hwy::float16_t*>(from)));
}

HWY_INLINE void store(Vec value, F16* to) {
  const hn::Rebind<hwy::float16_t, FloatTag> halves;
  hn::StoreU(hn::DemoteTo(halves, value), halves, reinterpret_cast<hwy::float16_t*>(to));
}
#else
// Highway's emulation of these conversions truncates, and mishandles infinity and NaN.
HWY_INLINE Vec load(const F16* from) {
  std::array<float, kLanes> lanes{};
  for (int i = 0; i < kLanes; ++i) lanes[i] = f16_to_float(static_cast<std::uint16_t>(from[i]));
  return load(lanes.data());
}

HWY_INLINE void store(Vec value, F16* to) {
  std::array<float, kLanes> lanes{};
  store(value, lanes.data());
  for (int i = 0; i < kLanes; ++i) to[i] = static_cast<F16>(float_to_f16(lanes[i]));
}
#endif

HWY_INLINE void transpose([[maybe_unused]] Vec (&rows)[kLanes]) {
#if HWY_TARGET != HWY_SCALAR
  // Each round rotates the bits of an element's (row, lane) index by one place.
  for (int round = 1; round < kLanes; round *= 2) {
    Vec dealt[kLanes];
    for (int i = 0; i < kLanes; i += 2) {
      dealt[i / 2] = hn::ConcatEven(kFloats, rows[i + 1], rows[i]);
      dealt[(kLanes + i) / 2] = hn::ConcatOdd(kFloats, rows[i + 1], rows[i]);
    }
    for (int i = 0; i < kLanes; ++i) rows[i] = dealt[i];
  }
#endif
}

/// A place in a tensor whose type is known at run time.
struct Elements {
  void* data;
  DType dtype;

  std::int64_t element_bytes() const { return dtype == DType::kF32 ? 4 : 2; }

  Elements operator+(std::int64_t count) const {
    return {static_cast<std::byte*>(data) + count * element_bytes(), dtype};
  }

  /// Calls `body` with a pointer of the right type.
  template <class Body>
  HWY_INLINE void visit(const Body& body) const {
    if (dtype == DType::kF32) {
      body(static_cast<float*>(data));
    } else if (dtype == DType::kBF16) {
      body(static_cast<Bf16*>(data));
    } else {
      body(static_cast<F16*>(data));
    }
  }
};

inline Elements row_of(const Rows& rows, std::int64_t token, int head) {
  return Elements{rows.data, rows.dtype} + rows.offset(token, head);
}

/// Kernels only read their inputs, but Elements serves both directions.
inline Elements floats_at(const float* data) { return {const_cast<float*>(data), DType::kF32}; }

/// Fewer than kLanes elements, and zeros.
template <class T>
HWY_NOINLINE void load_tail(const T* from, unsigned count, float* to) {
  std::array<T, kLanes> tail{};
  std::memcpy(tail.data(), from, count % kLanes * sizeof(T));
  store(load(tail.data()), to);
}

template <class T>
HWY_NOINLINE void store_tail(const float* from, unsigned count, T* to) {
  std::array<T, kLanes> tail{};
  store(load(from), tail.data());
  std::memcpy(to, tail.data(), count % kLanes * sizeof(T));
}

/// Widens `count` elements and adds zeros up to `padded`, a multiple of kLanes.
inline void load_row(Elements from, int count, float* to, int padded) {
  from.visit([=]<class T>(const T* source) HWY_ATTR {
    const int whole = count - count % kLanes;
    for (int i = 0; i < whole; i += kLanes) store(load(source + i), to + i);
    if (whole < count) load_tail(source + whole, count - whole, to + whole);
  });
  for (int i = round_up(count, kLanes); i < padded; i += kLanes) store(zero(), to + i);
}

/// Writes exactly `count` elements. `from` is padded to whole vectors.
inline void store_row(const float* from, int count, Elements to) {
  to.visit([=]<class T>(T* target) HWY_ATTR {
    const int whole = count - count % kLanes;
    for (int i = 0; i < whole; i += kLanes) store(load(from + i), target + i);
    if (whole < count) store_tail(from + whole, count - whole, target + whole);
  });
}

/// Asks for a line to be brought into L2. Any address will do.
HWY_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }
HWY_INLINE void prefetch_into_l1(const void* address) { __builtin_prefetch(address, 0, 3); }

/// Rows of one head lie too far apart for the hardware to foresee.
HWY_INLINE void prefetch_row(Elements row, int count) {
  const auto* start = static_cast<const std::byte*>(row.data);
  const std::int64_t last = count * row.element_bytes() - 1;
  for (std::int64_t at = 0; at < last; at += kCacheLineBytes) prefetch(start + at);
  prefetch(start + last);  // an unaligned row reaches into one more line
}

/// Rows of floats in a thread's workspace.
struct Matrix {
  float* data = nullptr;
  std::int64_t stride = 0;

  Matrix() = default;
  Matrix(Arena& arena, int rows, int columns)
      : data(arena.take_array<float>(static_cast<std::size_t>(rows) * columns)), stride(columns) {}

  float* operator[](std::int64_t row) const { return data + row * stride; }
};

}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
