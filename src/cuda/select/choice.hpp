// Which kernels score and select, and in what pieces. Nothing here needs CUDA.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/step.hpp"
#include "cuda/gpu.hpp"
#include "cuda/select/plan.hpp"

namespace attnkit::cuda::selection {

enum class Scorer : std::uint8_t { kHopper, kPortable, kGeneral };

/// It looks at types, sizes and layouts, and never at the batch: scorers differ in their bits.
Scorer choose_scorer(const Gpu& gpu, const Indexer& indexer, KernelLog& log);

/// For all live rows, and without a place for the scores.
ScorePlan plan_scores(Scorer scorer, const Indexer& indexer);

TopKShape choose_top_k(const Gpu& gpu, int rows, int columns, int k);

/// `select` scores this many rows at a time, each this many floats from the next.
struct Slab {
  int rows = 0;  // 0 if no row can see more than k keys
  int row_stride = 0;

  std::size_t floats() const { return static_cast<std::size_t>(rows) * row_stride; }
};

/// As few slabs as `spare_bytes` allow, of equal size. With too few bytes it gives the least slab.
Slab choose_slab(const PagedSequences& sequences, int k, std::size_t spare_bytes);

}  // namespace attnkit::cuda::selection
