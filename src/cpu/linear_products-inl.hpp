// The ways to multiply a step of packed weights. Each names the type that inputs are staged in and
// the weights' own, and splits a step's two inputs into kParts multiply-adds.
#if defined(ATTNKIT_CPU_LINEAR_PRODUCTS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNKIT_CPU_LINEAR_PRODUCTS_INL
#undef ATTNKIT_CPU_LINEAR_PRODUCTS_INL
#else
#define ATTNKIT_CPU_LINEAR_PRODUCTS_INL
#endif

#include "cpu/packed_weights.hpp"
#include "cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {

struct FloatInputs {
  using Input = float;
  static constexpr int kParts = 2;

  static HWY_INLINE Vec input(const float* step, int part) { return splat(step[part]); }
  static HWY_INLINE Vec mul_add(Vec input, Vec weights, Vec sum) {
    return hn::MulAdd(input, weights, sum);
  }
};

/// f16 or f32 weights.
template <class T>
struct PlainProduct : FloatInputs {
  using Weight = T;
  static constexpr int kLaneWeights = 1;

  static HWY_INLINE Vec weights(const T* step, int part) {
    return load(step + part * PackedWeights::kPanelOutputs);
  }
};

HWY_INLINE auto load_pairs(const Bf16* pairs) {
  return hn::LoadU(kWords, reinterpret_cast<const std::uint32_t*>(pairs));
}

/// bf16 pairs, widened in registers by a shift or a mask.
struct WidenedProduct : FloatInputs {
  using Weight = Bf16;
  static constexpr int kLaneWeights = 2;

  static HWY_INLINE Vec weights(const Bf16* step, int part) {
    const auto pairs = load_pairs(step);
    return hn::BitCast(kFloats, part == 0 ? hn::ShiftLeft<16>(pairs)
                                          : hn::And(pairs, hn::Set(kWords, 0xFFFF0000)));
  }
};

#if HWY_TARGET == HWY_AVX3
/// bf16 pairs times bf16 pairs, from Target::kAvx512Bf16 on.
struct PairProduct {
  using Input = Bf16;
  using Weight = Bf16;
  static constexpr int kParts = 1;
  static constexpr int kLaneWeights = 2;

  static HWY_INLINE Vec input(const Bf16* step, int /*part*/) {
    float pair = 0;
    std::memcpy(&pair, step, sizeof(pair));
    return splat(pair);
  }
  static HWY_INLINE Vec weights(const Bf16* step, int /*part*/) {
    return hn::BitCast(kFloats, load_pairs(step));
  }
  // The intrinsic would need a whole further target for this one instruction.
  static HWY_INLINE Vec mul_add(Vec input, Vec weights, Vec sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(input.raw), "v"(weights.raw));
    return sum;
  }
};
#endif

}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
