// It finds arrays, streams and workspaces itself: Python would take longer over them than a decode
// step takes on a GPU.
#include "binding.hpp"

#include <nanobind/stl/pair.h>

#include <algorithm>
#include <type_traits>
#include <utility>

#include "../contexts.hpp"
#include "../gil.hpp"
#include "arguments.hpp"
#include "attnkit/attention.hpp"
#include "attnkit/ops.hpp"
#include "attnkit/sparse_mla.hpp"

namespace attnkit {
namespace {

namespace nb = nanobind;
using python::Arguments;

constexpr std::size_t kMostBytesOfScores = 128 << 20;

// What `ops.mode` sets.
thread_local bool batch_invariant = false;
thread_local bool validating = false;

template <class... Call>
std::size_t useful_workspace(Context& context, const Call&... call) {
  return ops::workspace_bytes(context, call...);
}

// Selection is faster with room for the scores of many rows.
std::size_t useful_workspace(Context& context, const Batch& batch, const ops::SelectArgs& args) {
  const std::size_t least = ops::workspace_bytes(context, batch, args);
  const std::int64_t capacity = batch.kv_pages.pages.size(1) * args.cache.size(1);
  const auto columns = static_cast<double>(batch.max_context.value_or(capacity));
  const double scores = columns * static_cast<double>(args.indices.size(0) * sizeof(float));
  return least + static_cast<std::size_t>(std::min<double>(scores, kMostBytesOfScores));
}

std::size_t useful_workspace(Context& /*context*/, const ops::GatedNormArgs& /*args*/) { return 0; }
std::size_t useful_workspace(Context& /*context*/, const ops::FoldArgs& /*args*/) { return 0; }
std::size_t useful_workspace(Context& /*context*/, const Batch& /*batch*/,
                             const ops::CommitArgs& /*args*/) {
  return 0;
}

// `call` is an operation's arguments after the context.
template <class... Call>
void run(const Arguments& arguments, std::type_identity_t<void (*)(Context&, const Call&...)> body,
         const Call&... call) {
  arguments.check_all_read();
  const python::Array& leading = arguments.leading();
  Context& context = *python::context_on(leading.tensor.device(), batch_invariant);
  python::follow_stream(context, leading);
  const std::size_t bytes = useful_workspace(context, call...);
  const std::shared_ptr<void> workspace = python::take_scratch(context, leading, bytes);
  context.use_workspace(workspace.get(), bytes);
  const python::ReleasedGil released;
  if (validating) {
    context.validate([&] { body(context, call...); });
  } else {
    body(context, call...);
  }
}

Batch read_batch(Arguments& in) {
  Batch batch{.offsets = in.input("offsets"),
              .slots = in.input("slots"),
              .has_state = in.input("has_state"),
              .accepted = in.input("accepted"),
              .speculative = in.input("speculative"),
              .max_length = in.integer("max_length"),
              .live_tokens = in.integer("live_tokens"),
              .context_lengths = in.input("context_lengths"),
              .kv_pages = {in.input("kv_pages"), in.input("kv_token_slots")},
              .conv_pages = {in.input("conv_pages"), in.input("conv_token_slots")},
              .max_context = in.integer("max_context"),
              .parents = in.input("parents"),
              .checkpoint_lengths = in.input("checkpoint_lengths"),
              .checkpoint_slots = in.input("checkpoint_slots")};
  in.read("slot_zero_is_padding", batch.slot_zero_is_padding);
  return batch;
}

ops::ConvFilter read_filter(Arguments& in) {
  ops::ConvFilter filter{in.input("conv_weight"), in.input("conv_bias")};
  in.read("conv_silu", filter.silu);
  return filter;
}

StateOrder read_state_order(Arguments& in) {
  StateOrder order = StateOrder::kValueKey;
  in.read("state_order", order, {"value_key", "key_value"});
  return order;
}

ops::DeltaRuleArgs read_rule(Arguments& in) {
  ops::DeltaRuleArgs rule{.q = in.input("q"),
                          .k = in.input("k"),
                          .v = in.input("v"),
                          .head_decay = in.input("head_decay"),
                          .channel_decay = in.input("channel_decay"),
                          .a_log = in.input("a_log"),
                          .dt_bias = in.input("dt_bias"),
                          .beta = in.input("beta"),
                          .state = in.output("state"),
                          .state_order = read_state_order(in),
                          .output = in.output("output"),
                          .ring = in.output("ring")};
  in.read("decay_gate", rule.decay_gate, {"identity", "softplus", "bounded"});
  in.read("lower_bound", rule.lower_bound);
  in.read("beta_sigmoid", rule.beta_sigmoid);
  return rule;
}

ops::OutputNorm read_norm(Arguments& in) {
  ops::OutputNorm norm{in.input("gate"), in.input("norm_weight")};
  in.read("epsilon", norm.epsilon);
  in.read("gate_activation", norm.activation, {"silu", "sigmoid"});
  return norm;
}

void causal_conv(Arguments& in) {
  const ops::CausalConvArgs args{in.input("input"), read_filter(in), in.output("history"),
                                 in.output("output")};
  run(in, ops::causal_conv, read_batch(in), args);
}

void delta_rule(Arguments& in) { run(in, ops::delta_rule, read_batch(in), read_rule(in)); }

void gated_norm(Arguments& in) {
  run(in, ops::gated_norm,
      ops::GatedNormArgs{in.input("input"), read_norm(in), in.output("output")});
}

void delta_mixer(Arguments& in) {
  const ops::DeltaMixerArgs args{.rule = read_rule(in),
                                 .filter = read_filter(in),
                                 .q_history = in.output("q_history"),
                                 .k_history = in.output("k_history"),
                                 .v_history = in.output("v_history"),
                                 .norm = read_norm(in)};
  run(in, ops::delta_mixer, read_batch(in), args);
}

void commit(Arguments& in) {
  const ops::CommitArgs args{
      in.input("kept"),
      in.output("ring"),
      {in.output("q_history"), in.output("k_history"), in.output("v_history")},
      in.integer("conv_width").value_or(0)};
  run(in, ops::commit, read_batch(in), args);
}

void fold(Arguments& in) {
  run(in, ops::fold,
      ops::FoldArgs{in.input("slots"), in.output("state"), read_state_order(in),
                    in.output("ring")});
}

nb::tuple ring_shape(const nb::dict& given) {
  Arguments in("ring_shape");
  in.add(given);
  ops::DeltaRuleArgs rule{.state = in.input("state"), .state_order = read_state_order(in)};
  bool per_channel = false;
  in.read("per_channel", per_channel);
  (per_channel ? rule.channel_decay : rule.head_decay) = rule.state;  // any tensor tells the kind
  const Dims shape = ops::ring_shape(rule, in.integer("draft_tokens").value_or(0));
  return nb::make_tuple(shape[0], shape[1], shape[2], shape[3]);
}

// Either Arguments::input or Arguments::output.
using Access = Tensor (Arguments::*)(std::string_view);

ops::KvCache read_kv_cache(Arguments& in, Access access) {
  ops::KvCache cache{(in.*access)("keys"), (in.*access)("values")};
  in.read("k_scale", cache.k_scale);
  in.read("v_scale", cache.v_scale);
  return cache;
}

void inkling_prepare(Arguments& in) {
  ops::InklingPrepareArgs args{
      .q = in.input("q"),
      .k = in.input("k"),
      .v = in.input("v"),
      .r = in.input("r"),
      .k_filter = in.input("k_filter"),
      .v_filter = in.input("v_filter"),
      .q_norm = in.input("q_norm"),
      .k_norm = in.input("k_norm"),
      .scaling = {.floor = in.integer("scaling_floor"), .factors = in.input("scaling_factors")},
      .k_history = in.output("k_history"),
      .v_history = in.output("v_history"),
      .cache = read_kv_cache(in, &Arguments::output),
      .q_output = in.output("q_output"),
      .r_output = in.output("r_output")};
  in.read("epsilon", args.epsilon);
  in.read("scaling_alpha", args.scaling.alpha);
  run(in, ops::inkling_prepare, read_batch(in), args);
}

void paged_attention(Arguments& in) {
  ops::PagedAttentionArgs args{
      .q = in.input("q"),
      .cache = read_kv_cache(in, &Arguments::input),
      .window = in.integer("window"),
      .bias = {in.input("bias_coefficients"), in.input("bias_profiles"), in.input("bias_table")},
      .output = in.output("output"),
      .log_sum_exp = in.output("log_sum_exp")};
  in.read("scale", args.scale);
  run(in, ops::paged_attention, read_batch(in), args);
}

ops::LatentCache read_latent_cache(Arguments& in, Access access) {
  ops::LatentCache cache{(in.*access)("cache")};
  in.read("cache_scale", cache.scale);
  return cache;
}

ops::MlaRope read_rope(Arguments& in) {
  ops::MlaRope rope{in.input("rope_frequencies")};
  in.read("rope_amplitude", rope.amplitude);
  in.read("index_rope_layout", rope.index_layout, {"half_split", "interleaved"});
  return rope;
}

void mla_prepare_keys(Arguments& in) {
  ops::MlaPrepareKeysArgs args{.latent = in.input("latent"),
                               .latent_norm = in.input("latent_norm"),
                               .rotary = in.input("rotary"),
                               .rope = read_rope(in),
                               .cache = read_latent_cache(in, &Arguments::output),
                               .index_key = in.input("index_key"),
                               .index_norm_scale = in.input("index_norm_scale"),
                               .index_norm_bias = in.input("index_norm_bias"),
                               .index_cache = in.output("index_cache"),
                               .low_rank_q = in.output("low_rank_q"),
                               .low_rank_q_norm = in.input("low_rank_q_norm")};
  in.read("epsilon", args.epsilon);
  run(in, ops::mla_prepare_keys, read_batch(in), args);
}

void mla_prepare_queries(Arguments& in) {
  ops::MlaPrepareQueriesArgs args{
      .q_rotary = in.output("q_rotary"),
      .rope = read_rope(in),
      .index_q = in.input("index_q"),
      .index_weights = in.input("index_weights"),
      .index_output = {in.output("index_q_output"), in.output("index_weights_output")},
      .q_latent = in.input("q_latent"),
      .fp8_output = in.output("fp8_output")};
  in.read("q_scale", args.q_scale);
  run(in, ops::mla_prepare_queries, read_batch(in), args);
}

ops::IndexQueries read_index_queries(Arguments& in) {
  return {in.input("index_q"), in.input("index_weights")};
}

void index_scores(Arguments& in) {
  run(in, ops::index_scores, read_batch(in),
      ops::IndexScoresArgs{read_index_queries(in), in.input("index_cache"), in.output("scores")});
}

void top_k(Arguments& in) {
  run(in, ops::top_k, ops::TopKArgs{in.input("scores"), in.input("lengths"), in.output("indices")});
}

void select(Arguments& in) {
  run(in, ops::select, read_batch(in),
      ops::SelectArgs{read_index_queries(in), in.input("index_cache"), in.output("indices")});
}

void sparse_attention(Arguments& in) {
  ops::SparseAttentionArgs args{.q_latent = in.input("q_latent"),
                                .q_rotary = in.input("q_rotary"),
                                .cache = read_latent_cache(in, &Arguments::input),
                                .indices = in.input("indices"),
                                .output = in.output("output"),
                                .log_sum_exp = in.output("log_sum_exp")};
  in.read("q_scale", args.q_scale);
  in.read("scale", args.scale);
  const bool by_slot = !in.has("offsets");
  const Batch batch = read_batch(in);
  if (by_slot) {
    run(in, ops::sparse_attention, args);
  } else {
    run(in, ops::sparse_attention, batch, args);
  }
}

void merge_attention(Arguments& in) {
  run(in, ops::merge_attention,
      ops::MergeAttentionArgs{in.input("parts"), in.input("parts_log_sum_exp"), in.output("output"),
                              in.output("log_sum_exp")});
}

}  // namespace

void bind_operations(nb::module_& module) {
  nb::dict operations;
  const auto bind = [&](const char* name, void (*body)(Arguments&)) {
    operations[name] = nb::cpp_function([name, body](const nb::dict& batch, const nb::dict& own) {
      Arguments arguments(name);
      arguments.add(batch, /*trusted=*/true);
      arguments.add(own);
      body(arguments);
    });
  };
  bind("causal_conv", causal_conv);
  bind("delta_rule", delta_rule);
  bind("gated_norm", gated_norm);
  bind("delta_mixer", delta_mixer);
  bind("commit", commit);
  bind("fold", fold);
  bind("inkling_prepare", inkling_prepare);
  bind("paged_attention", paged_attention);
  bind("mla_prepare_keys", mla_prepare_keys);
  bind("mla_prepare_queries", mla_prepare_queries);
  bind("index_scores", index_scores);
  bind("top_k", top_k);
  bind("select", select);
  bind("sparse_attention", sparse_attention);
  bind("merge_attention", merge_attention);
  module.attr("operations") = operations;
  module.def("ring_shape", ring_shape);
  module.def("exchange_mode", [](bool invariant, bool validates) {
    return std::pair{std::exchange(batch_invariant, invariant),
                     std::exchange(validating, validates)};
  });
}

}  // namespace attnkit
