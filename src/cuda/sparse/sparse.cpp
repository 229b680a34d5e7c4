#include "cuda/sparse/sparse.hpp"

#include <numbers>

#include "cuda/sparse/choice.hpp"
#include "cuda/sparse/kernels.hpp"

namespace attnkit::cuda {
namespace {

using sparse::kLatent;
using sparse::Plan;

struct Workspace {
  std::uint32_t* offsets = nullptr;
  int* counts = nullptr;
  float* partials = nullptr;
  float* partial_log_sums = nullptr;
};

int list_stride(const SparseAttentionCall& call) {
  return ceil_div(call.indices.k, sparse::kListTile) * sparse::kListTile;
}

Workspace take_workspace(Arena& arena, const Gpu& gpu, const SparseAttentionCall& call) {
  const std::size_t rows = call.sequences.rows;
  const std::size_t partial_heads = sparse::max_partial_heads(gpu, call);
  return {arena.take_array<std::uint32_t>(rows * list_stride(call)), arena.take_array<int>(rows),
          arena.take_array<float>(partial_heads * kLatent), arena.take_array<float>(partial_heads)};
}

Plan make_plan(const SparseAttentionCall& call, const sparse::Route& route,
               const Workspace& workspace) {
  Plan plan{
      .call = call,
      .offsets = workspace.offsets,
      .counts = workspace.counts,
      .list_stride = list_stride(call),
      .group_heads = route.group_heads,
      .groups = ceil_div(call.heads, route.group_heads),
      .whole_rows = route.cuts.whole_rows,
      .pieces = route.cuts.pieces,
      .partials = Rows::contiguous(workspace.partials, DType::kF32, call.heads, kLatent),
      .partial_log_sums = Rows::contiguous(workspace.partial_log_sums, DType::kF32, call.heads, 1),
      .logit_scale = call.scale * call.cache.scale * std::numbers::log2e_v<float>};
  plan.work_count = (plan.whole_rows + plan.cut_rows() * plan.pieces) * plan.groups;
  plan.row_bytes = call.cache.dtype == DType::kU8
                       ? BlockScaledRow::kBytes
                       : (kLatent + sparse::kRotary) * static_cast<int>(size_of(call.cache.dtype));
  return plan;
}

}  // namespace

void load_sparse_kernels(const Gpu& gpu) {
  sparse::load_general();
  sparse::load_lists();
  sparse::load_narrow();
  sparse::load_join();
  if (gpu.hopper()) sparse::load_wide();
}

void run_sparse_attention(Step& step, const Gpu& gpu, const SparseAttentionCall& call) {
  const Arena::Scope scope(step.arena);
  // It is the same for every cache and layout, so that a layer can name its size in advance.
  const Workspace workspace =
      sparse::suits_tensor_cores(call) ? take_workspace(step.arena, gpu, call) : Workspace{};
  const sparse::Route route = sparse::choose_route(gpu, call, step.log);
  if (route.kernel == sparse::Kernel::kGeneral) {
    sparse::launch_general(step, gpu, call);
    return;
  }
  const Plan plan = make_plan(call, route, workspace);
  sparse::launch_lists(step, gpu, plan);
  route.kernel == sparse::Kernel::kWide ? sparse::launch_wide(step, gpu, plan)
                                        : sparse::launch_narrow(step, gpu, plan);
  sparse::launch_join(step, gpu, plan);
}

}  // namespace attnkit::cuda
