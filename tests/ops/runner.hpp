#pragma once

#include <vector>

#include "ops/scenario.hpp"
#include "ops/values.hpp"
#include "support/staging.hpp"

namespace attnkit::test {

/// Lays one operation's tensors out on one device, as a Config says, and calls it.
class Runner {
 public:
  /// `history` is [slots, rows, channels] and `state` [slots, value_heads, value_dim, key_dim].
  Runner(Context& context, const Config& config, const Weights& weights, const Array& history,
         const Array& state);
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  ~Runner();

  /// Uploads the call, with a poisoned output and exactly the workspace that it asks for.
  void stage(const Call& call, const Inputs& inputs);
  void launch();
  /// The arguments that commit the staged call, or fold these slots. They last until the next.
  ops::CommitArgs commit_args(std::vector<std::int32_t> kept);
  ops::FoldArgs fold_args(std::vector<std::int32_t> slots);
  /// Downloads everything, and checks that only the output, the workspace and these slots changed.
  void fetch(const std::vector<int>& history_slots, const std::vector<int>& state_slots);
  /// Checks that nothing changed.
  void expect_untouched();

  /// As of the last fetch, in the constructor's axis order.
  Array output() const;
  Array history() const;
  Array state(int slot) const;

  /// On the device. A test may change them between `stage` and `launch`.
  Batch batch;
  ops::DeltaMixerArgs args;
  ops::CausalConvArgs conv_args;

 private:
  void place_weights(const Weights& weights);
  void place_pools(const Array& history, const Array& state);
  Tensor allocate_pool(const std::string& name, DType dtype, const Dims& slot_shape);
  void place_activations(const Inputs& inputs);
  void place_batch(const Call& call);
  void place_drafts_and_checkpoints(const Call& call);
  Tensor upload_list(std::vector<std::int32_t> values);
  void bind_device_tensors();
  std::size_t workspace_bytes();

  Context& context_;
  Config config_;
  Staging lasting_;  // weights and pools
  Staging per_call_;
  Staging scratch_;
  Buffer list_;

  // On the CPU.
  Batch host_batch_;
  ops::DeltaMixerArgs host_;
  Tensor state_;
  Tensor joined_history_;
  Tensor conv_input_;
  Tensor output_;
  Tensor workspace_;
};

}  // namespace attnkit::test
