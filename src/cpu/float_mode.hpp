#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

namespace attnkit::cpu {

/// While it lives, this thread rounds to nearest, never traps, and treats subnormals as zero: a
/// fading state would otherwise slow every product. The thread's mode and flags are then restored.
class KernelFloatMode {
 public:
  KernelFloatMode(const KernelFloatMode&) = delete;
  KernelFloatMode& operator=(const KernelFloatMode&) = delete;

#ifdef __x86_64__
  KernelFloatMode() : saved_(_mm_getcsr()) {
    constexpr unsigned kSubnormalsAreZero = 0x8040;
    _mm_setcsr(kSubnormalsAreZero | _MM_MASK_MASK);
  }
  ~KernelFloatMode() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#else
  KernelFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
#ifdef __aarch64__
    constexpr std::uint64_t kFlushToZero = 1 << 24;
    asm volatile("msr fpcr, %0" : : "r"(kFlushToZero) : "memory");
#endif
  }
  ~KernelFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
#endif
};

}  // namespace attnkit::cpu
