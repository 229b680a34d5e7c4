// The launches that make up a delta rule or a fused mixer, in their order.
#pragma once

#include "cuda/choice.hpp"

namespace attnkit::cuda {

void run_rule(Step& step, const Gpu& gpu, const DeltaRuleCall& call, RuleRoute route);
void run_mixer(Step& step, const Gpu& gpu, const MixerCall& call, MixerRoute route);

}  // namespace attnkit::cuda
