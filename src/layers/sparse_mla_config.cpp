#include "layers/sparse_mla_config.hpp"

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "core/attention_calls.hpp"
#include "core/fail.hpp"
#include "core/sparse_calls.hpp"
#include "layers/block_scaled.hpp"
#include "layers/model_config.hpp"
#include "layers/sparse_mla_pools.hpp"
#include "ops/rows.hpp"

namespace attnkit {
namespace {

constexpr std::int64_t kMaxPositions = 1 << 30;

bool flag(const Json& value) { return value && value.boolean(); }

std::int64_t multiple_of(const Json& value, std::int64_t step, std::int64_t least,
                         std::int64_t most) {
  const std::int64_t number = value.integer(least, most);
  if (number % step != 0) value.reject(concat("a multiple of ", step));
  return number;
}

SparseMlaSizes read_sizes(const ModelConfig& model) {
  const Json& fields = model.fields();
  if (fields["q_lora_rank"].is_null()) {
    fail(ErrorKind::kUnsupported, "q_lora_rank is null, but the indexer needs a low-rank query");
  }
  const std::int64_t rotary = multiple_of(fields["qk_rope_head_dim"], 2, 2, kMaxRotaryDim);
  return {.hidden = model.hidden_size(),
          .heads = fields["num_attention_heads"].integer(1, ops::kMaxHeads),
          .low_rank = fields["q_lora_rank"].integer(1, kMaxLowRank),
          .latent = fields["kv_lora_rank"].integer(1, kMaxLatentDim),
          .plain = fields["qk_nope_head_dim"].integer(1, kMaxHeadDim),
          .rotary = rotary,
          .value_dim = fields["v_head_dim"].integer(1, kMaxHeadDim),
          .index_heads = fields["index_n_heads"].integer(1, kMaxIndexHeads),
          .index_dim = multiple_of(fields["index_head_dim"], 4, rotary, kMaxIndexDim),
          .top_k = fields["index_topk"].integer(1, kMaxTopK)};
}

bool names_sharing(const Json& entry) {
  const std::string name = entry.string();
  if (name == "shared" || name == "S") return true;
  if (name != "full" && name != "F") entry.reject(R"("full" or "shared", or "F" or "S")");
  return false;
}

// The first rule that applies decides.
bool shares_lists(const ModelConfig& model, int index) {
  if (index >= model.main_layer_count()) return false;
  const Json& fields = model.fields();
  if (const Json types = fields["indexer_types"]; types && types.item(index)) {
    return names_sharing(types.item(index));
  }
  if (const Json pattern = fields["index_topk_pattern"]) {
    if (pattern.is_list()) return pattern.item(index) && names_sharing(pattern.item(index));
    const std::string letters = pattern.string();
    if (letters.find_first_not_of("FS") != std::string::npos) pattern.reject("made of F and S");
    return index < std::ssize(letters) && letters[index] == 'S';
  }
  const auto count = [&](const char* key, std::int64_t fallback) {
    return fields[key] ? fields[key].integer(0, ModelConfig::kMaxLayers) : fallback;
  };
  const std::int64_t period = std::max<std::int64_t>(count("index_topk_freq", 1), 1);
  return std::max<std::int64_t>(index - count("index_skip_topk_offset", 2) + 1, 0) % period != 0;
}

Dims read_block(const Json& given) {
  const std::vector<Json> sizes = given.items();
  if (sizes.size() != 2) given.reject("[rows, columns]");
  return {sizes[0].integer(1, INT32_MAX), sizes[1].integer(1, INT32_MAX)};
}

WeightSpec matrix(const std::string& module, const Part& part, std::int64_t inputs,
                  Split split = Split::kReplicated) {
  return {module + ".weight", {part}, {inputs}, Role::kProjection, split};
}

WeightSpec norm(const std::string& name, const Part& part, Role role = Role::kNormScale) {
  return {name, {part}, {}, role, Split::kReplicated};
}

}  // namespace

SparseMlaConfig SparseMlaConfig::read(const ModelConfig& model, int index) {
  const Json& fields = model.fields();
  if (flag(fields["attention_bias"])) {
    fail(ErrorKind::kUnsupported, "attention_bias is not supported in sparse MLA");
  }
  SparseMlaConfig config{read_sizes(model)};
  config.owns_indexer = !shares_lists(model, index);
  if (const Json positions = fields["max_position_embeddings"]) {
    config.max_positions = positions.integer(1, kMaxPositions);
  }
  config.epsilon = model.norm_epsilon(config.epsilon);
  config.rope = MlaRopeSettings::read(fields, config.rotary, config.max_positions);
  if (flag(fields["indexer_rope_interleave"])) config.index_layout = RopeLayout::kInterleaved;
  if (const Json block = fields["quantization_config"]["weight_block_size"]) {
    config.fp8_block = read_block(block);
  }
  return config;
}

float SparseMlaConfig::softmax_scale() const {
  return static_cast<float>(rope.logit_factor / std::sqrt(static_cast<double>(plain + rotary)));
}

LayerInfo SparseMlaConfig::info(int index) const {
  std::string description =
      concat(heads, " heads on a latent of ", latent, " + ", rotary, ", top ", top_k,
             owns_indexer ? concat(" by ", index_heads, " indexer heads of ", index_dim)
                          : " shared from an earlier layer",
             ", RoPE theta ", rope.theta);
  if (rope.yarn_factor != 0) description += concat(" with YaRN by ", rope.yarn_factor);
  return {.index = index,
          .kind = "sparse_mla",
          .supported = true,
          .description = description,
          .hidden_size = hidden,
          .cache_bytes_per_token = sparse_cache_spec(*this, {.page_size = 1}, DType::kBF16).bytes(),
          .paging = Paging{},
          .sparsity = Sparsity{top_k, owns_indexer}};
}

WeightTable SparseMlaConfig::weight_table() const {
  std::vector<WeightSpec> specs = {
      matrix("q_a_proj", {"low_rank_q", low_rank}, hidden),
      norm("q_a_layernorm.weight", {"low_rank_q_norm", low_rank}),
      matrix("q_b_proj", {"q", heads * (plain + rotary)}, low_rank, Split::kRows),
      matrix("kv_a_proj_with_mqa", {"kv", latent + rotary}, hidden),
      norm("kv_a_layernorm.weight", {"latent_norm", latent}),
      {"kv_b_proj.weight",
       {{"keys", heads * plain}, {"values", heads * value_dim}},
       {latent},
       Role::kProjection,
       Split::kRows,
       heads},
      matrix("o_proj", {"out", hidden}, heads * value_dim, Split::kColumns)};
  const std::vector<WeightSpec> indexer = {
      matrix("indexer.wq_b", {"index_q", index_heads * index_dim}, low_rank),
      matrix("indexer.wk", {"index_key", index_dim}, hidden),
      matrix("indexer.weights_proj", {"index_weights", index_heads}, hidden),
      norm("indexer.k_norm.weight", {"index_norm_scale", index_dim}),
      norm("indexer.k_norm.bias", {"index_norm_shift", index_dim}, Role::kBias)};
  // A config can turn sharing on for a checkpoint that has an indexer in every layer.
  std::vector<std::string> ignored;
  for (const WeightSpec& spec : indexer) {
    if (owns_indexer) {
      specs.push_back(spec);
    } else {
      ignored.insert(ignored.end(), {spec.name, spec.name + kBlockScalesSuffix});
    }
  }
  return {.module = "self_attn",
          .layouts = {specs},
          .heads = heads,
          .heads_name = "num_attention_heads",
          .ignored = ignored,
          .fp8_block = fp8_block};
}

}  // namespace attnkit
