#include "attnkit/layer.hpp"

#include <algorithm>
#include <utility>

#include "core/context_state.hpp"
#include "core/elements.hpp"
#include "io/checkpoint_state.hpp"
#include "layers/layer_step.hpp"
#include "layers/model_config.hpp"
#include "parallel/agreement.hpp"
#include "parallel/pieces.hpp"

namespace attnkit {
namespace {

using detail::LayerBody;
using detail::PieceTable;

constexpr std::int64_t kPlanningDrafts = 1;

const LayerBody& checked(const std::shared_ptr<const LayerBody>& body) {
  require(body != nullptr, "the layer was moved from");
  return *body;
}

// With a tensor group's rank and size filled in.
LayerOptions checked_options(LayerOptions options, const Ranks& groups, Device device) {
  check_layer_dtype(options.dtype, device);
  int& rank = options.tensor_parallel_rank;
  int& ranks = options.tensor_parallel_size;
  require(ranks >= 1, "tensor_parallel_size must be at least 1, got ", ranks);
  require(rank >= 0 && rank < ranks, "tensor_parallel_rank must be from 0 to ", ranks - 1, ", got ",
          rank);
  if (const Communicator* group = groups.tensor.get()) {
    require(ranks == 1 || (ranks == group->size() && rank == group->rank()),
            "the options name tensor rank ", rank, " of ", ranks, ", but the group's is ",
            group->rank(), " of ", group->size());
    rank = group->rank();
    ranks = group->size();
  } else if (ranks > 1 && !options.partial_output) {
    fail(ErrorKind::kUnsupported, "summing over ", ranks,
         " ranks needs a tensor group; give one, or set partial_output and add the ranks' outputs");
  }
  return options;
}

void check_groups(const LayerBody& body, const Ranks& ranks) {
  const std::string& kind = body.identity().info.kind;
  if (ranks.prefill && body.splits() == nullptr) {
    fail(ErrorKind::kUnsupported, "prefill context parallelism is for KDA, GDN and sparse MLA, ",
         "but this layer is ", kind);
  }
  if (ranks.decode && body.sparse() == nullptr) {
    fail(ErrorKind::kUnsupported,
         "decode context parallelism is for sparse MLA, but this layer is ", kind);
  }
  constexpr std::int64_t kMaxInterleave = 1 << 16;
  require(ranks.interleave >= 1 && ranks.interleave <= kMaxInterleave,
          "interleave must be from 1 to ", kMaxInterleave, ", got ", ranks.interleave);
}

// What all ranks must have in common.
std::string settings_of(const LayerBody& body, const Context& context, const LayerOptions& options,
                        const Ranks& ranks) {
  const LayerInfo& info = body.identity().info;
  const auto size = [](const auto& group) { return group ? group->size() : 0; };
  const auto word = [](bool on) { return on ? "on" : "off"; };
  return concat("layer ", info.index, "\nkind ", info.kind, "\nhidden size ", info.hidden_size,
                "\n", info.description, "\ndtype ", options.dtype, "\na device like ",
                Device{context.device().kind}, "\nbatch_invariant ",
                word(detail::ContextState::of(context).batch_invariant), "\npartial_output ",
                word(options.partial_output), "\n", options.tensor_parallel_size, " tensor ranks\n",
                size(ranks.prefill), " prefill ranks\n", size(ranks.decode),
                " decode ranks\ninterleave ", ranks.interleave);
}

void forward_on_ranks(const LayerBody& body, Context& context, LayerCall call,
                      const Pieces* pieces) {
  const LayerInfo& info = body.identity().info;
  const auto forward = [&] {
    const PieceTable* table = pieces != nullptr ? &PieceTable::of(*pieces) : nullptr;
    if (table != nullptr) check_pieces(body, *table);
    // The rest of the batch decides whether a sequence would take the dense path.
    call.selection.force_sparse |=
        info.sparsity && detail::ContextState::of(context).batch_invariant;
    run_step(context, "forward",
             [&](Step& step) { forward_step(body, step, context, call, table); });
  };
  parallel::abort_on_failure(context, body.grid().ranks, [&] { in_layer(info.index, forward); });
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
                           std::int64_t sequences, const PieceTable* pieces = nullptr) {
  const LayerBody::Identity& layer = body.identity();
  std::size_t most = 0;
  for (const bool aligned : {true, false}) {
    const Placeholders tensor{layer.device, aligned};
    const Tensor rows = tensor(layer.dtype, {tokens, layer.info.hidden_size});
    const std::vector<Batch> batches = planning_batches(tensor, sequences);
    for (const Cache& cache : planning_caches(body, tensor)) {
      for (const Batch& batch : batches) {
        const auto forward = [&](Step& step) {
          forward_step(body, step, context, {batch, rows, cache, rows}, pieces);
        };
        most = std::max(most, plan_step(context, forward));
      }
    }
  }
  return most;
}

std::size_t sum_workspace(const LayerBody& body, std::int64_t tokens) {
  const LayerBody::Identity& layer = body.identity();
  Arena arena;
  if (body.grid().sums) arena.take(tokens * layer.info.hidden_size * size_of(layer.dtype));
  return arena.peak();
}

void check_query(const LayerBody& body, const Context& context, std::int64_t max_context) {
  require(max_context >= 0, "workspace_bytes: max_context must not be negative, got ", max_context);
  check_device(body, context.device());
}

std::size_t checked_workspace(const LayerBody& body, Context& context, std::int64_t tokens,
                              std::int64_t sequences, std::optional<std::int64_t> max_context) {
  return in_layer(body.identity().info.index, [&] {
    const auto in_range = [](std::int64_t count) { return count >= 0 && count < INT32_MAX; };
    require(in_range(tokens) && in_range(sequences),
            "workspace_bytes: tokens and sequences must be from 0 to ", INT32_MAX - 1, ", got ",
            tokens, " and ", sequences);
    check_query(body, context, max_context.value_or(0));
    const SparseLayer* sparse = body.sparse();
    if (sparse == nullptr) return plan_workspace(body, context, tokens, sequences);
    return std::max(sparse->workspace_bytes(context, tokens, sequences, max_context),
                    sum_workspace(body, tokens));
  });
}

std::size_t pieces_workspace(const LayerBody& body, Context& context, const PieceTable& pieces,
                             std::int64_t max_context) {
  check_query(body, context, max_context);
  check_pieces(body, pieces);
  const std::int64_t rows = std::ssize(pieces.rows);
  const std::int64_t sequences = std::ssize(pieces.lengths);
  const SparseLayer* sparse = body.sparse();
  if (sparse == nullptr) return plan_workspace(body, context, rows, sequences, &pieces);
  const Batch batch{.offsets = Placeholders{context.device(), true}(DType::kI32, {sequences + 1})};
  const std::size_t lists = plan_step(
      context, [&](Step& step) { parallel::divide(step, batch, pieces, /*paged=*/true); });
  return lists +
         std::max({sparse->workspace_bytes(context, pieces.whole_rows, sequences, max_context),
                   sparse->workspace_bytes(context, pieces, max_context),
                   sum_workspace(body, rows)});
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
  return load(context, checkpoint, index, options, {});
}

Layer Layer::load(Context& context, const Checkpoint& checkpoint, int index,
                  const LayerOptions& options, const Ranks& ranks) {
  return in_layer(index, [&] {
    LayerOptions own;
    std::unique_ptr<LayerBody> body;
    parallel::agree(context, ranks, [&] {
      own = checked_options(options, ranks, context.device());
      const auto blueprint = ModelConfig(config_of(checkpoint)).blueprint(index);
      const Weights weights(checkpoint, index, blueprint->weight_table(), own);
      body = blueprint->build(context, {blueprint->info(index), own.dtype, context.device()},
                              weights, own.tensor_parallel_size);
      check_groups(*body, ranks);
      return settings_of(*body, context, own, ranks);
    });
    parallel::Grid grid = parallel::Grid::arrange(context, ranks, own.tensor_parallel_rank);
    grid.sums = ranks.tensor && !own.partial_output;
    body->join(std::move(grid));
    return Layer(std::move(body));
  });
}

const LayerInfo& Layer::info() const { return checked(body_).identity().info; }

const Ranks& Layer::ranks() const { return checked(body_).grid().ranks; }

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

std::size_t Layer::workspace_bytes(Context& context, const Pieces& pieces,
                                   std::int64_t max_context) const {
  return in_layer(info().index, [&] {
    return pieces_workspace(*body_, context, PieceTable::of(pieces), max_context);
  });
}

void Layer::forward(Context& context, const Batch& batch, const Tensor& input, const Cache& cache,
                    const Tensor& output) const {
  forward(context, batch, input, cache, output, {});
}

void Layer::forward(Context& context, const Batch& batch, const Tensor& input, const Cache& cache,
                    const Tensor& output, const Selection& selection) const {
  forward_on_ranks(checked(body_), context, {batch, input, cache, output, selection}, nullptr);
}

void Layer::forward_pieces(Context& context, const Batch& batch, const Pieces& pieces,
                           const Tensor& input, const Cache& cache, const Tensor& output,
                           const Selection& selection) const {
  forward_on_ranks(checked(body_), context, {batch, input, cache, output, selection}, &pieces);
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
