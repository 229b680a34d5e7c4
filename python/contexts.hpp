// What each thread keeps for a device, shared by all layers and operations on it.
#pragma once

#include <cstddef>
#include <memory>

#include "attnkit/context.hpp"
#include "ops/arrays.hpp"

namespace attnkit::python {

const std::shared_ptr<Context>& context_on(Device device, bool batch_invariant);

/// Moves the context to the current stream of `leading`'s library, if that array is on a GPU.
void follow_stream(Context& context, const Array& leading);

/// Memory on the context's device for one call on `leading`. Drop it with the GIL, once the call
/// has returned.
std::shared_ptr<void> take_scratch(Context& context, const Array& leading, std::size_t bytes);

}  // namespace attnkit::python
