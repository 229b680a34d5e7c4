#include "cpu/threads.hpp"

#include <gmock/gmock.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <set>
#include <vector>

namespace attnkit::test {
namespace {

constexpr int kThreads = 4;

TEST(CpuThreads, RunEveryTaskOnce) {
  const cpu::Threads threads(kThreads);
  for (const int grain : {1, 3, 16}) {
    for (const int tasks : {0, 1, 2, 5, 16, 17, 63, 200}) {
      std::vector<std::atomic<int>> runs(tasks);
      threads.parallel_for(tasks, grain, [&](std::int64_t task, int /*thread*/) { ++runs[task]; });
      for (const std::atomic<int>& count : runs) EXPECT_EQ(count, 1) << tasks << " by " << grain;
    }
  }
}

TEST(CpuThreads, AllGetAShareOfTwoGrains) {
  constexpr int kGrain = 16;
  std::mutex mutex;
  std::condition_variable arrival;
  std::set<int> working;
  // Each task waits for the other threads, so that a quick one cannot take their shares.
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  cpu::Threads(kThreads).parallel_for(2 * kGrain, kGrain, [&](std::int64_t /*task*/, int thread) {
    std::unique_lock lock(mutex);
    working.insert(thread);
    arrival.notify_all();
    arrival.wait_until(lock, deadline, [&] { return working.size() == kThreads; });
  });
  EXPECT_THAT(working, testing::ElementsAre(0, 1, 2, 3));
}

}  // namespace
}  // namespace attnkit::test
