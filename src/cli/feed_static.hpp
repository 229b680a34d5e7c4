#pragma once

#include <cstdint>
#include <span>

#include "attnkit/static_layer.hpp"

namespace attnkit::cli {

/// Runs one new sequence through a static layer's fixed-shape steps, in calls of these lengths,
/// repeating the list. Returns [tokens, hidden_size], fp32, on the CPU. The lengths of `options`
/// are chosen to fit unless they are set.
Buffer feed_static(Context& context, const Checkpoint& checkpoint, int index, const Tensor& input,
                   std::span<const std::int64_t> chunks, const StaticLayerOptions& layer_options,
                   StaticOptions options);

}  // namespace attnkit::cli
