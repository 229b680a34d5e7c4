#pragma once

#include "layers/delta_mixer.hpp"
#include "layers/layer_body.hpp"
#include "layers/projection.hpp"

namespace attnkit {

/// A KDA or GDN layer, apart from the projections of its input.
class DeltaLayer : public detail::LayerBody, public SplitLayer {
 public:
  DeltaLayer(Context& context, const Identity& identity, const Weights& weights,
             const DeltaConfig& config);

  CacheSpec cache_spec(const CacheOptions& options) const final;
  void forward(Step& step, const Batch& batch, const Tensor& input, const Cache& cache,
               const Tensor& output) const final;
  void commit(Step& step, const Batch& batch, const Tensor& kept, const Cache& cache) const final;
  void fold(Step& step, const Tensor& slots, const Cache& cache) const final;

  const SplitLayer* splits() const final { return this; }
  void check_call(const Step& step, const LayerCall& call,
                  const detail::PieceTable& pieces) const final;
  void forward_pieces(Step& step, Context& context, const LayerCall& call,
                      const detail::PieceTable& pieces) const final;

 private:
  /// Into the workspace.
  virtual DeltaInputs project(Step& step, const Tensor& input) const = 0;

  DeltaMixer mixer_;
  Projection out_;
};

}  // namespace attnkit
