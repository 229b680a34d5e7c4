#include "layers/delta_layer.hpp"

#include "ops/step_ops.hpp"
#include "parallel/hand_over.hpp"
#include "parallel/moves.hpp"

namespace attnkit {

DeltaLayer::DeltaLayer(Context& context, const Identity& identity, const Weights& weights,
                       const DeltaConfig& config)
    : LayerBody(identity),
      mixer_(context, weights, config, identity.dtype),
      out_(context, weights, {"out"}, identity.dtype) {}

CacheSpec DeltaLayer::cache_spec(const CacheOptions& options) const {
  return mixer_.cache_spec(options);
}

void DeltaLayer::forward(Step& step, const Batch& batch, const Tensor& input, const Cache& cache,
                         const Tensor& output) const {
  const ops::DeltaMixerArgs args = mixer_.arguments(step, project(step, input), cache);
  ops::delta_mixer(step, batch, args);
  ops::linear(step, parallel::joined_heads(args.rule.output), out_.matrix(), output);
}

void DeltaLayer::commit(Step& step, const Batch& batch, const Tensor& kept,
                        const Cache& cache) const {
  mixer_.commit(step, batch, kept, cache);
}

void DeltaLayer::fold(Step& step, const Tensor& slots, const Cache& cache) const {
  mixer_.fold(step, slots, cache);
}

// It plans the mixer as one rank alone would, in a workspace that only counts.
void DeltaLayer::check_call(const Step& step, const LayerCall& call,
                            const detail::PieceTable& pieces) const {
  if (!step.planning) return;
  KernelLog unused;
  Step trial{step.backend, step.stream, Arena(), unused, true, step.has_data, step.host_copies};
  const ops::DeltaMixerArgs args =
      mixer_.arguments(trial, mixer_.blank_inputs(trial, pieces.tokens()), call.cache);
  ops::delta_mixer(trial, call.batch, args);
  parallel::check_delta_batch(trial, call.batch, pieces, args);
}

void DeltaLayer::forward_pieces(Step& step, Context& context, const LayerCall& call,
                                const detail::PieceTable& pieces) const {
  const ops::DeltaMixerArgs args = mixer_.arguments(step, project(step, call.input), call.cache);
  parallel::mix_pieces(step, context, *grid().ranks.prefill, call.batch, pieces, args);
  ops::linear(step, parallel::joined_heads(args.rule.output), out_.matrix(), call.output);
}

}  // namespace attnkit
