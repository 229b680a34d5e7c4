#include "ops/sparse_checks.hpp"

#include <algorithm>

#include "ops/paged_batch.hpp"
#include "ops/rows.hpp"

namespace attnkit::ops {
namespace {

std::int64_t stride_bytes(const Tensor& tensor, int axis) {
  return used_stride(tensor, axis) * static_cast<std::int64_t>(size_of(tensor.dtype()));
}

// Such entries hold fp32 scales.
void check_word_starts(const Checker& check, const char* name, const Tensor& pool,
                       const char* entries, std::int64_t strides) {
  check.that((reinterpret_cast<std::uintptr_t>(pool.data()) | strides) % sizeof(float) == 0, "the ",
             entries, " of ", name, " must start on multiples of 4 bytes, got address ",
             pool.data(), " with strides ", pool.strides());
}

}  // namespace

Rows check_typed_rows(const Checker& check, const char* name, const Tensor& tensor,
                      std::initializer_list<Axis> axes, DType dtype) {
  check.shape(name, tensor, axes);
  check.dtype(name, tensor, dtype);
  check.last_axis_contiguous(name, tensor);
  return {.data = tensor.data(),
          .token_stride = used_stride(tensor, 0),
          .group_stride = tensor.rank() == 3 ? used_stride(tensor, 1) : 0,
          .dtype = dtype};
}

DType check_leading(const Checker& check, const char* name, const Tensor& tensor,
                    std::initializer_list<Axis> axes) {
  check.shape(name, tensor, axes);
  check.floating(name, tensor);
  return tensor.dtype();
}

int check_rotary_dim(const Checker& check, std::int64_t size) {
  check.that(size % 2 == 0, "rotary must be even, got ", size);
  return check.count("rotary", size, 2, kMaxRotaryDim);
}

int check_index_dim(const Checker& check, std::int64_t size) {
  check.that(size % 4 == 0, "index_dim must be a multiple of 4, got ", size);
  return check.count("index_dim", size, 4, kMaxIndexDim);
}

LatentPool check_latent_cache(const Checker& check, const LatentCache& cache, std::int64_t latent,
                              std::int64_t rotary, DType activations) {
  constexpr const char* kName = "cache.rows";
  const Tensor& rows = cache.rows;
  LatentPool pool{.data = rows.data(), .dtype = rows.dtype(), .scale = cache.scale};
  pool.latent = check.count("latent", latent, 1, kMaxLatentDim);
  pool.rotary = check_rotary_dim(check, rotary);
  const bool block_scaled = pool.dtype == DType::kU8;
  check.that(
      !block_scaled || (latent == BlockScaledRow::kLatent && rotary == BlockScaledRow::kRotary),
      "a uint8 cache (fp8_ds_mla) needs latent=512 and rotary=64, got ", latent, " and ", rotary);
  const Axis row = block_scaled ? Axis{"bytes", BlockScaledRow::kBytes}
                                : Axis{"latent + rotary", latent + rotary};
  check.shape(kName, rows, {{"pages"}, {"page_size"}, row});
  check.last_axis_contiguous(kName, rows);
  check.writable(kName, rows);
  pool.page_bytes = stride_bytes(rows, 0);
  pool.token_bytes = stride_bytes(rows, 1);
  if (pool.dtype == DType::kF8E4M3) {
    check_positive(check, "cache.scale", cache.scale);
    return pool;
  }
  check.that(cache.scale == 1, "cache.scale is only for an FP8 cache, got ", cache.scale);
  if (block_scaled) {
    check_word_starts(check, kName, rows, "rows", pool.page_bytes | pool.token_bytes);
  } else {
    check.floating(kName, rows);
    check.that(pool.dtype == activations || size_of(activations) >= sizeof(float), kName,
               " must have the activations' type (", activations, "), f8 or u8, got ", pool.dtype);
  }
  return pool;
}

IndexPool check_index_cache(const Checker& check, const char* name, const Tensor& cache, int dim) {
  IndexPool pool{.data = cache.data(), .dim = dim, .dtype = cache.dtype()};
  const Axis row = pool.quantised() ? Axis{"index_dim + 4", dim + 4} : Axis{"index_dim", dim};
  check.shape(name, cache, {{"pages"}, {"page_size"}, row});
  if (!pool.quantised()) check.floating(name, cache);
  check.that(cache.numel() == 0 || cache.select(0, 0).is_contiguous(), "each page of ", name,
             " must be contiguous, got shape ", cache.shape(), " with strides ", cache.strides());
  check.writable(name, cache);
  pool.page_size = check.count("page_size", cache.size(1), 1, kMaxContext);
  pool.key_bytes = dim * static_cast<int>(size_of(pool.dtype));
  pool.page_bytes = stride_bytes(cache, 0);
  check_word_starts(check, name, cache, "pages", pool.page_bytes);
  return pool;
}

IndexQueryPart check_index_queries(const Checker& check, const IndexQueryNames& names,
                                   const IndexQueries& queries, Axis tokens) {
  IndexQueryPart part;
  part.q = check_typed_rows(check, names.q, queries.q, {tokens, {"index_heads"}, {"index_dim"}},
                            queries.q.dtype());
  if (part.q.dtype != DType::kF8E4M3) check.floating(names.q, queries.q);
  part.heads = check.count("index_heads", queries.q.size(1), 1, kMaxIndexHeads);
  part.dim = check_index_dim(check, queries.q.size(2));
  part.weights =
      check_typed_rows(check, names.weights, queries.weights,
                       {{"tokens", queries.q.size(0)}, {"index_heads", part.heads}}, DType::kF32);
  return part;
}

IndexLists check_lists(const Checker& check, const Tensor& indices, Axis rows) {
  const Rows lists = check_typed_rows(check, "indices", indices, {rows, {"k"}}, DType::kI32);
  return {static_cast<std::int32_t*>(lists.data), lists.token_stride,
          check.count("k", indices.size(1), 1, kMaxTopK)};
}

PagedRows check_sparse_batch(const Checker& check, const Batch& batch, std::int64_t rows,
                             const Tensor* pool) {
  PagedRows paged{.sequences = check_paged_sequences(check, batch, rows)};
  if (pool != nullptr) {
    paged.pages =
        check_page_table(check, kKvTable, batch.kv_pages, paged.sequences, pool->transpose(1, 2));
  }
  const PageMap unbounded{.columns = static_cast<int>(kMaxContext)};
  set_context_bounds(check, batch, pool != nullptr ? paged.pages : unbounded, paged.sequences);
  limit_contexts(check, "batch.max_context", paged.sequences.max_context, paged.sequences);
  return paged;
}

void limit_contexts(const Checker& check, const char* limit, std::int64_t most,
                    PagedSequences& sequences) {
  if (check.reads_contents()) check_contexts(check, sequences, limit, most);
  sequences.capacity = static_cast<int>(std::min<std::int64_t>(sequences.capacity, most));
  sequences.max_context = sequences.capacity;
}

}  // namespace attnkit::ops
