#pragma once

#include <cstddef>
#include <cstdint>

#include "core/step.hpp"

namespace attnkit::cpu {

/// The threads of one context.
class Threads {
 public:
  /// 0 takes OpenMP's default.
  explicit Threads(int count);

  int count() const { return count_; }

  /// Calls `body(task, thread)` for each task in [0, tasks), under KernelFloatMode. Up to `grain`
  /// tasks stay on the calling thread. Of more, a thread claims at most `grain` neighbours at a
  /// time. `body` must not throw.
  template <class Body>
  void parallel_for(std::int64_t tasks, std::int64_t grain, const Body& body) const {
    run(tasks, grain, &body, [](const void* erased, std::int64_t task, int thread) {
      (*static_cast<const Body*>(erased))(task, thread);
    });
  }

 private:
  using Invoke = void (*)(const void* body, std::int64_t task, int thread);
  void run(std::int64_t tasks, std::int64_t grain, const void* body, Invoke invoke) const;

  int count_;
};

/// An equal piece of the workspace for each thread.
class ThreadArenas {
 public:
  /// `carve(Arena&)` takes what one task will take.
  template <class Carve>
  ThreadArenas(Arena& workspace, const Threads& threads, const Carve& carve) {
    Arena counter;
    carve(counter);
    bytes_ = counter.peak();
    data_ = workspace.take_array<std::byte>(bytes_ * threads.count());
  }

  Arena of(int thread) const { return {data_ + thread * bytes_, bytes_}; }

 private:
  std::byte* data_ = nullptr;
  std::size_t bytes_ = 0;
};

}  // namespace attnkit::cpu
