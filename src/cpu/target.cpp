#include "cpu/target.hpp"

#include <algorithm>

namespace attnkit::cpu {

std::vector<Target> supported_targets() {
  std::vector<Target> targets = {Target::kBaseline};
#ifdef __x86_64__
  __builtin_cpu_init();
  // Every processor with these also has F16C, which not all compilers can ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi2")) {
    return targets;
  }
  targets.push_back(Target::kAvx2);
  if (!__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512bw")) {
    return targets;
  }
  targets.push_back(Target::kAvx512);
  if (__builtin_cpu_supports("avx512bf16")) targets.push_back(Target::kAvx512Bf16);
#endif
  return targets;
}

Target best_target(bool portable) {
  const Target best = supported_targets().back();
  return portable ? std::min(best, Target::kAvx2) : best;
}

const char* name_of(Target target) {
  switch (target) {
    case Target::kAvx2:
      return "AVX2";
    case Target::kAvx512:
      return "AVX-512";
    case Target::kAvx512Bf16:
      return "AVX-512 BF16";
    default:
#ifdef __aarch64__
      return "NEON";
#else
      return "baseline";
#endif
  }
}

}  // namespace attnkit::cpu
