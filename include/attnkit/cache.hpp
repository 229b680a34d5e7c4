#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "attnkit/context.hpp"
#include "attnkit/ops.hpp"
#include "attnkit/tensor.hpp"

namespace attnkit {

struct CacheOptions {
  std::int64_t slots = 1;
  /// The most draft tokens in a speculative step.
  std::int64_t draft_tokens = 0;
  /// The recurrent pool's type: fp32 unless set (fp64 on the reference back end).
  std::optional<DType> state_dtype;
  StateOrder state_order = StateOrder::kValueKey;
};

struct PoolSpec {
  std::string name;
  DType dtype = DType::kF32;
  Dims shape;  // the first axis counts slots
};

/// The pools that a layer needs, so that an engine can allocate them itself.
struct CacheSpec {
  std::vector<PoolSpec> pools;
  StateOrder state_order = StateOrder::kValueKey;

  std::int64_t bytes() const;
};

/// Named views of one layer's pools, in our memory or an engine's. Copies share the memory.
///
/// KDA and GDN use "recurrent" and either "conv_q", "conv_k" and "conv_v" or one joined "conv".
class Cache {
 public:
  /// An empty cache, for `bind`.
  explicit Cache(StateOrder state_order = StateOrder::kValueKey) : state_order_(state_order) {}
  /// Allocates zero-filled pools on the context's device.
  Cache(Context& context, const CacheSpec& spec);

  /// Adds or replaces a pool, which the caller keeps alive.
  void bind(const std::string& name, const Tensor& pool);
  bool contains(std::string_view name) const;
  const Tensor& pool(std::string_view name) const;
  StateOrder state_order() const { return state_order_; }

 private:
  struct NamedPool {
    std::string name;
    Buffer buffer;
  };

  std::vector<NamedPool> pools_;
  StateOrder state_order_;
};

}  // namespace attnkit
