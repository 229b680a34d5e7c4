#include "layers/paged_pools.hpp"

#include <climits>
#include <cmath>

#include "core/elements.hpp"
#include "ops/checker.hpp"

namespace attnkit {

void check_page_counts(const char* name, std::int64_t pages, std::int64_t page_size) {
  require(page_size >= 1 && page_size <= INT_MAX, "the page size of pool '", name,
          "' must be from 1 to ", INT_MAX, ", got ", page_size);
  require(pages >= 0 && pages <= INT_MAX / page_size, "pool '", name, "' holds at most ", INT_MAX,
          " tokens, got ", pages, " pages of ", page_size);
}

PoolSpec paged_pool(const char* name, DType dtype, std::int64_t pages, std::int64_t page_size,
                    std::int64_t kv_heads, std::int64_t dim) {
  check_page_counts(name, pages, page_size);
  return {name, dtype, {pages, kv_heads, page_size, 2 * dim}};
}

CacheSpec kv_cache_spec(const CacheOptions& options, std::int64_t kv_heads, std::int64_t dim,
                        DType working_type) {
  const DType kv_type = options.kv_dtype.value_or(working_type);
  const bool fp8 = kv_type == DType::kF8E4M3;
  require(fp8 || kv_type == working_type ||
              (is_floating(kv_type) && size_of(kv_type) < size_of(working_type)),
          "kv_dtype must be f8, the layer's ", working_type, " or a narrower type, got ", kv_type);
  for (const float scale : {options.k_scale, options.v_scale}) {
    require(fp8 || scale == 1, "k_scale and v_scale are only for an FP8 cache");
    require(scale > 0 && std::isnormal(scale), "k_scale and v_scale must be positive, got ", scale);
  }
  return {.pools = {paged_pool("kv", kv_type, options.pages, options.page_size, kv_heads, dim)},
          .k_scale = options.k_scale,
          .v_scale = options.v_scale};
}

std::pair<Tensor, Tensor> pool_halves(const Step& step, const Cache& cache, const char* name,
                                      std::int64_t kv_heads, std::int64_t dim) {
  const Tensor& pool = cache.pool(name);
  const ops::Checker check(step, "cache");
  check.shape(name, pool, {{"pages"}, {"kv_heads", kv_heads}, {"page_size"}, {"row"}});
  check.that(pool.size(3) >= 2 * dim, name, " needs rows of at least 2 * head_dim=", 2 * dim,
             ", got shape ", pool.shape());
  return {pool.slice(3, 0, dim), pool.slice(3, dim, dim)};
}

}  // namespace attnkit
