#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "attnkit/tensor.hpp"

namespace attnkit {

namespace detail {
struct ContextState;
}

/// The library's version, as "major.minor.patch".
const char* version();

struct DeviceInfo {
  Device device;
  bool available = false;
  std::string description;  // the hardware and its kernels, or why it cannot be used
};

/// Every back end, fastest first, including those that cannot be used here.
std::vector<DeviceInfo> list_devices();
/// The fastest device that can be used here.
Device best_device();

/// Owns the memory behind a tensor. Copies share it.
class Buffer {
 public:
  Buffer() = default;
  Buffer(std::shared_ptr<void> owner, const Tensor& tensor)
      : owner_(std::move(owner)), tensor_(tensor) {}

  const Tensor& tensor() const { return tensor_; }

 private:
  std::shared_ptr<void> owner_;
  Tensor tensor_;
};

struct ContextOptions {
  /// CPU threads; 0 takes OpenMP's default.
  int threads = 0;
  /// Leaves out the kernels for the newest hardware (Hopper, AVX-512). Setting the environment
  /// variable ATTNKIT_PORTABLE to 1 does the same for every context.
  bool portable = false;
  /// A sequence's results have the same bits alone and in any batch, on any number of threads.
  bool batch_invariant = false;
};

/// A kernel that a call considered.
struct KernelChoice {
  const char* kernel = "";
  const char* declined_because = nullptr;  // null if it ran
};

/// Where work runs: a device, a stream and a workspace. One thread uses a context at a time.
class Context {
 public:
  explicit Context(Device device, const ContextOptions& options = {});
  Context(Context&&) noexcept;
  Context& operator=(Context&&) noexcept;
  ~Context();

  Device device() const;

  /// The cudaStream_t that later calls run on. CPU back ends ignore it.
  void set_stream(void* stream);
  void synchronize();

  /// Makes the workspace at least `bytes` large. Calls never allocate: one that needs more is
  /// refused. Growing frees the old memory, so reserve before capturing a CUDA graph.
  void reserve_workspace(std::size_t bytes);
  /// Uses the caller's device memory, aligned to 256 bytes, as the workspace.
  void use_workspace(void* data, std::size_t bytes);
  std::size_t workspace_bytes() const;

  /// Contiguous, zero-filled memory on this device. It may outlive the context.
  Buffer allocate(DType dtype, const Dims& shape);
  /// Copies between tensors of one shape, on the CPU or this device, converting between floating
  /// types. A tensor on a GPU must be contiguous. It waits for the copy, so it is not for a step.
  void copy(const Tensor& to, const Tensor& from);

  /// Within `calls`, operations and layers on this context throw what they would throw and choose
  /// their kernels, but run nothing: so it asks whether a call is supported. It also checks the
  /// contents of a batch on a GPU, for which it waits, so it is not for a step.
  void validate(const std::function<void()>& calls);

  /// The kernels that the latest operation or layer considered, in order.
  std::span<const KernelChoice> last_kernels() const;

 private:
  friend struct detail::ContextState;
  std::unique_ptr<detail::ContextState> state_;
};

}  // namespace attnkit
