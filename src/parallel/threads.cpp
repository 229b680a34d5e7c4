// Ranks as threads of one process, which read each other's buffers between two barriers.
#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <functional>
#include <utility>

#include "core/fail.hpp"
#include "parallel/host_communicator.hpp"

namespace attnkit {
namespace {

constexpr int kMaxThreadRanks = 4096;

class ThreadCommunicator final : public parallel::HostCommunicator {
 public:
  struct Group {
    Group(int ranks, Timeout limit) : timeout(limit), intents(ranks), sent(ranks) {}

    Timeout timeout;
    std::mutex mutex;
    std::condition_variable changed;
    int arrived = 0;
    std::uint64_t barriers = 0;
    std::optional<std::string> failure;
    std::vector<Intent> intents;
    std::vector<const std::byte*> sent;
  };

  ThreadCommunicator(int rank, int size, std::shared_ptr<Group> group)
      : HostCommunicator(rank, size), group_(std::move(group)) {}
  ~ThreadCommunicator() override { abort("it has left the group"); }

 private:
  void deal(const Intent& intent, bool apart) override {
    Group& group = *group_;
    std::unique_lock lock(group.mutex);
    group.intents[rank()] = intent;
    group.sent[rank()] = buffers()->sent.data();
    meet_in_time(lock);
    // Nothing can fail from here to the second barrier, so no buffer goes while it is read.
    std::vector<Intent> differing;
    if (std::ranges::count(group.intents, intent) != size()) differing = group.intents;
    lock.unlock();
    for (int peer = 0; peer < size() && differing.empty(); ++peer) {
      std::memcpy(buffers()->received.data() + peer * intent.bytes,
                  group.sent[peer] + (apart ? rank() * intent.bytes : 0), intent.bytes);
    }
    lock.lock();
    const std::uint64_t barrier = arrive();
    group.changed.wait(lock, [&] { return group.barriers != barrier; });
    check_intents(differing);
  }

  std::uint64_t arrive() {
    Group& group = *group_;
    if (++group.arrived < size()) return group.barriers;
    group.arrived = 0;
    group.changed.notify_all();
    return group.barriers++;
  }

  void meet_in_time(std::unique_lock<std::mutex>& lock) {
    Group& group = *group_;
    if (!group.failure) {
      const std::uint64_t barrier = arrive();
      group.changed.wait_for(lock, group.timeout,
                             [&] { return group.barriers != barrier || group.failure; });
      if (group.barriers != barrier) return;
    }
    if (!group.failure) {
      group.failure = concat(size() - group.arrived, " of ", size(),
                             " ranks did not answer within ", group.timeout.count(), " s");
      group.changed.notify_all();
    }
    fail(ErrorKind::kDevice, *group.failure);
  }

  void stop(const std::string& reason) override {
    const std::lock_guard lock(group_->mutex);
    if (!group_->failure) group_->failure = concat("rank ", rank(), " failed: ", reason);
    group_->changed.notify_all();
  }

  std::shared_ptr<Group> group_;
};

}  // namespace

std::vector<std::shared_ptr<Communicator>> thread_communicators(int ranks, Timeout timeout) {
  require(ranks >= 1 && ranks <= kMaxThreadRanks, "the number of ranks must be from 1 to ",
          kMaxThreadRanks, ", got ", ranks);
  parallel::check_timeout(timeout);
  const auto group = std::make_shared<ThreadCommunicator::Group>(ranks, timeout);
  std::vector<std::shared_ptr<Communicator>> communicators(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    communicators[rank] = std::make_shared<ThreadCommunicator>(rank, ranks, group);
  }
  return communicators;
}

}  // namespace attnkit
