// Checks the arguments of the convolution, delta rule, gated norm and mixer, and of their commits
// and folds, once for all back ends.
#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "core/ring.hpp"
#include "ops/checker.hpp"
#include "ops/draft_checks.hpp"
#include "ops/rows.hpp"
#include "ops/step_ops.hpp"

namespace attnkit::ops {
namespace {

constexpr std::int64_t kMaxChannels = 1 << 24;
constexpr std::int64_t kMaxNormRows = 1 << 30;

int check_filter(const Checker& check, const ConvFilter& filter, std::int64_t channels) {
  check.weights("filter.weight", filter.weight, {{"channels", channels}, {"width"}});
  if (filter.bias.defined()) check.weights("filter.bias", filter.bias, {{"channels", channels}});
  return check.count("the filter's width", filter.weight.size(1), 1, kMaxConvWidth);
}

HistoryPool check_history(const Checker& check, const char* name, const Tensor& history, int width,
                          Axis channels, Sequences& sequences) {
  check.shape(name, history, {{"slots", sequences.pool_slots}, {"width - 1 + drafts"}, channels});
  const int per_slot = sequences.speculation ? sequences.slot_columns - 1 : 0;
  const int drafts = sequences.drafts ? 1 : per_slot;
  check.that(history.size(1) >= width - 1 + drafts, name, " needs ", width - 1 + drafts,
             " rows for width ", width, " and ", drafts, " drafts, got shape ", history.shape());
  check.floating(name, history);
  check.writable(name, history);
  limit_drafts(check, sequences, name, history.size(1) - (width - 1));
  return {history.data(), used_stride(history, 0), used_stride(history, 1), history.stride(2),
          history.dtype()};
}

// The filter's channels from `first_channel` on, with the pool that holds their history.
ConvPart check_conv_part(const Checker& check, const char* name, const Tensor& history,
                         const ConvFilter& filter, Sequences& sequences, std::int64_t first_channel,
                         std::int64_t channels) {
  const auto width = static_cast<int>(filter.weight.size(1));
  const HistoryPool pool =
      check_history(check, name, history, width, {"channels", channels}, sequences);
  const auto part = [&](const Tensor& weights) {
    return static_cast<const float*>(weights.slice(0, first_channel, channels).data());
  };
  return {part(filter.weight), filter.bias.defined() ? part(filter.bias) : nullptr, pool, width,
          filter.silu};
}

NormPart check_norm(const Checker& check, const OutputNorm& norm, const HeadAxes& axes, Axis dim,
                    DType activations) {
  const Rows gate = check_rows(check, "norm.gate", norm.gate, axes, dim);
  check.dtype("norm.gate", norm.gate, activations);
  check.that(norm.epsilon > 0 && std::isfinite(norm.epsilon), "norm.epsilon must be positive, got ",
             norm.epsilon);
  return {gate, check.weights("norm.weight", norm.weight, {dim}), norm.epsilon, norm.activation};
}

HeadAxes value_axes(const DeltaRuleCall& call) {
  return {{"tokens", call.sequences.rows},
          {"value_heads", call.value_heads},
          Axis{"key_heads", call.key_heads}};
}

void check_head_sizes(const Checker& check, const DeltaRuleArgs& args, DeltaRuleCall& call) {
  check.shape("q", args.q, {{"tokens"}, {"key_heads"}, {"key_dim"}});
  call.key_heads = check.count("key_heads", args.q.size(1), 1, kMaxHeads);
  call.key_dim = check.count("key_dim", args.q.size(2), 1, kMaxHeadDim);
  const bool split = args.v.rank() == 4;
  if (!split)
    check.shape("v", args.v, {{"tokens", args.q.size(0)}, {"value_heads"}, {"value_dim"}});
  const std::int64_t heads = args.v.size(1) * (split ? args.v.size(2) : 1);
  call.value_heads = check.count("value_heads", heads, 1, kMaxHeads);
  call.value_dim = check.count("value_dim", args.v.size(split ? 3 : 2), 1, kMaxHeadDim);
  check.that(call.value_heads % call.key_heads == 0, "v has ", call.value_heads,
             " heads, which must be a multiple of q's ", call.key_heads);
}

// For the calls that have only the pool to tell them.
DeltaRuleCall sizes_of_state(const Checker& check, const Tensor& state, StateOrder order) {
  check.shape("state", state, {{"slots"}, {"value_heads"}, {"rows"}, {"columns"}});
  const bool keys_last = order == StateOrder::kValueKey;
  DeltaRuleCall call;
  call.value_heads = check.count("value_heads", state.size(1), 1, kMaxHeads);
  call.key_dim = check.count("key_dim", state.size(keys_last ? 3 : 2), 1, kMaxHeadDim);
  call.value_dim = check.count("value_dim", state.size(keys_last ? 2 : 3), 1, kMaxHeadDim);
  return call;
}

StatePool check_state(const Checker& check, const Tensor& state, StateOrder order,
                      const DeltaRuleCall& call) {
  const Axis heads{"value_heads", call.value_heads};
  const Axis values{"value_dim", call.value_dim};
  const Axis keys{"key_dim", call.key_dim};
  const bool keys_last = order == StateOrder::kValueKey;
  check.shape("state", state,
              {{"slots"}, heads, keys_last ? values : keys, keys_last ? keys : values});
  check.floating("state", state);
  check.last_axis_contiguous("state", state);
  check.writable("state", state);
  return {state.data(),
          used_stride(state, 0),
          used_stride(state, 1),
          keys_last ? state.stride(2) : 1,
          keys_last ? 1 : state.stride(2),
          state.dtype()};
}

void check_gates(const Checker& check, const DeltaRuleArgs& args, DeltaRuleCall& call) {
  const HeadAxes axes = value_axes(call);
  const Axis key_dim{"key_dim", call.key_dim};
  const auto gate_rows = [&](const char* name, const Tensor& tensor, std::optional<Axis> dim) {
    const Rows rows = check_rows(check, name, tensor, axes, dim);
    check.that(rows.dtype == call.q.dtype || rows.dtype == DType::kF32, name,
               " must have q's type (", call.q.dtype, ") or f32, got ", rows.dtype);
    check_distinct(check, args.output, name, tensor);
    return rows;
  };
  call.per_channel = args.channel_decay.defined();
  check.that(call.per_channel != args.head_decay.defined(),
             "give exactly one of head_decay and channel_decay");
  call.decay = call.per_channel ? gate_rows("channel_decay", args.channel_decay, key_dim)
                                : gate_rows("head_decay", args.head_decay, std::nullopt);
  call.beta = gate_rows("beta", args.beta, std::nullopt);
  call.beta_sigmoid = args.beta_sigmoid;

  call.decay_gate = args.decay_gate;
  if (args.decay_gate == DecayGate::kIdentity) {
    check.that(!args.a_log.defined() && !args.dt_bias.defined(),
               "the identity decay gate takes neither a_log nor dt_bias");
  } else {
    call.a_log = check.weights("a_log", args.a_log, {axes.heads});
    call.dt_bias = call.per_channel ? check.weights("dt_bias", args.dt_bias, {axes.heads, key_dim})
                                    : check.weights("dt_bias", args.dt_bias, {axes.heads});
  }
  call.lower_bound = args.lower_bound;
  if (args.decay_gate == DecayGate::kBounded) {
    check.that(args.lower_bound < 0 && std::isfinite(args.lower_bound),
               "the bounded decay gate needs a negative lower_bound, got ", args.lower_bound);
  } else {
    check.that(args.lower_bound == 0, "lower_bound is only for the bounded decay gate");
  }
}

void check_ring_of(const Checker& check, const Tensor& ring, DeltaRuleCall& call) {
  call.ring = check_ring(check, ring, {"slots", call.sequences.pool_slots},
                         {"value_heads", call.value_heads},
                         {"width", ring_width(call.key_dim, call.value_dim, call.per_channel)});
  check.that(call.sequences.drafts || !call.sequences.speculation,
             "batch.accepted needs a slot for each draft; with a ring, give batch.parents");
  limit_drafts(check, call.sequences, "the ring", draft_room(call.ring));
}

void check_kept(const Checker& check, const CommitCall& call, const Tensor& ring) {
  for (int i = 0; i < call.sequences.count; ++i) {
    const Sequence sequence = sequence_with_drafts(call.sequences, i);
    if (!sequence.live() || !sequence.speculative) continue;
    check.that(call.kept[i] >= 0 && call.kept[i] <= sequence.length, "kept[", i,
               "] must be from 0 to ", sequence.length, ", got ", call.kept[i]);
    RingPool header = call.ring;
    header.data =
        const_cast<void*>(check.contents(ring.select(0, sequence.slot).select(0, 0).select(0, 0)));
    const int drafts = RingHeader::load(header, 0, 0).drafts;
    check.that(drafts == sequence.length, "sequence ", i, " has ", sequence.length,
               " tokens, but slot ", sequence.slot, " holds ", drafts,
               " drafts; a commit must directly follow the call that verified them");
  }
}

void check_folded_slots(const Checker& check, const Sequences& sequences) {
  thread_local std::vector<int> slots;  // kept between calls, so that a step does not allocate
  slots.clear();
  for (int i = 0; i < sequences.count; ++i) {
    const int slot = sequences.slots[i * sequences.slot_row_stride];
    check.that(slot < sequences.pool_slots, "slots[", i, "] is ", slot, ", but the pool has ",
               sequences.pool_slots, " slots");
    if (slot >= 0) slots.push_back(slot);
  }
  std::ranges::sort(slots);
  const auto repeated = std::ranges::adjacent_find(slots);
  if (repeated != slots.end()) check.that(false, "slots has slot ", *repeated, " twice");
}

DeltaRuleCall check_rule(const Checker& check, const Batch& batch, const DeltaRuleArgs& args) {
  DeltaRuleCall call;
  check_head_sizes(check, args, call);
  call.state = check_state(check, args.state, args.state_order, call);
  call.sequences = check.sequences(batch, args.q.size(0), args.state.size(0));

  const HeadAxes values = value_axes(call);
  const HeadAxes keys{values.tokens, {"key_heads", call.key_heads}, std::nullopt};
  const auto activation = [&](const char* name, const Tensor& tensor, const HeadAxes& axes,
                              Axis dim) {
    const Rows rows = check_rows(check, name, tensor, axes, dim);
    check.that(rows.dtype == args.q.dtype(), name, " must have q's type (", args.q.dtype(),
               "), got ", rows.dtype);
    if (&tensor != &args.output) check_distinct(check, args.output, name, tensor);
    return rows;
  };
  call.q = activation("q", args.q, keys, {"key_dim", call.key_dim});
  call.k = activation("k", args.k, keys, {"key_dim", call.key_dim});
  call.v = activation("v", args.v, values, {"value_dim", call.value_dim});
  call.output = activation("output", args.output, values, {"value_dim", call.value_dim});
  check.writable("output", args.output);
  check_gates(check, args, call);
  if (args.ring.defined()) check_ring_of(check, args.ring, call);
  check.that(call.ring.exists() || !call.sequences.drafts,
             "batch.parents needs a ring, as a deferred cache has");
  return call;
}

}  // namespace

void causal_conv(Step& step, const Batch& batch, const CausalConvArgs& args) {
  const Checker check(step, "causal_conv");
  check.shape("input", args.input, {{"tokens"}, {"channels"}});
  const int channels = check.count("channels", args.input.size(1), 1, kMaxChannels);
  const auto one_head = [&](const char* name, const Tensor& tensor) {
    check.shape(name, tensor, {{"tokens", args.input.size(0)}, {"channels", channels}});
    check.floating(name, tensor);
    check.dtype(name, tensor, args.input.dtype());
    check.last_axis_contiguous(name, tensor);
    return Rows{tensor.data(), used_stride(tensor, 0), 0, 0, 1, tensor.dtype()};
  };
  const Rows input = one_head("input", args.input);
  const Rows output = one_head("output", args.output);
  check.writable("output", args.output);
  check_distinct(check, args.output, "input", args.input);
  check_filter(check, args.filter, channels);
  check.shape("history", args.history, {{"slots"}, {"width - 1 + drafts"}, {"channels", channels}});
  Sequences sequences = check.sequences(batch, args.input.size(0), args.history.size(0));
  const ConvPart conv =
      check_conv_part(check, "history", args.history, args.filter, sequences, 0, channels);
  if (sequences.rows > 0) {
    step.backend.causal_conv(step, {sequences, 1, channels, input, output, conv});
  }
}

void delta_rule(Step& step, const Batch& batch, const DeltaRuleArgs& args) {
  const DeltaRuleCall call = check_rule(Checker(step, "delta_rule"), batch, args);
  if (call.sequences.rows > 0) step.backend.delta_rule(step, call);
}

void gated_norm(Step& step, const GatedNormArgs& args) {
  const Checker check(step, "gated_norm");
  check.shape("input", args.input, {{"tokens"}, {"heads"}, {"dim"}});
  NormCall call;
  call.rows = check.count("the number of tokens", args.input.size(0), 0, kMaxNormRows);
  call.heads = check.count("heads", args.input.size(1), 1, kMaxHeads);
  call.dim = check.count("dim", args.input.size(2), 1, kMaxHeadDim);
  const Axis dim{"dim", call.dim};
  HeadAxes axes{{"tokens", call.rows}, {"heads", call.heads}, std::nullopt};
  call.input = check_rows(check, "input", args.input, axes, dim);
  call.output = check_rows(check, "output", args.output, axes, dim);
  check.dtype("output", args.output, args.input.dtype());
  check.writable("output", args.output);
  check_distinct(check, args.output, "norm.gate", args.norm.gate);
  const Tensor& gate = args.norm.gate;
  if (gate.rank() == 4 && gate.size(1) > 0 && call.heads % gate.size(1) == 0) {
    axes.groups = Axis{"groups", gate.size(1)};
  }
  call.norm = check_norm(check, args.norm, axes, dim, args.input.dtype());
  if (call.rows > 0) step.backend.gated_norm(step, call);
}

void delta_mixer(Step& step, const Batch& batch, const DeltaMixerArgs& args) {
  const Checker check(step, "delta_mixer");
  MixerCall call;
  call.rule = check_rule(check, batch, args.rule);
  const DeltaRuleCall& rule = call.rule;
  const std::int64_t keys = std::int64_t{rule.key_heads} * rule.key_dim;
  const std::int64_t values = std::int64_t{rule.value_heads} * rule.value_dim;
  check_filter(check, args.filter, 2 * keys + values);
  const auto part = [&](const char* name, const Tensor& history, std::int64_t first,
                        std::int64_t channels) {
    return check_conv_part(check, name, history, args.filter, call.rule.sequences, first, channels);
  };
  call.q_conv = part("q_history", args.q_history, 0, keys);
  call.k_conv = part("k_history", args.k_history, keys, keys);
  call.v_conv = part("v_history", args.v_history, 2 * keys, values);
  call.norm =
      check_norm(check, args.norm, value_axes(rule), {"value_dim", rule.value_dim}, rule.q.dtype);
  check_distinct(check, args.rule.output, "norm.gate", args.norm.gate);
  if (rule.sequences.rows > 0) step.backend.delta_mixer(step, call);
}

Dims ring_shape(const DeltaRuleArgs& rule, std::int64_t draft_tokens) {
  const Tensor& state = rule.state;
  require(state.defined() && state.rank() == 4 && state.size(2) <= kMaxHeadDim &&
              state.size(3) <= kMaxHeadDim,
          "ring_shape: state must have four axes, the last two of at most ", kMaxHeadDim, ", got ",
          state.shape());
  require(rule.channel_decay.defined() != rule.head_decay.defined(),
          "ring_shape: give exactly one of head_decay and channel_decay");
  require(draft_tokens >= 0 && draft_tokens < kMaxDrafts,
          "ring_shape: draft_tokens must be from 0 to ", kMaxDrafts - 1, ", got ", draft_tokens);
  const bool keys_last = rule.state_order == StateOrder::kValueKey;
  return {
      state.size(0), state.size(1), ring_rows(1 + static_cast<int>(draft_tokens)),
      ring_width(static_cast<int>(state.size(keys_last ? 3 : 2)),
                 static_cast<int>(state.size(keys_last ? 2 : 3)), rule.channel_decay.defined())};
}

void commit(Step& step, const Batch& batch, const CommitArgs& args) {
  const Checker check(step, "commit");
  CommitCall call;
  call.ring = check_ring(check, args.ring, {"slots"}, {"value_heads"}, {"width"});
  call.heads = check.count("value_heads", args.ring.size(1), 1, kMaxHeads);
  check.shape("batch.parents", batch.parents, {{"tokens"}});
  call.sequences = check.sequences(batch, batch.parents.size(0), args.ring.size(0));
  limit_drafts(check, call.sequences, "the ring", draft_room(call.ring));
  call.kept = static_cast<const std::int32_t*>(
      check.list("kept", args.kept, {"sequences", call.sequences.count}, DType::kI32));
  for (int part = 0; part < CommitCall::kMaxHistories; ++part) {
    const Tensor& history = args.histories[part];
    if (!history.defined()) continue;
    const int width = check.count("conv_width", args.conv_width, 1, kMaxConvWidth);
    call.past = width - 1;
    call.histories[part] =
        check_history(check, "a history", history, width, {"channels"}, call.sequences);
    call.channels[part] = check.count("channels", history.size(2), 1, kMaxChannels);
  }
  if (check.reads_contents()) check_kept(check, call, args.ring);
  if (call.sequences.rows > 0) step.backend.commit(step, call);
}

void fold(Step& step, const FoldArgs& args) {
  const Checker check(step, "fold");
  DeltaRuleCall call = sizes_of_state(check, args.state, args.state_order);
  call.state = check_state(check, args.state, args.state_order, call);
  check.shape("slots", args.slots, {{"count"}});
  check.dtype("slots", args.slots, DType::kI32);
  call.sequences = {
      .slots = static_cast<const std::int32_t*>(check.contents(args.slots)),
      .slot_row_stride = args.slots.stride(0),
      .count = check.count("the length of slots", args.slots.size(0), 0, INT32_MAX),
      .pool_slots = check.count("the number of slots", args.state.size(0), 0, INT32_MAX)};
  call.per_channel =
      args.ring.rank() == 4 && args.ring.size(3) == ring_width(call.key_dim, call.value_dim, true);
  check_ring_of(check, args.ring, call);
  if (check.reads_contents()) check_folded_slots(check, call.sequences);
  if (call.sequences.count > 0) step.backend.fold(step, {call});
}

}  // namespace attnkit::ops
