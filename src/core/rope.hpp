#pragma once

#include <cstdint>
#include <vector>

#include "attnkit/rope.hpp"
#include "core/sequences.hpp"

namespace attnkit {

/// The channel of a pair's first (`member` 0) or second element.
ATTNKIT_HOST_DEVICE int rope_channel(RopeLayout layout, int dim, int pair, int member) {
  return layout == RopeLayout::kInterleaved ? 2 * pair + member : pair + member * (dim / 2);
}

/// The columns of a step's cos and sin.
inline std::int64_t rope_width(RopeLayout layout, std::int64_t dim) {
  return layout == RopeLayout::kInterleaved ? dim / 2 : dim;
}

/// Each pair's angle per position. It checks the settings.
std::vector<double> rope_frequencies(const Rope& rope, std::int64_t head_dim);

}  // namespace attnkit
