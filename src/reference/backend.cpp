#include "core/backend.hpp"

#include "reference/operations.hpp"

namespace attnkit {
namespace {

class ReferenceBackend final : public Backend {
 public:
  Device device() const override { return {DeviceKind::kReference}; }
  std::string description() const override { return "float64, token by token; slow"; }
  DType working_type(DType /*activations*/) const override { return DType::kF64; }

  std::unique_ptr<PackedMatrix> pack(std::span<const Tensor> blocks,
                                     DType /*activations*/) override {
    return reference::pack(blocks);
  }

  void linear(Step& step, const LinearCall& call) override {
    step.log.ran("reference_linear");
    if (!step.planning) reference::linear(call);
  }

  void causal_conv(Step& step, const ConvCall& call) override {
    step.log.ran("reference_conv");
    if (!step.planning) reference::causal_conv(call);
  }

  void delta_rule(Step& step, const DeltaRuleCall& call) override {
    step.log.ran("reference_delta_rule");
    if (!step.planning) reference::delta_rule(call);
  }

  void gated_norm(Step& step, const NormCall& call) override {
    step.log.ran("reference_gated_norm");
    if (!step.planning) reference::gated_norm(call);
  }

  void inkling_prepare(Step& step, const InklingPrepareCall& call) override {
    step.log.ran("reference_inkling_prepare");
    if (!step.planning) reference::inkling_prepare(call);
  }

  void paged_attention(Step& step, const PagedAttentionCall& call) override {
    step.log.ran("reference_paged_attention");
    if (!step.planning) reference::paged_attention(call);
  }

  void rotate(Step& step, const RotateCall& call) override {
    step.log.ran("reference_rotate");
    if (!step.planning) reference::rotate(call);
  }

  void masked_attention(Step& step, const MaskedAttentionCall& call) override {
    step.log.ran("reference_masked_attention");
    if (!step.planning) reference::masked_attention(call);
  }
};

}  // namespace

std::unique_ptr<Backend> make_reference_backend() { return std::make_unique<ReferenceBackend>(); }

}  // namespace attnkit
