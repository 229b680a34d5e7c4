// Gated DeltaNet: the gated delta rule with one decay per value head, and several value heads on
// each key head.
#include <string>

#include "layers/delta_layer.hpp"
#include "layers/model_config.hpp"
#include "layers/projection.hpp"

namespace attnkit {
namespace {

class GdnLayer final : public DeltaLayer {
 public:
  GdnLayer(Context& context, const Identity& identity, const Weights& weights,
           const DeltaConfig& config)
      : DeltaLayer(context, identity, weights, config),
        in_(context, weights, {"q", "k", "v", "z", "b", "a"}, identity.dtype) {}

 private:
  enum InputPart : std::uint8_t { kQ, kK, kV, kZ, kB, kA };

  DeltaInputs project(Step& step, const Tensor& input) const override {
    const Tensor joined = in_(step, input);
    return {.q = in_.part(joined, kQ),
            .k = in_.part(joined, kK),
            .v = in_.part(joined, kV),
            .decay = in_.part(joined, kA),
            .beta = in_.part(joined, kB),
            .gate = in_.part(joined, kZ)};
  }

  Projection in_;
};

class GdnBlueprint final : public Blueprint {
 public:
  GdnBlueprint(const DeltaConfig& config, bool interleaved)
      : config_(config), interleaved_(interleaved) {}

  LayerInfo info(int index) const override { return config_.info(index, "gdn"); }

  WeightTable weight_table() const override {
    const DeltaSizes& sizes = config_.sizes;
    const Dims hidden = {sizes.hidden};
    const Part q{"q", sizes.keys()};
    const Part k{"k", sizes.keys()};
    const Part v{"v", sizes.values()};
    const Part z{"z", sizes.values()};
    const Part b{"b", sizes.value_heads};
    const Part a{"a", sizes.value_heads};
    const std::vector<Part> filters = {{"q_conv", q.rows}, {"k_conv", k.rows}, {"v_conv", v.rows}};
    const auto with_rest = [&](std::vector<WeightSpec> layout) {
      layout.insert(
          layout.end(),
          {{"conv1d.weight", filters, {1, sizes.conv_width}, Role::kFilter},
           {"A_log", {{"a_log", sizes.value_heads}}, {}, Role::kLogRate},
           {"dt_bias", {{"dt_bias", sizes.value_heads}}, {}, Role::kStepBias},
           {"norm.weight", {{"norm", sizes.value_dim}}, {}, Role::kNormScale, Split::kReplicated},
           {"out_proj.weight",
            {{"out", sizes.hidden}},
            {v.rows},
            Role::kProjection,
            Split::kColumns}});
      return layout;
    };
    // Interleaved and concatenated tensors have the same names and shapes: model_type decides.
    const std::int64_t groups = interleaved_ ? sizes.key_heads : 1;
    const WeightSpec qkvz{.name = "in_proj_qkvz.weight",
                          .parts = {q, k, v, z},
                          .row_shape = hidden,
                          .groups = groups};
    const WeightSpec ba{
        .name = "in_proj_ba.weight", .parts = {b, a}, .row_shape = hidden, .groups = groups};
    const WeightSpec qkv{"in_proj_qkv.weight", {q, k, v}, hidden};
    const WeightSpec gate{"in_proj_z.weight", {z}, hidden};
    const auto separate = with_rest(
        {qkv, gate, {"in_proj_b.weight", {b}, hidden}, {"in_proj_a.weight", {a}, hidden}});
    const auto joined = with_rest({qkvz, ba});

    WeightTable table{"linear_attn", {joined, separate}, sizes.key_heads, "linear_num_key_heads"};
    if (!interleaved_) table.layouts = {separate, joined, with_rest({qkv, gate, ba})};
    return table;
  }

  std::unique_ptr<detail::LayerBody> build(Context& context,
                                           const detail::LayerBody::Identity& identity,
                                           const Weights& weights, int ranks) const override {
    return std::make_unique<GdnLayer>(context, identity, weights, config_.share(ranks));
  }

 private:
  DeltaConfig config_;
  bool interleaved_;
};

bool is_silu(const std::string& name) { return name == "silu" || name == "swish"; }

// As in the engines, null means no activation.
bool read_conv_silu(const Json& activation) {
  if (!activation) return !activation.is_null();
  const std::string name = activation.string();
  if (is_silu(name)) return true;
  if (name.empty() || name == "none" || name == "linear" || name == "identity") return false;
  fail(ErrorKind::kUnsupported, "hidden_act '", name,
       "' is not supported in the convolution; expected silu or none");
}

ops::GateActivation read_output_gate(const Json& type) {
  if (!type || is_silu(type.string())) return ops::GateActivation::kSilu;
  if (type.string() == "sigmoid") return ops::GateActivation::kSigmoid;
  fail(ErrorKind::kUnsupported, "output_gate_type '", type.string(),
       "' is not supported; expected silu or sigmoid");
}

DeltaConfig read_gdn(const ModelConfig& model) {
  const Json& fields = model.fields();
  const Json negative_eigenvalues = fields["linear_allow_neg_eigval"];
  if (negative_eigenvalues && negative_eigenvalues.boolean()) {
    fail(ErrorKind::kUnsupported, "linear_allow_neg_eigval is not supported");
  }
  const DeltaSizes sizes{
      .hidden = model.hidden_size(),
      .key_heads = fields["linear_num_key_heads"].integer(1, DeltaSizes::kMaxHeads),
      .value_heads = fields["linear_num_value_heads"].integer(1, DeltaSizes::kMaxHeads),
      .key_dim = fields["linear_key_head_dim"].integer(1, kMaxHeadDim),
      .value_dim = fields["linear_value_head_dim"].integer(1, kMaxHeadDim),
      .conv_width = fields["linear_conv_kernel_dim"].integer(1, kMaxConvWidth)};
  if (sizes.value_heads % sizes.key_heads != 0) {
    fields["linear_num_value_heads"].reject(
        concat("a multiple of linear_num_key_heads=", sizes.key_heads));
  }
  return {.sizes = sizes,
          .conv_silu = read_conv_silu(fields["hidden_act"]),
          .epsilon = model.norm_epsilon(1e-6F),
          .output_gate = read_output_gate(fields["output_gate_type"])};
}

}  // namespace

std::unique_ptr<Blueprint> read_qwen3_next(const ModelConfig& model, int /*index*/) {
  return std::make_unique<GdnBlueprint>(read_gdn(model), /*interleaved=*/true);
}

std::unique_ptr<Blueprint> read_qwen3_5(const ModelConfig& model, int /*index*/) {
  return std::make_unique<GdnBlueprint>(read_gdn(model), /*interleaved=*/false);
}

}  // namespace attnkit
