#pragma once

#include "attnkit/static_layer.hpp"

namespace attnkit {

/// A step on CPU tensors for a layer on any device, with an input and output of any floating type.
/// It reserves the workspace, and on a GPU it copies every tensor there, caches included.
void step_from_host(Context& context, const StaticLayer& layer, const Tensor& input,
                    const StaticLayerIo& io, const Tensor& output);

}  // namespace attnkit
