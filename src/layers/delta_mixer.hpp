// What KDA and GDN layers share: their sizes, pools, and all between their projections.
#pragma once

#include <cstdint>

#include "attnkit/layer.hpp"
#include "core/step.hpp"
#include "layers/weights.hpp"

namespace attnkit {

struct DeltaSizes {
  static constexpr std::int64_t kMaxHeads = 4096;

  std::int64_t hidden = 0;
  std::int64_t key_heads = 0;
  std::int64_t value_heads = 0;
  std::int64_t key_dim = 0;
  std::int64_t value_dim = 0;
  std::int64_t conv_width = 0;

  std::int64_t keys() const { return key_heads * key_dim; }
  std::int64_t values() const { return value_heads * value_dim; }
  std::int64_t channels() const { return 2 * keys() + values(); }
};

struct DeltaConfig {
  DeltaSizes sizes;
  bool channel_decay = false;  // one decay per key channel, or one per head
  bool joined_conv_pool = true;
  bool conv_silu = true;
  float lower_bound = 0;  // negative for the bounded decay gate
  float epsilon = 0;
  ops::GateActivation output_gate = ops::GateActivation::kSilu;

  LayerInfo info(int index, const char* kind) const;
  /// The same with one rank's heads.
  DeltaConfig share(int ranks) const;
  CacheSpec cache_spec(const CacheOptions& options, DType working_type) const;
};

/// The projections of the hidden state, each [tokens, its width].
struct DeltaInputs {
  Tensor q, k, v, decay, beta, gate;
};

class DeltaMixer {
 public:
  /// Takes the parts q_conv, k_conv, v_conv, a_log, dt_bias and norm.
  DeltaMixer(Context& context, const Weights& weights, const DeltaConfig& config,
             DType activations);

  CacheSpec cache_spec(const CacheOptions& options) const {
    return config_.cache_spec(options, working_type_);
  }
  /// The operation's output is in the workspace.
  ops::DeltaMixerArgs arguments(Step& step, const DeltaInputs& inputs, const Cache& cache) const;
  /// Inputs in the workspace, with undefined contents.
  DeltaInputs blank_inputs(Step& step, std::int64_t tokens) const;
  void commit(Step& step, const Batch& batch, const Tensor& kept, const Cache& cache) const;
  void fold(Step& step, const Tensor& slots, const Cache& cache) const;

 private:
  void take_pools(const Step& step, const Cache& cache, ops::DeltaMixerArgs& args) const;

  DeltaConfig config_;
  DType working_type_;
  Buffer filter_;
  Buffer a_log_;
  Buffer dt_bias_;
  Buffer norm_;
};

}  // namespace attnkit
