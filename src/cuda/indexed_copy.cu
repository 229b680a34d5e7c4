// A row of blocks copies each entry.
#include <algorithm>

#include "cuda/indexed_copy.hpp"
#include "cuda/launch.hpp"
#include "cuda/threads.cuh"

namespace attnkit::cuda {
namespace {

constexpr int kThreads = 256;
constexpr std::int64_t kBlockBytes = std::int64_t{4} * kThreads * sizeof(uint4);
constexpr std::int64_t kMaxEntryBlocks = 128;

template <class Unit>
__device__ __forceinline__ void copy_units(std::byte* to, const std::byte* from,
                                           std::int64_t bytes) {
  const std::size_t count = bytes / sizeof(Unit);
  for (std::size_t i = blockIdx.y * kThreads + threadIdx.x; i < count;
       i += std::size_t{gridDim.y} * kThreads) {
    reinterpret_cast<Unit*>(to)[i] = reinterpret_cast<const Unit*>(from)[i];
  }
}

__global__ void __launch_bounds__(kThreads)
    indexed_copy(const __grid_constant__ IndexedCopyCall call) {
  wait_for_earlier_kernels();
  std::byte* to = call.to.entry(static_cast<int>(blockIdx.x));
  const std::byte* from = call.from.entry(static_cast<int>(blockIdx.x));
  if (to == nullptr || from == nullptr) return;
  const std::uintptr_t bits =
      reinterpret_cast<std::uintptr_t>(to) | reinterpret_cast<std::uintptr_t>(from) | call.bytes;
  bits % sizeof(uint4) == 0 ? copy_units<uint4>(to, from, call.bytes)
                            : copy_units<std::byte>(to, from, call.bytes);
}

}  // namespace

void load_indexed_copy() { load(indexed_copy); }

void run_indexed_copy(const Step& step, const Gpu& gpu, const IndexedCopyCall& call) {
  const auto blocks =
      std::clamp<std::int64_t>(ceil_div(call.bytes, kBlockBytes), 1, kMaxEntryBlocks);
  launch(step, gpu, indexed_copy,
         {.blocks = call.count, .threads = kThreads, .blocks_y = static_cast<int>(blocks)}, call);
}

}  // namespace attnkit::cuda
