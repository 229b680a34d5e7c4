#include "core/openmp.hpp"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <mutex>

#include "core/fail.hpp"

namespace attnkit {
namespace {

// OpenMP ends the process if it cannot start a thread.
constexpr int kMaxThreads = 1024;

// A child would wait for ever for the parent's team. Both start a new one when they next need it.
void release_team() { omp_pause_resource_all(omp_pause_soft); }

}  // namespace

int prepare_threads(int requested) {
  require(requested <= kMaxThreads, "threads must be at most ", kMaxThreads, ", got ", requested);
  static std::once_flag registered;
  std::call_once(registered, [] { pthread_atfork(release_team, nullptr, nullptr); });
  return requested > 0 ? requested : std::min(omp_get_max_threads(), kMaxThreads);
}

}  // namespace attnkit
