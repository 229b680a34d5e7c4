// The operations between a delta-rule layer's projections, for engines that keep their own
// projections and pools.
//
// Activations are bf16, fp16 or fp32, of one type within a call. Their last axis is contiguous and
// every other stride is free. A tensor over value heads may split that axis in two,
// [tokens, key_heads, value_heads / key_heads, ...], which describes projections that are
// interleaved by key head. Weights are contiguous fp32.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "attnkit/batch.hpp"
#include "attnkit/context.hpp"
#include "attnkit/tensor.hpp"

namespace attnkit {

/// The last two axes of a recurrent pool. The shape cannot tell when both sizes are equal.
enum class StateOrder : std::uint8_t {
  kValueKey,  // [slots, value_heads, value_dim, key_dim], as in vLLM
  kKeyValue,  // [slots, value_heads, key_dim, value_dim], as in transformers
};

namespace ops {

struct ConvFilter {
  Tensor weight;  // [channels, width]; the last tap meets the current token
  Tensor bias;    // optional [channels]
  bool silu = true;
};

/// A depthwise causal convolution over each sequence.
struct CausalConvArgs {
  Tensor input;  // [tokens, channels]
  ConvFilter filter;
  /// [slots, width - 1 + drafts, channels], any strides and floating type; updated in place. It
  /// holds raw inputs, oldest first. Inputs are rounded to its type, so cuts do not matter.
  Tensor history;
  Tensor output;  // [tokens, channels]; not the input
};

/// How the `decay` input x becomes a log-decay.
enum class DecayGate : std::uint8_t {
  kIdentity,  // x, which must not be positive
  kSoftplus,  // -exp(a_log) * softplus(x + dt_bias)
  kBounded,   // lower_bound * sigmoid(exp(a_log) * (x + dt_bias))
};

/// The gated delta rule. q and k are L2-normalised, and q is scaled by key_dim^-1/2.
struct DeltaRuleArgs {
  Tensor q;  // [tokens, key_heads, key_dim]
  Tensor k;  // [tokens, key_heads, key_dim]
  Tensor v;  // [tokens, value_heads, value_dim]; head h reads key head h / (heads per key head)

  /// Give exactly one. These and `beta` have the activations' type or fp32.
  Tensor head_decay;     // [tokens, value_heads], any strides, as in GDN
  Tensor channel_decay;  // [tokens, value_heads, key_dim], as in KDA
  DecayGate decay_gate = DecayGate::kSoftplus;
  Tensor a_log;           // [value_heads]; not for kIdentity
  Tensor dt_bias;         // [value_heads] or [value_heads, key_dim], like the decay; likewise
  float lower_bound = 0;  // negative; only for kBounded

  Tensor beta;               // [tokens, value_heads], any strides
  bool beta_sigmoid = true;  // if false, `beta` is the write strength itself, in [0, 2]

  /// The recurrent pool: fp32, bf16 or fp16, last axis contiguous; updated in place.
  Tensor state;
  StateOrder state_order = StateOrder::kValueKey;

  Tensor output;  // [tokens, value_heads, value_dim]; none of the inputs

  /// Optional: fp32, of `ring_shape`, contiguous within a slot. It takes the latest updates, which
  /// `state` lacks until they are folded in. Zeros make an empty ring.
  Tensor ring;
};

enum class GateActivation : std::uint8_t { kSilu, kSigmoid };

/// weight * x / sqrt(mean(x^2) + epsilon) * activation(gate), per head. Where x is zero the result
/// is zero whatever the gate holds, so padding rows stay zero.
struct OutputNorm {
  Tensor gate;    // shaped like x
  Tensor weight;  // [dim]
  float epsilon = 1e-6F;
  GateActivation activation = GateActivation::kSilu;
};

struct GatedNormArgs {
  Tensor input;  // [tokens, heads, dim]
  OutputNorm norm;
  Tensor output;  // [tokens, heads, dim]; may be the input
};

/// Convolution, delta rule and gated norm: all that lies between a layer's projections.
struct DeltaMixerArgs {
  DeltaRuleArgs rule;  // q, k and v before the convolution; `output` receives the normed result
  ConvFilter filter;   // channels ordered [all q | all k | all v], however q, k and v are laid out
  /// As CausalConvArgs::history, for each part's channels: three pools, or slices of one.
  Tensor q_history;
  Tensor k_history;
  Tensor v_history;
  OutputNorm norm;
};

/// The ring for `rule.state`, in `rule.state_order` and with `rule`'s kind of decay, on which a
/// sequence can verify 1 + draft_tokens tokens. It reads only shapes.
Dims ring_shape(const DeltaRuleArgs& rule, std::int64_t draft_tokens);

/// Keeps one path of the drafts that each speculative sequence of the batch has just verified.
struct CommitArgs {
  /// [sequences] int32: one more than the index of the path's last token, or 0 to keep nothing. In
  /// a chain, that is the number of tokens kept.
  Tensor kept;
  Tensor ring;
  /// The histories of the convolutions that took the drafts; any may be left out.
  std::array<Tensor, 3> histories;
  std::int64_t conv_width = 0;  // needed with a history
};

/// Brings some slots of the recurrent pool up to date, and empties their rings.
struct FoldArgs {
  Tensor slots;  // [count] int32, any stride; negative ones are skipped
  Tensor state;
  StateOrder state_order = StateOrder::kValueKey;
  Tensor ring;
};

void causal_conv(Context& context, const Batch& batch, const CausalConvArgs& args);
void delta_rule(Context& context, const Batch& batch, const DeltaRuleArgs& args);
void gated_norm(Context& context, const GatedNormArgs& args);
void delta_mixer(Context& context, const Batch& batch, const DeltaMixerArgs& args);
/// `batch` is the one that was verified. Neither of these needs a workspace.
void commit(Context& context, const Batch& batch, const CommitArgs& args);
void fold(Context& context, const FoldArgs& args);

/// The workspace that the call needs. It checks shapes and types as the call would, but reads no
/// tensor, so data pointers may be null. `gated_norm` needs none.
std::size_t workspace_bytes(Context& context, const Batch& batch, const CausalConvArgs& args);
std::size_t workspace_bytes(Context& context, const Batch& batch, const DeltaRuleArgs& args);
std::size_t workspace_bytes(Context& context, const Batch& batch, const DeltaMixerArgs& args);

}  // namespace ops
}  // namespace attnkit
