// Checks the shapes, types and settings of paged attention and of Inkling's preparation.
#include <algorithm>
#include <climits>
#include <cmath>
#include <initializer_list>

#include "ops/checker.hpp"
#include "ops/paged_batch.hpp"
#include "ops/rows.hpp"
#include "ops/step_ops.hpp"

namespace attnkit::ops {
namespace {

// What q and the keys say about the sizes of everything else.
struct Sizes {
  HeadAxes queries;
  HeadAxes keys;
  Axis dim;
  DType dtype;
};

template <class Call>
Sizes check_sizes(const Checker& check, const Tensor& q, const Tensor& keys, Call& call) {
  check.shape("q", q, {{"tokens"}, {"heads"}, {"dim"}});
  check.floating("q", q);
  call.heads = check.count("heads", q.size(1), 1, kMaxHeads);
  call.dim = check.count("dim", q.size(2), 1, kMaxHeadDim);
  check.shape("cache.keys", keys, {{"pages"}, {"kv_heads"}, {"page_size"}, {"dim", call.dim}});
  call.kv_heads = check.count("kv_heads", keys.size(1), 1, kMaxHeads);
  check.that(call.heads % call.kv_heads == 0, "q has ", call.heads,
             " heads, which must be a multiple of the cache's ", call.kv_heads);
  const Axis tokens{"tokens", q.size(0)};
  return {{tokens, {"heads", call.heads}},
          {tokens, {"kv_heads", call.kv_heads}},
          {"dim", call.dim},
          q.dtype()};
}

Rows check_activation(const Checker& check, const char* name, const Tensor& tensor,
                      const HeadAxes& axes, Axis dim, DType dtype) {
  const Rows rows = check_rows(check, name, tensor, axes, dim);
  check.that(rows.dtype == dtype, name, " must have q's type (", dtype, "), got ", rows.dtype);
  return rows;
}

void check_pool_type(const Checker& check, const char* name, const Tensor& pool, DType dtype) {
  check.floating(name, pool);
  check.that(pool.dtype() == dtype || size_of(dtype) >= sizeof(float), name,
             " must have q's type (", dtype, "), got ", pool.dtype());
}

// A pool with the pages and the type of `first`.
PagedPool check_pool(const Checker& check, const char* name, const Tensor& pool,
                     const Tensor& first, const Sizes& sizes) {
  check.shape(
      name, pool,
      {{"pages", first.size(0)}, sizes.keys.heads, {"page_size", first.size(2)}, sizes.dim});
  check.dtype(name, pool, first.dtype());
  check.last_axis_contiguous(name, pool);
  check.writable(name, pool);
  return {pool.data(), used_stride(pool, 0), used_stride(pool, 1), used_stride(pool, 2),
          pool.dtype()};
}

template <class Call>
void check_cache(const Checker& check, const Batch& batch, const KvCache& cache, const Sizes& sizes,
                 Call& call) {
  if (cache.keys.dtype() == DType::kF8E4M3) {
    check_positive(check, "cache.k_scale", cache.k_scale);
    check_positive(check, "cache.v_scale", cache.v_scale);
  } else {
    check_pool_type(check, "cache.keys", cache.keys, sizes.dtype);
    check.that(cache.k_scale == 1 && cache.v_scale == 1,
               "cache.k_scale and cache.v_scale are only for an FP8 cache");
  }
  call.cache.keys = check_pool(check, "cache.keys", cache.keys, cache.keys, sizes);
  call.cache.values = check_pool(check, "cache.values", cache.values, cache.keys, sizes);
  call.cache.k_scale = cache.k_scale;
  call.cache.v_scale = cache.v_scale;
  call.sequences = check_paged_sequences(check, batch, sizes.queries.tokens.size);
  call.cache.pages = check_page_table(check, kKvTable, batch.kv_pages, call.sequences, cache.keys);
  set_context_bounds(check, batch, call.cache.pages, call.sequences);
}

LengthFactors check_scaling(const Checker& check, const LengthScaling& scaling, Axis tokens) {
  if (scaling.factors.defined()) {
    check.that(!scaling.floor, "give at most one of scaling.floor and scaling.factors");
    return {LengthFactors::Source::kGiven,
            check.weights("scaling.factors", scaling.factors, {tokens})};
  }
  if (!scaling.floor) return {};
  check.that(std::isfinite(scaling.alpha), "scaling.alpha must be finite, got ", scaling.alpha);
  return {LengthFactors::Source::kPosition, nullptr,
          check.count("scaling.floor", *scaling.floor, 1, INT_MAX), scaling.alpha};
}

// An output that is either its input exactly, or somewhere else.
Rows check_in_place(const Checker& check, const char* name, const Tensor& output,
                    const Tensor& input, const Sizes& sizes, Axis dim) {
  const Rows rows = check_activation(check, name, output, sizes.queries, dim, sizes.dtype);
  check.writable(name, output);
  const bool shared = output.data() != nullptr && output.data() == input.data();
  check.that(!shared || (rows.token_stride == used_stride(input, 0) &&
                         rows.group_stride == used_stride(input, 1)),
             name, " starts where its input does, so it must have its strides ", input.strides(),
             ", got ", output.strides());
  return rows;
}

void check_queries(const Checker& check, const InklingPrepareArgs& args, const Sizes& sizes,
                   InklingPrepareCall& call) {
  call.q = check_activation(check, "q", args.q, sizes.queries, sizes.dim, sizes.dtype);
  call.q_output = check_in_place(check, "q_output", args.q_output, args.q, sizes, sizes.dim);
  check_apart(check, {"q_output", args.q_output}, {{"k", args.k}, {"v", args.v}, {"r", args.r}});
  call.q_norm = check.weights("q_norm", args.q_norm, {sizes.dim});
  call.factors = check_scaling(check, args.scaling, sizes.queries.tokens);
  check.that(args.r.defined() == args.r_output.defined(), "give both r and r_output, or neither");
  if (!args.r.defined()) return;
  call.r = check_activation(check, "r", args.r, sizes.queries, {"profiles"}, sizes.dtype);
  call.profiles = check.count("profiles", args.r.size(2), 1, kMaxProfiles);
  call.r_output =
      check_in_place(check, "r_output", args.r_output, args.r, sizes, {"profiles", call.profiles});
  check_apart(check, {"r_output", args.r_output},
              {{"q", args.q}, {"k", args.k}, {"v", args.v}, {"q_output", args.q_output}});
}

void check_convolution(const Checker& check, const Batch& batch, const InklingPrepareArgs& args,
                       const Sizes& sizes, InklingPrepareCall& call) {
  call.k = check_activation(check, "k", args.k, sizes.keys, sizes.dim, sizes.dtype);
  call.v = check_activation(check, "v", args.v, sizes.keys, sizes.dim, sizes.dtype);
  const Axis channels{"kv_heads * dim", std::int64_t{call.kv_heads} * call.dim};
  call.k_filter = check.weights("k_filter", args.k_filter, {channels, {"width"}});
  call.width = check.count("the filter's width", args.k_filter.size(1), 1, kMaxConvWidth);
  call.v_filter = check.weights("v_filter", args.v_filter, {channels, {"width", call.width}});
  const Tensor& history = args.k_history;
  check.shape("k_history", history, {{"pages"}, sizes.keys.heads, {"page_size"}, sizes.dim});
  check_pool_type(check, "k_history", history, sizes.dtype);
  call.k_history = check_pool(check, "k_history", history, history, sizes);
  call.v_history = check_pool(check, "v_history", args.v_history, history, sizes);
  check_apart(check, {"v_history", args.v_history}, {{"k_history", history}});
  call.conv_pages = check_page_table(check, kConvTable, batch.conv_pages, call.sequences, history);
}

BiasPart check_bias(const Checker& check, const PagedAttentionArgs& args, const Sizes& sizes) {
  const RelativeBias& bias = args.bias;
  BiasPart part;
  if (bias.table.defined()) {
    check.that(!bias.coefficients.defined() && !bias.profiles.defined(),
               "give bias.table, or bias.coefficients with bias.profiles, but not both");
    part.kind = BiasPart::Kind::kTable;
    part.rows = check_rows(check, "bias.table", bias.table, sizes.queries, Axis{"extent"});
    check.that(part.rows.dtype == sizes.dtype || part.rows.dtype == DType::kF32,
               "bias.table must have q's type (", sizes.dtype, ") or f32, got ", part.rows.dtype);
    part.extent = check.count("the bias's extent", bias.table.size(2), 1, kMaxExtent);
    check_distinct(check, args.output, "bias.table", bias.table);
  } else if (bias.coefficients.defined() || bias.profiles.defined()) {
    part.kind = BiasPart::Kind::kCoefficients;
    part.rows = check_activation(check, "bias.coefficients", bias.coefficients, sizes.queries,
                                 {"profiles"}, sizes.dtype);
    part.profiles = check.count("profiles", bias.coefficients.size(2), 1, kMaxProfiles);
    check.shape("bias.profiles", bias.profiles, {{"extent"}, {"profiles", part.profiles}});
    check.dtype("bias.profiles", bias.profiles, sizes.dtype);
    check.that(bias.profiles.is_contiguous(), "bias.profiles must be contiguous, got shape ",
               bias.profiles.shape(), " with strides ", bias.profiles.strides());
    part.extent = check.count("the bias's extent", bias.profiles.size(0), 1, kMaxExtent);
    part.profile_rows = bias.profiles.data();
    check_distinct(check, args.output, "bias.coefficients", bias.coefficients);
  }
  return part;
}

}  // namespace

void inkling_prepare(Step& step, const Batch& batch, const InklingPrepareArgs& args) {
  const Checker check(step, "inkling_prepare");
  InklingPrepareCall call;
  const Sizes sizes = check_sizes(check, args.q, args.cache.keys, call);
  check_cache(check, batch, args.cache, sizes, call);
  check_apart(check, {"cache.values", args.cache.values}, {{"cache.keys", args.cache.keys}});
  check_convolution(check, batch, args, sizes, call);
  check_queries(check, args, sizes, call);
  call.k_norm = check.weights("k_norm", args.k_norm, {sizes.dim});
  check_positive(check, "epsilon", args.epsilon);
  call.epsilon = args.epsilon;
  if (check.reads_contents()) check_batch_contents(check, call);
  if (call.sequences.rows > 0) step.backend.inkling_prepare(step, call);
}

void paged_attention(Step& step, const Batch& batch, const PagedAttentionArgs& args) {
  const Checker check(step, "paged_attention");
  PagedAttentionCall call;
  const Sizes sizes = check_sizes(check, args.q, args.cache.keys, call);
  check_cache(check, batch, args.cache, sizes, call);
  call.q = check_activation(check, "q", args.q, sizes.queries, sizes.dim, sizes.dtype);
  call.output =
      check_activation(check, "output", args.output, sizes.queries, sizes.dim, sizes.dtype);
  check.writable("output", args.output);
  check_distinct(check, args.output, "q", args.q);
  check_positive(check, "scale", args.scale);
  call.scale = args.scale;
  if (args.window) {
    check.that(*args.window > 0, "window must be positive, got ", *args.window);
    call.window = static_cast<int>(std::min<std::int64_t>(*args.window, call.window));
  }
  call.bias = check_bias(check, args, sizes);
  call.has_log_sum_exp = args.log_sum_exp.defined();
  if (call.has_log_sum_exp) {
    call.log_sum_exp =
        check_rows(check, "log_sum_exp", args.log_sum_exp, sizes.queries, std::nullopt);
    check.dtype("log_sum_exp", args.log_sum_exp, DType::kF32);
    check.writable("log_sum_exp", args.log_sum_exp);
    check_apart(check, {"log_sum_exp", args.log_sum_exp}, {{"output", args.output}, {"q", args.q}});
  }
  if (check.reads_contents()) check_batch_contents(check, call);
  if (call.sequences.rows > 0) step.backend.paged_attention(step, call);
}

}  // namespace attnkit::ops
