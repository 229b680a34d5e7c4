// The two pools of a sparse MLA layer, in the formats of attnkit/sparse_mla.hpp.
#pragma once

#include <cstdint>
#include <string_view>

#include "attnkit/cache.hpp"
#include "layers/sparse_mla_config.hpp"

namespace attnkit {

constexpr const char* kLatentPool = "latent";
constexpr const char* kIndexPool = "index";

bool fits_block_scaled_rows(const SparseMlaSizes& sizes);
/// The size of the last axis of a pool of this type.
std::int64_t latent_row_size(const SparseMlaSizes& sizes, DType dtype);
std::int64_t index_row_size(const SparseMlaSizes& sizes, DType dtype);

CacheSpec sparse_cache_spec(const SparseMlaConfig& config, const CacheOptions& options,
                            DType working_type);

/// One page of the pool `name` as fp32 [1, page_size, values] on the CPU. Scales that the page
/// itself holds are applied.
Buffer read_sparse_page(Context& context, std::string_view name, const Tensor& page);

}  // namespace attnkit
