#pragma once

#include <cstddef>
#include <memory>

#include "attnkit/context.hpp"
#include "core/backend.hpp"
#include "core/fail.hpp"
#include "core/step.hpp"

namespace attnkit {

struct detail::ContextState {
  std::unique_ptr<Backend> backend;
  void* stream = nullptr;
  std::shared_ptr<void> owned_workspace;
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
  KernelLog log;
  bool validating = false;
  bool batch_invariant = false;

  static ContextState& of(const Context& context) {
    require(context.state_ != nullptr, "the context was moved from");
    return *context.state_;
  }
};

inline Backend& backend_of(Context& context) { return *detail::ContextState::of(context).backend; }

inline bool is_capturing(Context& context) {
  return backend_of(context).is_capturing(detail::ContextState::of(context).stream);
}

/// Writes the CPU's int32 `list` to the start of `memory`, as Backend::upload, and returns the
/// copy.
inline Tensor upload_list(Context& context, const Tensor& memory, const Tensor& list) {
  detail::ContextState& state = detail::ContextState::of(context);
  const Tensor copy = memory.slice(0, 0, list.numel());
  state.backend->upload(
      {*state.backend, state.stream, Arena(), state.log, false, true},
      static_cast<std::int32_t*>(copy.data()),
      {static_cast<const std::int32_t*>(list.data()), static_cast<std::size_t>(list.numel())});
  return copy;
}

/// The workspace that `body(Step&)` takes. It runs nothing.
template <class Body>
std::size_t plan_step(Context& context, const Body& body, bool has_data = false) {
  detail::ContextState& state = detail::ContextState::of(context);
  KernelLog unused;
  Step step{*state.backend, state.stream, Arena(), unused, true, has_data};
  body(step);
  return step.arena.peak();
}

inline void require_workspace(const detail::ContextState& state, const char* operation,
                              std::size_t needed) {
  require(needed <= state.workspace_bytes, operation, ": needs a workspace of ", needed,
          " bytes, but the context has ", state.workspace_bytes, "; call reserve_workspace first");
}

/// Plans `body(Step&)`, and runs it if nothing is refused.
template <class Body>
void run_step(Context& context, const char* operation, const Body& body) {
  detail::ContextState& state = detail::ContextState::of(context);
  if (state.validating) {
    HostCopies copies;
    state.log.clear();
    Step step{*state.backend, state.stream, Arena(), state.log, true, true, &copies};
    body(step);
    require_workspace(state, operation, step.arena.peak());
    return;
  }
  require_workspace(state, operation, plan_step(context, body, true));
  state.log.clear();
  const Arena arena(state.workspace, state.workspace_bytes);
  Step step{*state.backend, state.stream, arena, state.log, false, true};
  body(step);
}

}  // namespace attnkit
