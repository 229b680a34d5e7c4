// Merging partial results and gathering a context. Both are bound by memory, and give a warp to
// each row that they write.
#include <cmath>

#include "cuda/latent/kernels.hpp"
#include "cuda/latent/quads.cuh"
#include "cuda/launch.hpp"

namespace attnkit::cuda::latent {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kLaneQuads = 4;  // in flight at once
constexpr int kRoundValues = kLaneQuads * kWarpValues;

__device__ __forceinline__ std::int64_t own_row() {
  return std::int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpLanes;
}

__device__ __forceinline__ int first_value(int begin, int quad) {
  return begin + quad * kWarpValues + static_cast<int>(threadIdx.x % kWarpLanes) * kQuad;
}

template <Access kAccess>
__global__ void __launch_bounds__(kThreads) merge(const __grid_constant__ MergeCall call) {
  const std::int64_t token = own_row() / call.heads;
  const int head = static_cast<int>(own_row() - token * call.heads);
  const int lane = static_cast<int>(threadIdx.x % kWarpLanes);
  wait_for_earlier_kernels();
  if (token >= call.rows) return;

  const float* first_log_sum = static_cast<const float*>(call.first_log_sum_exp.data) +
                               call.first_log_sum_exp.offset(token, head);
  const auto log_sum = [&](int part) { return first_log_sum[part * call.log_sum_exp_stride]; };
  float top = -3e38F;  // finite, so that parts without keys compute no NaN
  for (int part = lane; part < call.parts; part += kWarpLanes) top = fmaxf(top, log_sum(part));
  top = max_lanes(top, kWarpLanes);
  float sum = 0;
  for (int part = lane; part < call.parts; part += kWarpLanes) sum += expf(log_sum(part) - top);
  sum = sum_lanes(sum, kWarpLanes);
  if (call.has_log_sum_exp && lane == 0) {
    static_cast<float*>(call.log_sum_exp.data)[call.log_sum_exp.offset(token, head)] =
        top + logf(sum);
  }

  const Row first_part = Row::of(call.first_part, token, head, call.dim);
  __builtin_assume(first_part.dtype != DType::kF8E4M3 && call.output.dtype != DType::kF8E4M3);
  for (int begin = 0; begin < call.dim; begin += kRoundValues) {
    Quad merged[kLaneQuads] = {};
#pragma unroll 1
    for (int part = 0; part < call.parts; ++part) {
      if (log_sum(part) == -INFINITY) continue;
      const Row row{first_part.at(part * call.part_stride), first_part.dtype, call.dim};
      RawQuad raw[kLaneQuads];
#pragma unroll
      for (int i = 0; i < kLaneQuads; ++i) raw[i] = load_quad<kAccess>(row, first_value(begin, i));
      const float weight = expf(log_sum(part) - top) / sum;
#pragma unroll
      for (int i = 0; i < kLaneQuads; ++i) {
        merged[i] = each([&](float so_far, float x) { return fmaf(x, weight, so_far); }, merged[i],
                         widen_quad(raw[i], row.dtype));
      }
    }
#pragma unroll
    for (int i = 0; i < kLaneQuads; ++i) {
      store_quad<kAccess>(Row::of(call.output, token, head, call.dim), first_value(begin, i),
                          merged[i]);
    }
  }
}

template <Access kAccess>
__global__ void __launch_bounds__(kThreads) gather(const __grid_constant__ GatherLatentCall call) {
  const LatentPool& cache = call.cache;
  const int row = static_cast<int>(own_row());
  const int index = row / call.sequences.capacity;
  const int position = row % call.sequences.capacity;
  wait_for_earlier_kernels();
  if (index >= call.sequences.count) return;

  const PagedSequence sequence = call.sequences.at(index);
  const PageSlot slot = sequence.live() && position < sequence.context()
                            ? call.pages.locate(index, position)
                            : PageSlot{};
  Row latent = latent_part(cache, slot);
  Row rotary = rotary_part(cache, slot);
  if (!slot.valid()) latent.size = rotary.size = 0;
  const bool has_blocks = slot.valid() && cache.dtype == DType::kU8;
  const Row output = Row::of(call.output, row, 0, cache.latent);
  __builtin_assume(output.dtype != DType::kF8E4M3);

  const RawQuad raw_rotary = load_quad<kAccess>(rotary, first_value(0, 0));
  for (int begin = 0; begin < cache.latent; begin += kRoundValues) {
    static_assert(kRoundValues == BlockScaledRow::kLatent);
    RawQuad raw[kLaneQuads];
    float scales[kLaneQuads];
#pragma unroll
    for (int i = 0; i < kLaneQuads; ++i) {
      raw[i] = load_quad<kAccess>(latent, first_value(begin, i));
      scales[i] = has_blocks ? block_scales(cache, slot)[i] : cache.scale;
    }
#pragma unroll
    for (int i = 0; i < kLaneQuads; ++i) {
      store_quad<kAccess>(output, first_value(begin, i),
                          widen_quad(raw[i], latent.dtype) * scales[i]);
    }
  }
  store_quad<kAccess>({output.at(cache.latent), output.dtype, cache.rotary}, first_value(0, 0),
                      widen_quad(raw_rotary, rotary.dtype) * cache.scale);
}

auto merge_for(Access access) {
  return access == Access::kVector ? merge<Access::kVector> : merge<Access::kScalar>;
}

auto gather_for(Access access) {
  return access == Access::kVector ? gather<Access::kVector> : gather<Access::kScalar>;
}

Grid grid_for(std::int64_t rows) { return {ceil_div<std::int64_t>(rows, kWarps), kThreads}; }

}  // namespace

void load_merge_and_gather() {
  for (const Access access : {Access::kVector, Access::kScalar}) {
    load(merge_for(access));
    load(gather_for(access));
  }
}

void launch_merge(const Step& step, const Gpu& gpu, const MergeCall& call, Access access) {
  launch(step, gpu, merge_for(access), grid_for(std::int64_t{call.rows} * call.heads), call);
}

void launch_gather(const Step& step, const Gpu& gpu, const GatherLatentCall& call, Access access) {
  const std::int64_t rows = std::int64_t{call.sequences.count} * call.sequences.capacity;
  launch(step, gpu, gather_for(access), grid_for(rows), call);
}

}  // namespace attnkit::cuda::latent
