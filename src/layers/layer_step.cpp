#include "layers/layer_step.hpp"

#include "ops/checker.hpp"
#include "ops/step_ops.hpp"
#include "parallel/moves.hpp"
#include "parallel/pieces.hpp"

namespace attnkit {
namespace {

using detail::LayerBody;
using detail::PieceTable;

void check_operands(const LayerBody& body, const Step& step, const LayerCall& call) {
  const LayerBody::Identity& layer = body.identity();
  check_device(body, step.backend.device());
  const ops::Checker check(step, "forward");
  const auto check_rows = [&](const char* name, const Tensor& tensor, ops::Axis tokens) {
    check.shape(name, tensor, {tokens, {"hidden_size", layer.info.hidden_size}});
    check.dtype(name, tensor, layer.dtype);
    check.last_axis_contiguous(name, tensor);
  };
  check_rows("input", call.input, {"tokens"});
  check_rows("output", call.output, {"tokens", call.input.size(0)});
  check.writable("output", call.output);
  const Batch& batch = call.batch;
  if (layer.info.paging && (batch.parents.defined() || batch.checkpoint_lengths.defined() ||
                            batch.checkpoint_slots.defined())) {
    fail(ErrorKind::kUnsupported, "forward: batch.parents and checkpoints are for KDA and GDN; a ",
         "paged layer does both by sharing pages, as SequencePool does");
  }
  const Selection& selection = call.selection;
  check.that(body.sparse() != nullptr ||
                 (!selection.indices.defined() && !selection.reuse && !selection.force_sparse),
             "a selection is for sparse MLA, but this layer is ", layer.info.kind);
}

void forward_whole(const LayerBody& body, Step& step, Context& context, const LayerCall& call) {
  const Arena::Scope scope(step.arena);
  if (const SparseLayer* sparse = body.sparse()) {
    sparse->forward(step, context, call);
  } else {
    body.forward(step, call.batch, call.input, call.cache, call.output);
  }
}

void forward_pieces(const LayerBody& body, Step& step, Context& context, const LayerCall& call,
                    const PieceTable& pieces) {
  const Arena::Scope scope(step.arena);
  const ops::Checker check(step, "forward");
  const std::int64_t held = std::ssize(pieces.rows);
  const std::int64_t padding = call.input.size(0) - held;
  check.that(padding >= 0, "input needs the ", held, " rows that this rank holds, got shape ",
             call.input.shape());
  parallel::check_lengths(check, call.batch, pieces);
  body.splits()->check_call(step, call, pieces);

  const parallel::DerivedLists derived(step);
  const LayerInfo& info = body.identity().info;
  const auto [whole, split] = parallel::divide(step, call.batch, pieces, info.paging.has_value());
  const Selection& selection = call.selection;
  const auto part = [&](const Batch& batch, std::int64_t first, std::int64_t rows) {
    const auto of = [&](const Tensor& it) { return it.defined() ? it.slice(0, first, rows) : it; };
    return LayerCall{batch, of(call.input), call.cache, of(call.output),
                     Selection{of(selection.indices), selection.reuse, selection.force_sparse}};
  };
  // It runs even without rows, as it checks the pools.
  forward_whole(body, step, context, part(whole, 0, pieces.whole_rows));
  if (pieces.split_rows > 0) {
    body.splits()->forward_pieces(step, context, part(split, pieces.whole_rows, pieces.own_rows()),
                                  pieces);
  }
  parallel::fill(step, call.output.slice(0, held, padding), 0);
  if (selection.indices.defined() && info.sparsity->owns_indexer && !selection.reuse) {
    parallel::fill(step, selection.indices.slice(0, held, padding), -1);
  }
}

}  // namespace

void check_device(const LayerBody& body, Device device) {
  require(device == body.identity().device, "it was loaded for ", body.identity().device,
          ", but the context is on ", device);
}

void check_pieces(const LayerBody& body, const PieceTable& pieces) {
  const Communicator* group = body.grid().ranks.prefill.get();
  require(group != nullptr, "it was loaded without prefill ranks, so it takes no pieces");
  require(pieces.rank == group->rank() && pieces.ranks == group->size() &&
              pieces.pieces_per_rank == parallel::pieces_per_rank(body.identity().info) &&
              pieces.device == body.identity().device,
          "the pieces were cut for another kind of layer, another rank or another device");
}

void forward_step(const LayerBody& body, Step& step, Context& context, const LayerCall& call,
                  const PieceTable* pieces) {
  check_operands(body, step, call);
  Tensor output = call.output;
  if (pieces != nullptr) {
    forward_pieces(body, step, context, call, *pieces);
    output = output.slice(0, 0, std::ssize(pieces->rows));
  } else {
    forward_whole(body, step, context, call);
  }
  if (body.grid().sums) parallel::all_reduce(step, context, *body.grid().ranks.tensor, output);
}

}  // namespace attnkit
