#include "cuda/latent/latent.hpp"

#include "cuda/latent/kernels.hpp"

namespace attnkit::cuda {

void load_latent_kernels(const Gpu& gpu) {
  latent::load_prepare_keys();
  latent::load_prepare_queries();
  latent::load_merge_and_gather();
  latent::load_skinny_heads();
  latent::load_dense_general();
  latent::load_dense_portable();
  if (gpu.hopper()) latent::load_dense_hopper();
}

void run_mla_prepare_keys(Step& step, const Gpu& gpu, const MlaKeysCall& call) {
  latent::launch_prepare_keys(step, gpu, call, latent::choose_access(call, step.log));
}

void run_mla_prepare_queries(Step& step, const Gpu& gpu, const MlaQueriesCall& call) {
  latent::launch_prepare_queries(step, gpu, call, latent::choose_access(call, step.log));
}

void run_merge_attention(Step& step, const Gpu& gpu, const MergeCall& call) {
  latent::launch_merge(step, gpu, call, latent::choose_access(call, step.log));
}

void run_gather_latent(Step& step, const Gpu& gpu, const GatherLatentCall& call) {
  latent::launch_gather(step, gpu, call, latent::choose_access(call, step.log));
}

void run_dense_attention(Step& step, const Gpu& gpu, const DenseAttentionCall& call) {
  switch (latent::choose_dense(gpu, call, step.log)) {
    case latent::DenseKernel::kHopper:
      latent::launch_dense_hopper(step, gpu, call);
      break;
    case latent::DenseKernel::kPortable:
      latent::launch_dense_portable(step, gpu, call);
      break;
    case latent::DenseKernel::kGeneral:
      latent::launch_dense_general(step, gpu, call);
      break;
  }
}

}  // namespace attnkit::cuda
