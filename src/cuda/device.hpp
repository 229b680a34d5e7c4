// The GPU itself: what it is, making it current, its streams and its memory.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <string>
#include <type_traits>

#include "cuda/gpu.hpp"

namespace attnkit::cuda {

/// Owns a handle of a CUDA library, given the function that destroys it.
template <class Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>,
                              std::integral_constant<decltype(kDestroy), kDestroy>>;
using Stream = Owned<cudaStream_t, cudaStreamDestroy>;

/// The driver is not linked, so that the library loads without one.
void* driver_entry(const char* name);

template <class Function>
Function* driver_function(const char* name) {
  return reinterpret_cast<Function*>(driver_entry(name));
}

Stream make_stream(unsigned flags);

/// Makes a device current for its lifetime, and then gives the caller's back.
class DeviceGuard {
 public:
  explicit DeviceGuard(int index);
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  bool switched_ = false;
  CUcontext previous_ = nullptr;
};

struct Hardware {
  std::string name;
  std::size_t memory_bytes = 0;
  Gpu gpu;
};

/// Throws kUnsupported if the driver cannot serve this build, or finds no GPU.
int count_devices();
/// Throws kUnsupported if there is no such device.
Hardware query_hardware(int index);

/// Uninitialised memory, which may outlive every context.
std::shared_ptr<void> allocate_on(int index, std::size_t bytes);
/// Between any two memories, after the stream's earlier work. It waits for the copy.
void copy_and_wait(void* to, const void* from, std::size_t bytes, cudaStream_t stream);

}  // namespace attnkit::cuda
