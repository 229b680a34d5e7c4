#include "parallel/layout.hpp"

#include <array>
#include <exception>
#include <map>
#include <thread>
#include <utility>

#include "parallel/agreement.hpp"

namespace attnkit::parallel {
namespace {

bool decode_fits(const Layout& layout) {
  return layout.decode == layout.prefill || layout.tensor % layout.decode == 0 ||
         layout.decode == layout.tensor * layout.prefill;
}

std::vector<Ranks> thread_groups(const Layout& layout, Timeout timeout) {
  std::map<std::pair<int, int>, std::vector<std::shared_ptr<Communicator>>> unclaimed;
  const auto join = [&](int kind, int number) {
    auto& ends = unclaimed[{kind, number}];
    if (ends.empty()) {
      ends = thread_communicators(std::array{layout.tensor, layout.prefill, layout.decode}[kind],
                                  timeout);
    }
    std::shared_ptr<Communicator> first = ends.front();
    ends.erase(ends.begin());
    return first;
  };
  std::vector<Ranks> all(layout.size());
  for (int rank = 0; rank < layout.size(); ++rank) all[rank] = layout.groups_of(rank, join);
  return all;
}

}  // namespace

int Layout::size() const { return tensor * prefill * (decode_fits(*this) ? 1 : decode); }

Ranks Layout::groups_of(int rank,
                        const std::function<std::shared_ptr<Communicator>(int, int)>& join) const {
  const int plane = tensor * prefill;
  const int column = rank / plane * tensor + rank % tensor;
  const int decode_group = !decode_fits(*this) ? rank % plane
                           : decode == prefill ? column
                                               : rank / decode;
  Ranks ranks;
  if (tensor > 1) ranks.tensor = join(0, rank / tensor);
  if (prefill > 1) ranks.prefill = join(1, column);
  if (decode > 1) ranks.decode = join(2, decode_group);
  return ranks;
}

void run_on_threads(const Layout& layout, Timeout timeout,
                    const std::function<void(int, const Ranks&, Communicator&)>& work) {
  const auto everyone = thread_communicators(layout.size(), timeout);
  const std::vector<Ranks> groups = thread_groups(layout, timeout);
  std::mutex mutex;
  std::exception_ptr earliest;
  const auto guarded = [&](int rank, const auto& action) {
    try {
      action();
    } catch (const std::exception& error) {
      {
        const std::lock_guard lock(mutex);
        if (!earliest) earliest = std::current_exception();
      }
      abort_all(groups[rank], error.what());
      everyone[rank]->abort(error.what());
    }
  };
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < layout.size(); ++rank) {
    const auto run = [&, rank] {
      guarded(rank, [&] { work(rank, groups[rank], *everyone[rank]); });
    };
    guarded(rank, [&] { threads.emplace_back(run); });
  }
  threads.clear();
  if (earliest) std::rethrow_exception(earliest);
}

}  // namespace attnkit::parallel
