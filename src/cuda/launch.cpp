#include "cuda/launch.hpp"

#include <array>
#include <climits>

#include "cuda/status.hpp"

namespace attnkit::cuda {

void load_kernel(const void* kernel, int shared_bytes) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
  // The limit holds for the whole process, where a portable context may ask for less.
  if (shared_bytes <= attributes.maxDynamicSharedSizeBytes) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "give a kernel its shared memory");
}

void launch_kernel(const Step& step, const Gpu& gpu, const void* kernel, const Grid& grid,
                   const void* params) {
  if (grid.blocks > INT_MAX) {
    fail(ErrorKind::kUnsupported, "the call is too large for one launch: it needs ", grid.blocks,
         " blocks, and a GPU takes ", INT_MAX);
  }
  if (static_cast<std::size_t>(grid.shared_bytes) > gpu.shared_bytes_per_block) {
    fail(ErrorKind::kUnsupported, "a kernel needs ", grid.shared_bytes,
         " bytes of shared memory, but a GPU of compute capability ", gpu.compute_capability / 10,
         ".", gpu.compute_capability % 10, " gives it ", gpu.shared_bytes_per_block);
  }
  if (step.planning || grid.blocks == 0) return;

  std::array<cudaLaunchAttribute, 2> attributes{};
  cudaLaunchConfig_t config{.gridDim = dim3(grid.blocks, grid.blocks_y, grid.blocks_z),
                            .blockDim = dim3(grid.threads),
                            .dynamicSmemBytes = static_cast<std::size_t>(grid.shared_bytes),
                            .stream = static_cast<cudaStream_t>(step.stream),
                            .attrs = attributes.data()};
  if (gpu.hopper()) {
    attributes[config.numAttrs++] = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                     .val = {.programmaticStreamSerializationAllowed = 1}};
  }
  if (grid.cluster_blocks > 1) {
    attributes[config.numAttrs++] = {
        .id = cudaLaunchAttributeClusterDimension,
        .val = {.clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1}}};
  }
  void* argument = const_cast<void*>(params);
  check(cudaLaunchKernelExC(&config, kernel, &argument), "launch a kernel");
}

}  // namespace attnkit::cuda
