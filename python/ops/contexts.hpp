// The contexts of the calls that the binding serves without the package's help.
#pragma once

#include <algorithm>
#include <cstddef>
#include <deque>

#include "attnkit/context.hpp"

namespace attnkit::python {

/// The calling thread's own.
inline Context& context_on(Device device, bool batch_invariant) {
  thread_local std::deque<Context> by_mode[2];
  std::deque<Context>& contexts = by_mode[batch_invariant ? 1 : 0];
  const auto found = std::ranges::find(contexts, device, &Context::device);
  if (found != contexts.end()) return *found;
  return contexts.emplace_back(device, ContextOptions{.batch_invariant = batch_invariant});
}

/// Small calls on the CPU reuse their workspace; a long prompt gives its own back.
inline void release_large_workspace(Context& context) {
  constexpr std::size_t kMostBytesKept = 256 << 20;
  if (context.workspace_bytes() > kMostBytesKept) context.use_workspace(nullptr, 0);
}

}  // namespace attnkit::python
