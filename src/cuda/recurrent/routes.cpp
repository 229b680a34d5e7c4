#include "cuda/recurrent/routes.hpp"

#include "cuda/chunked/chunked.hpp"
#include "cuda/kernels.hpp"

namespace attnkit::cuda {

void run_rule(Step& step, const Gpu& gpu, const DeltaRuleCall& call, RuleRoute route) {
  const bool general = route.recurrent == RecurrentKernel::kGeneral;
  prepare_pools(step, gpu, call, route);
  if (general) {
    run_general_recurrent(step, gpu, call, route);
    if (call.ring.exists()) run_advance_rings(step, gpu, call);
  } else if (route.recurrent == RecurrentKernel::kDeferred) {
    run_deferred(step, gpu, call, route);
  } else if (route.recurrent == RecurrentKernel::kGrouped) {
    run_grouped(step, gpu, call);
  } else {
    run_recurrent(step, gpu, call, route);
  }
  if (!route.chunked) return;
  run_chunked(step, gpu, call);
  if (call.sequences.checkpoint_columns == 0) return;
  route.tails = true;
  general ? run_general_recurrent(step, gpu, call, route) : run_deferred(step, gpu, call, route);
}

void run_mixer(Step& step, const Gpu& gpu, const MixerCall& call, MixerRoute route) {
  const DeltaRuleCall& rule = call.rule;
  const auto save_histories = [&](const Rows& input, const ConvPart& conv, int heads, int dim) {
    run_save_histories(step, gpu, {rule.sequences, heads, dim, input, {}, conv}, route.chunked);
  };
  save_histories(rule.q, call.q_conv, rule.key_heads, rule.key_dim);
  save_histories(rule.k, call.k_conv, rule.key_heads, rule.key_dim);
  save_histories(rule.v, call.v_conv, rule.value_heads, rule.value_dim);
  prepare_pools(step, gpu, rule, {RecurrentKernel::kTuned, route.chunked});
  rule.ring.exists() ? run_deferred(step, gpu, call, route) : run_recurrent(step, gpu, call, route);
  if (!route.chunked) return;
  run_chunked(step, gpu, call);
  if (rule.sequences.checkpoint_columns == 0) return;
  route.tails = true;
  run_deferred(step, gpu, call, route);
}

}  // namespace attnkit::cuda
