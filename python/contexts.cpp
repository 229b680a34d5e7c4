#include "contexts.hpp"

#include <algorithm>
#include <deque>

#include "core/context_state.hpp"
#include "gil.hpp"

namespace attnkit::python {
namespace {

// Small calls reuse their scratch memory; a long prompt gives its own back.
constexpr std::size_t kMostBytesKept = 256 << 20;

struct Kept {
  Device device;
  std::shared_ptr<Context> contexts[2];  // the second is batch-invariant
  std::shared_ptr<void> scratch;
  std::size_t scratch_bytes = 0;
};

Kept& kept_for(Device device) {
  thread_local std::deque<Kept> all;
  const auto found = std::ranges::find(all, device, &Kept::device);
  return found != all.end() ? *found : all.emplace_back(Kept{device});
}

bool on_gpu(const Array& array) { return array.tensor.device().kind == DeviceKind::kCuda; }

}  // namespace

const std::shared_ptr<Context>& context_on(Device device, bool batch_invariant) {
  std::shared_ptr<Context>& context = kept_for(device).contexts[batch_invariant ? 1 : 0];
  if (context == nullptr) {
    const ReleasedGil released;
    context = std::make_shared<Context>(device, ContextOptions{.batch_invariant = batch_invariant});
  }
  return context;
}

void follow_stream(Context& context, const Array& leading) {
  if (on_gpu(leading)) context.set_stream(current_stream(leading.library, context.device()));
}

std::shared_ptr<void> take_scratch(Context& context, const Array& leading, std::size_t bytes) {
  if (bytes == 0) return nullptr;
  if (on_gpu(leading)) return allocate(leading.library, context.device(), bytes);
  // A call on the host's arrays has finished when it returns, so the next may have its memory.
  Kept& kept = kept_for(context.device());
  if (bytes <= kept.scratch_bytes) return kept.scratch;
  const ReleasedGil released;
  std::shared_ptr<void> memory = backend_of(context).allocate(bytes);
  if (bytes <= kMostBytesKept) {
    kept.scratch = memory;
    kept.scratch_bytes = bytes;
  }
  return memory;
}

}  // namespace attnkit::python
