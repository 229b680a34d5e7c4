#pragma once

#include <functional>
#include <memory>

#include "core/backend.hpp"

namespace attnkit::cuda {

/// Captures `work` as a CUDA graph on device `index`. Nothing runs until it is replayed.
std::unique_ptr<Recording> record_graph(int index, const std::function<void(void* stream)>& work);

}  // namespace attnkit::cuda
