#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "core/backend.hpp"
#include "cpu/threads.hpp"

namespace attnkit::cpu {

/// A projection's weights, in one layout for every target.
///
/// A panel holds 16 outputs and runs along the inputs, two to a step. A bf16 step is
/// [output][input], so that a 32-bit lane is a pair; an f16 or f32 step is [input][output].
/// Zeros pad the inputs to whole tiles of AMX and the outputs to whole groups of four panels.
class PackedWeights final : public PackedMatrix {
 public:
  static constexpr int kPanelOutputs = 16;
  static constexpr int kGroupOutputs = 64;
  static constexpr int kStepInputs = 2;

  PackedWeights(Backend& backend, std::int64_t outputs, std::int64_t inputs, DType dtype);

  DType dtype() const { return dtype_; }
  std::int64_t groups() const { return ceil_div<std::int64_t>(outputs(), kGroupOutputs); }
  std::int64_t panel_bytes() const { return panel_bytes_; }
  /// The panel that holds `output`.
  std::byte* panel(std::int64_t output) const {
    return static_cast<std::byte*>(memory_.get()) + output / kPanelOutputs * panel_bytes_;
  }

 private:
  DType dtype_;
  std::int64_t panel_bytes_;
  std::shared_ptr<void> memory_;
};

/// Keeps bf16 if the activations are bf16 or nothing is lost, else f16 if every block is, else f32.
std::unique_ptr<PackedWeights> pack_weights(Backend& backend, const Threads& threads,
                                            std::span<const Tensor> blocks, DType activations);

/// The weights of several heads as one projection's, where each head starts a group of outputs.
class PackedHeads final : public PackedMatrix {
 public:
  PackedHeads(Backend& backend, const Threads& threads, std::span<const Tensor> heads,
              DType activations);

  const PackedWeights& stacked() const { return *stacked_; }
  std::int64_t heads() const { return stacked_->outputs() / first_output(1); }
  std::int64_t first_output(std::int64_t head) const {
    constexpr std::int64_t kGroup = PackedWeights::kGroupOutputs;
    return head * ceil_div(outputs(), kGroup) * kGroup;
  }

 private:
  std::unique_ptr<PackedWeights> stacked_;
};

}  // namespace attnkit::cpu
