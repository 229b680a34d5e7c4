#include "graph_tables.hpp"

#include "core/context_state.hpp"

namespace attnkit::python {

GraphTables::GraphTables(Context& context, SequencePool& pool, bool paged)
    : pool_(pool), paged_(paged), decode_(pool.lengths().size(), 1) {
  if (context.device().kind != DeviceKind::kCuda) return;
  const SequencePool::Plan step = pool.plan(decode_, /*for_graph=*/true);
  const std::int64_t entries = step.table().numel();
  // Longer steps of a layer with a window span more pages. Zeros are an empty batch.
  shared_ = context.allocate(DType::kI32, {paged ? 2 * entries : entries});
  if (paged) return;
  context.copy(shared_.tensor(), step.table());
  own_ = context.allocate(DType::kI32, {entries});
}

SequencePool::Plan GraphTables::plan(const Lengths& lengths) const {
  SequencePool::Plan step = pool_.plan(lengths, /*for_graph=*/true);
  require(step.table().numel() <= shared_.tensor().numel(),
          "these lengths are too long for a CUDA graph of a layer with a window; "
          "keep each well within the window, or make an ordinary call");
  return step;
}

void GraphTables::capture(Context& context, const Lengths& lengths, const Tensor& input,
                          const Tensor& output, const Selection& selection) {
  const SequencePool::Plan step = plan(lengths);
  const Tensor table = paged_ || lengths == decode_
                           ? shared_.tensor().slice(0, 0, step.table().numel())
                           : upload_list(context, own_.tensor(), step.table());
  pool_.run(context, step, table, input, output, selection);
  captured_.insert(lengths);
}

void GraphTables::advance(Context& context, const Lengths& lengths) {
  require(context.device().kind == DeviceKind::kCuda,
          "advance is for CUDA graphs, but the layer is on ", context.device());
  require(!is_capturing(context), "advance cannot be captured: call it before each replay");
  const SequencePool::Plan step = plan(lengths);
  require(captured_.contains(lengths), "no CUDA graph has captured these lengths on this cache");
  if (paged_) upload_list(context, shared_.tensor(), step.table());
  pool_.commit(step);
}

}  // namespace attnkit::python
