// The instruction sets that the kernels are compiled for, and the choice among them.
#pragma once

#include <cstdint>
#include <vector>

namespace attnkit::cpu {

enum class Target : std::uint8_t {
  kBaseline,  // whatever the compiler may assume: NEON on 64-bit Arm
  kAvx2,
  kAvx512,
  kAvx512Bf16,  // kAvx512, with bf16 dot products in projections and in scores
  kAmx,         // kAvx512Bf16, with tiles in projections and attention
};

/// What multiplies a projection's weights: vectors of fp32, vectors of bf16 pairs, or AMX.
enum class Unit : std::uint8_t { kFloats, kPairs, kTiles };

/// The targets that this process can run, slowest first; at most AVX2 if `portable`. Otherwise it
/// asks Linux for leave to use AMX.
std::vector<Target> supported_targets(bool portable = false);
const char* name_of(Target target);

}  // namespace attnkit::cpu
