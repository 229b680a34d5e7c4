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
  // For KDA and GDN.

  std::int64_t slots = 1;
  /// The most draft tokens in a speculative step.
  std::int64_t draft_tokens = 0;
  /// The recurrent pool's type: fp32 unless set (fp64 on the reference back end).
  std::optional<DType> state_dtype;
  StateOrder state_order = StateOrder::kValueKey;

  // For paged layers.

  std::int64_t pages = 1;
  std::int64_t conv_pages = 1;
  std::int64_t page_size = 64;
  std::int64_t conv_page_size = 4;
  /// The type of keys and values: the layer's unless set. An FP8 cache holds value / scale.
  /// For sparse MLA, kU8 names vLLM's fp8_ds_mla, and k_scale is the only scale.
  std::optional<DType> kv_dtype;
  float k_scale = 1;
  float v_scale = 1;

  // For sparse MLA.

  /// With an FP8 cache, makes sparse attention round its queries to FP8 too, as value / q_scale.
  std::optional<float> q_scale;
  /// If false, the indexer's keys and queries keep the layer's type, and are not FP8.
  bool quantise_index = true;

  /// For KDA and GDN: adds the pool "ring", so that most decode steps do not write the state, and a
  /// sequence can verify 1 + draft_tokens tokens (at most 64) without a slot for each.
  bool deferred = false;
};

struct PoolSpec {
  std::string name;
  DType dtype = DType::kF32;
  Dims shape;  // the first axis counts slots or pages
};

/// The pools that a layer needs, so that an engine can allocate them itself.
struct CacheSpec {
  std::vector<PoolSpec> pools;
  StateOrder state_order = StateOrder::kValueKey;
  float k_scale = 1;
  float v_scale = 1;
  std::optional<float> q_scale;

  std::int64_t bytes() const;
};

/// Named views of one layer's pools, in our memory or an engine's. Copies share the memory.
///
/// KDA and GDN use "recurrent" and either "conv_q", "conv_k" and "conv_v" or one joined "conv".
/// Inkling uses "kv" and "conv", each [pages, kv_heads, page_size, row]. A row starts with k and
/// then v; whatever follows them is left alone. Static layers use "kv" alone.
/// Sparse MLA uses "latent", and "index" if it owns an indexer, as in attnkit/sparse_mla.hpp.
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
  /// For FP8 keys and values.
  void set_scales(float k_scale, float v_scale);
  float k_scale() const { return k_scale_; }
  float v_scale() const { return v_scale_; }
  /// As CacheOptions::q_scale.
  void set_q_scale(std::optional<float> q_scale) { q_scale_ = q_scale; }
  std::optional<float> q_scale() const { return q_scale_; }

 private:
  struct NamedPool {
    std::string name;
    Buffer buffer;
  };

  std::vector<NamedPool> pools_;
  StateOrder state_order_;
  float k_scale_ = 1;
  float v_scale_ = 1;
  std::optional<float> q_scale_;
};

}  // namespace attnkit
