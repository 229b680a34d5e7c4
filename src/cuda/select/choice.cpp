#include "cuda/select/choice.hpp"

#include <algorithm>
#include <bit>

#include "cuda/refusals.hpp"

namespace attnkit::cuda::selection {
namespace {

const char* tensor_cores_decline(const Indexer& indexer) {
  const IndexQueryPart& queries = indexer.queries;
  if (queries.q.dtype == DType::kF32) return "fp32 is too precise for tensor cores";
  if (queries.dim % 16 != 0) return "the head size is no multiple of 16";
  return vectors_decline({queries.q}, queries.dim);
}

const char* wgmma_declines(const Indexer& indexer) {
  if (!indexer.cache.quantised()) return "the cache is not quantised";
  if (indexer.queries.dim != kMaxIndexDim) return "the head size is not 128";
  if (indexer.queries.heads > kProductHeads) return "there are over 64 heads";
  return tensor_cores_decline(indexer);
}

}  // namespace

Scorer choose_scorer(const Gpu& gpu, const Indexer& indexer, KernelLog& log) {
  if (gpu.hopper() && accepts(log, "cuda_index_scores_hopper", wgmma_declines(indexer))) {
    return Scorer::kHopper;
  }
  if (accepts(log, "cuda_index_scores_portable", tensor_cores_decline(indexer))) {
    return Scorer::kPortable;
  }
  log.ran("cuda_index_scores_general");
  return Scorer::kGeneral;
}

ScorePlan plan_scores(Scorer scorer, const Indexer& indexer) {
  const IndexPool& cache = indexer.cache;
  const int heads = indexer.queries.heads;
  ScorePlan plan{
      .indexer = indexer,
      .end_row = indexer.sequences.live_rows,
      .aligned_keys = aligned(cache.data, DType::kU8, {cache.page_bytes, cache.key_bytes}, 16)};
  plan.whole_runs = plan.aligned_keys && cache.page_size % 32 == 0;
  plan.page_divider = Divider(cache.page_size);
  if (scorer == Scorer::kHopper) {
    constexpr int kFreeProducts = 3;
    const int product_rows = heads > kProductHeads / 2 ? 1 : 2;
    plan.group_rows = kHopperProducts * product_rows;
    plan.free_rows = kFreeProducts * product_rows;
  } else if (scorer == Scorer::kPortable) {
    constexpr int kFreeHeads = 64;
    plan.group_rows = kPortableHeads / (ceil_div(heads, kMmaHeads) * kMmaHeads);
    plan.free_rows = ceil_div(kFreeHeads, heads);
  }
  return plan;
}

TopKShape choose_top_k(const Gpu& gpu, int rows, int columns, int k) {
  constexpr int kNarrowCapacity = 6144;  // three blocks then fit an SM of Hopper
  constexpr int kWideCapacity = 16384;
  constexpr int kMaxNarrowColumns = 1 << 18;  // a longer row's sample is too thin to aim well
  constexpr int kMaxLoneColumns = 1 << 15;    // these are read sooner than a cluster meets
  const bool wide = rows <= gpu.multiprocessors || columns > kMaxNarrowColumns;
  const int wanted = std::max(3 * k, wide ? kWideCapacity : kNarrowCapacity);
  const auto fitting = static_cast<int>((gpu.shared_bytes_per_block - kTopKFixedBytes) / 8);
  TopKShape shape{.wide = wide, .capacity = std::min(wanted, fitting) / 32 * 32};
  if (gpu.hopper() && columns > kMaxLoneColumns) {
    // Clusters cannot fill every SM, since each lies within one group of SMs.
    const int spare = gpu.multiprocessors * 3 / 4 / std::max(rows, 1);
    shape.row_blocks =
        static_cast<int>(std::bit_floor<unsigned>(std::clamp(spare, 1, kMaxRowBlocks)));
  }
  return shape;
}

Slab choose_slab(const PagedSequences& sequences, int k, std::size_t spare_bytes) {
  // With fewer rows, a prefill would spend its time reading the keys again.
  constexpr int kLeastRows = kHopperProducts;
  constexpr int kLineFloats = 32;
  const int rows = sequences.live_rows;
  if (rows == 0 || sequences.count == 0 || sequences.capacity <= k) return {};
  const int row_stride = ceil_div(sequences.capacity, kLineFloats) * kLineFloats;
  const std::size_t fitting = spare_bytes / sizeof(float) / row_stride;
  if (fitting <= kLeastRows) return {std::min(rows, kLeastRows), row_stride};
  const auto slabs = static_cast<int>(ceil_div<std::size_t>(rows, fitting));
  return {ceil_div(rows, slabs), row_stride};
}

}  // namespace attnkit::cuda::selection
