#pragma once

#include "attnkit/parallel.hpp"
#include "core/parallel_calls.hpp"

namespace attnkit::parallel {

/// A rank's groups, and how they lie to each other.
struct Grid {
  /// Every rank makes this call. `head_share` says which heads this one holds.
  static Grid arrange(Context& context, const Ranks& ranks, int head_share);

  Ranks ranks;
  /// Whether the layer adds the tensor ranks' outputs.
  bool sums = false;
  /// Decode rank r holds the (r % decode_head_shares)-th of this many different shares of heads.
  int decode_head_shares = 1;
  /// Whether it is also prefill rank r / decode_head_shares. If not, all hold the same rows.
  bool decode_spans_prefill = false;

  /// One rank of each of the decode group's shares of heads, or null if there is only this one's.
  Communicator* head_group() const;
};

/// The whole cache, if there is no decode group.
Shard shard_of(const Ranks& ranks);

}  // namespace attnkit::parallel
