// Checks the two preparations of sparse MLA.
#include <algorithm>

#include "core/sparse_backend.hpp"
#include "ops/paged_batch.hpp"
#include "ops/rows.hpp"
#include "ops/sparse_checks.hpp"
#include "ops/sparse_ops.hpp"

namespace attnkit::ops {
namespace {

RopePart check_rope(const Checker& check, const MlaRope& rope, std::int64_t rotary) {
  const int dim = check_rotary_dim(check, rotary);
  check_positive(check, "rope.amplitude", rope.amplitude);
  return {check.weights("rope.frequencies", rope.frequencies, {{"rotary / 2", dim / 2}}), dim,
          rope.amplitude, rope.index_layout};
}

// Whether optional arguments that only make sense together are given.
bool given_together(const Checker& check, std::initializer_list<Named> group) {
  const auto defined = [](const Named& member) { return member.tensor.defined(); };
  const Named* given = std::ranges::find_if(group, defined);
  if (given == group.end()) return false;
  for (const Named& member : group) {
    check.that(defined(member), member.name, " is missing, but ", given->name, " is given");
  }
  return true;
}

// The reference's float64 stands for any activation type.
void check_index_type(const Checker& check, const char* name, const Tensor& tensor, DType quantised,
                      DType activations) {
  const DType dtype = tensor.dtype();
  check.that(dtype == quantised || dtype == activations || activations == DType::kF64, name,
             " must have type ", quantised, " or the activations' (", activations, "), got ",
             dtype);
}

void check_rope_fits(const Checker& check, const RopePart& rope, int index_dim) {
  check.that(rope.dim <= index_dim, "index_dim must be at least rotary=", rope.dim, ", got ",
             index_dim);
}

void check_index_key(const Checker& check, const MlaPrepareKeysArgs& args, Axis tokens,
                     MlaKeysCall& call) {
  const DType dtype = call.latent.dtype;
  call.index_key =
      check_typed_rows(check, "index_key", args.index_key, {tokens, {"index_dim"}}, dtype);
  const int dim = check_index_dim(check, args.index_key.size(1));
  check_rope_fits(check, call.rope, dim);
  call.index_norm_scale =
      check.weights("index_norm_scale", args.index_norm_scale, {{"index_dim", dim}});
  call.index_norm_bias =
      check.weights("index_norm_bias", args.index_norm_bias, {{"index_dim", dim}});
  call.index_cache = check_index_cache(check, "index_cache", args.index_cache, dim);
  check_index_type(check, "index_cache", args.index_cache, DType::kU8, dtype);
  const Tensor& rows = args.cache.rows;
  check.shape("index_cache", args.index_cache,
              {{"pages", rows.size(0)}, {"page_size", rows.size(1)}, {"row"}});
  check_apart(check, {"index_cache", args.index_cache}, {{"cache.rows", rows}});
}

void check_low_rank(const Checker& check, const MlaPrepareKeysArgs& args, Axis tokens,
                    MlaKeysCall& call) {
  call.low_rank_q =
      check_typed_rows(check, "low_rank_q", args.low_rank_q, {tokens, {"rank"}}, call.latent.dtype);
  call.low_rank = check.count("rank", args.low_rank_q.size(1), 1, kMaxLowRank);
  call.low_rank_q_norm =
      check.weights("low_rank_q_norm", args.low_rank_q_norm, {{"rank", call.low_rank}});
  check.writable("low_rank_q", args.low_rank_q);
  check_apart(check, {"low_rank_q", args.low_rank_q},
              {{"latent", args.latent}, {"rotary", args.rotary}, {"index_key", args.index_key}});
}

void check_index_output(const Checker& check, const MlaPrepareQueriesArgs& args, Axis tokens,
                        MlaQueriesCall& call) {
  const DType dtype = call.q_rotary.dtype;
  const Named q{"index_output.q", args.index_output.q};
  const Named weights{"index_output.weights", args.index_output.weights};
  call.index_output = check_index_queries(check, {q.name, weights.name}, args.index_output, tokens);
  check_index_type(check, q.name, q.tensor, DType::kF8E4M3, dtype);
  check_rope_fits(check, call.rope, call.index_output.dim);
  const Axis heads{"index_heads", call.index_output.heads};
  call.index_q = check_typed_rows(check, "index_q", args.index_q,
                                  {tokens, heads, {"index_dim", call.index_output.dim}}, dtype);
  call.index_weights =
      check_typed_rows(check, "index_weights", args.index_weights, {tokens, heads}, dtype);
  for (const Named& output : {q, weights}) {
    check.writable(output.name, output.tensor);
    check_apart(check, output,
                {{"index_q", args.index_q},
                 {"index_weights", args.index_weights},
                 {"q_rotary", args.q_rotary}});
  }
  check_apart(check, q, {weights});
  check_apart(check, {"q_rotary", args.q_rotary}, {{"index_q", args.index_q}});
}

void check_fp8_output(const Checker& check, const MlaPrepareQueriesArgs& args, Axis tokens,
                      MlaQueriesCall& call) {
  const Axis heads{"heads", call.heads};
  call.q_latent = check_typed_rows(check, "q_latent", args.q_latent, {tokens, heads, {"latent"}},
                                   call.q_rotary.dtype);
  call.latent = check.count("latent", args.q_latent.size(2), 1, kMaxLatentDim);
  call.fp8_output = check_typed_rows(
      check, "fp8_output", args.fp8_output,
      {tokens, heads, {"latent + rotary", call.latent + call.rope.dim}}, DType::kF8E4M3);
  check.writable("fp8_output", args.fp8_output);
  check_apart(check, {"fp8_output", args.fp8_output},
              {{"q_latent", args.q_latent}, {"q_rotary", args.q_rotary}});
  check_positive(check, "q_scale", args.q_scale);
  call.q_scale = args.q_scale;
}

}  // namespace

void mla_prepare_keys(Step& step, const Batch& batch, const MlaPrepareKeysArgs& args) {
  const Checker check(step, "mla_prepare_keys");
  const DType dtype = check_leading(check, "latent", args.latent, {{"tokens"}, {"latent"}});
  const Axis tokens{"tokens", args.latent.size(0)};
  MlaKeysCall call;
  call.latent = check_typed_rows(check, "latent", args.latent, {tokens, {"latent"}}, dtype);
  call.rotary = check_typed_rows(check, "rotary", args.rotary, {tokens, {"rotary"}}, dtype);
  call.cache =
      check_latent_cache(check, args.cache, args.latent.size(1), args.rotary.size(1), dtype);
  call.latent_norm =
      check.weights("latent_norm", args.latent_norm, {{"latent", call.cache.latent}});
  check_positive(check, "epsilon", args.epsilon);
  call.epsilon = args.epsilon;
  call.rope = check_rope(check, args.rope, call.cache.rotary);
  call.has_index = given_together(check, {{"index_key", args.index_key},
                                          {"index_norm_scale", args.index_norm_scale},
                                          {"index_norm_bias", args.index_norm_bias},
                                          {"index_cache", args.index_cache}});
  if (call.has_index) check_index_key(check, args, tokens, call);
  if (given_together(
          check, {{"low_rank_q", args.low_rank_q}, {"low_rank_q_norm", args.low_rank_q_norm}})) {
    check_low_rank(check, args, tokens, call);
  }
  const PagedRows paged = check_sparse_batch(check, batch, tokens.size, &args.cache.rows);
  call.sequences = paged.sequences;
  call.pages = paged.pages;
  if (check.reads_contents()) check_stores(check, call.pages, call.sequences);
  if (tokens.size > 0) step.backend.sparse().mla_prepare_keys(step, call);
}

void mla_prepare_queries(Step& step, const Batch& batch, const MlaPrepareQueriesArgs& args) {
  const Checker check(step, "mla_prepare_queries");
  const DType dtype =
      check_leading(check, "q_rotary", args.q_rotary, {{"tokens"}, {"heads"}, {"rotary"}});
  const Axis tokens{"tokens", args.q_rotary.size(0)};
  MlaQueriesCall call;
  call.q_rotary =
      check_typed_rows(check, "q_rotary", args.q_rotary, {tokens, {"heads"}, {"rotary"}}, dtype);
  check.writable("q_rotary", args.q_rotary);
  call.heads = check.count("heads", args.q_rotary.size(1), 1, kMaxHeads);
  call.rope = check_rope(check, args.rope, args.q_rotary.size(2));
  if (given_together(check, {{"index_q", args.index_q},
                             {"index_weights", args.index_weights},
                             {"index_output.q", args.index_output.q},
                             {"index_output.weights", args.index_output.weights}})) {
    check_index_output(check, args, tokens, call);
  }
  if (given_together(check, {{"q_latent", args.q_latent}, {"fp8_output", args.fp8_output}})) {
    check_fp8_output(check, args, tokens, call);
  }
  call.sequences = check_sparse_batch(check, batch, tokens.size, nullptr).sequences;
  if (tokens.size > 0) step.backend.sparse().mla_prepare_queries(step, call);
}

}  // namespace attnkit::ops
