// Checks sparse attention, the merging of its parts, and the operations of the dense path.
#include <algorithm>
#include <climits>

#include "core/sparse_backend.hpp"
#include "ops/paged_batch.hpp"
#include "ops/rows.hpp"
#include "ops/sparse_checks.hpp"
#include "ops/sparse_ops.hpp"

namespace attnkit::ops {
namespace {

constexpr std::int64_t kMaxTokens = 1 << 30;
constexpr std::int64_t kMaxParts = 1 << 16;

Rows check_log_sum_exp(const Checker& check, const Tensor& tensor, const HeadAxes& axes,
                       std::initializer_list<Named> others) {
  const Rows rows = check_rows(check, "log_sum_exp", tensor, axes, std::nullopt);
  check.dtype("log_sum_exp", tensor, DType::kF32);
  check.writable("log_sum_exp", tensor);
  check_apart(check, {"log_sum_exp", tensor}, others);
  return rows;
}

void check_addressing(const Checker& check, const Batch* batch, const Tensor& pool,
                      std::int64_t rows, SparseAttentionCall& call) {
  call.by_slot = batch == nullptr;
  if (call.by_slot) {
    call.sequences.rows = check.count("the number of tokens", rows, 0, kMaxTokens);
    call.pages.page_size = check.count("page_size", pool.size(1), 1, kMaxContext);
    call.pages.pool_pages =
        check.count("the number of pages", pool.size(0), 0, INT_MAX / call.pages.page_size);
    return;
  }
  const PagedRows paged = check_sparse_batch(check, *batch, rows, &pool);
  call.sequences = paged.sequences;
  call.pages = paged.pages;
  if (check.reads_contents()) check_reads(check, call.pages, call.sequences);
}

void check_entries(const Checker& check, const SparseAttentionCall& call, const Tensor& indices) {
  const auto* lists = static_cast<const std::int32_t*>(check.contents(indices));
  for (int row = 0; row < call.sequences.rows; ++row) {
    const int end = call.reach(row).end;
    if (end == 0 && !call.by_slot) continue;  // padding, whose list may hold anything
    const std::int32_t* list = lists + row * call.indices.row_stride;
    const std::int32_t* largest = std::max_element(list, list + call.indices.k);
    check.that(*largest < end, "indices[", row, ", ", largest - list, "] is ", *largest, ", but ",
               call.by_slot ? "the cache has " : "its sequence has ", end,
               call.by_slot ? " slots" : " tokens");
  }
}

// A tensor [sequences, context_bound, ...] as rows.
Rows check_context_rows(const Checker& check, const char* name, const Tensor& tensor,
                        std::initializer_list<Axis> axes, DType dtype) {
  check.shape(name, tensor, axes);
  check.dtype(name, tensor, dtype);
  check.last_axis_contiguous(name, tensor);
  check.count("sequences * context_bound", tensor.size(0) * tensor.size(1), 0, kMaxTokens);
  const std::int64_t stride = used_stride(tensor, tensor.size(1) > 1 ? 1 : 0);
  check.that(
      tensor.size(0) <= 1 || tensor.numel() == 0 || tensor.stride(0) == stride * tensor.size(1),
      "the sequences of ", name, " must follow each other without gaps, got shape ", tensor.shape(),
      " with strides ", tensor.strides());
  return {.data = tensor.data(),
          .token_stride = stride,
          .group_stride = tensor.rank() == 4 ? used_stride(tensor, 2) : 0,
          .dtype = dtype};
}

}  // namespace

void sparse_attention(Step& step, const Batch* batch, const SparseAttentionArgs& args,
                      ListSource source) {
  const Checker check(step, "sparse_attention");
  const DType dtype =
      check_leading(check, "output", args.output, {{"tokens"}, {"heads"}, {"latent"}});
  const Axis tokens{"tokens", args.output.size(0)};
  const Axis heads{"heads", args.output.size(1)};
  const Axis latent{"latent", args.output.size(2)};
  SparseAttentionCall call;
  call.heads = check.count("heads", heads.size, 1, kMaxHeads);
  call.output = check_typed_rows(check, "output", args.output, {tokens, heads, latent}, dtype);
  check.writable("output", args.output);

  const bool fp8_queries = args.q_latent.dtype() == DType::kF8E4M3;
  const DType q_type = fp8_queries ? DType::kF8E4M3 : dtype;
  call.q_latent =
      check_typed_rows(check, "q_latent", args.q_latent, {tokens, heads, latent}, q_type);
  call.q_rotary =
      check_typed_rows(check, "q_rotary", args.q_rotary, {tokens, heads, {"rotary"}}, q_type);
  call.cache = check_latent_cache(check, args.cache, latent.size, args.q_rotary.size(2), dtype);
  check.that(!fp8_queries || call.cache.dtype == DType::kF8E4M3,
             "FP8 queries need a cache of type f8, got ", call.cache.dtype);
  check.that(fp8_queries || args.q_scale == 1, "q_scale is only for FP8 queries, got ",
             args.q_scale);
  check_positive(check, "scale", args.scale);
  check_positive(check, "q_scale", args.q_scale);
  call.scale = args.scale * args.q_scale;
  check_positive(check, "scale * q_scale * cache.scale", call.scale * call.cache.scale);
  call.indices = check_lists(check, args.indices, tokens);

  const Named output{"output", args.output};
  const Named q_latent{"q_latent", args.q_latent};
  const Named q_rotary{"q_rotary", args.q_rotary};
  const Named cache{"cache.rows", args.cache.rows};
  const Named indices{"indices", args.indices};
  check_apart(check, output, {q_latent, q_rotary, cache, indices});
  call.has_log_sum_exp = args.log_sum_exp.defined();
  if (call.has_log_sum_exp) {
    call.log_sum_exp = check_log_sum_exp(check, args.log_sum_exp, {tokens, heads},
                                         {output, q_latent, q_rotary, cache, indices});
  }
  check_addressing(check, batch, args.cache.rows, tokens.size, call);
  if (source == ListSource::kCaller && check.reads_contents()) {
    check_entries(check, call, args.indices);
  }
  if (tokens.size > 0) step.backend.sparse().sparse_attention(step, call);
}

void merge_attention(Step& step, const MergeAttentionArgs& args) {
  const Checker check(step, "merge_attention");
  const Tensor& parts = args.parts;
  const Tensor& sums = args.parts_log_sum_exp;
  check_leading(check, "parts", parts, {{"parts"}, {"tokens"}, {"heads"}, {"dim"}});
  check.last_axis_contiguous("parts", parts);
  MergeCall call{.parts = check.count("parts", parts.size(0), 1, kMaxParts),
                 .rows = check.count("the number of tokens", parts.size(1), 0, kMaxTokens),
                 .heads = check.count("heads", parts.size(2), 1, kMaxHeads),
                 .dim = check.count("dim", parts.size(3), 1, kMaxLatentDim)};
  const HeadAxes axes{{"tokens", call.rows}, {"heads", call.heads}};
  const Axis dim{"dim", call.dim};
  check.shape("parts_log_sum_exp", sums, {{"parts", call.parts}, axes.tokens, axes.heads});
  check.dtype("parts_log_sum_exp", sums, DType::kF32);
  call.first_part = check_rows(check, "parts", parts.select(0, 0), axes, dim);
  call.first_log_sum_exp =
      check_rows(check, "parts_log_sum_exp", sums.select(0, 0), axes, std::nullopt);
  call.part_stride = used_stride(parts, 0);
  call.log_sum_exp_stride = used_stride(sums, 0);
  call.output = check_rows(check, "output", args.output, axes, dim);
  check.writable("output", args.output);
  check_apart(check, {"output", args.output}, {{"parts", parts}, {"parts_log_sum_exp", sums}});
  call.has_log_sum_exp = args.log_sum_exp.defined();
  if (call.has_log_sum_exp) {
    call.log_sum_exp =
        check_log_sum_exp(check, args.log_sum_exp, axes,
                          {{"output", args.output}, {"parts", parts}, {"parts_log_sum_exp", sums}});
  }
  if (call.rows > 0) step.backend.sparse().merge_attention(step, call);
}

std::int64_t context_bound(Step& step, const Batch& batch, std::int64_t rows, const Tensor& pool) {
  const Checker check(step, "sparse MLA");
  check.shape("cache", pool, {{"pages"}, {"page_size"}, {"row"}});
  return check_sparse_batch(check, batch, rows, &pool).sequences.capacity;
}

void head_linear(Step& step, const Tensor& input, const PackedMatrix& weight,
                 const Tensor& output) {
  const Checker check(step, "head_linear");
  check.shape("input", input, {{"tokens"}, {"heads"}, {"inputs", weight.inputs()}});
  check.shape("output", output,
              {{"tokens", input.size(0)}, {"heads", input.size(1)}, {"outputs", weight.outputs()}});
  check.count("heads", input.size(1), 1, kMaxHeads);
  check.last_axis_contiguous("input", input);
  check.last_axis_contiguous("output", output);
  check.writable("output", output);
  check_distinct(check, output, "input", input);
  if (input.size(0) > 0) step.backend.head_linear(step, {input, &weight, output});
}

void gather_latent(Step& step, const Batch& batch, std::int64_t rows, const LatentCache& cache,
                   std::int64_t rotary, const Tensor& output) {
  const Checker check(step, "gather_latent");
  const Axis row{"latent + rotary"};
  const DType dtype =
      check_leading(check, "output", output, {{"sequences"}, {"context_bound"}, row});
  const LatentPool pool = check_latent_cache(check, cache, output.size(2) - rotary, rotary, dtype);
  const auto [sequences, pages] = check_sparse_batch(check, batch, rows, &cache.rows);
  const Rows gathered = check_context_rows(
      check, "output", output,
      {{"sequences", sequences.count}, {"context_bound", sequences.capacity}, row}, dtype);
  check.writable("output", output);
  if (check.reads_contents()) check_reads(check, pages, sequences);
  if (output.numel() > 0) {
    step.backend.sparse().gather_latent(step, {sequences, pages, pool, gathered});
  }
}

void dense_attention(Step& step, const Batch& batch, const DenseAttentionArgs& args) {
  const Checker check(step, "dense_attention");
  const DType dtype = check_leading(check, "q", args.q, {{"tokens"}, {"heads"}, {"dim"}});
  const Axis tokens{"tokens", args.q.size(0)};
  const Axis heads{"heads", args.q.size(1)};
  const Axis dim{"dim", args.q.size(2)};
  DenseAttentionCall call;
  call.heads = check.count("heads", heads.size, 1, kMaxHeads);
  call.dim = check.count("dim", dim.size, 1, kMaxHeadDim);
  call.q = check_typed_rows(check, "q", args.q, {tokens, heads, dim}, dtype);
  call.q_rotary =
      check_typed_rows(check, "q_rotary", args.q_rotary, {tokens, heads, {"rotary"}}, dtype);
  call.rotary = check_rotary_dim(check, args.q_rotary.size(2));
  call.sequences = check_sparse_batch(check, batch, tokens.size, nullptr).sequences;

  const Axis sequences{"sequences", call.sequences.count};
  call.keys = check_context_rows(check, "keys", args.keys,
                                 {sequences, {"context_bound"}, heads, dim}, dtype);
  const Axis bound{"context_bound", args.keys.size(1)};
  limit_contexts(check, "context_bound", bound.size, call.sequences);
  check.that(call.sequences.capacity == bound.size, "keys has ", bound.size,
             " positions, but batch.max_context is ", call.sequences.capacity);
  call.key_rotary = check_context_rows(check, "key_rotary", args.key_rotary,
                                       {sequences, bound, {"rotary", call.rotary}}, dtype);
  call.values = check_context_rows(check, "values", args.values,
                                   {sequences, bound, heads, {"value_dim"}}, dtype);
  call.value_dim = check.count("value_dim", args.values.size(3), 1, kMaxHeadDim);
  check_positive(check, "scale", args.scale);
  call.scale = args.scale;
  call.output = check_typed_rows(check, "output", args.output,
                                 {tokens, heads, {"value_dim", call.value_dim}}, dtype);
  check.writable("output", args.output);
  check_apart(check, {"output", args.output},
              {{"q", args.q}, {"keys", args.keys}, {"values", args.values}});
  if (tokens.size > 0) step.backend.sparse().dense_attention(step, call);
}

}  // namespace attnkit::ops
