#pragma once

#include <cuda.h>

#include "core/attention_calls.hpp"

namespace attnkit::cuda::attention {

struct Axis {
  int size = 1;
  std::int64_t stride = 0;
};

/// Describes rows of 16-bit values to TMA, with coordinates (channel, token, head, page). A box has
/// 64 channels of `box_rows` tokens and lands in the 128-byte swizzle; past the ends it is zero.
CUtensorMap describe_rows(void* data, int channels, Axis tokens, Axis heads, Axis pages,
                          int box_rows);
CUtensorMap describe_pool(const PagedAttentionCall& call, const PagedPool& pool, int box_rows);

}  // namespace attnkit::cuda::attention
