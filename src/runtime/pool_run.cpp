// Runs a planned call: the copies of shared pages, then each pass.
#include <algorithm>
#include <functional>

#include "core/context_state.hpp"
#include "core/indexed_copy.hpp"
#include "ops/checker.hpp"
#include "ops/step_ops.hpp"
#include "parallel/agreement.hpp"
#include "runtime/pool_state.hpp"

namespace attnkit {
namespace pooling {
namespace {

using detail::ContextState;

// The tensors of a call.
struct Operands {
  Tensor input, output;
  Selection selection;
};

IndexedEntries entries_of(const Tensor& tensor, const Tensor& numbers) {
  return {static_cast<std::byte*>(tensor.data()),
          tensor.stride(0) * static_cast<std::int64_t>(size_of(tensor.dtype())), tensor.size(0),
          static_cast<const std::int32_t*>(numbers.data())};
}

const PlannedCall& current(const PoolState& pool, const std::shared_ptr<const PlannedCall>& call) {
  require(call != nullptr && call->before == pool.books,
          "the plan is stale, or belongs to another pool");
  return *call;
}

void check_shapes(const PoolState& pool, const Context& context, const PlannedCall& call,
                  const Tensor& table, const Operands& operands) {
  pool.check_device(context);
  const Dims entries = {std::ssize(call.table)};
  require(table.shape() == entries, "table must be a copy of the plan's, of shape ", entries,
          ", got ", table.shape());
  for (const auto& [name, rows] :
       {std::pair{"input", &operands.input}, {"output", &operands.output}}) {
    require(rows->rank() == 2 && rows->size(0) == call.rows, name, " must be [tokens=", call.rows,
            ", hidden_size], as ", call.pieces ? "this rank holds" : "the lengths add up to",
            " that, got ", rows->shape());
  }
}

// The layer checks the rest, but only after pages and rows have been copied.
void check_operands(const PoolState& pool, const Step& step, const PlannedCall& call,
                    const Tensor& table, const Operands& operands) {
  const ops::Checker check(step, "forward");
  check.shape("table", table, {{"entries"}});
  check.dtype("table", table, DType::kI32);
  check.last_axis_contiguous("table", table);
  if (call.sources.count == 0) return;
  const auto check_rows = [&](const char* name, const Tensor& rows, ops::Axis width, DType dtype) {
    check.shape(name, rows, {{"tokens"}, width});
    check.that(rows.size(0) >= call.rows, name, " needs ", call.rows, " rows, got ", rows.shape());
    check.dtype(name, rows, dtype);
    check.last_axis_contiguous(name, rows);
  };
  const LayerInfo& info = pool.layer.info();
  check_rows("input", operands.input, {"hidden_size", info.hidden_size}, pool.layer.dtype());
  check_rows("output", operands.output, {"hidden_size", info.hidden_size}, pool.layer.dtype());
  check.writable("output", operands.output);
  const Tensor& indices = operands.selection.indices;
  if (!info.sparsity || !indices.defined()) return;
  check_rows("selection.indices", indices, {"top_k", info.sparsity->top_k}, DType::kI32);
}

void run_pass(const PoolState& pool, Context& context, const Pass& pass, const Tensor& table,
              const Operands& operands, const std::optional<Pieces>& pieces = std::nullopt) {
  // They go to free pages, so it does no harm if the layer then refuses.
  for (const PoolSpec& spec : pool.spec.pools) {
    const PageCopies& copies = spec.name == kConvPool ? pass.conv_copies : pass.kv_copies;
    if (copies.to.count == 0) continue;
    const Tensor& pages = pool.cache.pool(spec.name);
    copy_entries(context, pages, copies.to.in(table), pages, copies.from.in(table));
  }
  if (pieces) {
    pool.layer.forward_pieces(context, pass.batch(table), *pieces, operands.input, pool.cache,
                              operands.output, operands.selection);
    return;
  }
  pool.layer.forward(context, pass.batch(table), operands.input.slice(0, pass.first_row, pass.rows),
                     pool.cache, operands.output.slice(0, pass.first_row, pass.rows),
                     operands.selection);
}

// Room for the rows of paths, in the workspace.
Operands take_path_rows(const PoolState& pool, Step& step, std::int64_t rows) {
  const LayerInfo& info = pool.layer.info();
  const Dims shape = {rows, info.hidden_size};
  return {
      ops::scratch(step, pool.layer.dtype(), shape),
      ops::scratch(step, pool.layer.dtype(), shape),
      {info.sparsity ? ops::scratch(step, DType::kI32, {rows, info.sparsity->top_k}) : Tensor()}};
}

// Keeps the start of a context's workspace from the calls that it makes.
class WorkspaceLoan {
 public:
  WorkspaceLoan(ContextState& state, std::size_t bytes)
      : state_(state), start_(state.workspace), bytes_(bytes) {
    state.workspace = static_cast<std::byte*>(start_) + bytes;
    state.workspace_bytes -= bytes;
  }
  WorkspaceLoan(const WorkspaceLoan&) = delete;
  WorkspaceLoan& operator=(const WorkspaceLoan&) = delete;
  ~WorkspaceLoan() {
    state_.workspace = start_;
    state_.workspace_bytes += bytes_;
  }

 private:
  ContextState& state_;
  void* start_;
  std::size_t bytes_;
};

void run_paths(const PoolState& pool, Context& context, const PlannedCall& call,
               const Tensor& table, const Operands& given) {
  ContextState& state = ContextState::of(context);
  const Pass& pass = call.passes.front();
  require_workspace(state, "verify",
                    plan_step(context, [&](Step& step) { take_path_rows(pool, step, pass.rows); }));
  Step step{*state.backend, state.stream, Arena(state.workspace, state.workspace_bytes),
            state.log,      false,        true};
  Operands paths = take_path_rows(pool, step, pass.rows);
  const Tensor lists = paths.selection.indices;
  paths.selection = given.selection;
  const WorkspaceLoan loan(state, step.arena.peak());

  const std::optional<Sparsity>& sparsity = pool.layer.info().sparsity;
  const bool has_lists = sparsity && given.selection.indices.defined();
  const bool writes_lists = has_lists && sparsity->owns_indexer && !given.selection.reuse;
  if (has_lists) paths.selection.indices = lists;
  copy_entries(context, paths.input, {}, given.input, call.sources.in(table));
  if (has_lists && !writes_lists) {
    copy_entries(context, lists, {}, given.selection.indices, call.sources.in(table));
  }
  run_pass(pool, context, pass, table, paths);
  copy_entries(context, given.output, {}, paths.output, call.results.in(table));
  if (writes_lists)
    copy_entries(context, given.selection.indices, {}, lists, call.results.in(table));
}

}  // namespace

void copy_entries(Context& context, const Tensor& to, const Tensor& to_numbers, const Tensor& from,
                  const Tensor& from_numbers) {
  ContextState& state = ContextState::of(context);
  Step step{*state.backend, state.stream, Arena(), state.log, state.validating, true};
  const std::int64_t count = (from_numbers.defined() ? from_numbers : from).size(0);
  const auto bytes = static_cast<std::int64_t>(from.select(0, 0).numel() * size_of(from.dtype()));
  state.backend->indexed_copy(step, {entries_of(to, to_numbers), entries_of(from, from_numbers),
                                     static_cast<int>(count), bytes});
}

std::size_t path_workspace_bytes(const PoolState& pool, Context& context, std::int64_t tokens) {
  const std::int64_t drafts = std::min(tokens, pool.options.sequences * pool.max_drafts());
  // The paths of n drafts have at most (n + 1)^2 / 4 rows: half a stem, and half leaves on it.
  const std::int64_t rows = drafts * (std::min(drafts, pool.max_drafts()) + 3) / 4;
  return plan_step(context, [&](Step& step) { take_path_rows(pool, step, rows); }) +
         pool.layer.workspace_bytes(context, rows, drafts, pool.options.tokens);
}

}  // namespace pooling

void SequencePool::run(Context& context, const Plan& plan, const Tensor& table, const Tensor& input,
                       const Tensor& output, const Selection& selection) const {
  const detail::PoolState& pool = state();
  parallel::abort_on_failure(context, pool.layer.ranks(), [&] {
    const detail::PlannedCall& call = pooling::current(pool, plan.call_);
    const pooling::Operands operands{input, output, selection};
    pooling::check_shapes(pool, context, call, table, operands);
    if (call.passes.empty()) return;
    plan_step(
        context,
        [&](const Step& step) { pooling::check_operands(pool, step, call, table, operands); },
        /*has_data=*/true);
    if (call.sources.count > 0) {
      pooling::run_paths(pool, context, call, table, operands);
      return;
    }
    // Whatever else a later pass would refuse, the first one refuses too.
    if (call.passes.size() > 1) {
      require_workspace(detail::ContextState::of(context), "forward",
                        workspace_bytes(context, call.rows));
    }
    for (const pooling::Pass& pass : call.passes)
      pooling::run_pass(pool, context, pass, table, operands, call.pieces);
  });
}

void SequencePool::commit(const Plan& plan) {
  detail::PoolState& own = state();
  own.books = pooling::current(own, plan.call_).after;
}

void SequencePool::forward(Context& context, std::span<const std::int64_t> lengths,
                           const Tensor& input, const Tensor& output, const Selection& selection,
                           std::span<const SavePoint> saves) {
  const Plan planned = plan(lengths, /*for_graph=*/false, saves);
  run(context, planned, state().upload(context, planned.table()), input, output, selection);
  state().adopt(context, planned.call_->after);
}

void SequencePool::forward_pieces(Context& context, const Pieces& pieces, const Tensor& input,
                                  const Tensor& output, const Selection& selection) {
  const Plan planned = plan_pieces(pieces);
  run(context, planned, state().upload(context, planned.table()), input, output, selection);
  state().adopt(context, planned.call_->after);
}

void SequencePool::verify(Context& context, std::span<const std::int64_t> lengths,
                          std::span<const std::int64_t> parents, const Tensor& input,
                          const Tensor& output, const Selection& selection) {
  const Plan planned = plan_drafts(lengths, parents);
  run(context, planned, state().upload(context, planned.table()), input, output, selection);
  state().adopt(context, planned.call_->after);
}

}  // namespace attnkit
