// Deals a number of ranks out into groups, for callers that bring none of their own.
#pragma once

#include <functional>

#include "attnkit/parallel.hpp"

namespace attnkit::parallel {

/// The sizes of the groups. Tensor ranks are neighbours. Decode groups reuse the tensor and prefill
/// ranks if they fit, and otherwise repeat all of those.
struct Layout {
  int tensor = 1;
  int prefill = 1;
  int decode = 1;

  int size() const;
  /// `join(kind, number)` returns the rank's end of that group, whose ranks keep their order. The
  /// kinds are 0 to 2. A group of one is left out.
  Ranks groups_of(int rank,
                  const std::function<std::shared_ptr<Communicator>(int, int)>& join) const;
};

/// Runs `work(rank, groups, everyone)` on a thread for each rank. If one throws, its groups are
/// aborted, and the earliest exception is thrown here once all have ended.
void run_on_threads(const Layout& layout, Timeout timeout,
                    const std::function<void(int, const Ranks&, Communicator&)>& work);

}  // namespace attnkit::parallel
