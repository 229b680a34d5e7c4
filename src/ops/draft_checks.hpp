// Checks of rings and drafts, which several operations share.
#pragma once

#include "ops/checker.hpp"

namespace attnkit::ops {

RingPool check_ring(const Checker& check, const Tensor& ring, Axis slots, Axis heads, Axis width);

/// Makes room for no more drafts than `pool` has, and checks the batch's lengths against that.
void limit_drafts(const Checker& check, Sequences& sequences, const char* pool, std::int64_t room);

/// The contents of batch.parents and of the checkpoints, whose slots the caller checks for repeats.
void check_draft_contents(const Checker& check, const Sequences& sequences, int index);

}  // namespace attnkit::ops
