// Runs the list in scenarios.cpp, under names such as Scenario.kda_mixer_packed/cuda.
#include "ops/rig.hpp"
#include "support/targets.hpp"

namespace attnkit::test {
namespace {

class ScenarioTest : public testing::Test {
 public:
  ScenarioTest(const Scenario& scenario, const Target& target)
      : scenario_(scenario), target_(target) {}

  void SetUp() override { skip_if_absent(target_); }

  void TestBody() override {
    Rig rig(context_of(target_), scenario_.config);
    for (const Call& call : scenario_.calls) {
      rig.run(call);
      if (HasFailure()) return;  // later calls would only repeat it
    }
  }

 private:
  Scenario scenario_;
  Target target_;
};

bool register_scenarios() {
  static const std::vector<Scenario> scenarios = all_scenarios();
  for (const Target& target : all_targets()) {
    for (const Scenario& scenario : scenarios) {
      if (!scenario.runs_on(target.kind)) continue;
      const std::string name = scenario.name + "/" + target.name;
      testing::RegisterTest("Scenario", name.c_str(), nullptr, nullptr, __FILE__, __LINE__,
                            [&scenario, target] { return new ScenarioTest(scenario, target); });
    }
  }
  return true;
}

[[maybe_unused]] const bool kRegistered = register_scenarios();

}  // namespace
}  // namespace attnkit::test
