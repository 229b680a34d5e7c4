// Checks of the arguments that several operations of sparse MLA take.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "attnkit/sparse_mla.hpp"
#include "core/sparse_calls.hpp"
#include "ops/checker.hpp"

namespace attnkit::ops {

/// [tokens, dim] as one head, or [tokens, heads, dim].
Rows check_typed_rows(const Checker& check, const char* name, const Tensor& tensor,
                      std::initializer_list<Axis> axes, DType dtype);
/// The type of a tensor that sets the call's activation type, which must have these axes.
DType check_leading(const Checker& check, const char* name, const Tensor& tensor,
                    std::initializer_list<Axis> axes);
int check_rotary_dim(const Checker& check, std::int64_t size);
int check_index_dim(const Checker& check, std::int64_t size);

LatentPool check_latent_cache(const Checker& check, const LatentCache& cache, std::int64_t latent,
                              std::int64_t rotary, DType activations);
/// It leaves the type of a cache that is not quantised to the caller.
IndexPool check_index_cache(const Checker& check, const char* name, const Tensor& cache, int dim);

struct IndexQueryNames {
  const char* q;
  const char* weights;
};

/// It leaves q's type to the caller.
IndexQueryPart check_index_queries(const Checker& check, const IndexQueryNames& names,
                                   const IndexQueries& queries, Axis tokens);
IndexLists check_lists(const Checker& check, const Tensor& indices, Axis rows);

struct PagedRows {
  PagedSequences sequences;
  PageMap pages;
};

/// A batch over a checked pool [pages, page_size, row], or over none. Its contents are not read.
PagedRows check_sparse_batch(const Checker& check, const Batch& batch, std::int64_t rows,
                             const Tensor* pool);
/// Makes `most` a binding bound on the contexts, and holds a batch on the CPU to it.
void limit_contexts(const Checker& check, const char* limit, std::int64_t most,
                    PagedSequences& sequences);

}  // namespace attnkit::ops
