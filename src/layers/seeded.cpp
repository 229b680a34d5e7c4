#include "layers/seeded.hpp"

#include <array>
#include <cmath>
#include <numbers>
#include <utility>

#include "core/elements.hpp"
#include "core/fail.hpp"
#include "io/checkpoint_state.hpp"
#include "layers/model_config.hpp"

namespace attnkit {
namespace {

// SplitMix64: the standard engines are too slow for tens of millions of weights.
class RandomBits {
 public:
  explicit RandomBits(std::uint64_t seed) : state_(seed) {}

  std::uint64_t next() {
    std::uint64_t bits = state_ += 0x9E3779B97F4A7C15;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
    return bits ^ (bits >> 31);
  }

 private:
  std::uint64_t state_;
};

// The value that a share `p` of a tensor's entries lie below. Rates and steps span the ranges with
// which these models start training.
double quantile(Role role, double p, double fan_in) {
  const double centred = 2 * p - 1;
  switch (role) {
    case Role::kProfile:
    case Role::kProjection:  // bell-shaped (logistic), of variance 1 / fan_in
      return std::log(p / (1 - p)) * std::numbers::sqrt3 / std::numbers::pi / std::sqrt(fan_in);
    case Role::kFilter:
      return centred / std::sqrt(fan_in);
    case Role::kLogRate:
      return std::log(1 + 15 * p);
    case Role::kStepBias:  // softplus maps it to [0.001, 0.1]
      return std::log(std::expm1(1e-3 * std::pow(100.0, p)));
    case Role::kBias:
      return centred;
    case Role::kNormScale:
      break;
  }
  return 1 + 0.25 * centred;
}

// Draws from a table of quantiles, so that an entry costs one look-up.
void fill(const Tensor& tensor, Role role, RandomBits& random) {
  constexpr int kLevels = 4096;
  constexpr int kDrawsPerWord = 4;
  const std::int64_t count = tensor.numel();
  // Profiles are stored [in, out].
  const auto fan_in =
      static_cast<double>(role == Role::kProfile ? tensor.size(0) : count / tensor.size(0));
  std::array<std::uint16_t, kLevels> levels{};
  for (int i = 0; i < kLevels; ++i) {
    levels[i] = float_to_bf16(static_cast<float>(quantile(role, (i + 0.5) / kLevels, fan_in)));
  }
  auto* values = static_cast<std::uint16_t*>(tensor.data());
  std::uint64_t bits = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    bits = i % kDrawsPerWord == 0 ? random.next() : bits >> (64 / kDrawsPerWord);
    values[i] = levels[bits % kLevels];
  }
}

std::string field(const char* key, std::int64_t value) {
  return concat(", \"", key, "\": ", std::to_string(value));
}

std::string one_layer_config(const std::string& model_type, const DeltaSizes& sizes,
                             std::vector<std::pair<const char*, std::int64_t>> fields) {
  fields.emplace_back("hidden_size", sizes.hidden);
  fields.emplace_back("linear_conv_kernel_dim", sizes.conv_width);
  std::string text = R"({"model_type": )" + Json::quote(model_type) +
                     R"(, "num_hidden_layers": 1, "layer_types": ["linear_attention"])";
  for (const auto& [key, value] : fields) text += field(key, value);
  return text + "}";
}

}  // namespace

std::string gdn_config(const DeltaSizes& sizes, const std::string& model_type) {
  return one_layer_config(model_type, sizes,
                          {{"linear_num_key_heads", sizes.key_heads},
                           {"linear_num_value_heads", sizes.value_heads},
                           {"linear_key_head_dim", sizes.key_dim},
                           {"linear_value_head_dim", sizes.value_dim}});
}

std::string kda_config(const DeltaSizes& sizes, const std::string& model_type) {
  return one_layer_config(
      model_type, sizes,
      {{"linear_num_heads", sizes.key_heads}, {"linear_head_dim", sizes.key_dim}});
}

std::string inkling_config(const InklingConfig& layer) {
  return concat(
      R"({"model_type": "inkling_model", "num_hidden_layers": 1, "local_layer_ids": )",
      layer.local ? "[0]" : "[]", field("hidden_size", layer.hidden),
      field("num_attention_heads", layer.heads), field("num_key_value_heads", layer.kv_heads),
      field("head_dim", layer.dim), field("d_rel", layer.profiles),
      field(layer.local ? "sliding_window_size" : "rel_extent", layer.extent),
      field("sconv_kernel_size", layer.conv_width),
      layer.scaling_floor ? field("log_scaling_n_floor", *layer.scaling_floor) : "", std::boolalpha,
      R"(, "q_bias": )", layer.input_bias, R"(, "o_bias": )", layer.output_bias, "}");
}

std::string sparse_mla_config(const SparseMlaSizes& sizes, const std::string& model_type) {
  constexpr const char* kDeepSeek = R"("max_position_embeddings": 163840, "rope_theta": 1e4,
    "rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096,
                     "mscale": 1, "mscale_all_dim": 1})";
  constexpr const char* kGlm = R"("max_position_embeddings": 202752, "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_theta": 1e6}, "indexer_rope_interleave": true)";
  return concat(R"({"model_type": )", Json::quote(model_type), field("num_hidden_layers", 1),
                field("hidden_size", sizes.hidden), field("num_attention_heads", sizes.heads),
                field("q_lora_rank", sizes.low_rank), field("kv_lora_rank", sizes.latent),
                field("qk_nope_head_dim", sizes.plain), field("qk_rope_head_dim", sizes.rotary),
                field("v_head_dim", sizes.value_dim), field("index_n_heads", sizes.index_heads),
                field("index_head_dim", sizes.index_dim), field("index_topk", sizes.top_k), ", ",
                model_type == "glm_moe_dsa" ? kGlm : kDeepSeek, "}");
}

Checkpoint seeded_checkpoint(const std::string& config_json, int layer, std::uint64_t seed) {
  const WeightTable table =
      ModelConfig(Json::parse(config_json, "the config")).blueprint(layer)->weight_table();
  const std::string prefix = tensor_prefixes(layer, table).front();
  Context host({DeviceKind::kReference});
  RandomBits random(seed);
  std::vector<Buffer> buffers;
  std::map<std::string, Tensor> tensors;
  for (const WeightSpec& spec : table.layouts.front()) {
    const Tensor tensor = buffers.emplace_back(host.allocate(DType::kBF16, spec.shape())).tensor();
    fill(tensor, spec.role, random);
    tensors.emplace(prefix + spec.name, tensor);
  }
  Checkpoint checkpoint = Checkpoint::from_memory(config_json, std::move(tensors));
  detail::CheckpointState::of(checkpoint).owned = std::move(buffers);
  return checkpoint;
}

}  // namespace attnkit
