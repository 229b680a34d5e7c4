// Which kernel takes a sparse attention, and in how many pieces. Nothing here needs CUDA.
#pragma once

#include <cstdint>

#include "core/sparse_calls.hpp"
#include "core/step.hpp"
#include "cuda/gpu.hpp"

namespace attnkit::cuda::sparse {

enum class Kernel : std::uint8_t { kWide, kNarrow, kGeneral };

/// The first rows fill whole waves of blocks. Each further row's list is cut into pieces.
struct Cuts {
  int whole_rows = 0;
  int pieces = 1;
};

struct Route {
  Kernel kernel = Kernel::kGeneral;
  int group_heads = 0;
  Cuts cuts;
};

/// Whether tensor cores take the call's sizes and activations, whatever its cache and layout.
bool suits_tensor_cores(const SparseAttentionCall& call);

/// No route has more pieces x cut rows x heads than this.
std::int64_t max_partial_heads(const Gpu& gpu, const SparseAttentionCall& call);

Route choose_route(const Gpu& gpu, const SparseAttentionCall& call, KernelLog& log);

}  // namespace attnkit::cuda::sparse
