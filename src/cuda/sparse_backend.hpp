#pragma once

#include <memory>

#include "core/sparse_backend.hpp"
#include "cuda/gpu.hpp"

namespace attnkit::cuda {

/// Device `index` must be current.
std::unique_ptr<SparseBackend> make_sparse_backend(int index, const Gpu& gpu);

}  // namespace attnkit::cuda
