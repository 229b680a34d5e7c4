// Sparse attention for 16 or 32 heads at a time, on any GPU. Fetching the keys bounds it.
#include "cuda/launch.hpp"
#include "cuda/sparse/instances.cuh"
#include "cuda/sparse/kernels.hpp"
#include "cuda/sparse/narrow_block.cuh"

namespace attnkit::cuda::sparse {
namespace {

template <class Block>
__global__ void __launch_bounds__(kNarrowThreads, kNarrowBlocksPerSm)
    narrow_attention(const __grid_constant__ Plan plan) {
  static_assert(sizeof(typename Block::Shared) <= 99 * 1024, "the limit of sm_86 and sm_89");
  extern __shared__ uint4 shared[];
  Block(plan, *reinterpret_cast<typename Block::Shared*>(shared)).run();
}

template <class T, bool kFp8, class Body>
void with_kernel(Instance<T, kFp8> /*instance*/, int heads, const Body& body) {
  using One = NarrowBlock<T, kFp8, 1>;
  using Two = NarrowBlock<T, kFp8, 2>;
  heads == kNarrowHeads ? body(narrow_attention<One>, int{sizeof(typename One::Shared)})
                        : body(narrow_attention<Two>, int{sizeof(typename Two::Shared)});
}

}  // namespace

void load_narrow() {
  for_each_instance([](auto instance) {
    for (const int heads : {kNarrowHeads, 2 * kNarrowHeads})
      with_kernel(instance, heads, load<Plan>);
  });
}

void launch_narrow(const Step& step, const Gpu& gpu, const Plan& plan) {
  with_instance(plan.call.output.dtype, plan.call.cache.dtype, [&](auto instance) {
    with_kernel(instance, plan.group_heads, [&](void (*kernel)(Plan), int shared_bytes) {
      launch(step, gpu, kernel, {plan.work_count, kNarrowThreads, shared_bytes}, plan);
    });
  });
}

}  // namespace attnkit::cuda::sparse
