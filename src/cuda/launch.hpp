#pragma once

#include <cstdint>

#include "core/step.hpp"
#include "cuda/gpu.hpp"

namespace attnkit::cuda {

struct Grid {
  std::int64_t blocks = 0;
  int threads = 0;
  int shared_bytes = 0;    // dynamic
  int cluster_blocks = 1;  // along x; above 1 only on Hopper
  int blocks_y = 1;
  int blocks_z = 1;
};

void load_kernel(const void* kernel, int shared_bytes);
void launch_kernel(const Step& step, const Gpu& gpu, const void* kernel, const Grid& grid,
                   const void* params);

/// Loads a kernel on the current device, which the runtime would put off until its first launch,
/// and allows it this much dynamic shared memory.
template <class Params>
void load(void (*kernel)(Params), int shared_bytes = 0) {
  load_kernel(reinterpret_cast<const void*>(kernel), shared_bytes);
}

/// While planning, it only checks the grid. On Hopper the kernel may start before earlier ones have
/// finished, so it must call `wait_for_earlier_kernels` before it writes global memory, reads
/// what they may write, or ends.
template <class Params>
void launch(const Step& step, const Gpu& gpu, void (*kernel)(Params), const Grid& grid,
            const Params& params) {
  launch_kernel(step, gpu, reinterpret_cast<const void*>(kernel), grid, &params);
}

}  // namespace attnkit::cuda
