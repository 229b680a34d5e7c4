#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <thread>

namespace attnkit::python {

/// Lets other threads run Python while it lives.
///
/// Before 3.14, Python ends a daemon thread that asks for the lock during shutdown by unwinding its
/// stack. That would abort the process on leaving a destructor, so such a thread sleeps instead.
class ReleasedGil {
 public:
  ReleasedGil() = default;
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil() { restore(state_); }

 private:
  struct SleepIfUnwound {
    bool returned = false;
    ~SleepIfUnwound() {
      if (returned) return;
      for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  };

  // Inlined into the destructor, its clean-up could be dropped as unreachable.
  [[gnu::noinline]] static void restore(PyThreadState* state) {
    SleepIfUnwound guard;
    PyEval_RestoreThread(state);
    guard.returned = true;
  }

  PyThreadState* state_ = PyEval_SaveThread();
};

using WithoutGil = nanobind::call_guard<ReleasedGil>;

}  // namespace attnkit::python
