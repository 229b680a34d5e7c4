#include "cuda/select/select.hpp"

namespace attnkit::cuda {

void load_select_kernels(const Gpu& /*gpu*/) {}

void run_index_scores(Step& /*step*/, const Gpu& /*gpu*/, const IndexScoresCall& /*call*/) {
  fail(ErrorKind::kUnsupported, "index_scores: no CUDA kernel");
}

void run_top_k(Step& /*step*/, const Gpu& /*gpu*/, const TopKCall& /*call*/) {
  fail(ErrorKind::kUnsupported, "top_k: no CUDA kernel");
}

void run_select(Step& /*step*/, const Gpu& /*gpu*/, const SelectCall& /*call*/) {
  fail(ErrorKind::kUnsupported, "select: no CUDA kernel");
}

}  // namespace attnkit::cuda
