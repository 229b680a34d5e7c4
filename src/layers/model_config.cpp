#include "layers/model_config.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <string_view>

#include "core/fail.hpp"
#include "layers/inkling_config.hpp"
#include "layers/sparse_mla_config.hpp"
#include "layers/static_config.hpp"

namespace attnkit {
namespace {

constexpr const char* kLinear = "linear_attention";
constexpr const char* kFull = "full_attention";

using LayerTypes = std::vector<std::string>;

LayerTypes types_by_interval(const Json& fields, int count) {
  const Json given = fields["full_attention_interval"];
  const std::int64_t interval = given ? given.integer(1, ModelConfig::kMaxLayers) : 4;
  LayerTypes types;
  for (int i = 0; i < count; ++i) types.emplace_back((i + 1) % interval == 0 ? kFull : kLinear);
  return types;
}

// Kimi's lists count from 1. Either one is enough.
LayerTypes types_by_kimi_lists(const Json& fields, int count) {
  const Json kda = fields["linear_attn_config"]["kda_layers"];
  const Json full = fields["linear_attn_config"]["full_attn_layers"];
  if (!kda && !full) kda.reject("a list of layers, as there is no layer_types");
  LayerTypes types(count, kda ? kFull : kLinear);
  for (const Json& item : (kda ? kda : full).items()) {
    const std::int64_t number = item.integer(1, ModelConfig::kMaxLayers);
    if (number <= count) types[number - 1] = kda ? kLinear : kFull;
  }
  return types;
}

// Local where `ids` says so.
LayerTypes inkling_types(const Json& ids, std::int64_t count) {
  LayerTypes types(count, kInklingGlobal);
  for (const Json& item : ids ? ids.items() : std::vector<Json>()) {
    const std::int64_t id = item.integer(0, ModelConfig::kMaxLayers);
    if (id < count) types[id] = kInklingLocal;
  }
  return types;
}

// Engines disagree on what a config without the list means.
LayerTypes types_by_local_ids(const Json& fields, int count) {
  const Json ids = fields["local_layer_ids"];
  if (!ids) ids.reject("a list of layers, as there is no layer_types");
  return inkling_types(ids, count);
}

// Released configs have a block for these layers; transformers writes them among the other fields.
LayerTypes inkling_mtp_types(const Json& config, const Json& fields) {
  const auto either = [&](const char* field, const char* in_block) {
    return fields[field] ? fields[field] : config["mtp_config"][in_block];
  };
  const Json count = either("num_mtp_layers", "num_nextn_predict_layers");
  return inkling_types(either("mtp_local_layer_ids", "local_layer_ids"),
                       count ? count.integer(0, ModelConfig::kMaxLayers) : 0);
}

LayerTypes all_sparse(const Json& /*fields*/, int count) {
  LayerTypes types(count, kSparseAttention);
  return types;
}

LayerTypes sparse_mtp_types(const Json& /*config*/, const Json& fields) {
  const Json count = fields["num_nextn_predict_layers"];
  return all_sparse(fields,
                    count ? static_cast<int>(count.integer(0, ModelConfig::kMaxLayers)) : 0);
}

LayerTypes types_by_window_layers(const Json& fields, int count) {
  constexpr std::int64_t kUsualFullLayers = 28;
  LayerTypes types(count, kFull);
  if (!fields["use_sliding_window"] || !fields["use_sliding_window"].boolean()) return types;
  const Json given = fields["max_window_layers"];
  const std::int64_t full = given ? given.integer(0, INT32_MAX) : kUsualFullLayers;
  for (std::int64_t i = full; i < count; ++i) types[i] = kSlidingAttention;
  return types;
}

struct Family {
  std::string_view model_type;
  std::string_view layer_type;  // which of the model's layers `read` describes
  std::unique_ptr<Blueprint> (*read)(const ModelConfig& model, int index);
  LayerTypes (*default_types)(const Json& fields, int count);       // without a layer_types list
  std::string_view second_layer_type;                               // if `read` describes two
  LayerTypes (*mtp_types)(const Json& config, const Json& fields);  // or null
};

constexpr Family inkling(std::string_view model_type) {
  return {model_type,         kInklingGlobal, read_inkling,
          types_by_local_ids, kInklingLocal,  inkling_mtp_types};
}

constexpr Family sparse_mla(std::string_view model_type) {
  return {model_type, kSparseAttention, read_sparse_mla, all_sparse, "", sparse_mtp_types};
}

constexpr Family static_family(std::string_view model_type) {
  return {model_type, kFull, read_static, types_by_window_layers, kSlidingAttention};
}

constexpr std::array<Family, 14> kFamilies = {{
    {"kimi_linear", kLinear, read_kimi_linear, types_by_kimi_lists},
    {"glm5_next", kLinear, read_glm5_next, types_by_interval},
    {"qwen3_next", kLinear, read_qwen3_next, types_by_interval},
    {"qwen3_5", kLinear, read_qwen3_5, types_by_interval},
    {"qwen3_5_moe", kLinear, read_qwen3_5, types_by_interval},
    {"qwen4_exp", kLinear, read_qwen3_5, types_by_interval},
    inkling("inkling"),
    inkling("inkling_model"),
    inkling("inkling_mm_model"),
    sparse_mla("deepseek_v32"),
    sparse_mla("glm_moe_dsa"),
    static_family("llama"),
    static_family("qwen2"),
    static_family("qwen3"),
}};

const Family* find_family(std::string_view model_type) {
  constexpr std::string_view kTextOnly = "_text";
  if (model_type.ends_with(kTextOnly)) model_type.remove_suffix(kTextOnly.size());
  const auto* family = std::ranges::find(kFamilies, model_type, &Family::model_type);
  return family == kFamilies.end() ? nullptr : family;
}

LayerTypes read_layer_types(const Json& fields, const Family* family) {
  const Json listed = fields["layer_types"];
  const Json given_count = fields["num_hidden_layers"];
  const std::vector<Json> items = listed ? listed.items() : std::vector<Json>();
  const auto count = static_cast<int>(
      listed && !given_count ? items.size() : given_count.integer(1, ModelConfig::kMaxLayers));
  if (!listed) {
    return family != nullptr ? family->default_types(fields, count)
                             : LayerTypes(count, "attention");
  }
  // A longer list is fine: people cut a model down by lowering num_hidden_layers.
  if (items.empty() || items.size() < static_cast<std::size_t>(count) ||
      count > ModelConfig::kMaxLayers) {
    listed.reject("a list with an entry for each of num_hidden_layers");
  }
  LayerTypes types;
  for (int i = 0; i < count; ++i) {
    const std::string type = items[i].string();
    types.push_back(type == "mamba" ? kLinear : type);  // transformers' older name
  }
  return types;
}

// The text's type decides, except that Inkling 2 has another layer whatever its text is called.
std::string read_model_type(const Json& config, const Json& fields) {
  const Json outer = config["model_type"];
  const bool outer_decides =
      !fields["model_type"] || (outer && outer.string().starts_with("inkling2"));
  return (outer_decides ? config : fields)["model_type"].string();
}

}  // namespace

ModelConfig::ModelConfig(const Json& config)
    : fields_(config["text_config"] ? config["text_config"] : config),
      model_type_(read_model_type(config, fields_)),
      layer_types_(read_layer_types(fields_, find_family(model_type_))),
      main_layer_count_(layer_count()) {
  const Family* family = find_family(model_type_);
  if (family == nullptr || family->mtp_types == nullptr) return;
  const LayerTypes mtp_types = family->mtp_types(config, fields_);
  layer_types_.insert(layer_types_.end(), mtp_types.begin(), mtp_types.end());
}

float ModelConfig::norm_epsilon(float fallback) const {
  const Json given = fields_["rms_norm_eps"];
  if (!given) return fallback;
  if (given.number() < std::numeric_limits<float>::min() || given.number() > 1) {
    given.reject("above 0 and at most 1");
  }
  return static_cast<float>(given.number());
}

std::unique_ptr<Blueprint> ModelConfig::blueprint(int index) const {
  require(index >= 0 && index < layer_count(), "the index must be from 0 to ", layer_count() - 1,
          ", as the model has ", layer_count(), " layers");
  const Family* family = find_family(model_type_);
  if (family == nullptr) {
    std::string known;
    for (const Family& other : kFamilies) {
      known += concat(known.empty() ? "" : ", ", other.model_type);
    }
    fail(ErrorKind::kUnsupported, "model_type '", model_type_,
         "' is not supported; expected one of ", known);
  }
  const std::string_view second = family->second_layer_type;
  if (layer_type(index) != family->layer_type && (second.empty() || layer_type(index) != second)) {
    fail(ErrorKind::kUnsupported, "only the model's ", family->layer_type,
         second.empty() ? "" : " and ", second, " layers are supported, and this one is ",
         layer_type(index));
  }
  return family->read(*this, index);
}

}  // namespace attnkit
