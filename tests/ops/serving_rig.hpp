#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "ops/rig.hpp"

namespace attnkit::test {

Piece chain(int length, int slot);
Piece tree(const std::vector<int>& parents, int slot);
Piece saving(Piece piece, const std::vector<Save>& checkpoints);

/// Runs calls with rings, drafts and checkpoints on a device. Its oracle knows none of them: it is
/// the reference, given one plain sequence at a time. Two rigs of one Config draw the same values.
class ServingRig {
 public:
  ServingRig(Context& context, const Config& config);
  ServingRig(const ServingRig&) = delete;
  ServingRig& operator=(const ServingRig&) = delete;

  Inputs random_inputs(int tokens);

  /// Both return the device's output. Sequences that are impossible must come out as padding.
  Array run(const Call& call, const Inputs& inputs);
  Array run(const Call& call) { return run(call, random_inputs(call.rows())); }
  /// For the latest call.
  void commit(const std::vector<std::int32_t>& kept);
  /// Folds the slots and compares their states and histories. Returns the last one's state.
  Array expect_slots(const std::vector<int>& slots);

  Runner& device() { return *device_; }
  /// What `run` does after staging a call. A test may replace it by a replay.
  std::function<void()> launch = [this] { device_->launch(); };

 private:
  /// What one sequence has come to.
  struct Memory {
    Array history;  // [1, width - 1, channels]
    Array state;    // [1, value_heads, value_dim, key_dim]
  };

  bool is_slot(int slot) const { return slot >= 0 && slot < config_.slots; }
  bool is_padding(const Piece& piece) const;
  Memory blank_memory() const;
  Array advance(Memory& memory, const Inputs& inputs) const;
  Array expect_of(int index, const Inputs& inputs, std::vector<int>& written);
  void fetch(const std::vector<int>& written);
  double limit() const;

  Context& context_;
  Config config_;
  Random random_{1};
  Weights weights_;
  std::unique_ptr<Runner> device_;
  std::vector<Memory> slots_;
  Call call_;
  std::vector<std::vector<Memory>> drafts_;  // by sequence, then by `kept`
  int calls_ = 0;
};

}  // namespace attnkit::test
