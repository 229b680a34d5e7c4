#include "cuda/latent/choice.hpp"

#include <climits>

#include "cuda/refusals.hpp"

namespace attnkit::cuda::latent {
namespace {

bool in_quads(const Rows& rows, int dim) {
  return aligned(rows.data, rows.dtype, {rows.token_stride, rows.group_stride, dim}, kQuad);
}

bool in_quads(const float* weights) { return aligned(weights, DType::kF32, {}, kQuad); }

bool in_quads(const LatentPool& pool) {
  const DType widest = pool.dtype == DType::kU8 ? DType::kBF16 : pool.dtype;
  return pool.latent % kQuad == 0 && pool.rotary % kQuad == 0 &&
         aligned(pool.data, DType::kU8, {pool.page_bytes, pool.token_bytes},
                 kQuad * static_cast<int>(size_of(widest)));
}

bool in_quads(const IndexPool& pool) {
  return aligned(pool.data, DType::kU8, {pool.page_bytes, pool.key_bytes},
                 kQuad * static_cast<int>(size_of(pool.dtype)));
}

// A quad's partners must be a quad too.
bool in_quads(const RopePart& rope) {
  return rope.index_layout == RopeLayout::kInterleaved || rope.dim % (2 * kQuad) == 0;
}

Access choose(bool all_in_quads, const char* vector, const char* general, KernelLog& log) {
  const char* refusal = all_in_quads ? nullptr : "rows are not made of aligned groups of 4 values";
  if (accepts(log, vector, refusal)) return Access::kVector;
  log.ran(general);
  return Access::kScalar;
}

const char* tensor_cores_decline(const DenseAttentionCall& call) {
  if (call.q.dtype == DType::kF32) return "fp32 activations are too precise for tensor cores";
  if (!DeepSeekHead::fits(call) && !GlmHead::fits(call)) {
    return "the head sizes are neither 128 + 64 and 128 nor 192 + 64 and 256";
  }
  if (call.sequences.count == 0 || call.sequences.capacity == 0) return "there are no keys";
  if (std::int64_t{call.sequences.rows} * call.heads > INT_MAX / 2) {
    return "there are over 2^30 queries";
  }
  return vectors_decline(
      {call.q, call.q_rotary, call.keys, call.key_rotary, call.values, call.output}, call.dim);
}

const char* tma_declines(const DenseAttentionCall& call) {
  for (const Rows& rows : {call.q, call.q_rotary, call.keys, call.values}) {
    if (call.heads > 1 && rows.group_stride == 0) return "heads share their rows";
  }
  return nullptr;
}

Rows rows_of(const Tensor& tensor) {
  const auto stride = [&](int axis) { return tensor.size(axis) > 1 ? tensor.stride(axis) : 0; };
  return {tensor.data(), stride(0), stride(1), 0, 1, tensor.dtype()};
}

}  // namespace

Access choose_access(const MlaKeysCall& call, KernelLog& log) {
  const bool index =
      !call.has_index ||
      (in_quads(call.index_key, call.index_cache.dim) && in_quads(call.index_norm_scale) &&
       in_quads(call.index_norm_bias) && in_quads(call.index_cache) && in_quads(call.rope));
  const bool low_rank = call.low_rank == 0 || (in_quads(call.low_rank_q, call.low_rank) &&
                                               in_quads(call.low_rank_q_norm));
  return choose(in_quads(call.latent, call.cache.latent) && in_quads(call.latent_norm) &&
                    in_quads(call.rotary, call.cache.rotary) && in_quads(call.cache) && index &&
                    low_rank,
                "cuda_mla_keys_vector", "cuda_mla_keys_general", log);
}

Access choose_access(const MlaQueriesCall& call, KernelLog& log) {
  const IndexQueryPart& output = call.index_output;
  const bool index = output.heads == 0 || (in_quads(call.index_q, output.dim) &&
                                           in_quads(output.q, output.dim) && in_quads(call.rope));
  const bool fp8 = call.latent == 0 ||
                   (in_quads(call.q_latent, call.latent) && in_quads(call.fp8_output, call.latent));
  return choose(in_quads(call.q_rotary, call.rope.dim) && index && fp8, "cuda_mla_queries_vector",
                "cuda_mla_queries_general", log);
}

Access choose_access(const MergeCall& call, KernelLog& log) {
  return choose(in_quads(call.first_part, call.dim) && call.part_stride % kQuad == 0 &&
                    in_quads(call.output, call.dim),
                "cuda_merge_vector", "cuda_merge_general", log);
}

Access choose_access(const GatherLatentCall& call, KernelLog& log) {
  return choose(in_quads(call.cache) && in_quads(call.output, call.cache.latent),
                "cuda_gather_latent_vector", "cuda_gather_latent_general", log);
}

DenseKernel choose_dense(const Gpu& gpu, const DenseAttentionCall& call, KernelLog& log) {
  const char* refusal = tensor_cores_decline(call);
  if (gpu.hopper() &&
      accepts(log, "cuda_dense_hopper", refusal != nullptr ? refusal : tma_declines(call))) {
    return DenseKernel::kHopper;
  }
  if (accepts(log, "cuda_dense_portable", refusal)) return DenseKernel::kPortable;
  log.ran("cuda_dense_general");
  return DenseKernel::kGeneral;
}

const char* skinny_heads_decline(const Tensor& input, const Tensor& output) {
  constexpr int kTileOutputs = 16;
  if (input.size(0) > kMaxSkinnyHeadTokens) return "there are over 8 tokens";
  if (input.dtype() == DType::kF32) return "fp32 activations are too precise for tensor cores";
  if (input.size(2) > kMaxSkinnyHeadInputs) return "a head has over 1024 inputs";
  if (output.size(2) % kTileOutputs != 0) return "a head's outputs are no multiple of 16";
  if (output.size(1) * output.size(2) > INT_MAX / 2) return "there are over 2^30 outputs";
  return vectors_decline({rows_of(input), rows_of(output)}, static_cast<int>(input.size(2)));
}

}  // namespace attnkit::cuda::latent
