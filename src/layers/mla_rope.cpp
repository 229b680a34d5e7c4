// Frequencies are computed in fp32, step by step as transformers and vLLM do. Their last bit moves
// an angle by 0.06 at position 1e6, so the exact values would not match those engines.
#include "layers/mla_rope.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/fail.hpp"
#include "layers/rope_fields.hpp"

namespace attnkit {
namespace {

constexpr double kMaxTheta = 1e30;
constexpr double kMaxYarnSetting = 1e6;

double number_in(const Json& value, double above, double most) {
  if (value.number() <= above || value.number() > most) {
    value.reject(concat("above ", above, " and at most ", most));
  }
  return value.number();
}

// theta^(2 * pair / dim): the positions in which the pair turns by one radian.
float positions_per_radian(double theta, std::int64_t pair, std::int64_t dim) {
  const float exponent = static_cast<float>(2 * pair) / static_cast<float>(dim);
  return static_cast<float>(std::pow(double{static_cast<float>(theta)}, double{exponent}));
}

// transformers alone reads these, so no result would match every engine.
void refuse_yarn_variants(const Json& settings) {
  if (settings["attention_factor"]) {
    fail(ErrorKind::kUnsupported, "YaRN's attention_factor is not supported; give mscale instead");
  }
  if (settings["truncate"] && !settings["truncate"].boolean()) {
    fail(ErrorKind::kUnsupported, "YaRN with truncate set to false is not supported");
  }
}

void read_yarn_gains(const Json& settings, MlaRopeSettings& rope) {
  const auto gain = [&](const char* key, double fallback) {
    const Json given = settings[key];
    if (given && (given.number() < 0 || given.number() > kMaxYarnSetting)) {
      given.reject(concat("from 0 to ", kMaxYarnSetting));
    }
    return 1 +
           0.1 * (given ? given.number() : fallback) * std::log(std::max(rope.yarn_factor, 1.0));
  };
  const double all_channels = gain("mscale_all_dim", 0);
  rope.amplitude = static_cast<float>(gain("mscale", 1) / all_channels);
  const Json scales_logits = settings["apply_yarn_scaling"];
  if (!scales_logits || scales_logits.boolean()) rope.logit_factor = all_channels * all_channels;
}

// Pairs that turn often within the original context keep their speed, those that turn less than
// once slow down by the factor, and a ramp joins the two.
void slow_down(const Json& settings, std::int64_t dim, std::int64_t max_positions,
               MlaRopeSettings& rope) {
  const Json given = settings["original_max_position_embeddings"];
  const auto original = static_cast<double>(given ? given.integer(1, INT32_MAX) : max_positions);
  const auto pair_that_turns = [&](const char* key, double fallback) {
    const double turns = settings[key] ? number_in(settings[key], 1e-6, kMaxYarnSetting) : fallback;
    return static_cast<double>(dim) * std::log(original / (turns * 2 * std::numbers::pi)) /
           (2 * std::log(rope.theta));
  };
  const double low = std::max(std::floor(pair_that_turns("beta_fast", 32)), 0.0);
  const double high =
      std::min(std::ceil(pair_that_turns("beta_slow", 1)), static_cast<double>(dim - 1));
  const auto ramp = static_cast<float>(high == low ? 0.001 : high - low);
  for (std::int64_t pair = 0; pair < dim / 2; ++pair) {
    const float along = (static_cast<float>(pair) - static_cast<float>(low)) / ramp;
    const float kept = 1 - std::clamp(along, 0.0F, 1.0F);
    const float slowed =
        1 / (static_cast<float>(rope.yarn_factor) * positions_per_radian(rope.theta, pair, dim));
    rope.frequencies[pair] = slowed * (1 - kept) + rope.frequencies[pair] * kept;
  }
}

}  // namespace

MlaRopeSettings MlaRopeSettings::read(const Json& fields, std::int64_t dim,
                                      std::int64_t max_positions) {
  const RopeFields given(fields);
  MlaRopeSettings rope;
  if (given["rope_theta"]) rope.theta = number_in(given["rope_theta"], 1, kMaxTheta);
  for (std::int64_t pair = 0; pair < dim / 2; ++pair) {
    rope.frequencies.push_back(1 / positions_per_radian(rope.theta, pair, dim));
  }
  if (given.type == "default") return rope;
  if (given.type != "yarn") {
    fail(ErrorKind::kUnsupported, "rope_type '", given.type,
         "' is not supported; expected default or yarn");
  }
  refuse_yarn_variants(given.settings);
  rope.yarn_factor = number_in(given.settings["factor"], 1e-6, kMaxYarnSetting);
  read_yarn_gains(given.settings, rope);
  slow_down(given.settings, dim, max_positions, rope);
  return rope;
}

}  // namespace attnkit
