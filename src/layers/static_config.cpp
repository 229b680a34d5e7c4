#include "layers/static_config.hpp"

#include <algorithm>
#include <cmath>

#include "core/fail.hpp"
#include "layers/model_config.hpp"
#include "layers/rope_fields.hpp"
#include "ops/rows.hpp"

namespace attnkit {
namespace {

constexpr std::int64_t kMaxPositions = 1 << 30;
constexpr std::int64_t kQwenWindow = 4096;
constexpr std::int64_t kQwen3HeadDim = 128;
constexpr std::int64_t kQwenPositions = 32768;
constexpr std::int64_t kLlamaPositions = 2048;

bool flag(const Json& value) { return value && value.boolean(); }

double positive(const Json& value) {
  if (!(value.number() > 0) || !std::isfinite(value.number())) value.reject("a positive number");
  return value.number();
}

void read_heads(const Json& fields, bool is_qwen3, StaticConfig& config) {
  config.heads = fields["num_attention_heads"].integer(1, ops::kMaxHeads);
  const Json kv_heads = fields["num_key_value_heads"];
  config.kv_heads = kv_heads ? kv_heads.integer(1, ops::kMaxHeads) : config.heads;
  if (config.heads % config.kv_heads != 0) {
    kv_heads.reject(concat("a divisor of the ", config.heads, " query heads"));
  }
  const Json dim = fields["head_dim"];
  config.dim = is_qwen3 ? kQwen3HeadDim : config.hidden / config.heads;
  if (dim) config.dim = dim.integer(2, kMaxHeadDim);
  if (config.dim < 2 || config.dim > kMaxHeadDim || config.dim % 2 != 0) {
    dim.reject(concat("an even number from 2 to ", kMaxHeadDim));
  }
}

Llama3Scaling read_llama3(const Json& fields, const Json& settings, std::int64_t max_positions) {
  // For this one field, transformers lets the top level win.
  const char* const key = "original_max_position_embeddings";
  const Json original = fields[key] ? fields[key] : settings[key];
  const Llama3Scaling scaling{positive(settings["factor"]), positive(settings["low_freq_factor"]),
                              positive(settings["high_freq_factor"]),
                              original ? original.integer(1, kMaxPositions) : max_positions};
  if (scaling.high_freq_factor <= scaling.low_freq_factor) {
    settings["high_freq_factor"].reject("above low_freq_factor");
  }
  return scaling;
}

Rope read_rope(const Json& fields, std::int64_t max_positions) {
  const RopeFields given(fields);
  Rope rope;
  if (given["rope_theta"]) rope.theta = positive(given["rope_theta"]);
  if (const Json share = given["partial_rotary_factor"]; share && share.number() != 1) {
    fail(ErrorKind::kUnsupported, "partial_rotary_factor ", share.number(), " is not supported");
  }
  if (given.type == "llama3") {
    rope.llama3 = read_llama3(fields, given.settings, max_positions);
  } else if (given.type != "default") {
    fail(ErrorKind::kUnsupported, "rope_type '", given.type,
         "' is not supported; expected default or llama3");
  }
  return rope;
}

}  // namespace

StaticConfig StaticConfig::read(const ModelConfig& model, int index) {
  const std::string& type = model.model_type();
  if (type != "llama" && type != "qwen2" && type != "qwen3") {
    fail(ErrorKind::kUnsupported, "model_type '", type,
         "' has no static attention layer; expected llama, qwen2 or qwen3");
  }
  const Json& fields = model.fields();
  if (fields["is_causal"] && !fields["is_causal"].boolean()) {
    fail(ErrorKind::kUnsupported, "is_causal is false, but static attention is always causal");
  }
  StaticConfig config{.hidden = model.hidden_size(), .head_norm = type == "qwen3"};
  read_heads(fields, type == "qwen3", config);
  const Json positions = fields["max_position_embeddings"];
  config.max_positions = type == "llama" ? kLlamaPositions : kQwenPositions;
  if (positions) config.max_positions = positions.integer(1, kMaxPositions);
  config.rope = read_rope(fields, config.max_positions);
  const Json window = fields["sliding_window"];
  if (type != "llama" && flag(fields["use_sliding_window"]) && !window.is_null() &&
      model.layer_type(index) == kSlidingAttention) {
    config.window = window ? window.integer(1, kMaxPositions) : kQwenWindow;
  }
  if (config.head_norm) config.epsilon = model.norm_epsilon(config.epsilon);
  config.output_bias = type != "qwen2" && flag(fields["attention_bias"]);
  config.input_bias = type == "qwen2" || config.output_bias;
  return config;
}

LayerInfo StaticConfig::info(int index) const {
  std::string description =
      concat(heads, " query and ", kv_heads, " KV heads of ", dim, ", RoPE theta ", rope.theta);
  if (rope.llama3) description += concat(" with llama3 scaling by ", rope.llama3->factor);
  if (head_norm) description += ", q/k norm";
  if (input_bias) description += ", biases";
  if (window) description += concat(", window ", *window);
  const auto token_bytes = static_cast<std::int64_t>(2 * kv_heads * dim * size_of(DType::kBF16));
  return {.index = index,
          .kind = "static",
          .supported = true,
          .description = description,
          .hidden_size = hidden,
          .cache_bytes_per_sequence = window.value_or(0) * token_bytes,
          .cache_bytes_per_token = window ? 0 : token_bytes,
          .paging = Paging{window}};
}

WeightTable StaticConfig::weight_table() const {
  std::vector<WeightSpec> specs;
  const auto add_input = [&](const std::string& name, std::int64_t rows, Split split) {
    specs.push_back({name + "_proj.weight", {{name, rows}}, {hidden}, Role::kProjection, split});
    if (!input_bias) return;
    specs.push_back({name + "_proj.bias", {{name + "_bias", rows}}, {}, Role::kBias, split});
  };
  add_input("q", heads * dim, Split::kRows);
  add_input("k", kv_heads * dim, Split::kKvRows);
  add_input("v", kv_heads * dim, Split::kKvRows);
  specs.push_back(
      {"o_proj.weight", {{"out", hidden}}, {heads * dim}, Role::kProjection, Split::kColumns});
  if (output_bias) {
    specs.push_back({"o_proj.bias", {{"out_bias", hidden}}, {}, Role::kBias, Split::kFirstRank});
  }
  for (const std::string name : {"q_norm", "k_norm"}) {
    if (!head_norm) break;
    specs.push_back({name + ".weight", {{name, dim}}, {}, Role::kNormScale, Split::kReplicated});
  }
  return {.module = "self_attn",
          .layouts = {specs},
          .heads = heads,
          .heads_name = "num_attention_heads",
          .kv_heads = kv_heads,
          .ignored = {"rotary_emb.inv_freq"}};
}

StaticConfig StaticConfig::share(int ranks) const {
  StaticConfig result = *this;
  result.heads /= ranks;
  result.kv_heads = std::max<std::int64_t>(kv_heads / ranks, 1);
  return result;
}

}  // namespace attnkit
