#include "support/staging.hpp"

#include <algorithm>
#include <cstring>

#include "core/context_state.hpp"
#include "core/elements.hpp"

namespace attnkit::test {
namespace {

constexpr std::size_t kGuardBytes = Arena::kAlignment;

// The back end maps it. With `new`, ASan would mark all of it, which takes longer than most tests.
std::shared_ptr<std::byte> take(std::size_t capacity) {
  return std::static_pointer_cast<std::byte>(make_reference_backend(1)->allocate(capacity));
}

}  // namespace

Staging::Staging(Context& context, std::size_t capacity)
    : context_(context), capacity_(capacity), host_(take(capacity)) {}

Tensor Staging::allocate(const std::string& name, DType dtype, const Dims& shape,
                         int misalignment) {
  const std::size_t bytes = (Tensor(nullptr, dtype, shape).numel() + misalignment) * size_of(dtype);
  const std::size_t begin = used_ + kGuardBytes;
  const std::size_t end = begin + (ceil_div(bytes, kGuardBytes) + 1) * kGuardBytes;
  require(end <= capacity_, "staging: no room for ", name, " of shape ", shape);
  std::memset(host_.get() + used_, 0xFF, end - used_);
  used_ = end;
  blocks_.push_back({name, begin + misalignment * size_of(dtype)});
  return {host_.get() + blocks_.back().begin, dtype, shape};
}

Tensor Staging::add(const std::string& name, DType dtype, const Tensor& values, int misalignment) {
  const Tensor copy = allocate(name, dtype, values.shape(), misalignment);
  convert(copy, values);
  return copy;
}

void Staging::clear() {
  used_ = 0;
  blocks_.clear();
}

void Staging::upload() {
  Backend& backend = backend_of(context_);
  if (used_ > device_bytes_) {
    device_ = backend.allocate(used_);
    device_bytes_ = used_;
  }
  backend.copy_bytes(device_.get(), host_.get(), used_, nullptr);
}

Tensor Staging::rebased(const Tensor& view, void* base, Device device) const {
  const std::ptrdiff_t offset = static_cast<std::byte*>(view.data()) - host_.get();
  return {static_cast<std::byte*>(base) + offset, view.dtype(), view.shape(), view.strides(),
          device};
}

Tensor Staging::on_device(const Tensor& view) const {
  return view.defined() ? rebased(view, device_.get(), context_.device()) : view;
}

testing::AssertionResult Staging::download(const std::vector<Tensor>& written) {
  static std::vector<std::byte> fetched;  // kept, since fresh pages cost more than the copy
  if (fetched.size() < used_) fetched.resize(used_);
  backend_of(context_).copy_bytes(fetched.data(), device_.get(), used_, nullptr);
  for (const Tensor& view : written) convert(view, rebased(view, fetched.data(), {}));
  if (std::memcmp(host_.get(), fetched.data(), used_) == 0) return testing::AssertionSuccess();

  const std::size_t stray =
      std::mismatch(host_.get(), host_.get() + used_, fetched.data()).first - host_.get();
  std::memcpy(host_.get(), fetched.data(), used_);
  const Block* owner = &blocks_.front();
  for (const Block& block : blocks_) {
    if (block.begin <= stray + kGuardBytes) owner = &block;
  }
  return testing::AssertionFailure()
         << "a stray write changed byte " << static_cast<std::ptrdiff_t>(stray - owner->begin)
         << " of " << owner->name;
}

}  // namespace attnkit::test
