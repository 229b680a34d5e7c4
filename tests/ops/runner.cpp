#include "ops/runner.hpp"

#include <algorithm>

#include "core/elements.hpp"
#include "core/sequences.hpp"

namespace attnkit::test {
namespace {

constexpr int kVectorElements = 8;  // 16 bytes of the narrowest type

// Hands out runs of a tensor's last axis, in order.
class Columns {
 public:
  explicit Columns(const Tensor& tensor) : tensor_(tensor) {}

  Tensor take(const Dims& shape) {
    const int axis = tensor_.rank() - 1;
    const std::int64_t count = Tensor(nullptr, tensor_.dtype(), shape).numel();
    next_ += count;
    return tensor_.slice(axis, next_ - count, count).unflatten(axis, shape);
  }

 private:
  Tensor tensor_;
  std::int64_t next_ = 0;
};

// Copies [tokens, columns] into a view that has those columns spread over its other axes.
void fill(const Tensor& view, const Tensor& values) {
  Dims columns;
  for (int axis = 1; axis < view.rank(); ++axis) columns.push_back(view.size(axis));
  convert(view, values.unflatten(1, columns));
}

Tensor& decay_of(ops::DeltaRuleArgs& rule, const Config& config) {
  return config.per_channel ? rule.channel_decay : rule.head_decay;
}

}  // namespace

Runner::Runner(Context& context, const Config& config, const Weights& weights, const Array& history,
               const Array& state)
    : context_(context),
      config_(config),
      lasting_(context),
      per_call_(context, (1 + config.extra_room) * Staging::kUsualCapacity),
      scratch_(context, (1 + config.extra_room) * Staging::kUsualCapacity) {
  place_weights(weights);
  place_pools(history, state);
  lasting_.upload();
}

Runner::~Runner() { context_.use_workspace(nullptr, 0); }

void Runner::place_weights(const Weights& weights) {
  const auto add = [&](const char* name, const Array& values) {
    return lasting_.add(name, DType::kF32, values.tensor(), config_.unaligned);
  };
  host_.filter = {add("the filter", weights.filter),
                  config_.bias ? add("the bias", weights.bias) : Tensor(), config_.silu};
  host_.norm.weight = add("the norm's weight", weights.norm);
  host_.norm.epsilon = config_.per_channel ? 1e-5F : 1e-6F;
  host_.norm.activation =
      config_.per_channel ? ops::GateActivation::kSigmoid : ops::GateActivation::kSilu;
  ops::DeltaRuleArgs& rule = host_.rule;
  rule.beta_sigmoid = config_.beta_sigmoid;
  rule.decay_gate = config_.gate;
  if (config_.gate == ops::DecayGate::kBounded) rule.lower_bound = kLowerBound;
  if (config_.gate == ops::DecayGate::kIdentity) return;
  rule.a_log = add("a_log", weights.a_log);
  rule.dt_bias = add("dt_bias", weights.dt_bias);
  if (config_.per_channel) {
    rule.dt_bias = rule.dt_bias.reshape({config_.value_heads, config_.key_dim});
  }
}

Tensor Runner::allocate_pool(const std::string& name, DType dtype, const Dims& slot_shape) {
  const std::int64_t stride = Tensor(nullptr, dtype, slot_shape).numel() + config_.slot_gap;
  return Columns(lasting_.allocate(name, dtype, {config_.slots, stride}, config_.unaligned))
      .take(slot_shape);
}

void Runner::place_pools(const Array& history, const Array& state) {
  const Config& c = config_;
  if (c.op != Op::kConv) {
    const bool keys_last = c.state_order == StateOrder::kValueKey;
    host_.rule.state_order = c.state_order;
    host_.rule.state = allocate_pool("the state pool", c.state_dtype,
                                     keys_last ? Dims{c.value_heads, c.value_dim, c.key_dim}
                                               : Dims{c.value_heads, c.key_dim, c.value_dim});
    state_ = keys_last ? host_.rule.state : host_.rule.state.transpose(2, 3);
    convert(state_, state.tensor());
  }
  if (c.op != Op::kConv && c.deferred) {
    ops::DeltaRuleArgs rule = host_.rule;
    decay_of(rule, c) = state_;
    const Dims shape = ops::ring_shape(rule, c.drafts);
    host_.rule.ring = allocate_pool("the ring", DType::kF32, {shape[1], shape[2], shape[3]});
    // Only the headers are cleared, so a read of any other unwritten row shows.
    for (int slot = 0; slot < c.slots; ++slot) {
      if (std::ranges::count(c.nan_slots, slot) > 0) continue;
      convert(host_.rule.ring.select(0, slot).select(1, 0),
              Array(Dims{shape[1], shape[3]}).tensor());
    }
  }
  const auto history_pool = [&](std::int64_t channels) {
    const std::int64_t rows = history.tensor().size(1);
    const DType dtype = c.history_dtype.value_or(c.dtype);
    return c.history_channels_first
               ? allocate_pool("a history pool", dtype, {channels, rows}).transpose(1, 2)
               : allocate_pool("a history pool", dtype, {rows, channels});
  };
  joined_history_ = history_pool(c.channels());
  Columns joined(joined_history_);
  Columns values(history.tensor());
  for (Tensor* part : {&host_.q_history, &host_.k_history, &host_.v_history}) {
    const int channels = part == &host_.v_history ? c.value_channels() : c.key_channels();
    *part = c.three_histories ? history_pool(channels) : joined.take({channels});
    convert(*part, values.take({channels}));
  }
}

void Runner::place_activations(const Inputs& inputs) {
  const Config& c = config_;
  const std::int64_t tokens = inputs.qkv.tensor().size(0);
  const int group = c.value_heads / c.key_heads;
  const auto separate = [&](const char* name, DType dtype, int heads, std::optional<int> dim) {
    const bool head_major = c.layout == Layout::kHeadMajor;
    Dims shape = head_major ? Dims{heads, tokens} : Dims{tokens, heads};
    if (dim) shape.push_back(*dim);
    const Tensor tensor = per_call_.allocate(name, dtype, shape, c.unaligned);
    return head_major ? tensor.transpose(0, 1) : tensor;
  };
  // Rows with room for `used` elements and a gap.
  const auto rows = [&](const char* name, Dims shape, int used) {
    const int vectors = ceil_div(used, kVectorElements) + 1;
    shape.push_back(vectors * kVectorElements + (c.unaligned ? 1 : 0));
    return Columns(per_call_.allocate(name, c.dtype, shape, c.unaligned));
  };

  if (c.op == Op::kConv) {
    const auto place = [&](const char* name) {
      return c.layout == Layout::kSeparate
                 ? separate(name, c.dtype, c.channels(), std::nullopt)
                 : rows(name, {tokens}, c.channels()).take({c.channels()});
    };
    conv_input_ = place("the input");
    output_ = place("the output");
    convert(conv_input_, inputs.qkv.tensor());
    return;
  }

  ops::DeltaRuleArgs& rule = host_.rule;
  Tensor& decay = decay_of(rule, c);
  const std::optional<int> decay_dim = c.per_channel ? std::optional(c.key_dim) : std::nullopt;
  const auto decay_shape = [&](int heads) {
    return decay_dim ? Dims{heads, *decay_dim} : Dims{heads};
  };
  if (c.layout == Layout::kPacked) {
    const int gates = c.value_heads * (c.decays_per_head() + 1);
    Columns row = rows("the packed rows", {tokens}, c.channels() + 2 * c.value_channels() + gates);
    for (Tensor* part : {&rule.q, &rule.k}) *part = row.take({c.key_heads, c.key_dim});
    for (Tensor* part : {&rule.v, &host_.norm.gate, &rule.output}) {
      *part = row.take({c.value_heads, c.value_dim});
    }
    decay = row.take(decay_shape(c.value_heads));
    rule.beta = row.take({c.value_heads});
  } else if (c.layout == Layout::kInterleaved) {
    Columns qkvz = rows("qkvz", {tokens, c.key_heads}, 2 * (c.key_dim + group * c.value_dim));
    for (Tensor* part : {&rule.q, &rule.k}) *part = qkvz.take({c.key_dim});
    for (Tensor* part : {&rule.v, &host_.norm.gate}) *part = qkvz.take({group, c.value_dim});
    Columns gates = rows("the gates", {tokens, c.key_heads}, group * (c.decays_per_head() + 1));
    decay = gates.take(decay_shape(group));
    rule.beta = gates.take({group});
    rule.output =
        rows("the output", {tokens, c.key_heads}, group * c.value_dim).take({group, c.value_dim});
  } else {
    rule.q = separate("q", c.dtype, c.key_heads, c.key_dim);
    rule.k = separate("k", c.dtype, c.key_heads, c.key_dim);
    rule.v = separate("v", c.dtype, c.value_heads, c.value_dim);
    host_.norm.gate = separate("the norm's gate", c.dtype, c.value_heads, c.value_dim);
    rule.output = separate("the output", c.dtype, c.value_heads, c.value_dim);
    decay = separate("the decay", c.f32_decay ? DType::kF32 : c.dtype, c.value_heads, decay_dim);
    rule.beta = separate("beta", c.f32_beta ? DType::kF32 : c.dtype, c.value_heads, std::nullopt);
  }
  output_ = rule.output;
  Columns qkv(inputs.qkv.tensor());
  fill(rule.q, qkv.take({c.key_channels()}));
  fill(rule.k, qkv.take({c.key_channels()}));
  fill(rule.v, qkv.take({c.value_channels()}));
  fill(host_.norm.gate, inputs.gate.tensor());
  fill(decay, inputs.decay.tensor());
  fill(rule.beta, inputs.beta.tensor());
}

void Runner::place_batch(const Call& call) {
  const std::int64_t count = std::ssize(call.pieces);
  const auto drafting = std::ranges::count_if(
      call.pieces, [](const Piece& piece) { return piece.accepted.has_value(); });
  const int columns = drafting > 0 ? config_.drafts + 1 : 1;
  const int spacing = call.strided_slots ? 3 : 1;

  // Entries that are not set stay -1.
  const Tensor table = per_call_.allocate("slots", DType::kI32, {count, columns, spacing});
  const Tensor slots = table.select(2, spacing - 1);
  const Tensor offsets = per_call_.allocate("offsets", DType::kI32, {count + 1});
  const Tensor accepted = per_call_.allocate("accepted", DType::kI32, {count});
  const Tensor has_state = per_call_.allocate("has_state", DType::kBool, {count});
  const Tensor speculative = per_call_.allocate("speculative", DType::kBool, {count});
  const auto ints = [](const Tensor& tensor) { return static_cast<std::int32_t*>(tensor.data()); };
  ints(offsets)[0] = 0;
  int longest = 0;
  for (int i = 0; i < count; ++i) {
    const Piece& piece = call.pieces[i];
    ints(offsets)[i + 1] = ints(offsets)[i] + piece.length;
    ints(accepted)[i] = piece.accepted.value_or(2);  // a plain sequence must ignore it
    static_cast<bool*>(has_state.data())[i] = !piece.fresh;
    static_cast<bool*>(speculative.data())[i] = piece.accepted || !piece.parents.empty();
    for (int column = 0; column < std::ssize(piece.slots); ++column) {
      *ints(slots.select(0, i).select(0, column)) = piece.slots[column];
    }
    longest = std::max(longest, piece.length);
  }

  host_batch_ = {.offsets = offsets,
                 .slots = drafting > 0 ? slots : slots.select(1, 0),
                 .live_tokens = call.live_tokens,
                 .slot_zero_is_padding = call.slot_zero_is_padding};
  if (std::ranges::any_of(call.pieces, &Piece::fresh)) host_batch_.has_state = has_state;
  if (drafting > 0) host_batch_.accepted = accepted;
  place_drafts_and_checkpoints(call);
  const auto is_plain = [](const Piece& piece) { return !piece.accepted && piece.parents.empty(); };
  const auto plain = std::ranges::count_if(call.pieces, is_plain);
  if (plain > 0 && plain < count) host_batch_.speculative = speculative;
  if (call.hint == LengthHint::kExact) host_batch_.max_length = longest;
  if (call.hint == LengthHint::kTooSmall) host_batch_.max_length = 1;
}

// Entries that are not set stay -1.
void Runner::place_drafts_and_checkpoints(const Call& call) {
  const auto ints = [](const Tensor& tensor) { return static_cast<std::int32_t*>(tensor.data()); };
  std::int64_t columns = 0;
  for (const Piece& piece : call.pieces) {
    columns = std::max<std::int64_t>(columns, std::ssize(piece.checkpoints));
    if (piece.parents.empty() || host_batch_.parents.defined()) continue;
    host_batch_.parents = per_call_.allocate("parents", DType::kI32, {call.rows()});
  }
  if (columns > 0) {
    const Dims shape = {std::ssize(call.pieces), columns};
    host_batch_.checkpoint_lengths = per_call_.allocate("checkpoint_lengths", DType::kI32, shape);
    host_batch_.checkpoint_slots = per_call_.allocate("checkpoint_slots", DType::kI32, shape);
  }
  int row = 0;
  std::int64_t first = 0;
  for (const Piece& piece : call.pieces) {
    if (!piece.parents.empty()) std::ranges::copy(piece.parents, ints(host_batch_.parents) + row);
    for (std::int64_t column = 0; column < std::ssize(piece.checkpoints); ++column) {
      ints(host_batch_.checkpoint_lengths)[first + column] = piece.checkpoints[column].length;
      ints(host_batch_.checkpoint_slots)[first + column] = piece.checkpoints[column].slot;
    }
    row += piece.length;
    first += columns;
  }
}

Tensor Runner::upload_list(std::vector<std::int32_t> values) {
  const Dims shape = {std::ssize(values)};
  if (!list_.tensor().defined() || list_.tensor().size(0) != shape[0]) {
    list_ = context_.allocate(DType::kI32, shape);
  }
  context_.copy(list_.tensor(), Tensor(values.data(), DType::kI32, shape));
  return list_.tensor();
}

ops::CommitArgs Runner::commit_args(std::vector<std::int32_t> kept) {
  ops::CommitArgs commit{upload_list(std::move(kept)), args.rule.ring, {}, config_.width};
  if (config_.op == Op::kMixer) commit.histories = {args.q_history, args.k_history, args.v_history};
  return commit;
}

ops::FoldArgs Runner::fold_args(std::vector<std::int32_t> slots) {
  return {upload_list(std::move(slots)), args.rule.state, config_.state_order, args.rule.ring};
}

void Runner::bind_device_tensors() {
  batch = host_batch_;
  args = host_;
  ops::DeltaRuleArgs& rule = args.rule;
  conv_args = {.input = conv_input_, .history = joined_history_, .output = output_};
  for (Tensor* tensor :
       {&batch.offsets, &batch.slots, &batch.has_state, &batch.accepted, &batch.speculative,
        &batch.parents, &batch.checkpoint_lengths, &batch.checkpoint_slots, &rule.q, &rule.k,
        &rule.v, &decay_of(rule, config_), &rule.beta, &rule.output, &args.norm.gate,
        &conv_args.input, &conv_args.output}) {
    *tensor = per_call_.on_device(*tensor);
  }
  for (Tensor* tensor :
       {&rule.a_log, &rule.dt_bias, &rule.state, &rule.ring, &args.filter.weight, &args.filter.bias,
        &args.q_history, &args.k_history, &args.v_history, &args.norm.weight, &conv_args.history}) {
    *tensor = lasting_.on_device(*tensor);
  }
  conv_args.filter = args.filter;
}

std::size_t Runner::workspace_bytes() {
  if (config_.op == Op::kConv) return ops::workspace_bytes(context_, batch, conv_args);
  if (config_.op == Op::kCore) return ops::workspace_bytes(context_, batch, args.rule);
  return ops::workspace_bytes(context_, batch, args);
}

void Runner::stage(const Call& call, const Inputs& inputs) {
  per_call_.clear();
  place_activations(inputs);
  place_batch(call);
  per_call_.upload();
  bind_device_tensors();

  scratch_.clear();
  const auto bytes = static_cast<std::int64_t>(workspace_bytes());
  workspace_ = scratch_.allocate("the workspace", DType::kBool, {bytes});
  scratch_.upload();
  context_.use_workspace(scratch_.on_device(workspace_).data(), bytes);
}

void Runner::launch() {
  if (config_.op == Op::kConv) ops::causal_conv(context_, batch, conv_args);
  if (config_.op == Op::kCore) ops::delta_rule(context_, batch, args.rule);
  if (config_.op == Op::kMixer) ops::delta_mixer(context_, batch, args);
}

void Runner::fetch(const std::vector<int>& history_slots, const std::vector<int>& state_slots) {
  std::vector<Tensor> written;
  for (const int slot : history_slots) {
    for (const Tensor& pool : {host_.q_history, host_.k_history, host_.v_history}) {
      written.push_back(pool.select(0, slot));
    }
  }
  for (const int slot : state_slots) {
    written.push_back(host_.rule.state.select(0, slot));
    if (config_.deferred) written.push_back(host_.rule.ring.select(0, slot));
  }
  EXPECT_TRUE(lasting_.download(written));
  EXPECT_TRUE(per_call_.download({output_}));
  EXPECT_TRUE(scratch_.download({workspace_}));
}

void Runner::expect_untouched() {
  EXPECT_TRUE(lasting_.download({}));
  EXPECT_TRUE(per_call_.download({}));
}

Array Runner::output() const { return Array(output_); }

Array Runner::history() const {
  Array joined(joined_history_.shape());
  Columns columns(joined.tensor());
  for (const Tensor& pool : {host_.q_history, host_.k_history, host_.v_history}) {
    convert(columns.take({pool.size(2)}), pool);
  }
  return joined;
}

Array Runner::state(int slot) const { return Array(state_.select(0, slot)); }

}  // namespace attnkit::test
