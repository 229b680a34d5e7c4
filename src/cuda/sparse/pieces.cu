// Joins the pieces of each list. A decode waits for this, so it has many pieces in flight at once,
// which their fixed layout allows. A block takes one head of a row, and a thread four values.
#include "cuda/elements.cuh"
#include "cuda/launch.hpp"
#include "cuda/sparse/kernels.hpp"
#include "cuda/threads.cuh"

namespace attnkit::cuda::sparse {
namespace {

constexpr int kThreads = kLatent / 4;
static_assert(kMaxPieces <= kWarpLanes, "a lane weighs a piece");

template <int kBatch>
__global__ void __launch_bounds__(kThreads) join_pieces(const __grid_constant__ Plan plan) {
  const SparseAttentionCall& call = plan.call;
  const int row = plan.whole_rows + static_cast<int>(blockIdx.x / call.heads);
  const int head = static_cast<int>(blockIdx.x % call.heads);
  const int lane = static_cast<int>(threadIdx.x % kWarpLanes);
  const auto of_piece = [&](const Rows& rows, int piece) {
    return row_of<float>(rows, plan.partial_row({.row = row, .piece = piece}), head);
  };
  wait_for_earlier_kernels();
  float4 values[kBatch];
#pragma unroll
  for (int piece = 0; piece < kBatch; ++piece) {
    values[piece] = piece < plan.pieces
                        ? reinterpret_cast<float4*>(of_piece(plan.partials, piece))[threadIdx.x]
                        : float4{};
  }
  const float log_sum = lane < plan.pieces ? *of_piece(plan.partial_log_sums, lane) : -INFINITY;
  const float top = max_lanes(log_sum, kWarpLanes);
  const float share = log_sum == -INFINITY ? 0 : expf(log_sum - top);
  const float total = sum_lanes(share, kWarpLanes);
  const float own_weight = total == 0 ? 0 : share / total;
  float4 sum = {};
#pragma unroll
  for (int piece = 0; piece < kBatch; ++piece) {
    const float weight = __shfl_sync(~0U, own_weight, piece);
    sum = {fmaf(values[piece].x, weight, sum.x), fmaf(values[piece].y, weight, sum.y),
           fmaf(values[piece].z, weight, sum.z), fmaf(values[piece].w, weight, sum.w)};
  }
  const DType dtype = call.output.dtype;
  reinterpret_cast<uint2*>(row_of<std::uint16_t>(call.output, row, head))[threadIdx.x] = {
      narrow_pair(sum.x, sum.y, dtype), narrow_pair(sum.z, sum.w, dtype)};
  if (call.has_log_sum_exp && threadIdx.x == 0) {
    *row_of<float>(call.log_sum_exp, row, head) = top + logf(total);
  }
}

// Few pieces go with many rows, which need many resident blocks and so few registers.
constexpr int kFewPieces = 6;

}  // namespace

void load_join() {
  load(join_pieces<kFewPieces>);
  load(join_pieces<kMaxPieces>);
}

void launch_join(const Step& step, const Gpu& gpu, const Plan& plan) {
  launch(step, gpu, plan.pieces <= kFewPieces ? join_pieces<kFewPieces> : join_pieces<kMaxPieces>,
         {std::int64_t{plan.cut_rows()} * plan.call.heads, kThreads}, plan);
}

}  // namespace attnkit::cuda::sparse
