// Turns the summaries of the pieces into the state at each cut: S M + B, in fp32, from one cut to
// the next. A state's rows never meet, so a block takes a few of them through all cuts.
#include "cuda/chunked/chunks.cuh"
#include "cuda/elements.cuh"
#include "cuda/launch.hpp"
#include "cuda/threads.cuh"

namespace attnkit::cuda::chunked {
namespace {

constexpr int kRows = 4;
constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kDepth = kKeyDim / kWarps;  // the rows of M that a warp multiplies
constexpr int kBlocksOfHead = Cuts::kValues / kRows;
static_assert(kMaxCuts <= kThreads && kKeyDim == 4 * kWarpLanes);

struct Cut {
  bool inside;  // of a sequence
  bool first;
  int start_slot;  // the sequence's, or -1 if it is fresh
};

struct Shared {
  alignas(16) float state[kRows][kKeyDim];
  float4 sums[kWarps][kRows][kWarpLanes];
  Cut cuts[kMaxCuts];
};

__device__ __forceinline__ float* row_of(const Plan& plan, int slot, int head, int row) {
  const StatePool& pool = plan.cuts.pool;
  return static_cast<float*>(pool.data) + pool.offset(slot, head, row, 0);
}

__device__ __forceinline__ void keep_first_state(const Plan& plan, int cut, int slot, int head,
                                                 int first_row) {
  const DeltaRuleCall& rule = plan.call.rule;
  for (int i = static_cast<int>(threadIdx.x); i < kRows * kKeyDim; i += kThreads) {
    const int row = first_row + i / kKeyDim;
    const int key = i % kKeyDim;
    const bool present = row < rule.value_dim && key < rule.key_dim;
    row_of(plan, Cuts::first_state_slot(cut), head, row)[key] =
        present
            ? load_float(rule.state.data, rule.state.dtype, rule.state.offset(slot, head, row, key))
            : 0;
  }
}

__device__ __forceinline__ void multiply(const float4 (&map)[kDepth], Shared& shared) {
  const int warp = static_cast<int>(threadIdx.x / kWarpLanes);
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    float4 sum = {};
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const float x = shared.state[row][warp * kDepth + i];
      sum = {fmaf(x, map[i].x, sum.x), fmaf(x, map[i].y, sum.y), fmaf(x, map[i].z, sum.z),
             fmaf(x, map[i].w, sum.w)};
    }
    shared.sums[warp][row][threadIdx.x % kWarpLanes] = sum;
  }
}

__global__ void __launch_bounds__(kThreads, 2) combine(const __grid_constant__ Plan plan) {
  __shared__ Shared shared;
  const int thread = static_cast<int>(threadIdx.x);
  const int warp = thread / kWarpLanes;
  const int lane = thread % kWarpLanes;
  const int head = static_cast<int>(blockIdx.x / kBlocksOfHead);
  const int first_row = static_cast<int>(blockIdx.x % kBlocksOfHead) * kRows;
  if (thread < plan.cuts.count) {
    const Chunk after = chunk_after(plan, thread);
    shared.cuts[thread] = {after.length > 0, is_first_cut(plan, after),
                           after.sequence.fresh ? -1 : after.sequence.slot};
  }
  wait_for_earlier_kernels();
  __syncthreads();

  float4 map[kDepth];
  const auto has_map = [&](int cut) {
    return cut < plan.cuts.count && shared.cuts[cut].inside && !shared.cuts[cut].first;
  };
  for (int cut = 0; cut < plan.cuts.count; ++cut) {
    const Cut here = shared.cuts[cut];
    auto* own = reinterpret_cast<float4*>(
                    row_of(plan, Cuts::state_slot(cut), head, first_row + warp % kRows)) +
                lane;
    float4 sum = here.inside && warp < kRows ? *own : float4{};
    if (has_map(cut)) {
      multiply(map, shared);
    } else if (here.inside && here.start_slot >= 0) {
      keep_first_state(plan, cut, here.start_slot, head, first_row);
    }
    if (has_map(cut + 1)) {
      const float* rows = row_of(plan, Cuts::map_slot(cut + 1), head, warp * kDepth);
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        map[i] = reinterpret_cast<const float4*>(rows)[i * kWarpLanes + lane];
      }
    }
    __syncthreads();
    if (warp < kRows) {
      if (has_map(cut)) {
#pragma unroll
        for (const auto& part : shared.sums) {
          const float4 x = part[warp][lane];
          sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
        }
        *own = sum;
      }
      reinterpret_cast<float4*>(shared.state[warp])[lane] = sum;
    }
    __syncthreads();
  }
}

}  // namespace

void load_combine() { load(combine); }

void launch_combine(const Step& step, const Gpu& gpu, const Plan& plan) {
  launch(step, gpu, combine, {std::int64_t{plan.call.rule.value_heads} * kBlocksOfHead, kThreads},
         plan);
}

}  // namespace attnkit::cuda::chunked
