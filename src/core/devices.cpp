// Finds the back ends. CUDA's is a library of its own, so one build serves machines without a GPU.
#include "core/devices.hpp"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <string>
#include <string_view>

#include "core/fail.hpp"

namespace attnkit {
namespace {

struct CudaLibrary {
  decltype(&attnkit_cuda_device_count) device_count = nullptr;
  decltype(&attnkit_cuda_make_backend) make_backend = nullptr;
};

std::filesystem::path cuda_library_path() {
  Dl_info self{};
  const bool found = dladdr(reinterpret_cast<void*>(&version), &self) != 0;
  return std::filesystem::path(found ? self.dli_fname : "").parent_path() / "libattnkit_cuda.so";
}

// Never closed: buffers that it made may outlive every context.
CudaLibrary open_cuda_library() {
  const std::filesystem::path path = cuda_library_path();
  std::error_code ignored;
  if (!std::filesystem::exists(path, ignored)) {
    fail(ErrorKind::kUnsupported, "this build has no CUDA back end (", path.string(),
         " is missing)");
  }
  // Asked first because loading cuBLASLt takes a while.
  if (dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL) == nullptr) {
    fail(ErrorKind::kUnsupported, "no NVIDIA driver is installed (libcuda.so.1 is missing)");
  }
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    fail(ErrorKind::kUnsupported, "cannot load the CUDA back end: ", dlerror());
  }
  CudaLibrary library;
  library.device_count =
      reinterpret_cast<decltype(library.device_count)>(dlsym(handle, "attnkit_cuda_device_count"));
  library.make_backend =
      reinterpret_cast<decltype(library.make_backend)>(dlsym(handle, "attnkit_cuda_make_backend"));
  if (library.device_count == nullptr || library.make_backend == nullptr) {
    fail(ErrorKind::kUnsupported, path.string(), " is not attnkit's CUDA back end");
  }
  return library;
}

const CudaLibrary& cuda_library() {
  static const CudaLibrary library = open_cuda_library();
  return library;
}

DeviceInfo describe(Device device) {
  try {
    return {device, true, make_backend(device, {})->description()};
  } catch (const Error& error) {
    return {device, false, error.what()};
  }
}

}  // namespace

const char* version() { return ATTNKIT_VERSION; }

std::unique_ptr<Backend> make_backend(Device device, ContextOptions options) {
  require(options.threads >= 0, "threads must not be negative, got ", options.threads);
  const char* portable = std::getenv("ATTNKIT_PORTABLE");
  if (portable != nullptr && std::string_view(portable) == "1") options.portable = true;
  if (device.kind == DeviceKind::kReference) return make_reference_backend(options.threads);
  if (device.kind == DeviceKind::kCpu) return make_cpu_backend(options);
  return std::unique_ptr<Backend>(cuda_library().make_backend(device.index, &options));
}

std::vector<DeviceInfo> list_devices() {
  std::vector<DeviceInfo> devices = {describe({DeviceKind::kCuda})};
  const int gpus = devices.front().available ? cuda_library().device_count() : 0;
  for (int index = 1; index < gpus; ++index) {
    devices.push_back(describe({DeviceKind::kCuda, index}));
  }
  devices.push_back(describe({DeviceKind::kCpu}));
  devices.push_back(describe({DeviceKind::kReference}));
  return devices;
}

Device best_device() {
  const Device gpu{DeviceKind::kCuda};
  return describe(gpu).available ? gpu : Device{};
}

}  // namespace attnkit
