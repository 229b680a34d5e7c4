// The CUDA back end's operations for sparse MLA.
#include "cuda/sparse_backend.hpp"

#include "cuda/device.hpp"
#include "cuda/latent/latent.hpp"
#include "cuda/select/select.hpp"
#include "cuda/sparse/sparse.hpp"

namespace attnkit::cuda {
namespace {

class CudaSparseBackend final : public SparseBackend {
 public:
  CudaSparseBackend(int index, const Gpu& gpu) : index_(index), gpu_(gpu) {
    load_latent_kernels(gpu);
    load_select_kernels(gpu);
    load_sparse_kernels(gpu);
  }

  void mla_prepare_keys(Step& step, const MlaKeysCall& call) override {
    const DeviceGuard guard(index_);
    run_mla_prepare_keys(step, gpu_, call);
  }

  void mla_prepare_queries(Step& step, const MlaQueriesCall& call) override {
    const DeviceGuard guard(index_);
    run_mla_prepare_queries(step, gpu_, call);
  }

  void merge_attention(Step& step, const MergeCall& call) override {
    const DeviceGuard guard(index_);
    run_merge_attention(step, gpu_, call);
  }

  void gather_latent(Step& step, const GatherLatentCall& call) override {
    const DeviceGuard guard(index_);
    run_gather_latent(step, gpu_, call);
  }

  void dense_attention(Step& step, const DenseAttentionCall& call) override {
    const DeviceGuard guard(index_);
    run_dense_attention(step, gpu_, call);
  }

  void index_scores(Step& step, const IndexScoresCall& call) override {
    const DeviceGuard guard(index_);
    run_index_scores(step, gpu_, call);
  }

  void top_k(Step& step, const TopKCall& call) override {
    const DeviceGuard guard(index_);
    run_top_k(step, gpu_, call);
  }

  void select(Step& step, const SelectCall& call) override {
    const DeviceGuard guard(index_);
    run_select(step, gpu_, call);
  }

  void sparse_attention(Step& step, const SparseAttentionCall& call) override {
    const DeviceGuard guard(index_);
    run_sparse_attention(step, gpu_, call);
  }

 private:
  int index_;
  Gpu gpu_;
};

}  // namespace

std::unique_ptr<SparseBackend> make_sparse_backend(int index, const Gpu& gpu) {
  return std::make_unique<CudaSparseBackend>(index, gpu);
}

}  // namespace attnkit::cuda
