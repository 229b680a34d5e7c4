#pragma once

#include <cuda_runtime_api.h>

#include "core/fail.hpp"

namespace attnkit::cuda {

/// Throws kDevice, naming what was being done.
inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  fail(ErrorKind::kDevice, "CUDA failed to ", action, ": ", cudaGetErrorString(status));
}

}  // namespace attnkit::cuda
