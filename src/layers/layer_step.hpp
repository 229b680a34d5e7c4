// A layer's call as one step: the checks that all kinds share, and the sum over ranks.
#pragma once

#include "layers/layer_body.hpp"

namespace attnkit {

void check_device(const detail::LayerBody& body, Device device);
/// They were cut for a layer of this kind, on this rank and device.
void check_pieces(const detail::LayerBody& body, const detail::PieceTable& pieces);

/// With `pieces`, the call's tensors have the rows that this prefill rank holds.
void forward_step(const detail::LayerBody& body, Step& step, Context& context,
                  const LayerCall& call, const detail::PieceTable* pieces);

}  // namespace attnkit
