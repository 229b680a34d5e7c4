// Makes ranks succeed or fail together.
#pragma once

#include <exception>
#include <functional>
#include <string>
#include <vector>

#include "attnkit/parallel.hpp"

namespace attnkit::parallel {

void abort_all(const Ranks& ranks, const std::string& reason);
/// Unless the context only validates, which no other rank waits for.
void abort_call(const Context& context, const Ranks& ranks, const char* reason);

/// Runs a call that other ranks will wait for, and tells them if it throws.
template <class Work>
void abort_on_failure(const Context& context, const Ranks& ranks, const Work& work) {
  try {
    work();
  } catch (const std::exception& error) {
    abort_call(context, ranks, error.what());
    throw;
  }
}

// The rest allocate and wait, so they are not for a step.

/// Runs `work`, which returns this rank's settings, one on each line. If it throws on any rank of
/// the grid, or the settings differ, this throws on all of them, and the groups stay usable.
void agree(Context& context, const Ranks& ranks, const std::function<std::string()>& work);

/// Communicator::wait on each group.
void wait_for_all(Context& context, const Ranks& ranks);

/// `all` gets each rank's `bytes` of CPU memory.
void gather_bytes(Context& context, Communicator& group, const void* own, void* all,
                  std::int64_t bytes);

template <class Value>
std::vector<Value> gather_values(Context& context, Communicator& group, const Value& own) {
  std::vector<Value> all(group.size());
  gather_bytes(context, group, &own, all.data(), sizeof(Value));
  return all;
}

}  // namespace attnkit::parallel
