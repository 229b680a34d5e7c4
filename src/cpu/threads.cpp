#include "cpu/threads.hpp"

#include <omp.h>

#include <algorithm>

#include "core/openmp.hpp"
#include "cpu/float_mode.hpp"

namespace attnkit::cpu {

Threads::Threads(int count) : count_(prepare_threads(count)) {}

void Threads::run(std::int64_t tasks, std::int64_t grain, const void* body, Invoke invoke) const {
  if (count_ == 1 || tasks <= grain) {
    const KernelFloatMode mode;
    for (std::int64_t task = 0; task < tasks; ++task) invoke(body, task, 0);
    return;
  }
  // Every thread wakes, so a larger claim than an even share would only leave some idle.
  const std::int64_t claim = std::min(grain, ceil_div<std::int64_t>(tasks, count_));
  // Always the whole team: OpenMP would end and restart threads whenever its size changed.
#pragma omp parallel num_threads(count_)
  {
    const KernelFloatMode mode;
    const int thread = omp_get_thread_num();
#pragma omp for schedule(dynamic, claim) nowait
    for (std::int64_t task = 0; task < tasks; ++task) invoke(body, task, thread);
  }
}

}  // namespace attnkit::cpu
