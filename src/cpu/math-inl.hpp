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

/// c[0] + c[1] x + ... + c[7] x^7. Pairing the terms halves the latency, which is what bounds these
/// functions. The constant comes last so that it alone decides the rounding.
HWY_INLINE Vec polynomial(Vec x, const std::array<float, 8>& c) {
  const Vec square = hn::Mul(x, x);
  const Vec low = hn::MulAdd(splat(c[3]), x, splat(c[2]));
  const Vec middle = hn::MulAdd(splat(c[5]), x, splat(c[4]));
  const Vec high = hn::MulAdd(splat(c[7]), x, splat(c[6]));
  const Vec rest = hn::MulAdd(hn::MulAdd(high, square, middle), square, low);
  return hn::Add(hn::MulAdd(rest, square, hn::Mul(splat(c[1]), x)), splat(c[0]));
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
  const Vec series =
      polynomial(rest, {1, 1, 1.0F / 2, 1.0F / 6, 1.0F / 24, 1.0F / 120, 1.0F / 720, 1.0F / 5040});
  const Vec power = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kWords, shifted)));
  return hn::IfThenZeroElse(hn::Lt(x, splat(kUnderflow)), hn::Mul(series, power));
}

/// ln(1 + x) for x in [0, 1], as 2 atanh(x / (2 + x)), which keeps small values exact.
HWY_INLINE Vec log1p(Vec x) {
  const Vec s = hn::Div(x, hn::Add(x, splat(2)));
  return hn::Mul(s, polynomial(hn::Mul(s, s), {2, 2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9, 2.0F / 11,
                                               2.0F / 13, 2.0F / 15}));
}

/// e^-|x|, from which softplus and the sigmoid follow without overflow.
HWY_INLINE Vec falloff(Vec x) { return exp(hn::Neg(hn::Abs(x))); }

HWY_INLINE Vec softplus(Vec x, Vec falloff_of_x) {
  return hn::Add(hn::IfThenZeroElse(hn::Lt(x, zero()), x), log1p(falloff_of_x));
}

HWY_INLINE Vec sigmoid(Vec x, Vec falloff_of_x) {
  return hn::Div(hn::IfThenElse(hn::Lt(x, zero()), falloff_of_x, splat(1)),
                 hn::Add(falloff_of_x, splat(1)));
}

HWY_INLINE Vec silu(Vec x, Vec falloff_of_x) { return hn::Mul(x, sigmoid(x, falloff_of_x)); }

/// Applies one of those three to `count` values, rounded up to whole vectors. A processor overlaps
/// the iterations of two short loops far better than those of one long one.
template <Vec (*kFunction)(Vec, Vec)>
void activate(float* values, int count) {
  constexpr int kBatch = 32 * kLanes;
  HWY_ALIGN std::array<float, kBatch> falloffs;
  for (; count > 0; count -= kBatch, values += kBatch) {
    const int size = std::min(count, kBatch);
    for (int i = 0; i < size; i += kLanes) store(falloff(load(values + i)), &falloffs[i]);
    for (int i = 0; i < size; i += kLanes) {
      store(kFunction(load(values + i), load(&falloffs[i])), values + i);
    }
  }
}

/// In every lane. `padded` is a multiple of kLanes.
HWY_INLINE Vec dot(const float* a, const float* b, int padded) {
  Vec sum = zero();
  for (int i = 0; i < padded; i += kLanes) sum = hn::MulAdd(load(a + i), load(b + i), sum);
  return total(sum);
}

}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
