#include "cuda/sparse/sparse.hpp"

namespace attnkit::cuda {

void load_sparse_kernels(const Gpu& /*gpu*/) {}

void run_sparse_attention(Step& /*step*/, const Gpu& /*gpu*/, const SparseAttentionCall& /*call*/) {
  fail(ErrorKind::kUnsupported, "sparse_attention: no CUDA kernel");
}

}  // namespace attnkit::cuda
