#include "ops/values.hpp"

#include <algorithm>
#include <array>
#include <cmath>

namespace attnkit::test {
namespace {

double draw_forgetting(const Config& config, int head, Random& random) {
  constexpr std::array kByHead = {0.003, 0.3, 0.03, 2.5};
  if (!config.per_channel) return kByHead[head % kByHead.size()];
  // Kernels may treat a head whose channels all decay gently apart from one with a wide range.
  return random.log_uniform(1e-3, head % 2 == 0 ? 0.1 : 4);
}

void add_stress(const Config& config, Inputs& inputs, int tokens, Random& random) {
  for (int token = 1; token < tokens; ++token) {
    const int phase = token % 97;
    const bool repeated = phase >= 20 && phase < 60;
    if (repeated) {
      std::ranges::copy(inputs.qkv.rows(token - 1), inputs.qkv.rows(token).begin());
      std::ranges::fill(inputs.beta.rows(token), 6);
    }
    if (phase >= 70 && phase < 76) std::ranges::fill(inputs.qkv.rows(token), 0);
    const bool forgets_all = phase % 29 == 5 && !repeated;
    for (double& x : inputs.decay.rows(token)) {
      x = repeated ? x - 8 : x * 6;
      if (forgets_all && (!config.per_channel || random.uniform(0, 1) < 0.5)) x = 200;
    }
  }
}

}  // namespace

Inputs Inputs::slice(int first, int count) const {
  const auto part = [&](const Array& array) {
    return Array(array.tensor().slice(0, first, count));
  };
  return {part(qkv), part(gate), part(decay), part(beta)};
}

Inputs Inputs::rounded_for(const Config& config) const {
  return {qkv.rounded_to(config.dtype), gate.rounded_to(config.dtype),
          decay.rounded_to(config.f32_decay ? DType::kF32 : config.dtype),
          beta.rounded_to(config.f32_beta ? DType::kF32 : config.dtype)};
}

void Inputs::spoil(int first, int count) {
  for (Array* array : {&qkv, &gate, &decay, &beta}) {
    std::ranges::fill(array->rows(first, count), NAN);
  }
}

Weights random_weights(const Config& config, Random& random) {
  const int decays = config.value_heads * config.decays_per_head();
  Weights weights{Array::normal(random, {config.channels(), config.width}, 0.5),
                  Array::normal(random, {config.channels()}, 0.3),
                  Array(Dims{config.value_heads}),
                  Array(Dims{decays}),
                  Array(Dims{config.value_dim}),
                  Array(Dims{decays})};
  for (double& weight : weights.norm.values()) weight = random.uniform(0.5, 1.5);
  const bool bounded = config.gate == ops::DecayGate::kBounded;
  for (double& a_log : weights.a_log.values())
    a_log = std::log(random.uniform(1, bounded ? 2 : 16));
  for (int i = 0; i < decays; ++i) {
    const int head = i / config.decays_per_head();
    const double rate = std::exp(weights.a_log.values()[head]);
    const double forgetting = draw_forgetting(config, head, random);
    weights.forgetting.values()[i] = forgetting;
    // The gate's inverse, so that a zero input gives that decay.
    weights.dt_bias.values()[i] = bounded ? -std::log(-kLowerBound / forgetting - 1) / rate
                                          : std::log(std::expm1(forgetting / rate));
  }
  return weights;
}

Inputs random_inputs(const Config& config, const Weights& weights, int tokens, Random& random) {
  const std::span<const double> forgetting = weights.forgetting.values();
  Inputs inputs{Array::normal(random, {tokens, config.channels()}),
                Array::normal(random, {tokens, config.value_channels()}),
                Array::normal(random, {tokens, std::ssize(forgetting)}, 0.7),
                Array::normal(random, {tokens, config.value_heads})};
  if (config.stress) add_stress(config, inputs, tokens, random);
  if (config.gate == ops::DecayGate::kIdentity) {
    std::size_t index = 0;
    for (double& x : inputs.decay.values()) {
      x = -forgetting[index++ % forgetting.size()] * std::exp(x);
    }
  }
  if (!config.beta_sigmoid) {
    for (double& beta : inputs.beta.values()) beta = random.uniform(0, 2);
  }
  return inputs;
}

}  // namespace attnkit::test
