#include "cuda/device.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "cuda/status.hpp"

namespace attnkit::cuda {
namespace {

// Going back with cudaSetDevice would create a context, and so take memory, on a GPU that the
// caller may never have used. The driver's own calls restore exactly what was there.
struct CurrentContext {
  decltype(&cuCtxGetCurrent) get = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  decltype(&cuCtxSetCurrent) set = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
};

const CurrentContext& current_context() {
  static const CurrentContext functions;
  return functions;
}

void release(int index, void* data) noexcept {
  try {
    const DeviceGuard guard(index);
    check(cudaFree(data), "free memory");
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // The runtime is shutting down or the device is lost, and the memory goes with it.
  }
}

}  // namespace

void* driver_entry(const char* name) {
  constexpr unsigned kInterfaceVersion = 12000;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, kInterfaceVersion, cudaEnableDefault,
                                         nullptr),
        "find a function of the driver");
  if (function == nullptr) fail(ErrorKind::kUnsupported, "the NVIDIA driver lacks ", name);
  return function;
}

Stream make_stream(unsigned flags) {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, flags), "create a stream");
  return Stream(stream);
}

DeviceGuard::DeviceGuard(int index) {
  int current = 0;
  check(cudaGetDevice(&current), "find the current device");
  if (current == index) return;
  current_context().get(&previous_);
  check(cudaSetDevice(index), "select the device");
  switched_ = true;
}

DeviceGuard::~DeviceGuard() {
  if (switched_) current_context().set(previous_);
}

int count_devices() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess) {
    cudaGetLastError();
    fail(ErrorKind::kUnsupported, "CUDA ", CUDART_VERSION / 1000,
         " cannot be used here: ", cudaGetErrorString(status));
  }
  return count;
}

Hardware query_hardware(int index) {
  const int count = count_devices();
  if (index < 0 || index >= count) {
    fail(ErrorKind::kUnsupported, "there is no device cuda:", index, "; CUDA finds ", count,
         count == 1 ? " GPU" : " GPUs");
  }
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "describe the device");
  return {properties.name,
          properties.totalGlobalMem,
          {.compute_capability = 10 * properties.major + properties.minor,
           .multiprocessors = properties.multiProcessorCount,
           .shared_bytes_per_block = properties.sharedMemPerBlockOptin}};
}

std::shared_ptr<void> allocate_on(int index, std::size_t bytes) {
  const DeviceGuard guard(index);
  void* data = nullptr;
  check(cudaMalloc(&data, std::max<std::size_t>(bytes, 1)),
        concat("allocate ", bytes, " bytes on cuda:", index).c_str());
  return {data, [index](void* memory) { release(index, memory); }};
}

void copy_and_wait(void* to, const void* from, std::size_t bytes, cudaStream_t stream) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "start a copy");
  check(cudaStreamSynchronize(stream), "finish a copy, or the work before it");
}

}  // namespace attnkit::cuda
