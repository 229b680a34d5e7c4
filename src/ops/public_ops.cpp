#include "core/context_state.hpp"
#include "ops/step_ops.hpp"

namespace attnkit::ops {

void causal_conv(Context& context, const Batch& batch, const CausalConvArgs& args) {
  run_step(context, "causal_conv", [&](Step& step) { causal_conv(step, batch, args); });
}

void delta_rule(Context& context, const Batch& batch, const DeltaRuleArgs& args) {
  run_step(context, "delta_rule", [&](Step& step) { delta_rule(step, batch, args); });
}

void gated_norm(Context& context, const GatedNormArgs& args) {
  run_step(context, "gated_norm", [&](Step& step) { gated_norm(step, args); });
}

void delta_mixer(Context& context, const Batch& batch, const DeltaMixerArgs& args) {
  run_step(context, "delta_mixer", [&](Step& step) { delta_mixer(step, batch, args); });
}

void commit(Context& context, const Batch& batch, const CommitArgs& args) {
  run_step(context, "commit", [&](Step& step) { commit(step, batch, args); });
}

void fold(Context& context, const FoldArgs& args) {
  run_step(context, "fold", [&](Step& step) { fold(step, args); });
}

void inkling_prepare(Context& context, const Batch& batch, const InklingPrepareArgs& args) {
  run_step(context, "inkling_prepare", [&](Step& step) { inkling_prepare(step, batch, args); });
}

void paged_attention(Context& context, const Batch& batch, const PagedAttentionArgs& args) {
  run_step(context, "paged_attention", [&](Step& step) { paged_attention(step, batch, args); });
}

std::size_t workspace_bytes(Context& context, const Batch& batch, const CausalConvArgs& args) {
  return plan_step(context, [&](Step& step) { causal_conv(step, batch, args); });
}

std::size_t workspace_bytes(Context& context, const Batch& batch, const DeltaRuleArgs& args) {
  return plan_step(context, [&](Step& step) { delta_rule(step, batch, args); });
}

std::size_t workspace_bytes(Context& context, const Batch& batch, const DeltaMixerArgs& args) {
  return plan_step(context, [&](Step& step) { delta_mixer(step, batch, args); });
}

std::size_t workspace_bytes(Context& context, const Batch& batch, const InklingPrepareArgs& args) {
  return plan_step(context, [&](Step& step) { inkling_prepare(step, batch, args); });
}

std::size_t workspace_bytes(Context& context, const Batch& batch, const PagedAttentionArgs& args) {
  return plan_step(context, [&](Step& step) { paged_attention(step, batch, args); });
}

}  // namespace attnkit::ops
