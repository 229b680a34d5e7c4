// Kimi Delta Attention: the gated delta rule with a decay for every key channel. The decay (f) and
// the output gate (g) each come from a low-rank pair of projections.
#include <limits>
#include <string>

#include "layers/delta_layer.hpp"
#include "layers/model_config.hpp"
#include "layers/projection.hpp"

namespace attnkit {
namespace {

class KdaLayer final : public DeltaLayer {
 public:
  KdaLayer(Context& context, const Identity& identity, const Weights& weights,
           const DeltaConfig& config)
      : DeltaLayer(context, identity, weights, config),
        in_(context, weights, {"q", "k", "v", "f_a", "g_a", "b"}, identity.dtype),
        decay_(context, weights, {"f_b"}, identity.dtype),
        gate_(context, weights, {"g_b"}, identity.dtype) {}

 private:
  enum InputPart : std::uint8_t { kQ, kK, kV, kDecayFactor, kGateFactor, kBeta };

  DeltaInputs project(Step& step, const Tensor& input) const override {
    const Tensor joined = in_(step, input);
    return {.q = in_.part(joined, kQ),
            .k = in_.part(joined, kK),
            .v = in_.part(joined, kV),
            .decay = decay_(step, in_.part(joined, kDecayFactor)),
            .beta = in_.part(joined, kBeta),
            .gate = gate_(step, in_.part(joined, kGateFactor))};
  }

  Projection in_;
  Projection decay_;
  Projection gate_;
};

class KdaBlueprint final : public Blueprint {
 public:
  explicit KdaBlueprint(const DeltaConfig& config) : config_(config) {}

  LayerInfo info(int index) const override { return config_.info(index, "kda"); }

  WeightTable weight_table() const override {
    const std::int64_t hidden = config_.sizes.hidden;
    const std::int64_t heads = config_.sizes.key_heads;
    const std::int64_t dim = config_.sizes.key_dim;
    const std::int64_t width = heads * dim;
    const auto with_filters = [&](const std::string& decay,
                                  const std::vector<WeightSpec>& filters) {
      constexpr Role kMatrix = Role::kProjection;
      std::vector<WeightSpec> layout = {
          {"q_proj.weight", {{"q", width}}, {hidden}},
          {"k_proj.weight", {{"k", width}}, {hidden}},
          {"v_proj.weight", {{"v", width}}, {hidden}},
          {decay + "f_a_proj.weight", {{"f_a", dim}}, {hidden}, kMatrix, Split::kReplicated},
          {decay + "f_b_proj.weight", {{"f_b", width}}, {dim}},
          {decay + "dt_bias", {{"dt_bias", width}}, {}, Role::kStepBias},
          {decay + "A_log", {{"a_log", heads}}, {}, Role::kLogRate},
          {"b_proj.weight", {{"b", heads}}, {hidden}},
          {"g_a_proj.weight", {{"g_a", dim}}, {hidden}, kMatrix, Split::kReplicated},
          {"g_b_proj.weight", {{"g_b", width}}, {dim}},
          {"o_norm.weight", {{"norm", dim}}, {}, Role::kNormScale, Split::kReplicated},
          {"o_proj.weight", {{"out", hidden}}, {width}, kMatrix, Split::kColumns}};
      layout.insert(layout.end(), filters.begin(), filters.end());
      return layout;
    };
    const Dims taps = {1, config_.sizes.conv_width};
    const Part q{"q_conv", width};
    const Part k{"k_conv", width};
    const Part v{"v_conv", width};
    const auto in_files = with_filters("", {{"q_conv1d.weight", {q}, taps, Role::kFilter},
                                            {"k_conv1d.weight", {k}, taps, Role::kFilter},
                                            {"v_conv1d.weight", {v}, taps, Role::kFilter}});
    const auto in_transformers_memory =
        with_filters("forget_gate.", {{"conv1d.weight", {q, k, v}, taps, Role::kFilter}});
    return {"self_attn", {in_files, in_transformers_memory}, heads, "num_heads"};
  }

  std::unique_ptr<detail::LayerBody> build(Context& context,
                                           const detail::LayerBody::Identity& identity,
                                           const Weights& weights, int ranks) const override {
    return std::make_unique<KdaLayer>(context, identity, weights, config_.share(ranks));
  }

 private:
  DeltaConfig config_;
};

// Released configs nest a field and transformers also writes it flat. The nested one wins.
Json kda_field(const ModelConfig& model, const char* nested_name, const char* flat_name) {
  const Json nested = model.fields()["linear_attn_config"][nested_name];
  const Json flat = model.fields()[flat_name];
  return nested || !flat ? nested : flat;
}

float read_lower_bound(const ModelConfig& model, float fallback) {
  const Json bound = kda_field(model, "gate_lower_bound", "linear_lower_bound");
  if (!bound) return fallback;
  using Limits = std::numeric_limits<float>;
  if (bound.number() > -Limits::min() || bound.number() < Limits::lowest()) {
    bound.reject("a negative number");
  }
  return static_cast<float>(bound.number());
}

std::unique_ptr<Blueprint> read_kda(const ModelConfig& model, float default_lower_bound) {
  const Json full_rank = kda_field(model, "use_full_rank_gate", "use_full_rank_gate");
  if (full_rank && full_rank.boolean()) {
    fail(ErrorKind::kUnsupported,
         "KDA with a full-rank output gate (use_full_rank_gate) is not supported");
  }
  const std::int64_t heads =
      kda_field(model, "num_heads", "linear_num_heads").integer(1, DeltaSizes::kMaxHeads);
  const std::int64_t dim = kda_field(model, "head_dim", "linear_head_dim").integer(1, kMaxHeadDim);
  const std::int64_t conv_width =
      kda_field(model, "short_conv_kernel_size", "linear_conv_kernel_dim")
          .integer(1, kMaxConvWidth);
  return std::make_unique<KdaBlueprint>(
      DeltaConfig{.sizes = {model.hidden_size(), heads, heads, dim, dim, conv_width},
                  .channel_decay = true,
                  .joined_conv_pool = false,
                  .lower_bound = read_lower_bound(model, default_lower_bound),
                  .epsilon = model.norm_epsilon(1e-5F),
                  .output_gate = ops::GateActivation::kSigmoid});
}

}  // namespace

std::unique_ptr<Blueprint> read_kimi_linear(const ModelConfig& model, int /*index*/) {
  return read_kda(model, 0);
}

// As in transformers, a null bound means none, unless a nested config leaves safe_gate on.
std::unique_ptr<Blueprint> read_glm5_next(const ModelConfig& model, int /*index*/) {
  const Json nested = model.fields()["linear_attn_config"];
  const bool null_bound =
      nested["gate_lower_bound"].is_null() || model.fields()["linear_lower_bound"].is_null();
  const bool safe_gate = nested && (!nested["safe_gate"] || nested["safe_gate"].boolean());
  return read_kda(model, null_bound && !safe_gate ? 0.0F : -5.0F);
}

}  // namespace attnkit
