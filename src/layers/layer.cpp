#include "attnkit/layer.hpp"

#include <algorithm>
#include <utility>

#include "core/context_state.hpp"
#include "core/elements.hpp"
#include "io/checkpoint_state.hpp"
#include "layers/layer_body.hpp"
#include "layers/model_config.hpp"
#include "ops/checker.hpp"

namespace attnkit {
namespace {

using detail::LayerBody;

constexpr std::int64_t kPlanningDrafts = 1;

const LayerBody& checked(const std::shared_ptr<const LayerBody>& body) {
  require(body != nullptr, "the layer was moved from");
  return *body;
}

void check_options(const LayerOptions& options, Device device) {
  check_layer_dtype(options.dtype, device);
  const int ranks = options.tensor_parallel_size;
  require(ranks >= 1, "tensor_parallel_size must be at least 1, got ", ranks);
  require(options.tensor_parallel_rank >= 0 && options.tensor_parallel_rank < ranks,
          "tensor_parallel_rank must be from 0 to ", ranks - 1, ", got ",
          options.tensor_parallel_rank);
  if (ranks > 1 && !options.partial_output) {
    fail(ErrorKind::kUnsupported, "summing over ", ranks,
         " ranks is not supported yet; set partial_output and add the ranks' outputs");
  }
}

void check_device(const LayerBody& body, Device device) {
  require(device == body.identity().device, "it was loaded for ", body.identity().device,
          ", but the context is on ", device);
}

void check_and_forward(const LayerBody& body, Step& step, const Batch& batch, const Tensor& input,
                       const Cache& cache, const Tensor& output, const Selection& selection = {}) {
  const LayerBody::Identity& layer = body.identity();
  check_device(body, step.backend.device());
  const ops::Checker check(step, "forward");
  const auto check_rows = [&](const char* name, const Tensor& tensor, ops::Axis tokens) {
    check.shape(name, tensor, {tokens, {"hidden_size", layer.info.hidden_size}});
    check.dtype(name, tensor, layer.dtype);
    check.last_axis_contiguous(name, tensor);
  };
  check_rows("input", input, {"tokens"});
  check_rows("output", output, {"tokens", input.size(0)});
  check.writable("output", output);
  if (layer.info.paging && (batch.parents.defined() || batch.checkpoint_lengths.defined() ||
                            batch.checkpoint_slots.defined())) {
    fail(ErrorKind::kUnsupported, "forward: batch.parents and checkpoints are for KDA and GDN; a ",
         "paged layer does both by sharing pages, as SequencePool does");
  }
  if (const SparseLayer* sparse = body.sparse()) {
    sparse->forward(step, batch, input, cache, output, selection);
    return;
  }
  check.that(!selection.indices.defined() && !selection.reuse && !selection.force_sparse,
             "a selection is for sparse MLA, but this layer is ", layer.info.kind);
  body.forward(step, batch, input, cache, output);
}

// Decode and not, each with and without speculative sequences among the others.
std::vector<Batch> planning_batches(const Placeholders& tensor, std::int64_t sequences) {
  std::vector<Batch> batches;
  for (const bool speculation : {false, true}) {
    Batch batch{.offsets = tensor(DType::kI32, {sequences + 1}),
                .slots = tensor(DType::kI32, {sequences, 1 + kPlanningDrafts}),
                .context_lengths = tensor(DType::kI32, {sequences}),
                .kv_pages = {tensor(DType::kI32, {sequences, 1})},
                .conv_pages = {tensor(DType::kI32, {sequences, 1})}};
    if (speculation) {
      batch.accepted = tensor(DType::kI32, {sequences});
      batch.speculative = tensor(DType::kBool, {sequences});
    }
    batches.push_back(batch);
    batch.max_length = 1;
    batches.push_back(batch);
  }
  return batches;
}

// Both state orders, with the pools in our types and in one that is not the activations'. A paged
// layer's workspace does not depend on its pools.
std::vector<Cache> planning_caches(const LayerBody& body, const Placeholders& tensor) {
  const DType foreign = body.identity().dtype == DType::kBF16 ? DType::kF16 : DType::kBF16;
  std::vector<Cache> caches;
  for (const StateOrder order : {StateOrder::kValueKey, StateOrder::kKeyValue}) {
    const CacheSpec spec =
        body.cache_spec({.slots = 2, .draft_tokens = kPlanningDrafts, .state_order = order});
    for (const bool our_types : {true, false}) {
      Cache& cache = caches.emplace_back(order);
      for (const PoolSpec& pool : spec.pools) {
        cache.bind(pool.name, tensor(our_types ? pool.dtype : foreign, pool.shape));
      }
      if (body.identity().info.paging) return caches;
    }
  }
  return caches;
}

// The most that any case takes, over those that change which kernels run.
std::size_t plan_workspace(const LayerBody& body, Context& context, std::int64_t tokens,
                           std::int64_t sequences) {
  const LayerBody::Identity& layer = body.identity();
  std::size_t most = 0;
  for (const bool aligned : {true, false}) {
    const Placeholders tensor{layer.device, aligned};
    const Tensor rows = tensor(layer.dtype, {tokens, layer.info.hidden_size});
    const std::vector<Batch> batches = planning_batches(tensor, sequences);
    for (const Cache& cache : planning_caches(body, tensor)) {
      for (const Batch& batch : batches) {
        const auto forward = [&](Step& step) {
          check_and_forward(body, step, batch, rows, cache, rows);
        };
        most = std::max(most, plan_step(context, forward));
      }
    }
  }
  return most;
}

std::size_t checked_workspace(const LayerBody& body, Context& context, std::int64_t tokens,
                              std::int64_t sequences, std::optional<std::int64_t> max_context) {
  return in_layer(body.identity().info.index, [&] {
    const auto in_range = [](std::int64_t count) { return count >= 0 && count < INT32_MAX; };
    require(in_range(tokens) && in_range(sequences),
            "workspace_bytes: tokens and sequences must be from 0 to ", INT32_MAX - 1, ", got ",
            tokens, " and ", sequences);
    require(max_context.value_or(0) >= 0, "workspace_bytes: max_context must not be negative, got ",
            max_context.value_or(0));
    check_device(body, context.device());
    const SparseLayer* sparse = body.sparse();
    return sparse != nullptr ? sparse->workspace_bytes(context, tokens, sequences, max_context)
                             : plan_workspace(body, context, tokens, sequences);
  });
}

}  // namespace

void LayerBody::commit(Step& /*step*/, const Batch& /*batch*/, const Tensor& /*kept*/,
                       const Cache& /*cache*/) const {
  fail(ErrorKind::kUnsupported, "commit: a layer of kind '", identity_.info.kind,
       "' drops drafts by a shorter context in the next call");
}

void check_layer_dtype(DType dtype, Device device) {
  require(dtype == DType::kF64 ? device.kind == DeviceKind::kReference : is_floating(dtype),
          "dtype must be bf16, f16 or f32 on ", device, ", got ", dtype);
}

std::vector<LayerInfo> describe_layers(const Checkpoint& checkpoint) {
  const ModelConfig model(config_of(checkpoint));
  std::vector<LayerInfo> layers;
  for (int index = 0; index < model.layer_count(); ++index) {
    try {
      layers.push_back(model.blueprint(index)->info(index));
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kUnsupported) throw;
      const std::int64_t hidden_size = model.fields()["hidden_size"] ? model.hidden_size() : 0;
      layers.push_back({index, model.layer_type(index), false, error.what(), hidden_size});
    }
  }
  return layers;
}

Layer::Layer(std::shared_ptr<const LayerBody> body) : body_(std::move(body)) {}

Layer Layer::load(Context& context, const Checkpoint& checkpoint, int index,
                  const LayerOptions& options) {
  return in_layer(index, [&] {
    check_options(options, context.device());
    const auto blueprint = ModelConfig(config_of(checkpoint)).blueprint(index);
    const Weights weights(checkpoint, index, blueprint->weight_table(), options);
    return Layer(blueprint->build(context,
                                  {blueprint->info(index), options.dtype, context.device()},
                                  weights, options.tensor_parallel_size));
  });
}

const LayerInfo& Layer::info() const { return checked(body_).identity().info; }

DType Layer::dtype() const { return checked(body_).identity().dtype; }

Device Layer::device() const { return checked(body_).identity().device; }

CacheSpec Layer::cache_spec(const CacheOptions& options) const {
  return in_layer(info().index, [&] { return body_->cache_spec(options); });
}

std::size_t Layer::workspace_bytes(Context& context, std::int64_t tokens,
                                   std::int64_t sequences) const {
  return checked_workspace(checked(body_), context, tokens, sequences, std::nullopt);
}

std::size_t Layer::workspace_bytes(Context& context, std::int64_t tokens, std::int64_t sequences,
                                   std::int64_t max_context) const {
  return checked_workspace(checked(body_), context, tokens, sequences, max_context);
}

void Layer::forward(Context& context, const Batch& batch, const Tensor& input, const Cache& cache,
                    const Tensor& output) const {
  forward(context, batch, input, cache, output, {});
}

void Layer::forward(Context& context, const Batch& batch, const Tensor& input, const Cache& cache,
                    const Tensor& output, const Selection& selection) const {
  in_layer(info().index, [&] {
    Selection own = selection;
    // The rest of the batch decides whether a sequence would take the dense path.
    own.force_sparse |= info().sparsity && detail::ContextState::of(context).batch_invariant;
    run_step(context, "forward", [&](Step& step) {
      check_and_forward(*body_, step, batch, input, cache, output, own);
    });
  });
}

void Layer::commit(Context& context, const Batch& batch, const Tensor& kept,
                   const Cache& cache) const {
  in_layer(info().index, [&] {
    check_device(*body_, context.device());
    run_step(context, "commit", [&](Step& step) { body_->commit(step, batch, kept, cache); });
  });
}

void Layer::fold(Context& context, const Tensor& slots, const Cache& cache) const {
  in_layer(info().index, [&] {
    check_device(*body_, context.device());
    run_step(context, "fold", [&](Step& step) { body_->fold(step, slots, cache); });
  });
}

}  // namespace attnkit
