#include "layers/delta_mixer.hpp"

#include <climits>

#include "core/context_state.hpp"
#include "core/elements.hpp"
#include "core/ring.hpp"
#include "layers/projection.hpp"
#include "ops/checker.hpp"
#include "ops/step_ops.hpp"

namespace attnkit {
namespace {

constexpr std::int64_t kMaxDraftTokens = 1023;

}  // namespace

LayerInfo DeltaConfig::info(int index, const char* kind) const {
  std::string description =
      concat(sizes.key_heads, " key heads of ", sizes.key_dim, ", ", sizes.value_heads,
             " value heads of ", sizes.value_dim, ", convolution width ", sizes.conv_width);
  if (!conv_silu) description += " without activation";
  if (lower_bound < 0) description += concat(", log-decay bounded at ", lower_bound);
  return {index, kind, true, description, sizes.hidden, cache_spec({}, DType::kBF16).bytes()};
}

DeltaConfig DeltaConfig::share(int ranks) const {
  DeltaConfig result = *this;
  result.sizes.key_heads /= ranks;
  result.sizes.value_heads /= ranks;
  return result;
}

CacheSpec DeltaConfig::cache_spec(const CacheOptions& options, DType working_type) const {
  const std::int64_t slots = options.slots;
  require(slots >= 0 && slots <= INT_MAX, "slots must be from 0 to ", INT_MAX, ", got ", slots);
  const std::int64_t most_drafts = options.deferred ? kMaxDrafts - 1 : kMaxDraftTokens;
  require(options.draft_tokens >= 0 && options.draft_tokens <= most_drafts,
          "draft_tokens must be from 0 to ", most_drafts, ", got ", options.draft_tokens);
  const DType widest = working_type == DType::kF64 ? DType::kF64 : DType::kF32;
  const DType state_type = options.state_dtype.value_or(widest);
  require(is_floating(state_type) && size_of(state_type) <= size_of(widest),
          "state_dtype must be bf16, f16 or f32, got ", state_type);

  CacheSpec spec{{}, options.state_order};
  // A commit may keep none of the tokens, so there the first needs a row too.
  const auto drafts = static_cast<int>(options.draft_tokens) + (options.deferred ? 1 : 0);
  const auto add_conv = [&](const char* name, std::int64_t channels) {
    const std::int64_t rows = sizes.conv_width - 1 + drafts;
    spec.pools.push_back({name, working_type, {slots, rows, channels}});
  };
  if (joined_conv_pool) {
    add_conv("conv", sizes.channels());
  } else {
    add_conv("conv_q", sizes.keys());
    add_conv("conv_k", sizes.keys());
    add_conv("conv_v", sizes.values());
  }
  spec.pools.push_back({"recurrent", state_type,
                        options.state_order == StateOrder::kValueKey
                            ? Dims{slots, sizes.value_heads, sizes.value_dim, sizes.key_dim}
                            : Dims{slots, sizes.value_heads, sizes.key_dim, sizes.value_dim}});
  if (options.deferred) {
    const int width = ring_width(static_cast<int>(sizes.key_dim), static_cast<int>(sizes.value_dim),
                                 channel_decay);
    spec.pools.push_back({"ring", widest, {slots, sizes.value_heads, ring_rows(drafts), width}});
  }
  return spec;
}

DeltaMixer::DeltaMixer(Context& context, const Weights& weights, const DeltaConfig& config,
                       DType activations)
    : config_(config), working_type_(backend_of(context).working_type(activations)) {
  const DeltaSizes& sizes = config.sizes;
  Dims decay_shape = {sizes.value_heads};
  if (config.channel_decay) decay_shape.push_back(sizes.key_dim);
  filter_ =
      weights.upload(context, {"q_conv", "k_conv", "v_conv"}, {sizes.channels(), sizes.conv_width});
  a_log_ = weights.upload(context, {"a_log"}, {sizes.value_heads});
  dt_bias_ = weights.upload(context, {"dt_bias"}, decay_shape);
  norm_ = weights.upload(context, {"norm"}, {sizes.value_dim});
}

// The operation checks the rest, but would not call the pools by the names that the caller knows.
void DeltaMixer::take_pools(const Step& step, const Cache& cache, ops::DeltaMixerArgs& args) const {
  const DeltaSizes& sizes = config_.sizes;
  const ops::Checker check(step, "cache");
  const auto pool = [&](const char* name, std::initializer_list<ops::Axis> axes) {
    const Tensor& tensor = cache.pool(name);
    check.shape(name, tensor, axes);
    check.floating(name, tensor);
    return tensor;
  };
  const ops::Axis keys{"key_dim", sizes.key_dim};
  const ops::Axis values{"value_dim", sizes.value_dim};
  const bool keys_last = cache.state_order() == StateOrder::kValueKey;
  args.rule.state_order = cache.state_order();
  args.rule.state = pool("recurrent", {{"slots"},
                                       {"value_heads", sizes.value_heads},
                                       keys_last ? values : keys,
                                       keys_last ? keys : values});
  if (cache.contains("ring")) {
    args.rule.ring = pool("ring", {{"slots", args.rule.state.size(0)},
                                   {"value_heads", sizes.value_heads},
                                   {"rows"},
                                   {"width"}});
  }

  const auto history = [&](const char* name, std::int64_t channels) {
    return pool(
        name, {{"slots", args.rule.state.size(0)}, {"width - 1 + drafts"}, {"channels", channels}});
  };
  if (cache.contains("conv_q") || cache.contains("conv_k") || cache.contains("conv_v")) {
    check.that(!cache.contains("conv"), "give either conv or conv_q, conv_k and conv_v, not both");
    args.q_history = history("conv_q", sizes.keys());
    args.k_history = history("conv_k", sizes.keys());
    args.v_history = history("conv_v", sizes.values());
  } else {
    const Tensor joined = history("conv", sizes.channels());
    args.q_history = joined.slice(2, 0, sizes.keys());
    args.k_history = joined.slice(2, sizes.keys(), sizes.keys());
    args.v_history = joined.slice(2, 2 * sizes.keys(), sizes.values());
  }
}

DeltaInputs DeltaMixer::blank_inputs(Step& step, std::int64_t tokens) const {
  const DeltaSizes& sizes = config_.sizes;
  const auto rows = [&](std::int64_t width) {
    return scratch_rows(step, working_type_, tokens, width);
  };
  return {.q = rows(sizes.keys()),
          .k = rows(sizes.keys()),
          .v = rows(sizes.values()),
          .decay = rows(sizes.value_heads * (config_.channel_decay ? sizes.key_dim : 1)),
          .beta = rows(sizes.value_heads),
          .gate = rows(sizes.values())};
}

ops::DeltaMixerArgs DeltaMixer::arguments(Step& step, const DeltaInputs& inputs,
                                          const Cache& cache) const {
  const DeltaSizes& sizes = config_.sizes;
  const Dims key_heads = {sizes.key_heads, sizes.key_dim};
  const Dims value_heads = {sizes.value_heads, sizes.value_dim};
  const Tensor output = scratch_rows(step, working_type_, inputs.q.size(0), sizes.values());

  ops::DeltaMixerArgs args;
  ops::DeltaRuleArgs& rule = args.rule;
  rule.q = inputs.q.unflatten(1, key_heads);
  rule.k = inputs.k.unflatten(1, key_heads);
  rule.v = inputs.v.unflatten(1, value_heads);
  if (config_.channel_decay) {
    rule.channel_decay = inputs.decay.unflatten(1, {sizes.value_heads, sizes.key_dim});
  } else {
    rule.head_decay = inputs.decay;
  }
  rule.decay_gate = config_.lower_bound < 0 ? ops::DecayGate::kBounded : ops::DecayGate::kSoftplus;
  rule.lower_bound = config_.lower_bound;
  rule.a_log = a_log_.tensor();
  rule.dt_bias = dt_bias_.tensor();
  rule.beta = inputs.beta;
  rule.output = output.unflatten(1, value_heads);
  args.filter = {.weight = filter_.tensor(), .silu = config_.conv_silu};
  args.norm = {inputs.gate.unflatten(1, value_heads), norm_.tensor(), config_.epsilon,
               config_.output_gate};
  take_pools(step, cache, args);
  return args;
}

void DeltaMixer::commit(Step& step, const Batch& batch, const Tensor& kept,
                        const Cache& cache) const {
  require(cache.contains("ring"), "commit needs a deferred cache, which has the pool 'ring'");
  ops::DeltaMixerArgs pools;
  take_pools(step, cache, pools);
  ops::commit(step, batch,
              {kept,
               pools.rule.ring,
               {pools.q_history, pools.k_history, pools.v_history},
               config_.sizes.conv_width});
}

void DeltaMixer::fold(Step& step, const Tensor& slots, const Cache& cache) const {
  if (!cache.contains("ring")) return;
  ops::DeltaMixerArgs pools;
  take_pools(step, cache, pools);
  ops::fold(step, {slots, pools.rule.state, pools.rule.state_order, pools.rule.ring});
}

}  // namespace attnkit
