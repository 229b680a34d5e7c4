#include "attnkit/context.hpp"

#include <cstdint>
#include <utility>
#include <vector>

#include "core/context_state.hpp"
#include "core/devices.hpp"
#include "core/elements.hpp"

namespace attnkit {
namespace {

using State = detail::ContextState;

std::size_t bytes_of(const Tensor& tensor) { return tensor.numel() * size_of(tensor.dtype()); }

bool on_cpu(const Tensor& tensor) { return tensor.device().kind == DeviceKind::kCpu; }

void check_copy_operand(const char* name, const Tensor& tensor, Device device) {
  require(tensor.defined(), "copy: ", name, " is missing");
  require(tensor.data() != nullptr || tensor.numel() == 0, "copy: ", name, " has no data");
  if (on_cpu(tensor)) return;
  require(tensor.device() == device, "copy: ", name, " must be on the cpu or on ", device,
          ", but is on ", tensor.device());
  require(tensor.is_contiguous(), "copy: ", name, " must be contiguous on a GPU, got shape ",
          tensor.shape(), " with strides ", tensor.strides());
}

}  // namespace

Context::Context(Device device, const ContextOptions& options) : state_(std::make_unique<State>()) {
  state_->backend = make_backend(device, options);
  state_->batch_invariant = options.batch_invariant;
}

Context::Context(Context&&) noexcept = default;
Context& Context::operator=(Context&&) noexcept = default;
Context::~Context() = default;

Device Context::device() const { return State::of(*this).backend->device(); }

void Context::set_stream(void* stream) { State::of(*this).stream = stream; }

void Context::synchronize() {
  const State& state = State::of(*this);
  state.backend->synchronize(state.stream);
}

void Context::reserve_workspace(std::size_t bytes) {
  State& state = State::of(*this);
  if (bytes <= state.workspace_bytes) return;
  require(bytes <= INT64_MAX, "a workspace of ", bytes, " bytes is impossibly large");
  state.owned_workspace = state.backend->allocate(bytes);
  state.workspace = state.owned_workspace.get();
  state.workspace_bytes = bytes;
}

void Context::use_workspace(void* data, std::size_t bytes) {
  State& state = State::of(*this);
  require(data != nullptr || bytes == 0, "the workspace pointer is null");
  require(reinterpret_cast<std::uintptr_t>(data) % Arena::kAlignment == 0,
          "the workspace must be aligned to ", Arena::kAlignment, " bytes, got address ", data);
  state.owned_workspace.reset();
  state.workspace = data;
  state.workspace_bytes = bytes;
}

std::size_t Context::workspace_bytes() const { return State::of(*this).workspace_bytes; }

Buffer Context::allocate(DType dtype, const Dims& shape) {
  const std::shared_ptr<void> memory =
      backend_of(*this).allocate(bytes_of(Tensor(nullptr, dtype, shape)));
  return {memory, Tensor(memory.get(), dtype, shape, device())};
}

void Context::copy(const Tensor& to, const Tensor& from) {
  const State& state = State::of(*this);
  check_copy_operand("the destination", to, device());
  check_copy_operand("the source", from, device());
  require(to.shape() == from.shape(), "copy: shapes differ: to ", to.shape(), ", from ",
          from.shape());
  require(
      to.dtype() == from.dtype() || (is_convertible(to.dtype()) && is_convertible(from.dtype())),
      "copy: cannot convert ", from.dtype(), " to ", to.dtype());
  if (to.numel() == 0) return;
  if (on_cpu(to) && on_cpu(from)) {
    convert(to, from);
  } else if (to.dtype() == from.dtype() && to.is_contiguous() && from.is_contiguous()) {
    state.backend->copy_bytes(to.data(), from.data(), bytes_of(to), state.stream);
  } else {
    // Stage the GPU side on the CPU, which converts and follows strides.
    const Tensor& gpu_side = on_cpu(from) ? to : from;
    std::vector<std::byte> memory(bytes_of(gpu_side));
    const Tensor staged(memory.data(), gpu_side.dtype(), gpu_side.shape());
    copy(staged, from);
    copy(to, staged);
  }
}

void Context::validate(const std::function<void()>& calls) {
  State& state = State::of(*this);
  const bool was_validating = std::exchange(state.validating, true);
  try {
    calls();
  } catch (...) {
    state.validating = was_validating;
    throw;
  }
  state.validating = was_validating;
}

std::span<const KernelChoice> Context::last_kernels() const {
  return State::of(*this).log.choices();
}

}  // namespace attnkit
