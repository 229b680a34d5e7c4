// Starts the ranks of `attnkit run`: as threads, or one in each process of an MPI launcher.
#pragma once

#include <functional>
#include <string>

#include "cli/commands.hpp"
#include "parallel/layout.hpp"

namespace attnkit::cli {

struct Member {
  Context& context;
  Ranks ranks;
  /// All ranks as one tensor group, or no group if there is only this one.
  Ranks everyone;
  std::string description;  // of the ranks and what links them; empty for one

  bool leads() const { return !everyone.tensor || everyone.tensor->rank() == 0; }
};

/// If it fails on one rank, it fails on all.
void launch(const parallel::Layout& layout, const Compute& compute,
            const std::function<void(const Member&)>& work);

}  // namespace attnkit::cli
