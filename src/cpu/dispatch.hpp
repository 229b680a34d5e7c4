// Tells Highway which targets to compile, and picks one per context. Include it before Highway.
#pragma once

#include <type_traits>

#include "cpu/target.hpp"

// Highway's assertions would end the process, and need its library.
#define HWY_IS_DEBUG_BUILD 0

#ifdef __x86_64__
// The last x86 bit is SSE2, the baseline in releases after 1.0.3.
#define HWY_DISABLED_TARGETS \
  (~(HWY_AVX3 | HWY_AVX2 | (1LL << HWY_HIGHEST_TARGET_BIT_X86) | HWY_EMU128 | HWY_SCALAR))
#else
#define HWY_COMPILE_ONLY_STATIC
// Tiles are arrays of vectors, which needs their size at compile time.
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#endif

/// The instance of a per-target function that suits `target`.
#define ATTNKIT_FOR_TARGET(target, function)                                                \
  ::attnkit::cpu::choose(target, &HWY_STATIC_DISPATCH(function), HWY_CHOOSE_AVX2(function), \
                         HWY_CHOOSE_AVX3(function))

namespace attnkit::cpu {

/// An instance is null if the architecture lacks it, or the compiler's baseline is beyond it.
template <class Function>
Function choose(Target target, Function baseline, std::type_identity_t<Function> avx2,
                std::type_identity_t<Function> avx512) {
  if (target >= Target::kAvx512 && avx512 != nullptr) return avx512;
  if (target >= Target::kAvx2 && avx2 != nullptr) return avx2;
  return baseline;
}

}  // namespace attnkit::cpu
