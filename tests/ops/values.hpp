// Seeded inputs and weights in fp64, already rounded to the types that the device will get.
#pragma once

#include "ops/scenario.hpp"
#include "support/host_tensors.hpp"

namespace attnkit::test {

constexpr float kLowerBound = -5;

struct Weights {
  Array filter;   // [channels, width]
  Array bias;     // [channels]
  Array a_log;    // [value_heads]
  Array dt_bias;  // [value_heads * decays_per_head]
  Array norm;     // [value_dim]
  /// The usual -log(decay) of each entry of dt_bias. Some heads remember for hundreds of tokens.
  Array forgetting;
};

struct Inputs {
  Array qkv;    // [tokens, channels]
  Array gate;   // [tokens, value_heads * value_dim]
  Array decay;  // [tokens, value_heads * decays_per_head]
  Array beta;   // [tokens, value_heads]

  Inputs slice(int first, int count) const;
  Inputs rounded_for(const Config& config) const;
  /// Fills the rows with NaN.
  void spoil(int first, int count);
};

Weights random_weights(const Config& config, Random& random);
Inputs random_inputs(const Config& config, const Weights& weights, int tokens, Random& random);

}  // namespace attnkit::test
