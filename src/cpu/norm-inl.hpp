// The gated RMS norm of one head, shared by its own kernel and the mixer.
#if defined(ATTNKIT_CPU_NORM_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNKIT_CPU_NORM_INL
#undef ATTNKIT_CPU_NORM_INL
#else
#define ATTNKIT_CPU_NORM_INL
#endif

#include "cpu/math-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {

class GatedNorm {
 public:
  GatedNorm(const NormPart& norm, int dim)
      : norm_(norm), dim_(dim), padded_(round_up(dim, kLanes)) {
    load_row(floats_at(norm.weight), dim, weight_.data(), padded_);
  }

  /// Works in place on `x`, which zeros pad to whole vectors.
  void apply(float* HWY_RESTRICT x, int token, int head) const {
    HWY_ALIGN std::array<float, kMaxHeadDim> gate;
    load_row(row_of(norm_.gate, token, head), dim_, gate.data(), padded_);
    const Vec mean = hn::Div(dot(x, x, padded_), splat(static_cast<float>(dim_)));
    const Vec scale = hn::Div(splat(1), hn::Sqrt(hn::Add(mean, splat(norm_.epsilon))));
    norm_.activation == ops::GateActivation::kSilu ? activate<silu>(gate.data(), padded_)
                                                   : activate<sigmoid>(gate.data(), padded_);
    for (int i = 0; i < padded_; i += kLanes) {
      const Vec value = load(x + i);
      const Vec normed = hn::Mul(hn::Mul(value, scale), load(weight_.data() + i));
      const Vec gated = hn::Mul(normed, load(gate.data() + i));
      store(hn::IfThenZeroElse(hn::Eq(value, zero()), gated), x + i);
    }
  }

 private:
  HWY_ALIGN std::array<float, kMaxHeadDim> weight_;
  const NormPart& norm_;
  int dim_;
  int padded_;
};

}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
