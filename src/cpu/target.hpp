// The instruction sets that the kernels are compiled for, and the choice among them.
#pragma once

#include <cstdint>
#include <vector>

namespace attnkit::cpu {

enum class Target : std::uint8_t {
  kBaseline,  // whatever the compiler may assume: NEON on 64-bit Arm
  kAvx2,
  kAvx512,
  kAvx512Bf16,  // kAvx512, with bf16 dot products in projections
};

/// The targets that this processor runs, slowest first.
std::vector<Target> supported_targets();
/// The fastest of them; at most AVX2 if `portable`.
Target best_target(bool portable);
const char* name_of(Target target);

}  // namespace attnkit::cpu
