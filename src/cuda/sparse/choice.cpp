#include "cuda/sparse/choice.hpp"

#include <algorithm>
#include <climits>

#include "cuda/refusals.hpp"
#include "cuda/sparse/plan.hpp"

namespace attnkit::cuda::sparse {
namespace {

constexpr int kMaxPartialWaves = 3;
// Starting a piece, and storing and merging its result, take as long as this many tiles.
constexpr int kPieceCost = 3;

const char* sizes_decline(const SparseAttentionCall& call) {
  if (call.output.dtype == DType::kF32) return "fp32 activations are too precise for tensor cores";
  if (call.cache.latent != kLatent || call.cache.rotary != kRotary) {
    return "the cache does not have 512 latent and 64 rotary values";
  }
  const std::int64_t groups = ceil_div(call.heads, kNarrowHeads);
  return groups * call.sequences.rows > INT_MAX / 2 ? "there are too many rows" : nullptr;
}

const char* cache_declines(const SparseAttentionCall& call) {
  const LatentPool& cache = call.cache;
  if (cache.dtype == DType::kU8 && call.output.dtype != DType::kBF16) {
    return "the values of fp8_ds_mla need the range of bf16";
  }
  if (!aligned(cache.data, DType::kU8, {cache.page_bytes, cache.token_bytes}, kOffsetBytes)) {
    return "the cache's rows are not aligned to 16 bytes";
  }
  const std::int64_t last_row = (call.pages.pool_pages - 1) * cache.page_bytes +
                                (call.pages.page_size - 1) * cache.token_bytes;
  return last_row / kOffsetBytes > UINT32_MAX ? "the cache spans more than 64 GiB" : nullptr;
}

const char* tensor_cores_decline(const SparseAttentionCall& call) {
  if (const char* refusal = sizes_decline(call)) return refusal;
  if (const char* refusal = cache_declines(call)) return refusal;
  return vectors_decline({call.q_latent, call.q_rotary, call.output}, kRotary);
}

// Of the longest list.
int count_tiles(const SparseAttentionCall& call) {
  const int k = call.indices.k;
  return ceil_div(call.by_slot ? k : std::min(k, call.sequences.max_context), kListTile);
}

// Few heads leave most of the wide kernel's tiles empty, but once started it gathers faster.
const char* wide_declines(const Gpu& gpu, const SparseAttentionCall& call) {
  if (!gpu.hopper()) return "it needs Hopper";
  if (call.heads > kNarrowHeads) return nullptr;
  if (gpu.batch_invariant) return "16 heads take the narrow kernel in any batch";
  constexpr std::int64_t kLeastTiles = 256;
  const bool is_short = std::int64_t{call.sequences.rows} * count_tiles(call) < kLeastTiles;
  return is_short ? "the narrow kernel starts sooner" : nullptr;
}

int max_pieces(const SparseAttentionCall& call) {
  return std::clamp(ceil_div(call.indices.k, kListTile), 1, kMaxPieces);
}

// Cuts the lists of the last wave so that the busiest of the resident blocks finishes first.
Cuts choose_cuts(const Gpu& gpu, const SparseAttentionCall& call, int group_heads, int resident) {
  const int rows = call.sequences.rows;
  const int groups = ceil_div(call.heads, group_heads);
  const int whole_rows = rows * groups / resident * resident / groups;
  const std::int64_t last_rows = rows - whole_rows;
  if (gpu.batch_invariant || last_rows == 0) return {rows};
  const int tiles = count_tiles(call);
  // A few lists leave the GPU so idle that their pieces cost less.
  const int whole_cost = rows * groups <= resident / 8 ? 2 : 1;
  const auto time = [&](int pieces) {
    return ceil_div<std::int64_t>(last_rows * groups * pieces, resident) *
           (ceil_div(tiles, pieces) + (pieces == 1 ? whole_cost : kPieceCost));
  };
  const std::int64_t most = std::min<std::int64_t>(
      max_partial_heads(gpu, call) / (last_rows * call.heads), max_pieces(call));
  int best = 1;
  for (int pieces = 2; pieces <= most; ++pieces) {
    if (time(pieces) < time(best)) best = pieces;
  }
  return {best == 1 ? rows : whole_rows, best};
}

}  // namespace

bool suits_tensor_cores(const SparseAttentionCall& call) { return sizes_decline(call) == nullptr; }

std::int64_t max_partial_heads(const Gpu& gpu, const SparseAttentionCall& call) {
  return std::min(std::int64_t{call.sequences.rows} * call.heads * max_pieces(call),
                  std::int64_t{kMaxPartialWaves} * gpu.multiprocessors * kWideHeads);
}

Route choose_route(const Gpu& gpu, const SparseAttentionCall& call, KernelLog& log) {
  const char* refusal = tensor_cores_decline(call);
  if (accepts(log, "cuda.sparse_wide", refusal != nullptr ? refusal : wide_declines(gpu, call))) {
    return {Kernel::kWide, kWideHeads, choose_cuts(gpu, call, kWideHeads, gpu.multiprocessors)};
  }
  if (accepts(log, "cuda.sparse_narrow", refusal)) {
    const int heads = call.heads <= kNarrowHeads ? kNarrowHeads : 2 * kNarrowHeads;
    return {Kernel::kNarrow, heads,
            choose_cuts(gpu, call, heads, kNarrowBlocksPerSm * gpu.multiprocessors)};
  }
  log.ran("cuda.sparse_general");
  return {};
}

}  // namespace attnkit::cuda::sparse
