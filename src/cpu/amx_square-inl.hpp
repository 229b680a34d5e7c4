// What the AMX kernels share: a square of 32 x 32 sums in four tiles, and the exact split of fp32
// values into bf16 parts. It is empty on every target but AVX-512.
#if defined(ATTNKIT_CPU_AMX_SQUARE_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNKIT_CPU_AMX_SQUARE_INL
#undef ATTNKIT_CPU_AMX_SQUARE_INL
#else
#define ATTNKIT_CPU_AMX_SQUARE_INL
#endif

#include "cpu/amx.hpp"
#include "cpu/simd-inl.hpp"

#if HWY_TARGET == HWY_AVX3
HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {

/// The sums are tiles 0 to 3, the left operand 4 and 5, and the right one 6 and 7.
struct Square {
  static constexpr int kSide = 2 * amx::kLines;

  static HWY_INLINE void clear() {
    amx::clear<0>();
    amx::clear<1>();
    amx::clear<2>();
    amx::clear<3>();
  }

  static HWY_INLINE void load(const float* from) {
    constexpr std::int64_t kStride = kSide * sizeof(float);
    amx::stream<0>(from, kStride);
    amx::stream<1>(from + amx::kLines, kStride);
    amx::stream<2>(from + amx::kLines * kSide, kStride);
    amx::stream<3>(from + amx::kLines * kSide + amx::kLines, kStride);
  }

  static HWY_INLINE void store(float* to, std::int64_t row_floats = kSide) {
    const auto stride = static_cast<std::int64_t>(row_floats * sizeof(float));
    amx::store<0>(to, stride);
    amx::store<1>(to + amx::kLines, stride);
    amx::store<2>(to + amx::kLines * row_floats, stride);
    amx::store<3>(to + amx::kLines * row_floats + amx::kLines, stride);
  }

  /// Adds the product of 32 contiguous lines with two tiles. Tiles are not renamed, so each load
  /// comes as late as it can.
  template <bool kStreamsLeft = false>
  static HWY_INLINE void add(const std::byte* left, const void* right, const void* further_right) {
    kStreamsLeft ? amx::stream<4>(left) : amx::load<4>(left);
    amx::load<6>(right);
    amx::multiply<0, 4, 6>();
    amx::load<7>(further_right);
    amx::multiply<1, 4, 7>();
    kStreamsLeft ? amx::stream<5>(left + amx::kTileBytes) : amx::load<5>(left + amx::kTileBytes);
    amx::multiply<2, 5, 6>();
    amx::multiply<3, 5, 7>();
  }

  /// The same with the right tiles of the call before.
  static HWY_INLINE void add_again(const std::byte* left) {
    amx::load<4>(left);
    amx::multiply<0, 4, 6>();
    amx::multiply<1, 4, 7>();
    amx::load<5>(left + amx::kTileBytes);
    amx::multiply<2, 5, 6>();
    amx::multiply<3, 5, 7>();
  }
};

/// The leading 8 bits of each value, which bf16 holds. Three such parts make up an fp32 value.
HWY_INLINE Vec leading_part(Vec value) {
  return hn::And(value, hn::BitCast(kFloats, hn::Set(kWords, 0xFFFF0000)));
}

/// Writes 32 values, rounded to nearest.
HWY_INLINE void store_line(Vec first, Vec second, void* to) {
  Vec line;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(line.raw) : "v"(first.raw), "v"(second.raw));
  store(line, static_cast<float*>(to));
}

}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
