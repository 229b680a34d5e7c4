// Elementary functions on vectors, good to a few units in the last place. NaN passes through.
#if defined(ATTNKIT_CPU_MATH_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNKIT_CPU_MATH_INL
#undef ATTNKIT_CPU_MATH_INL
#else
#define ATTNKIT_CPU_MATH_INL
#endif

#include "cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {

/// Takes the coefficients from the constant term up.
template <class... Higher>
HWY_INLINE Vec polynomial(Vec x, float constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(constant);
  } else {
    return hn::MulAdd(polynomial(x, higher...), x, splat(constant));
  }
}

/// e^x for x up to 88. Results below the normal range are zero.
HWY_INLINE Vec exp(Vec x) {
  constexpr float kLog2E = 1.44269504F;
  constexpr float kLn2High = 0.693145751953125F;  // short, so its multiples are exact
  constexpr float kLn2Low = 1.42860682e-6F;
  constexpr float kUnderflow = -87.33F;
  // Adding this rounds to an integer n, and leaves the exponent field of 2^n in the low bits.
  constexpr float kRounder = 0x1.8p23F + 127;

  const Vec shifted = hn::MulAdd(x, splat(kLog2E), splat(kRounder));
  const Vec n = hn::Sub(shifted, splat(kRounder));
  const Vec rest = hn::NegMulAdd(n, splat(kLn2Low), hn::NegMulAdd(n, splat(kLn2High), x));
  const Vec series = polynomial(rest, 1.0F, 1.0F, 1.0F / 2, 1.0F / 6, 1.0F / 24, 1.0F / 120,
                                1.0F / 720, 1.0F / 5040);
  const Vec power = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kWords, shifted)));
  return hn::IfThenZeroElse(hn::Lt(x, splat(kUnderflow)), hn::Mul(series, power));
}

/// ln(1 + x) for x in [0, 1], as 2 atanh(x / (2 + x)), which keeps small values exact.
HWY_INLINE Vec log1p(Vec x) {
  const Vec s = hn::Div(x, hn::Add(x, splat(2)));
  return hn::Mul(s, polynomial(hn::Mul(s, s), 2.0F, 2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9,
                               2.0F / 11, 2.0F / 13));
}

HWY_INLINE Vec softplus(Vec x) {
  return hn::Add(hn::IfThenZeroElse(hn::Lt(x, zero()), x), log1p(exp(hn::Neg(hn::Abs(x)))));
}

HWY_INLINE Vec sigmoid(Vec x) {
  const Vec small = exp(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfThenElse(hn::Lt(x, zero()), small, splat(1)), hn::Add(small, splat(1)));
}

HWY_INLINE Vec silu(Vec x) { return hn::Mul(x, sigmoid(x)); }

/// In every lane. `padded` is a multiple of kLanes.
HWY_INLINE Vec dot(const float* a, const float* b, int padded) {
  Vec sum = zero();
  for (int i = 0; i < padded; i += kLanes) sum = hn::MulAdd(load(a + i), load(b + i), sum);
  return total(sum);
}

}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
