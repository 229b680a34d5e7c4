// Which layers a config describes, and what each setting does to the result.
#include <cmath>

#include "layers/fixtures.hpp"
#include "support/errors.hpp"

namespace attnkit::test {
namespace {

using testing::HasSubstr;

constexpr const char* kKimi = R"({"model_type": "kimi_linear", "hidden_size": 2304,
    "num_hidden_layers": 5, "head_dim": 72, "linear_attn_config": {"num_heads": 32, "head_dim": 128,
    "short_conv_kernel_size": 4, "kda_layers": [1, 2, 3, 5], "full_attn_layers": [4]}})";
constexpr const char* kQwen = R"({"model_type": "qwen3_next", "hidden_size": 2048,
    "num_hidden_layers": 5, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4})";

constexpr const char* kInkling = R"({"model_type": "inkling_model", "hidden_size": 6144,
    "num_hidden_layers": 3, "local_layer_ids": [0, 2], "num_attention_heads": 64,
    "num_key_value_heads": 8, "head_dim": 128, "swa_num_key_value_heads": 16,
    "log_scaling_n_floor": 128000})";

std::vector<LayerInfo> describe(const std::string& config) {
  return describe_layers(Checkpoint::from_memory(config, {}));
}

// The first letter of each supported layer's kind, and a dash for the others.
std::string pattern(const std::string& config) {
  std::string letters;
  for (const LayerInfo& layer : describe(config)) letters += layer.supported ? layer.kind[0] : '-';
  return letters;
}

auto describing(const std::string& config, const std::string& members) {
  return [=] { describe(with_fields(config, members)); };
}

std::string with_type(const std::string& config, const std::string& type) {
  return with_fields(config, R"("model_type": ")" + type + "\"");
}

TEST(ConfigTest, KimiListsCountFromOneAndYieldToLayerTypes) {
  EXPECT_EQ(pattern(kKimi), "kkk-k");
  EXPECT_EQ(describe(kKimi)[3].kind, "full_attention");
  EXPECT_EQ(describe(kKimi)[0].cache_bytes_per_sequence, (2048 + 72) * 1024);
  EXPECT_EQ(pattern(with_fields(kKimi, R"("num_hidden_layers": 2,
      "layer_types": ["full_attention", "linear_attention", "linear_attention"])")),
            "-k");
  EXPECT_THAT(describing(kKimi, R"("linear_attn_config": {"kda_layers": [0, 1]})"),
              fails_with("linear_attn_config.kda_layers[0] must be an integer from 1"));
}

TEST(ConfigTest, NestedKdaFieldsWinOverFlatOnes) {
  const std::string both = with_fields(
      kKimi, R"("linear_num_heads": 3, "linear_head_dim": 64, "linear_conv_kernel_dim": 2)");
  EXPECT_EQ(describe(both)[0].description, describe(kKimi)[0].description);
  const std::string flat = with_fields(both, R"("linear_attn_config": {"full_attn_layers": [2]})");
  EXPECT_EQ(pattern(flat), "k-kkk");
  EXPECT_EQ(describe(flat)[0].description,
            "3 key heads of 64, 3 value heads of 64, convolution width 2");
}

TEST(ConfigTest, GdnLayersFollowTheInterval) {
  EXPECT_EQ(pattern(kQwen), "ggg-g");
  EXPECT_EQ(pattern(with_fields(kQwen, R"("full_attention_interval": 2)")), "g-g-g");
  EXPECT_EQ(describe(kQwen)[0].cache_bytes_per_sequence, (2048 + 48) * 1024);
}

TEST(ConfigTest, AConvolutionWithoutActivationShowsInTheDescription) {
  EXPECT_THAT(describe(with_fields(kQwen, R"("hidden_act": "")"))[0].description,
              HasSubstr("convolution width 4 without activation"));
}

TEST(ConfigTest, MambaIsAnOlderNameForLinearAttention) {
  const std::string types = R"(["attention", "mamba", "mamba", "attention", "linear_attention"])";
  EXPECT_EQ(pattern(with_fields(kQwen, R"("layer_types": )" + types)), "-gg-g");
}

TEST(ConfigTest, TextFieldsMayBeNestedOrNot) {
  for (const std::string type : {"qwen3_5", "qwen3_5_moe", "qwen4_exp"}) {
    const std::string text = with_type(kQwen, type + "_text");
    const std::string outer = with_type(R"({"hidden_size": 1152})", type);
    EXPECT_EQ(pattern(text), "ggg-g");
    EXPECT_EQ(describe(with_fields(outer, R"("text_config": )" + text))[0].hidden_size, 2048);
  }
}

TEST(ConfigTest, GlmHasABoundedGateUnlessItSaysOtherwise) {
  const std::string glm = kda_config(kOddSizes, "glm5_next");
  const auto description = [&](const std::string& members) {
    return describe(with_fields(glm, members))[0].description;
  };
  EXPECT_THAT(describe(glm)[0].description, HasSubstr("bounded at -5"));
  EXPECT_THAT(description(R"("linear_lower_bound": -2)"), HasSubstr("bounded at -2"));
  EXPECT_THAT(description(R"("linear_lower_bound": null)"), testing::Not(HasSubstr("bounded")));
  EXPECT_THAT(description(R"("linear_attn_config": {"gate_lower_bound": null})"),
              HasSubstr("bounded at -5"));
  EXPECT_THAT(describing(glm, R"("linear_lower_bound": 5)"),
              fails_with("a negative number, got 5"));
}

TEST(ConfigTest, VariantsThatWouldComeOutWrongAreUnsupported) {
  const std::vector<std::pair<std::string, std::string>> variants = {
      {with_fields(kda_config(), R"("linear_attn_config": {"use_full_rank_gate": true})"),
       "full-rank output gate"},
      {with_fields(kQwen, R"("hidden_act": "gelu")"), "hidden_act 'gelu'"},
      {with_fields(kQwen, R"("output_gate_type": "tanh")"), "output_gate_type 'tanh'"},
      {with_fields(kQwen, R"("linear_allow_neg_eigval": true)"), "linear_allow_neg_eigval"},
      {with_fields(R"({"model_type": "inkling2_mm_model"})",
                   R"("text_config": )" + std::string(kInkling)),
       "model_type 'inkling2_mm_model'"},
      {with_type(kInkling, "inkling2_model"), "model_type 'inkling2_model'"},
      {with_fields(kInkling, R"("layer_types": ["moe", "hybrid", "hybrid"])"), "this one is moe"},
      {with_type(gdn_config(), "mamba2"), "model_type 'mamba2'"}};
  for (const auto& variant : variants) {
    const LayerInfo layer = describe(variant.first)[0];
    EXPECT_FALSE(layer.supported);
    EXPECT_THAT(layer.description, HasSubstr(variant.second));
    EXPECT_THAT(
        [&] { reference_output(Checkpoint::from_memory(variant.first, {}), Array({1, 1})); },
        fails_with("layer 0: " + layer.description));
  }
}

TEST(ConfigTest, ABadValueIsNamed) {
  EXPECT_THAT(describing(kQwen, R"("hidden_size": "2048")"),
              fails_with("hidden_size must be an integer from 1 to 1048576, got \"2048\""));
  EXPECT_THAT(describing(kQwen, R"("linear_key_head_dim": 1.5)"), fails_with("1 to 512, got 1.5"));
  EXPECT_THAT(describing(kQwen, R"("linear_num_key_heads": 0)"), fails_with("1 to 4096, got 0"));
  EXPECT_THAT(describing(kQwen, R"("linear_num_value_heads": 24)"),
              fails_with("a multiple of linear_num_key_heads=16, got 24"));
  EXPECT_THAT(describing(kQwen, R"("num_hidden_layers": 1e18)"), fails_with("num_hidden_layers"));
  EXPECT_THAT(describing(kQwen, R"("rms_norm_eps": NaN)"), fails_with("must be a finite number"));
  EXPECT_THAT(describing(kQwen, R"("rms_norm_eps": 0)"), fails_with("must be above 0"));
  EXPECT_THAT(describing(kQwen, R"("layer_types": ["linear_attention"])"),
              fails_with("an entry for each of num_hidden_layers"));
  EXPECT_THAT([] { describe("{}"); }, fails_with("model_type is missing"));
}

TEST(ConfigTest, InklingLayersHaveTheSizesOfTheirOwnKind) {
  const std::vector<LayerInfo> layers = describe(kInkling);
  EXPECT_EQ(layers[0].description, "local, 64 query and 16 KV heads of 128, window 512");
  EXPECT_EQ(layers[0].cache_bytes_per_sequence, (512 + 3) * 8192);
  EXPECT_EQ(layers[0].cache_bytes_per_token, 0);
  EXPECT_EQ(layers[1].description,
            "global, 64 query and 8 KV heads of 128, bias extent 1024, length scaling from 128000 "
            "tokens");
  EXPECT_EQ(layers[1].cache_bytes_per_token, 4096);
  EXPECT_THAT(describe(with_fields(kInkling, R"("head_dim": null)"))[0].description,
              HasSubstr("heads of 96"));
  for (const std::string name : {"sconv_kernel_size", "conv_kernel_size"}) {
    const LayerInfo layer = describe(with_fields(kInkling, "\"" + name + "\": 2"))[0];
    EXPECT_EQ(layer.paging.value_or(Paging{}).conv_width, 2);
  }
}

TEST(ConfigTest, InklingsPredictionLayersFollowItsMainOnes) {
  const auto kinds = [](const std::string& config) {
    std::string letters;
    for (const LayerInfo& layer : describe(config)) letters += layer.description[0];
    return letters;
  };
  EXPECT_EQ(kinds(kInkling), "lgl");
  EXPECT_EQ(kinds(with_fields(kInkling, R"("layer_types": ["hybrid", "hybrid_sliding", "hybrid"],
      "num_mtp_layers": 2, "mtp_local_layer_ids": [0])")),
            "glglg");
  EXPECT_EQ(kinds(with_fields(R"({"model_type": "inkling_mm_model", "mtp_config":
      {"num_nextn_predict_layers": 2, "local_layer_ids": [1]}})",
                              std::string(R"("text_config": )") + kInkling)),
            "lglgl");
}

TEST(ConfigTest, ABadInklingValueIsNamed) {
  const std::vector<std::pair<std::string, std::string>> mistakes = {
      {R"("local_layer_ids": null)", "a list of layers, as there is no layer_types"},
      {R"("local_layer_ids": [-1])", "local_layer_ids[0] must be an integer from 0"},
      {R"("num_attention_heads": null)", "num_attention_heads"},
      {R"("swa_num_key_value_heads": 24)", "swa_num_key_value_heads must be a divisor of the 64"},
      {R"("swa_head_dim": 1024)", "swa_head_dim must be an integer from 1 to 512"},
      {R"("sliding_window_size": 0)", "sliding_window_size must be an integer from 1"},
      {R"("d_rel": 257)", "d_rel must be an integer from 1 to 256"},
      {R"("log_scaling_n_floor": 0)", "log_scaling_n_floor must be an integer from 1"},
      {R"("log_scaling_alpha": "0.1")", "log_scaling_alpha must be a finite number"},
      {R"("q_bias": "no")", "q_bias must be"}};
  for (const auto& [members, message] : mistakes) {
    EXPECT_THAT(describing(kInkling, members), fails_with(message));
  }
}

// With every size 1, a layer is a few lines of scalar arithmetic.
struct ScalarLayer {
  std::string config;
  bool conv_silu = true;
  bool sigmoid_gate = false;
  double epsilon = 1e-6;
  double lower_bound = 0;
};

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

std::vector<double> scalar_outputs(const ScalarLayer& layer, const Checkpoint& checkpoint,
                                   const Array& input) {
  const bool kda = describe_layers(checkpoint)[0].kind == "kda";
  const auto weight = [&](const std::string& name, int row = 0) {
    const std::string prefix = kda ? "model.layers.0.self_attn." : "model.layers.0.linear_attn.";
    return Array(checkpoint.tensor(prefix + name)).values()[row];
  };
  const auto mixed = [&](const std::string& part, int row, double x) {
    const double c = x * (kda ? weight(part + "_proj.weight") * weight(part + "_conv1d.weight")
                              : weight("in_proj_qkv.weight", row) * weight("conv1d.weight", row));
    return layer.conv_silu ? c * sigmoid(c) : c;
  };
  const auto unit = [](double x) { return x / std::sqrt(x * x + 1e-6); };
  const double to_decay =
      kda ? weight("f_b_proj.weight") * weight("f_a_proj.weight") : weight("in_proj_a.weight");
  const double to_gate =
      kda ? weight("g_b_proj.weight") * weight("g_a_proj.weight") : weight("in_proj_z.weight");
  const double to_beta = weight(kda ? "b_proj.weight" : "in_proj_b.weight");
  const double to_output = kda ? weight("o_proj.weight") * weight("o_norm.weight")
                               : weight("out_proj.weight") * weight("norm.weight");
  const double rate = std::exp(weight("A_log"));

  std::vector<double> outputs;
  double state = 0;
  for (const double x : input.values()) {
    const double step = to_decay * x + weight("dt_bias");
    state *= std::exp(layer.lower_bound < 0 ? layer.lower_bound * sigmoid(rate * step)
                                            : -rate * std::log1p(std::exp(step)));
    const double k = unit(mixed("k", 1, x));
    state += k * sigmoid(to_beta * x) * (mixed("v", 2, x) - state * k);
    const double o = state * unit(mixed("q", 0, x));
    const double gate = sigmoid(to_gate * x) * (layer.sigmoid_gate ? 1 : to_gate * x);
    outputs.push_back(to_output * o / std::sqrt(o * o + layer.epsilon) * gate);
  }
  return outputs;
}

TEST(ConfigTest, EverySettingReachesTheArithmetic) {
  constexpr DeltaSizes kScalar{1, 1, 1, 1, 1, 1};
  const std::string gdn = gdn_config(kScalar, "qwen3_5");
  const std::string kda = kda_config(kScalar);
  // A large epsilon keeps the norm from hiding the size of the state.
  const std::string soft = R"("rms_norm_eps": 0.25, )";
  const std::vector<ScalarLayer> layers = {
      {gdn},
      {with_fields(gdn, soft + R"("hidden_act": "swish")"), true, false, 0.25},
      {with_fields(gdn, soft + R"("hidden_act": null)"), false, false, 0.25},
      {with_fields(gdn, soft + R"("output_gate_type": "sigmoid")"), true, true, 0.25},
      {kda, true, true, 1e-5},
      {with_fields(kda, soft + R"("hidden_act": "gelu")"), true, true, 0.25},
      {with_fields(kda, soft + R"("linear_lower_bound": -3)"), true, true, 0.25, -3}};
  const Array input = random_input(40, 1);
  for (const ScalarLayer& layer : layers) {
    const Checkpoint checkpoint = seeded_checkpoint(layer.config);
    EXPECT_LT(relative_error(reference_output(checkpoint, input).values(),
                             scalar_outputs(layer, checkpoint, input)),
              1e-7)
        << layer.config;
  }
}

}  // namespace
}  // namespace attnkit::test
