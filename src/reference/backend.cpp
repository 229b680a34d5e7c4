#include "core/backend.hpp"

#include <omp.h>

#include "core/openmp.hpp"
#include "core/sparse_backend.hpp"
#include "reference/operations.hpp"
#include "reference/sparse_mla.hpp"

namespace attnkit {
namespace {

// Sets the size of the calling thread's teams, and gives the caller's back afterwards.
class TeamSize {
 public:
  explicit TeamSize(int threads) { omp_set_num_threads(threads); }
  ~TeamSize() { omp_set_num_threads(before_); }
  TeamSize(const TeamSize&) = delete;
  TeamSize& operator=(const TeamSize&) = delete;

 private:
  int before_ = omp_get_max_threads();
};

class ReferenceBackend final : public Backend, public SparseBackend {
 public:
  explicit ReferenceBackend(int threads) : threads_(prepare_threads(threads)) {}

  Device device() const override { return {DeviceKind::kReference}; }
  std::string description() const override { return "float64, token by token; slow"; }
  DType working_type(DType /*activations*/) const override { return DType::kF64; }

  std::unique_ptr<PackedMatrix> pack(std::span<const Tensor> blocks,
                                     DType /*activations*/) override {
    return reference::pack(blocks);
  }

  void linear(Step& step, const LinearCall& call) override {
    run(step, "reference_linear", reference::linear, call);
  }

  void causal_conv(Step& step, const ConvCall& call) override {
    run(step, "reference_conv", reference::causal_conv, call);
  }

  void delta_rule(Step& step, const DeltaRuleCall& call) override {
    run(step, "reference_delta_rule", reference::delta_rule, call);
  }

  void commit(Step& step, const CommitCall& call) override {
    run(step, "reference_commit", reference::commit, call);
  }

  void fold(Step& step, const FoldCall& call) override {
    run(step, "reference_fold", reference::fold, call);
  }

  void gated_norm(Step& step, const NormCall& call) override {
    run(step, "reference_gated_norm", reference::gated_norm, call);
  }

  void inkling_prepare(Step& step, const InklingPrepareCall& call) override {
    run(step, "reference_inkling_prepare", reference::inkling_prepare, call);
  }

  void paged_attention(Step& step, const PagedAttentionCall& call) override {
    run(step, "reference_paged_attention", reference::paged_attention, call);
  }

  void rotate(Step& step, const RotateCall& call) override {
    run(step, "reference_rotate", reference::rotate, call);
  }

  void masked_attention(Step& step, const MaskedAttentionCall& call) override {
    run(step, "reference_masked_attention", reference::masked_attention, call);
  }

  SparseBackend& sparse() override { return *this; }

  void mla_prepare_keys(Step& step, const MlaKeysCall& call) override {
    run(step, "reference_mla_prepare_keys", reference::mla_prepare_keys, call);
  }

  void mla_prepare_queries(Step& step, const MlaQueriesCall& call) override {
    run(step, "reference_mla_prepare_queries", reference::mla_prepare_queries, call);
  }

  void index_scores(Step& step, const IndexScoresCall& call) override {
    run(step, "reference_index_scores", reference::index_scores, call);
  }

  void top_k(Step& step, const TopKCall& call) override {
    run(step, "reference_top_k", reference::top_k, call);
  }

  void select(Step& step, const SelectCall& call) override {
    run(step, "reference_select", reference::select, call);
  }

  void sparse_attention(Step& step, const SparseAttentionCall& call) override {
    run(step, "reference_sparse_attention", reference::sparse_attention, call);
  }

  void merge_attention(Step& step, const MergeCall& call) override {
    run(step, "reference_merge_attention", reference::merge_attention, call);
  }

  void gather_latent(Step& step, const GatherLatentCall& call) override {
    run(step, "reference_gather_latent", reference::gather_latent, call);
  }

  void dense_attention(Step& step, const DenseAttentionCall& call) override {
    run(step, "reference_dense_attention", reference::dense_attention, call);
  }

 private:
  template <class Call>
  void run(Step& step, const char* name, void (*operation)(const Call&), const Call& call) const {
    step.log.ran(name);
    if (step.planning) return;
    const TeamSize team(threads_);
    operation(call);
  }

  int threads_;
};

}  // namespace

std::unique_ptr<Backend> make_reference_backend(int threads) {
  return std::make_unique<ReferenceBackend>(threads);
}

}  // namespace attnkit
