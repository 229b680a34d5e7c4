// What a kind of layer implements: a Blueprint from its config, and a LayerBody from its weights.
// model_config.cpp says which models have which kind; layer.cpp does what all kinds share.
#pragma once

#include <memory>
#include <utility>

#include "attnkit/layer.hpp"
#include "core/step.hpp"
#include "layers/weight_table.hpp"
#include "layers/weights.hpp"
#include "parallel/grid.hpp"

namespace attnkit {

/// Tensors without memory, for planning. Kernels choose by alignment, so they can lack it.
struct Placeholders {
  Device device;
  bool aligned;

  Tensor operator()(DType dtype, const Dims& shape) const {
    const std::uintptr_t address = aligned ? 0 : size_of(dtype);
    return {reinterpret_cast<void*>(address), dtype, shape, device};
  }
};

/// The arguments of Layer::forward.
struct LayerCall {
  const Batch& batch;
  Tensor input;
  const Cache& cache;
  Tensor output;
  Selection selection;
};

/// What a layer that selects its keys has besides.
class SparseLayer {
 public:
  virtual ~SparseLayer() = default;

  virtual void forward(Step& step, Context& context, const LayerCall& call) const = 0;
  virtual std::size_t workspace_bytes(Context& context, std::int64_t tokens, std::int64_t sequences,
                                      std::optional<std::int64_t> max_context) const = 0;
  /// That of SplitLayer::forward_pieces.
  virtual std::size_t workspace_bytes(Context& context, const detail::PieceTable& pieces,
                                      std::int64_t max_context) const = 0;
};

/// What a layer has whose sequences can be cut among prefill ranks.
class SplitLayer {
 public:
  virtual ~SplitLayer() = default;

  /// Checks the caller's batch, since the parts of the call run on batches that the step derives.
  virtual void check_call(const Step& step, const LayerCall& call,
                          const detail::PieceTable& pieces) const = 0;
  /// The batch has the split rows of all ranks, and the tensors have this rank's.
  virtual void forward_pieces(Step& step, Context& context, const LayerCall& call,
                              const detail::PieceTable& pieces) const = 0;
};

/// One rank's share of a layer, packed for a device. Immutable once loaded.
class detail::LayerBody {
 public:
  /// What all kinds have.
  struct Identity {
    LayerInfo info;
    DType dtype;
    Device device;
  };

  explicit LayerBody(Identity identity) : identity_(std::move(identity)) {}
  virtual ~LayerBody() = default;

  const Identity& identity() const { return identity_; }
  const parallel::Grid& grid() const { return grid_; }
  void join(parallel::Grid grid) { grid_ = std::move(grid); }

  virtual CacheSpec cache_spec(const CacheOptions& options) const = 0;
  /// `input` and `output` have been checked. A SparseLayer has its own, and keeps the default.
  virtual void forward(Step& /*step*/, const Batch& /*batch*/, const Tensor& /*input*/,
                       const Cache& /*cache*/, const Tensor& /*output*/) const {}
  /// The default refuses the call.
  virtual void commit(Step& step, const Batch& batch, const Tensor& kept, const Cache& cache) const;
  virtual void fold(Step& /*step*/, const Tensor& /*slots*/, const Cache& /*cache*/) const {}
  /// For a layer whose info has `sparsity`, or else null.
  virtual const SparseLayer* sparse() const { return nullptr; }
  /// For a layer that takes prefill ranks, or else null.
  virtual const SplitLayer* splits() const { return nullptr; }

 private:
  Identity identity_;
  parallel::Grid grid_;
};

/// Runs `work`, and puts the layer's index in front of any error.
template <class Work>
auto in_layer(int index, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    fail(error.kind(), "layer ", index, ": ", error.what());
  }
}

void check_layer_dtype(DType dtype, Device device);

/// A layer as its config describes it.
class Blueprint {
 public:
  virtual ~Blueprint() = default;

  virtual LayerInfo info(int index) const = 0;
  virtual WeightTable weight_table() const = 0;
  virtual std::unique_ptr<detail::LayerBody> build(Context& context,
                                                   const detail::LayerBody::Identity& identity,
                                                   const Weights& weights, int ranks) const = 0;
};

}  // namespace attnkit
