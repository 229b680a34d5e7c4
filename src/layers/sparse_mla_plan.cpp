#include "layers/sparse_mla_plan.hpp"

#include <algorithm>

#include "layers/sparse_mla_pools.hpp"

namespace attnkit {
namespace {

// The dense path expands every sequence to the longest context. This bounds that for each row.
constexpr std::int64_t kMostExpandedPerRow = 2;
// Below this mean length, its tiles of queries are mostly empty.
constexpr std::int64_t kLeastDenseLength = 16;
constexpr std::int64_t kMostScores = (std::int64_t{256} << 20) / sizeof(float);
constexpr std::int64_t kMaxContext = 1 << 30;

// No operation reads both pools, so only FP8 queries, which outlast selection, need both indexers.
std::vector<CacheOptions> cache_formats(const SparseMlaConfig& config, DType working_type) {
  std::vector<CacheOptions> formats = {
      {},
      {.kv_dtype = DType::kF8E4M3},
      {.kv_dtype = DType::kF8E4M3, .q_scale = 1},
      {.kv_dtype = DType::kF8E4M3, .q_scale = 1, .quantise_index = false}};
  if (size_of(working_type) > size_of(DType::kBF16)) formats.push_back({.kv_dtype = DType::kBF16});
  if (fits_block_scaled_rows(config)) formats.push_back({.kv_dtype = DType::kU8});
  return formats;
}

// Either pools that suit the tuned kernels, or ones that suit none.
Cache planning_cache(const CacheSpec& spec, const Placeholders& tensor) {
  std::uintptr_t address = tensor.aligned ? 0 : sizeof(double);  // which every format allows
  Cache cache;
  for (const PoolSpec& pool : spec.pools) {
    address += Arena::kAlignment;
    cache.bind(pool.name,
               Tensor(reinterpret_cast<void*>(address), pool.dtype, pool.shape, tensor.device));
  }
  cache.set_q_scale(spec.q_scale);
  return cache;
}

// The longest contexts and the most sequences that the dense path can meet.
std::vector<SparseMlaLimits> dense_extremes(const SparseMlaSizes& sizes,
                                            const SparseMlaLimits& limits) {
  const std::int64_t most = kMostExpandedPerRow * limits.tokens;
  const std::int64_t sequences = std::min(limits.sequences, limits.tokens / kLeastDenseLength);
  const std::int64_t context = std::min({limits.context, sizes.top_k, most});
  if (sequences == 0 || context == 0) return {};
  const std::int64_t expanded = std::min(most, sequences * context);
  return {{limits.tokens, ceil_div(expanded, context), context},
          {limits.tokens, sequences, ceil_div(expanded, sequences)}};
}

}  // namespace

bool dense_pays(const SparseMlaSizes& sizes, std::int64_t rows, std::int64_t sequences,
                std::int64_t context) {
  const std::int64_t expanded = sequences * context;
  if (expanded == 0 || context > sizes.top_k || expanded > kMostExpandedPerRow * rows ||
      rows < kLeastDenseLength * sequences) {
    return false;
  }
  // Multiplications for each head. Absorbing costs a row as much as expanding costs a position.
  const auto head = static_cast<double>(sizes.plain + sizes.value_dim);
  const auto latent = static_cast<double>(sizes.latent);
  const double least_pairs = static_cast<double>(rows * rows) / static_cast<double>(2 * sequences);
  return static_cast<double>(expanded - rows) * latent * head < least_pairs * (2 * latent - head);
}

std::vector<std::pair<SparseMlaCall, Cache>> largest_calls(const SparseMlaConfig& config,
                                                           const detail::LayerBody::Identity& layer,
                                                           DType working_type,
                                                           SparseMlaLimits limits) {
  limits.context = std::min(limits.context, kMaxContext);
  const std::int64_t scores = limits.context > config.top_k ? limits.tokens * limits.context : 0;
  std::vector<std::pair<SparseMlaCall, Cache>> calls;
  for (const bool aligned : {true, false}) {
    const Placeholders tensor{layer.device, aligned};
    const std::int64_t page_size = aligned ? CacheOptions().page_size : 1;
    const auto add = [&](const SparseMlaLimits& sizes, CacheOptions format) -> SparseMlaCall& {
      const Tensor rows = tensor(layer.dtype, {sizes.tokens, config.hidden});
      const Batch batch{
          .offsets = tensor(DType::kI32, {sizes.sequences + 1}),
          .context_lengths = tensor(DType::kI32, {sizes.sequences}),
          .kv_pages = {tensor(DType::kI32, {sizes.sequences, ceil_div(sizes.context, page_size)})},
          .max_context = sizes.context};
      format.page_size = page_size;
      calls.emplace_back(
          SparseMlaCall{
              .batch = batch, .input = rows, .output = rows, .selects = config.owns_indexer},
          planning_cache(sparse_cache_spec(config, format, working_type), tensor));
      return calls.back().first;
    };
    for (const CacheOptions& format : cache_formats(config, working_type)) {
      for (const bool decode : {false, true}) {
        SparseMlaCall& call = add(limits, format);
        call.room_for_scores = std::min(scores, kMostScores) * sizeof(float);
        if (decode) call.batch.max_length = 1;
      }
    }
    for (const SparseMlaLimits& dense : dense_extremes(config, limits)) {
      SparseMlaCall& call = add(dense, {});
      call.dense_context = dense.context;
      call.lists = tensor(DType::kI32, {dense.tokens, config.top_k});  // making them takes more
    }
  }
  return calls;
}

}  // namespace attnkit
