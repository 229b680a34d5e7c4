#include "layers/inkling_config.hpp"

#include <algorithm>
#include <climits>
#include <cmath>

#include "core/attention_calls.hpp"
#include "core/fail.hpp"
#include "layers/model_config.hpp"
#include "layers/paged_pools.hpp"
#include "ops/rows.hpp"

namespace attnkit {
namespace {

constexpr double kMaxScalingAlpha = 100;

std::int64_t integer_or(const Json& value, std::int64_t fallback, std::int64_t most) {
  return value ? value.integer(1, most) : fallback;
}

void read_heads(const Json& fields, InklingConfig& config) {
  // A local layer has the global value of whatever it has none of its own for.
  const auto field = [&](const std::string& name) {
    return config.local && fields["swa_" + name] ? fields["swa_" + name] : fields[name];
  };
  config.heads = field("num_attention_heads").integer(1, ops::kMaxHeads);
  config.kv_heads = field("num_key_value_heads").integer(1, ops::kMaxHeads);
  if (config.heads % config.kv_heads != 0) {
    field("num_key_value_heads").reject(concat("a divisor of the ", config.heads, " query heads"));
  }
  const std::int64_t usual_dim =
      config.hidden / fields["num_attention_heads"].integer(1, ops::kMaxHeads);
  const bool usual_fits = usual_dim >= 1 && usual_dim <= kMaxHeadDim;
  config.dim =
      field("head_dim") || !usual_fits ? field("head_dim").integer(1, kMaxHeadDim) : usual_dim;
}

void read_scaling(const Json& fields, InklingConfig& config) {
  if (config.local || !fields["log_scaling_n_floor"]) return;
  config.scaling_floor = fields["log_scaling_n_floor"].integer(1, INT_MAX);
  const Json alpha = fields["log_scaling_alpha"];
  if (!alpha) return;
  if (std::abs(alpha.number()) > kMaxScalingAlpha) {
    alpha.reject(concat("from ", -kMaxScalingAlpha, " to ", kMaxScalingAlpha));
  }
  config.scaling_alpha = static_cast<float>(alpha.number());
}

}  // namespace

InklingConfig InklingConfig::read(const ModelConfig& model, int index) {
  const Json& fields = model.fields();
  InklingConfig config{.hidden = model.hidden_size(),
                       .local = model.layer_type(index) == kInklingLocal};
  read_heads(fields, config);
  config.profiles = integer_or(fields["d_rel"], 16, kMaxProfiles);
  config.extent = config.local ? integer_or(fields["sliding_window_size"], 512, kMaxExtent)
                               : integer_or(fields["rel_extent"], 1024, kMaxExtent);
  config.conv_width =
      integer_or(fields[fields["sconv_kernel_size"] ? "sconv_kernel_size" : "conv_kernel_size"], 4,
                 kMaxConvWidth);
  read_scaling(fields, config);
  config.epsilon = model.norm_epsilon(config.epsilon);
  config.input_bias = fields["q_bias"] && fields["q_bias"].boolean();
  config.output_bias = fields["o_bias"] && fields["o_bias"].boolean();
  return config;
}

LayerInfo InklingConfig::info(int index) const {
  std::string description =
      concat(local ? "local, " : "global, ", heads, " query and ", kv_heads, " KV heads of ", dim,
             local ? ", window " : ", bias extent ", extent);
  if (scaling_floor) description += concat(", length scaling from ", *scaling_floor, " tokens");
  const std::int64_t token_bytes =
      cache_spec({.conv_pages = 0, .page_size = 1}, DType::kBF16).bytes();
  return {.index = index,
          .kind = "inkling",
          .supported = true,
          .description = description,
          .hidden_size = hidden,
          .cache_bytes_per_sequence = (window().value_or(0) + conv_width - 1) * token_bytes,
          .cache_bytes_per_token = local ? 0 : token_bytes,
          .paging = Paging{window(), conv_width}};
}

InklingConfig InklingConfig::share(int ranks) const {
  InklingConfig result = *this;
  result.heads /= ranks;
  result.kv_heads = std::max<std::int64_t>(kv_heads / ranks, 1);
  return result;
}

CacheSpec InklingConfig::cache_spec(const CacheOptions& options, DType working_type) const {
  CacheSpec spec = kv_cache_spec(options, kv_heads, dim, working_type);
  spec.pools.push_back(
      paged_pool("conv", working_type, options.conv_pages, options.conv_page_size, kv_heads, dim));
  return spec;
}

}  // namespace attnkit
