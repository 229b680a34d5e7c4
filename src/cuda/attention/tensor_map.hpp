#pragma once

#include <cuda.h>

#include "core/attention_calls.hpp"

namespace attnkit::cuda::attention {

/// Describes a 16-bit pool to TMA, with coordinates (channel, token, head, page). A box has 64
/// channels of `box_rows` tokens and lands in the 128-byte swizzle; outside the pool it is zero.
CUtensorMap describe_pool(const PagedAttentionCall& call, const PagedPool& pool, int box_rows);

}  // namespace attnkit::cuda::attention
