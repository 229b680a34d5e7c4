#include <gmock/gmock.h>

#include "cpu/instruction_sets.hpp"
#include "ops/rig.hpp"
#include "support/errors.hpp"

namespace attnkit::test {
namespace {

class CpuScenarios : public InstructionSetTest {
 protected:
  // The shared scenarios whose names end so, for each operation that has them.
  static void run(std::initializer_list<std::string> endings) {
    Context cpu = context();
    for (const std::string& ending : endings) {
      int found = 0;
      for (const Scenario& scenario : all_scenarios()) {
        if (!scenario.name.ends_with(ending)) continue;
        SCOPED_TRACE(scenario.name);
        Rig rig(cpu, scenario.config);
        for (const Call& call : scenario.calls) rig.run(call);
        ++found;
      }
      EXPECT_GT(found, 0) << "no scenario ends in " << ending;
    }
  }
};

TEST_P(CpuScenarios, OddSizes) { run({"dims33x7", "dims33x7_f32", "odd_channels"}); }
TEST_P(CpuScenarios, Stress) { run({"mixer_stress_f32"}); }
TEST_P(CpuScenarios, Pools) { run({"kda_mixer_f16_pool", "gdn_core_key_value_order_dims64x128"}); }
TEST_P(CpuScenarios, Speculation) {
  run({"kda_mixer_speculation_f32", "gdn_core_key_value_order_bf16_pool_speculation"});
}

// Every remainder of a chunk, on both sides of the switch between the two forms.
TEST_P(CpuScenarios, EveryShortLength) {
  Context cpu = context();
  for (const StateOrder order : {StateOrder::kValueKey, StateOrder::kKeyValue}) {
    Rig rig(cpu, {.op = Op::kMixer,
                  .per_channel = true,
                  .dtype = DType::kF32,
                  .key_dim = 32,
                  .value_dim = 64,
                  .state_order = order});
    for (int length = 1; length <= 25; ++length) rig.run({{resumed(length, length % 4)}});
  }
}

ATTNKIT_ON_EVERY_INSTRUCTION_SET(CpuScenarios);

std::string description(const ContextOptions& options) {
  return make_cpu_backend(options)->description();
}

TEST(CpuOptions, PortableAffectsOnlyItsOwnContext) {
  const cpu::Target best = cpu::supported_targets().back();
  const std::string fastest = concat(cpu::name_of(best), " kernels, 3 threads");
  EXPECT_EQ(description({.threads = 3}), fastest);
  EXPECT_EQ(description({.threads = 1, .portable = true}),
            concat(cpu::name_of(std::min(best, cpu::Target::kAvx2)), " kernels, 1 thread"));
  EXPECT_EQ(description({.threads = 3}), fastest);
}

TEST(CpuOptions, RefuseAnAbsurdThreadCount) {
  EXPECT_THAT([] { description({.threads = 1000000}); }, fails_with("threads must be at most"));
}

}  // namespace
}  // namespace attnkit::test
