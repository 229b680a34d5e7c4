#include "core/backend.hpp"

#include "core/sparse_backend.hpp"
#include "cpu/packed_weights.hpp"
#include "cpu/sparse_kernels.hpp"

namespace attnkit {
namespace cpu {
namespace {

class CpuBackend final : public Backend, public SparseBackend {
 public:
  explicit CpuBackend(const Machine& machine) : machine_(machine) {}

  Device device() const override { return {DeviceKind::kCpu}; }

  std::string description() const override {
    const int threads = machine_.threads.count();
    return concat(name_of(machine_.target), " kernels, ", threads,
                  threads == 1 ? " thread" : " threads");
  }

  std::unique_ptr<PackedMatrix> pack(std::span<const Tensor> blocks, DType activations) override {
    return pack_weights(*this, machine_.threads, blocks, activations);
  }

  std::unique_ptr<PackedMatrix> pack_heads(std::span<const Tensor> heads,
                                           DType activations) override {
    return std::make_unique<PackedHeads>(*this, machine_.threads, heads, activations);
  }

  void head_linear(Step& step, const HeadLinearCall& call) override {
    cpu::head_linear(machine_, step, call);
  }
  void linear(Step& step, const LinearCall& call) override { cpu::linear(machine_, step, call); }
  void causal_conv(Step& step, const ConvCall& call) override {
    cpu::causal_conv(machine_, step, call);
  }
  void delta_rule(Step& step, const DeltaRuleCall& call) override {
    cpu::delta_rule(machine_, step, call);
  }
  void gated_norm(Step& step, const NormCall& call) override {
    cpu::gated_norm(machine_, step, call);
  }
  void delta_mixer(Step& step, const MixerCall& call) override {
    cpu::delta_mixer(machine_, step, call);
  }
  void commit(Step& step, const CommitCall& call) override { cpu::commit(machine_, step, call); }
  void fold(Step& step, const FoldCall& call) override { cpu::fold(machine_, step, call); }
  void inkling_prepare(Step& step, const InklingPrepareCall& call) override {
    cpu::inkling_prepare(machine_, step, call);
  }
  void paged_attention(Step& step, const PagedAttentionCall& call) override {
    cpu::paged_attention(machine_, step, call);
  }
  void rotate(Step& step, const RotateCall& call) override { cpu::rotate(machine_, step, call); }
  void masked_attention(Step& step, const MaskedAttentionCall& call) override {
    cpu::masked_attention(machine_, step, call);
  }

  SparseBackend& sparse() override { return *this; }
  void mla_prepare_keys(Step& step, const MlaKeysCall& call) override {
    cpu::mla_prepare_keys(machine_, step, call);
  }
  void mla_prepare_queries(Step& step, const MlaQueriesCall& call) override {
    cpu::mla_prepare_queries(machine_, step, call);
  }
  void index_scores(Step& step, const IndexScoresCall& call) override {
    cpu::index_scores(machine_, step, call);
  }
  void top_k(Step& step, const TopKCall& call) override { cpu::top_k(machine_, step, call); }
  void select(Step& step, const SelectCall& call) override { cpu::select(machine_, step, call); }
  void sparse_attention(Step& step, const SparseAttentionCall& call) override {
    cpu::sparse_attention(machine_, step, call);
  }
  void merge_attention(Step& step, const MergeCall& call) override {
    cpu::merge_attention(machine_, step, call);
  }
  void gather_latent(Step& step, const GatherLatentCall& call) override {
    cpu::gather_latent(machine_, step, call);
  }
  void dense_attention(Step& step, const DenseAttentionCall& call) override {
    cpu::dense_attention(machine_, step, call);
  }

 private:
  Machine machine_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Machine& machine) {
  return std::make_unique<CpuBackend>(machine);
}

}  // namespace cpu

std::unique_ptr<Backend> make_cpu_backend(const ContextOptions& options) {
  return cpu::make_backend(
      {cpu::supported_targets(options.portable).back(), cpu::Threads(options.threads)});
}

}  // namespace attnkit
