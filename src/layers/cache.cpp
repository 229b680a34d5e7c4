#include "attnkit/cache.hpp"

#include <algorithm>

#include "core/fail.hpp"

namespace attnkit {

std::int64_t CacheSpec::bytes() const {
  std::int64_t total = 0;
  for (const PoolSpec& pool : pools) {
    const std::int64_t elements = Tensor(nullptr, pool.dtype, pool.shape).numel();
    const bool overflows = __builtin_add_overflow(total, elements * size_of(pool.dtype), &total);
    require(!overflows, "the cache's size overflows 64 bits");
  }
  return total;
}

Cache::Cache(Context& context, const CacheSpec& spec)
    : state_order_(spec.state_order),
      k_scale_(spec.k_scale),
      v_scale_(spec.v_scale),
      q_scale_(spec.q_scale) {
  for (const PoolSpec& pool : spec.pools) {
    require(!contains(pool.name), "the cache spec names pool '", pool.name, "' twice");
    pools_.push_back({pool.name, context.allocate(pool.dtype, pool.shape)});
  }
}

void Cache::bind(const std::string& name, const Tensor& pool) {
  require(pool.defined(), "cannot bind pool '", name, "' to a missing tensor");
  const auto found = std::ranges::find(pools_, name, &NamedPool::name);
  if (found == pools_.end()) {
    pools_.push_back({name, Buffer(nullptr, pool)});
  } else {
    found->buffer = Buffer(nullptr, pool);
  }
}

void Cache::set_scales(float k_scale, float v_scale) {
  k_scale_ = k_scale;
  v_scale_ = v_scale;
}

bool Cache::contains(std::string_view name) const {
  return std::ranges::find(pools_, name, &NamedPool::name) != pools_.end();
}

const Tensor& Cache::pool(std::string_view name) const {
  const auto found = std::ranges::find(pools_, name, &NamedPool::name);
  if (found != pools_.end()) return found->buffer.tensor();
  std::string names;
  for (const NamedPool& pool : pools_) names += concat(names.empty() ? "'" : ", '", pool.name, "'");
  fail(ErrorKind::kInvalidArgument, "the cache has no pool '", name, "'; it has ",
       names.empty() ? "none" : names);
}

}  // namespace attnkit
