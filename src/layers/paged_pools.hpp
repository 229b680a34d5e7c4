// The pools of paged layers: [pages, kv_heads, page_size, row], where a row starts with k and then
// v.
#pragma once

#include <cstdint>
#include <utility>

#include "attnkit/cache.hpp"
#include "core/step.hpp"

namespace attnkit {

void check_page_counts(const char* name, std::int64_t pages, std::int64_t page_size);
PoolSpec paged_pool(const char* name, DType dtype, std::int64_t pages, std::int64_t page_size,
                    std::int64_t kv_heads, std::int64_t dim);
/// A cache with the one pool "kv".
CacheSpec kv_cache_spec(const CacheOptions& options, std::int64_t kv_heads, std::int64_t dim,
                        DType working_type);
/// The k and v of a pool. What follows them in a row is not ours.
std::pair<Tensor, Tensor> pool_halves(const Step& step, const Cache& cache, const char* name,
                                      std::int64_t kv_heads, std::int64_t dim);

}  // namespace attnkit
