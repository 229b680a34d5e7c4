// Inkling: grouped-query attention whose only sense of position is a bias over distance, which
// each query mixes from learned profiles, and a short convolution on keys and values.
#include <string>

#include "core/context_state.hpp"
#include "layers/inkling_config.hpp"
#include "layers/model_config.hpp"
#include "layers/paged_pools.hpp"
#include "layers/projection.hpp"
#include "ops/step_ops.hpp"

namespace attnkit {
namespace {

class InklingLayer final : public detail::LayerBody {
 public:
  InklingLayer(Context& context, const Identity& identity, const Weights& weights,
               const InklingConfig& config)
      : LayerBody(identity),
        config_(config),
        working_type_(backend_of(context).working_type(identity.dtype)),
        in_(context, weights, {"q", "k", "v", "r"}, identity.dtype),
        out_(context, weights, {"out"}, identity.dtype),
        k_filter_(
            weights.upload(context, {"k_conv"}, {config.kv_heads * config.dim, config.conv_width})),
        v_filter_(weights.upload(context, {"v_conv"}, k_filter_.tensor().shape())),
        q_norm_(weights.upload(context, {"q_norm"}, {config.dim})),
        k_norm_(weights.upload(context, {"k_norm"}, {config.dim})),
        profiles_(context.allocate(working_type_, {config.extent, config.profiles})) {
    context.copy(profiles_.tensor(), weights.blocks("profiles").front().transpose(0, 1));
  }

  CacheSpec cache_spec(const CacheOptions& options) const override {
    return config_.cache_spec(options, working_type_);
  }

  void forward(Step& step, const Batch& batch, const Tensor& input, const Cache& cache,
               const Tensor& output) const override {
    const InklingConfig& c = config_;
    const Tensor joined = in_(step, input);
    const Tensor q = in_.part(joined, kQ).unflatten(1, {c.heads, c.dim});
    const Tensor r = in_.part(joined, kR).unflatten(1, {c.heads, c.profiles});
    const Tensor scaled_r = c.scaling_floor ? r : Tensor();
    const auto [keys, values] = pool_halves(step, cache, "kv", c.kv_heads, c.dim);
    const auto [k_history, v_history] = pool_halves(step, cache, "conv", c.kv_heads, c.dim);
    const ops::KvCache kv{keys, values, cache.k_scale(), cache.v_scale()};
    ops::inkling_prepare(step, batch,
                         {.q = q,
                          .k = in_.part(joined, kK).unflatten(1, {c.kv_heads, c.dim}),
                          .v = in_.part(joined, kV).unflatten(1, {c.kv_heads, c.dim}),
                          .r = scaled_r,
                          .k_filter = k_filter_.tensor(),
                          .v_filter = v_filter_.tensor(),
                          .q_norm = q_norm_.tensor(),
                          .k_norm = k_norm_.tensor(),
                          .epsilon = c.epsilon,
                          .scaling = {c.scaling_floor, c.scaling_alpha},
                          .k_history = k_history,
                          .v_history = v_history,
                          .cache = kv,
                          .q_output = q,
                          .r_output = scaled_r});
    const Tensor attended = scratch_rows(step, working_type_, input.size(0), c.heads * c.dim);
    // 1 / dim rather than its root, as q and k are normalised.
    ops::paged_attention(step, batch,
                         {.q = q,
                          .cache = kv,
                          .scale = 1.0F / static_cast<float>(c.dim),
                          .window = c.window(),
                          .bias = {r, profiles_.tensor()},
                          .output = attended.unflatten(1, {c.heads, c.dim})});
    ops::linear(step, attended, out_.matrix(), output, out_.bias());
  }

 private:
  enum InputPart : std::uint8_t { kQ, kK, kV, kR };

  InklingConfig config_;
  DType working_type_;
  Projection in_;
  Projection out_;
  Buffer k_filter_;
  Buffer v_filter_;
  Buffer q_norm_;
  Buffer k_norm_;
  Buffer profiles_;
};

// The modules whose names differ between the released files and transformers.
struct ModuleNames {
  std::string q, k, v, r, out, conv;
};

class InklingBlueprint final : public Blueprint {
 public:
  InklingBlueprint(const InklingConfig& config, std::string prefix)
      : config_(config), prefix_(std::move(prefix)) {}

  LayerInfo info(int index) const override { return config_.info(index); }

  WeightTable weight_table() const override {
    return {.module = "self_attn",
            .layouts = {layout({"wq_du", "wk_dv", "wv_dv", "wr_du", "wo_ud", "sconv"}),
                        layout({"q_proj", "k_proj", "v_proj", "r_proj", "o_proj", "sconv.conv1d"})},
            .heads = config_.heads,
            .heads_name = config_.local ? "swa_num_attention_heads" : "num_attention_heads",
            .kv_heads = config_.kv_heads,
            .own_prefix = prefix_};
  }

  std::unique_ptr<detail::LayerBody> build(Context& context,
                                           const detail::LayerBody::Identity& identity,
                                           const Weights& weights, int ranks) const override {
    return std::make_unique<InklingLayer>(context, identity, weights, config_.share(ranks));
  }

 private:
  std::vector<WeightSpec> layout(const ModuleNames& names) const {
    const InklingConfig& c = config_;
    const std::int64_t queries = c.heads * c.dim;
    const std::int64_t keys = c.kv_heads * c.dim;
    std::vector<WeightSpec> specs;
    const auto add_input = [&](const std::string& module, const Part& part, Split split) {
      specs.push_back({module + ".weight", {part}, {c.hidden}, Role::kProjection, split});
      if (!c.input_bias) return;
      specs.push_back(
          {module + ".bias", {{part.name + "_bias", part.rows}}, {}, Role::kBias, split});
    };
    add_input(names.q, {"q", queries}, Split::kRows);
    add_input(names.k, {"k", keys}, Split::kKvRows);
    add_input(names.v, {"v", keys}, Split::kKvRows);
    add_input(names.r, {"r", c.heads * c.profiles}, Split::kRows);
    const Dims taps = {1, c.conv_width};
    specs.insert(
        specs.end(),
        {{names.out + ".weight",
          {{"out", c.hidden}},
          {queries},
          Role::kProjection,
          Split::kColumns},
         {"k_" + names.conv + ".weight", {{"k_conv", keys}}, taps, Role::kFilter, Split::kKvRows},
         {"v_" + names.conv + ".weight", {{"v_conv", keys}}, taps, Role::kFilter, Split::kKvRows},
         {"q_norm.weight", {{"q_norm", c.dim}}, {}, Role::kNormScale, Split::kReplicated},
         {"k_norm.weight", {{"k_norm", c.dim}}, {}, Role::kNormScale, Split::kReplicated},
         {"rel_logits_proj.proj",
          {{"profiles", c.profiles}},
          {c.extent},
          Role::kProfile,
          Split::kReplicated}});
    if (c.output_bias) {
      specs.push_back(
          {names.out + ".bias", {{"out_bias", c.hidden}}, {}, Role::kBias, Split::kFirstRank});
    }
    return specs;
  }

  InklingConfig config_;
  std::string prefix_;
};

}  // namespace

std::unique_ptr<Blueprint> read_inkling(const ModelConfig& model, int index) {
  const int mtp_index = index - model.main_layer_count();
  return std::make_unique<InklingBlueprint>(
      InklingConfig::read(model, index),
      mtp_index < 0 ? "model.llm.layers." + std::to_string(index) + ".attn."
                    : "model.mtp.layers." + std::to_string(mtp_index) + ".transformer_block.attn.");
}

}  // namespace attnkit
