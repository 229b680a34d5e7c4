#include "cpu/target.hpp"

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace attnkit::cpu {
namespace {

[[maybe_unused]] bool may_use_amx() {
#if defined(__x86_64__) && defined(__linux__)
  static const bool granted = [] {
    constexpr unsigned kTilesAndBf16 = 1U << 24 | 1U << 22;
    constexpr long kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
    constexpr long kTileData = 18;
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 &&
           (edx & kTilesAndBf16) == kTilesAndBf16 &&
           syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  }();
  return granted;
#else
  return false;
#endif
}

}  // namespace

std::vector<Target> supported_targets([[maybe_unused]] bool portable) {
  std::vector<Target> targets = {Target::kBaseline};
#ifdef __x86_64__
  __builtin_cpu_init();
  // Every processor with these also has F16C, which not all compilers can ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi2")) {
    return targets;
  }
  targets.push_back(Target::kAvx2);
  if (portable || !__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512bw")) {
    return targets;
  }
  targets.push_back(Target::kAvx512);
  if (!__builtin_cpu_supports("avx512bf16")) return targets;
  targets.push_back(Target::kAvx512Bf16);
  if (may_use_amx()) targets.push_back(Target::kAmx);
#endif
  return targets;
}

const char* name_of(Target target) {
  switch (target) {
    case Target::kAvx2:
      return "AVX2";
    case Target::kAvx512:
      return "AVX-512";
    case Target::kAvx512Bf16:
      return "AVX-512 BF16";
    case Target::kAmx:
      return "AVX-512 and AMX";
    default:
#ifdef __aarch64__
      return "NEON";
#else
      return "baseline";
#endif
  }
}

}  // namespace attnkit::cpu
