#include "layers/sparse_mla_pools.hpp"

#include <cmath>
#include <memory>
#include <vector>

#include "core/elements.hpp"
#include "core/fail.hpp"
#include "core/sparse_calls.hpp"
#include "layers/paged_pools.hpp"

namespace attnkit {
namespace {

constexpr std::int64_t kIndexScaleBytes = sizeof(float);

void check_latent_format(const SparseMlaConfig& config, const CacheOptions& options, DType dtype,
                         DType working_type) {
  const bool fp8 = dtype == DType::kF8E4M3;
  require(fp8 || dtype == DType::kU8 || dtype == working_type ||
              (is_floating(dtype) && size_of(dtype) < size_of(working_type)),
          "kv_dtype must be f8, u8 for fp8_ds_mla, the layer's ", working_type,
          " or a narrower type, got ", dtype);
  require(dtype != DType::kU8 || fits_block_scaled_rows(config),
          "fp8_ds_mla needs kv_lora_rank=", BlockScaledRow::kLatent,
          " and qk_rope_head_dim=", BlockScaledRow::kRotary, ", got ", config.latent, " and ",
          config.rotary);
  require(options.v_scale == 1, "sparse MLA has no v_scale, as k_scale covers the whole latent");
  require(fp8 || (options.k_scale == 1 && !options.q_scale),
          "k_scale and q_scale are only for a cache of type f8");
  for (const float scale : {options.k_scale, options.q_scale.value_or(1)}) {
    require(scale > 0 && std::isnormal(scale), "k_scale and q_scale must be positive, got ", scale);
  }
}

float value_at(const std::uint8_t* bytes, DType dtype, std::int64_t index) {
  return static_cast<float>(load_element(bytes, dtype, index));
}

void decode_latent(const std::uint8_t* row, float* values) {
  using Row = BlockScaledRow;
  for (int i = 0; i < Row::kLatent; ++i) {
    values[i] = f8_to_float(row[i]) * value_at(row + Row::kScalesAt, DType::kF32, i / Row::kBlock);
  }
  for (int i = 0; i < Row::kRotary; ++i) {
    values[Row::kLatent + i] = value_at(row + Row::kRotaryAt, DType::kBF16, i);
  }
}

void decode_index(const std::uint8_t* page, std::int64_t tokens, std::int64_t dim, float* values) {
  for (std::int64_t i = 0; i < tokens * dim; ++i) {
    values[i] = f8_to_float(page[i]) * value_at(page + tokens * dim, DType::kF32, i / dim);
  }
}

}  // namespace

bool fits_block_scaled_rows(const SparseMlaSizes& sizes) {
  return sizes.latent == BlockScaledRow::kLatent && sizes.rotary == BlockScaledRow::kRotary;
}

std::int64_t latent_row_size(const SparseMlaSizes& sizes, DType dtype) {
  return dtype == DType::kU8 ? BlockScaledRow::kBytes : sizes.latent + sizes.rotary;
}

std::int64_t index_row_size(const SparseMlaSizes& sizes, DType dtype) {
  return sizes.index_dim + (dtype == DType::kU8 ? kIndexScaleBytes : 0);
}

CacheSpec sparse_cache_spec(const SparseMlaConfig& config, const CacheOptions& options,
                            DType working_type) {
  const DType latent_type = options.kv_dtype.value_or(working_type);
  check_latent_format(config, options, latent_type, working_type);
  check_page_counts(kLatentPool, options.pages, options.page_size);
  CacheSpec spec{.k_scale = options.k_scale, .q_scale = options.q_scale};
  const auto add = [&](const char* name, DType dtype, std::int64_t row) {
    spec.pools.push_back({name, dtype, {options.pages, options.page_size, row}});
  };
  add(kLatentPool, latent_type, latent_row_size(config, latent_type));
  const DType index_type = options.quantise_index ? DType::kU8 : working_type;
  if (config.owns_indexer) add(kIndexPool, index_type, index_row_size(config, index_type));
  return spec;
}

Buffer read_sparse_page(Context& context, std::string_view name, const Tensor& page) {
  const bool has_scales = page.dtype() == DType::kU8;
  const bool is_index = name == kIndexPool;
  const std::int64_t tokens = page.size(0);
  std::int64_t width = page.size(1);
  if (has_scales) {
    width = is_index ? width - kIndexScaleBytes : BlockScaledRow::kLatent + BlockScaledRow::kRotary;
  }
  const auto values = std::make_shared<std::vector<float>>(tokens * width);
  Buffer result(values, Tensor(values->data(), DType::kF32, {1, tokens, width}));
  if (!has_scales) {
    context.copy(result.tensor().select(0, 0), page);
    return result;
  }
  std::vector<std::uint8_t> bytes(page.numel());
  context.copy(Tensor(bytes.data(), DType::kU8, page.shape()), page);
  if (is_index) {
    decode_index(bytes.data(), tokens, width, values->data());
    return result;
  }
  for (std::int64_t token = 0; token < tokens; ++token) {
    decode_latent(&bytes[token * BlockScaledRow::kBytes], &(*values)[token * width]);
  }
  return result;
}

}  // namespace attnkit
