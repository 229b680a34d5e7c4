// Prefill on Hopper, bound by the tensor cores. One block on each SM works through row tiles of 128
// queries: a warpgroup fetches, and two attend.
#define ATTNKIT_RECOMPUTE_ADDRESSES
#include <algorithm>
#include <array>

#include "cuda/attention/hopper_consumer.cuh"
#include "cuda/attention/hopper_producer.cuh"
#include "cuda/attention/instances.cuh"
#include "cuda/attention/kernels.hpp"
#include "cuda/attention/tensor_map.hpp"
#include "cuda/launch.hpp"

namespace attnkit::cuda::attention {
namespace {

constexpr int kThreads = (kConsumers + 1) * kWarpgroup;
constexpr int kConsumerRegisters = 216;
constexpr int kProducerRegisters = 72;
static_assert((kConsumers * kConsumerRegisters + kProducerRegisters) * kWarpgroup <= 65536);
static_assert(sizeof(Pipeline<128>) <= 227 * 1024);

// Each order of rows has a kernel, which keeps that choice out of every step. As branches of one
// kernel, all but the first wait for their code: 10 microseconds, if it comes from memory.
template <class T, int kDim, int kSpreadPasses>
__global__ void __launch_bounds__(kThreads, 1)
    hopper_prefill(const __grid_constant__ HopperParams params) {
  extern __shared__ __align__(1024) uint4 shared[];
  auto& pipeline = *reinterpret_cast<Pipeline<kDim>*>(shared);
  if (threadIdx.x == 0) {
    pipeline.task_wanted.init(kHalfGroup);
    pipeline.task_found.init(1);
    const int fillers = feeders(params.box_rows != 0);
    pipeline.query_buffers.init(2 * fillers);  // for copies, and for the task
    pipeline.key_buffers.init(fillers);
    pipeline.value_buffers.init(fillers);
  }
  __syncthreads();
  wait_for_earlier_kernels();
  if (tile::warp_id() >= kConsumerWarps) {
    ptx::shrink_registers<kProducerRegisters>();
    produce<T>(params, pipeline);
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    Consumer<T, kDim, kSpreadPasses>(params, pipeline).run();
  }
}

template <class T, int kDim>
constexpr std::array kKernels = {hopper_prefill<T, kDim, 0>, hopper_prefill<T, kDim, 1>,
                                 hopper_prefill<T, kDim, 2>};

}  // namespace

void load_hopper_prefill() {
  for_each_instance([]<class T, int kDim>(Instance<T, kDim>) {
    for (const auto kernel : kKernels<T, kDim>) load(kernel, sizeof(Pipeline<kDim>));
  });
}

void launch_hopper_prefill(const Step& step, const Gpu& gpu, const Plan& plan, int box_rows) {
  if (step.planning) return;
  const PagedAttentionCall& call = plan.call;
  HopperParams params{.plan = plan, .box_rows = box_rows};
  params.spread =
      call.bias.kind == BiasPart::Kind::kCoefficients && (plan.group == 4 || plan.group == 8);
  if (box_rows != 0) {
    params.key_map = describe_pool(call, call.cache.keys, box_rows);
    params.value_map = describe_pool(call, call.cache.values, box_rows);
  }
  const std::int64_t blocks =
      plan.cut_blocks > 0 ? plan.cut_blocks
                          : std::min<std::int64_t>(max_prefill_work(plan), gpu.multiprocessors);
  with_instance(call.q.dtype, call.dim, [&]<class T, int kDim>(Instance<T, kDim>) {
    const Grid grid{.blocks = blocks, .threads = kThreads, .shared_bytes = sizeof(Pipeline<kDim>)};
    launch(step, gpu, kKernels<T, kDim>[params.spread ? 8 / plan.group : 0], grid, params);
  });
}

}  // namespace attnkit::cuda::attention
