// Which way a sparse MLA layer computes a call, and which calls take most workspace.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "layers/layer_body.hpp"
#include "layers/sparse_mla_config.hpp"

namespace attnkit {

struct SparseMlaCall {
  Batch batch;
  Tensor input;
  Tensor output;
  Tensor lists;  // the caller's, if any
  bool selects = false;
  /// On the dense path, the bound on the contexts.
  std::optional<std::int64_t> dense_context;
  /// Only in a size query: workspace beyond selection's least, which it is faster with.
  std::size_t room_for_scores = 0;

  /// Dense attention reads no lists, so it makes them only for a caller who asks.
  bool makes_lists() const { return selects && (!dense_context || lists.defined()); }
  Tensor lists_read() const { return selects ? Tensor() : lists; }
};

/// Whether dense attention gives this call's result, and with less arithmetic.
bool dense_pays(const SparseMlaSizes& sizes, std::int64_t rows, std::int64_t sequences,
                std::int64_t context);

struct SparseMlaLimits {
  std::int64_t tokens;
  std::int64_t sequences;
  std::int64_t context;
};

/// No call within the limits takes more workspace than all of these. Their tensors have no memory.
std::vector<std::pair<SparseMlaCall, Cache>> largest_calls(const SparseMlaConfig& config,
                                                           const detail::LayerBody::Identity& layer,
                                                           DType working_type,
                                                           SparseMlaLimits limits);

}  // namespace attnkit
