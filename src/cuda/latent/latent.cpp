#include "cuda/latent/latent.hpp"

namespace attnkit::cuda {

void load_latent_kernels(const Gpu& /*gpu*/) {}

void run_mla_prepare_keys(Step& /*step*/, const Gpu& /*gpu*/, const MlaKeysCall& /*call*/) {
  fail(ErrorKind::kUnsupported, "mla_prepare_keys: no CUDA kernel");
}

void run_mla_prepare_queries(Step& /*step*/, const Gpu& /*gpu*/, const MlaQueriesCall& /*call*/) {
  fail(ErrorKind::kUnsupported, "mla_prepare_queries: no CUDA kernel");
}

void run_merge_attention(Step& /*step*/, const Gpu& /*gpu*/, const MergeCall& /*call*/) {
  fail(ErrorKind::kUnsupported, "merge_attention: no CUDA kernel");
}

void run_gather_latent(Step& /*step*/, const Gpu& /*gpu*/, const GatherLatentCall& /*call*/) {
  fail(ErrorKind::kUnsupported, "gather_latent: no CUDA kernel");
}

void run_dense_attention(Step& /*step*/, const Gpu& /*gpu*/, const DenseAttentionCall& /*call*/) {
  fail(ErrorKind::kUnsupported, "dense_attention: no CUDA kernel");
}

}  // namespace attnkit::cuda
