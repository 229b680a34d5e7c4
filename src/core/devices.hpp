#pragma once

#include <memory>

#include "core/backend.hpp"

namespace attnkit {

/// Throws kUnsupported, with the reason, if the device cannot be used here.
std::unique_ptr<Backend> make_backend(Device device, ContextOptions options);

}  // namespace attnkit
