#include <cfenv>
#include <cmath>
#include <limits>
#include <vector>

#include "cpu/instruction_sets.hpp"
#include "ops/rig.hpp"

namespace attnkit::test {
namespace {

constexpr int kThreads = 3;

bool keeps_subnormals() {
  const volatile float smallest_normal = std::numeric_limits<float>::min();
  const volatile float half = smallest_normal / 2;
  return half * 2 == smallest_normal;
}

Config many_heads() {
  return {.op = Op::kMixer, .dtype = DType::kF32, .value_heads = 8, .key_dim = 16, .value_dim = 64};
}

using CpuFloatMode = InstructionSetTest;

TEST_P(CpuFloatMode, IsLeftAsItWasOnEveryThread) {
  for (const int threads : {1, kThreads}) {
    Context cpu = context(threads);
    Rig rig(cpu, many_heads());
    rig.stage({{fresh(20, 0)}}, rig.random_inputs(20));
    std::feclearexcept(FE_ALL_EXCEPT);
    rig.device().launch();
    EXPECT_EQ(std::fetestexcept(FE_ALL_EXCEPT), 0);

    int flushing_threads = 0;
#pragma omp parallel num_threads(kThreads) reduction(+ : flushing_threads)
    flushing_threads += keeps_subnormals() ? 0 : 1;
    EXPECT_EQ(flushing_threads, 0);
  }
}

TEST_P(CpuFloatMode, TheCallersRoundingIsKeptAndNotUsed) {
  const auto output_under = [](int rounding) {
    Context cpu = context();
    Rig rig(cpu, many_heads());
    rig.stage({{fresh(20, 0), resumed(1, 1)}}, rig.random_inputs(21));
    std::fesetround(rounding);
    rig.device().launch();
    // Asks the vector unit, which fegetround does not on x86.
    const volatile float tiny = 1e-20F;
    const volatile float sum = 1 + tiny;
    std::fesetround(FE_TONEAREST);
    EXPECT_EQ(sum > 1, rounding == FE_UPWARD);
    return rig.verify().actual;
  };
  EXPECT_TRUE(same_values(output_under(FE_UPWARD).values(), output_under(FE_TONEAREST).values()));
}

// Subnormals in the state would make every later step slow.
TEST_P(CpuFloatMode, AFadingStateSkipsTheSubnormals) {
  for (const int tokens : {2, 24}) {
    Config config = many_heads();
    config.op = Op::kCore;
    config.gate = ops::DecayGate::kIdentity;
    config.beta_sigmoid = false;
    Context cpu = context(kThreads);
    Rig rig(cpu, config);
    Inputs inputs = rig.random_inputs(tokens);
    std::ranges::fill(inputs.beta.values(), 0);
    // This takes typical entries to the edge of the normal range.
    std::ranges::fill(inputs.decay.values(), -85.0 / tokens);
    rig.stage({{resumed(tokens, 0)}}, inputs);
    rig.device().launch();
    rig.device().fetch({}, {0});

    const Array state = rig.device().state(0);
    const auto count = [&](int kind) {
      return std::ranges::count_if(state.values(), [=](double value) {
        return std::fpclassify(static_cast<float>(value)) == kind;
      });
    };
    EXPECT_EQ(count(FP_SUBNORMAL), 0);
    EXPECT_GT(count(FP_ZERO), 0);
    EXPECT_GT(count(FP_NORMAL), 0);
  }
}

ATTNKIT_ON_EVERY_INSTRUCTION_SET(CpuFloatMode);

}  // namespace
}  // namespace attnkit::test
