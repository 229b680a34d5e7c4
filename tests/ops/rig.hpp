#pragma once

#include <memory>
#include <vector>

#include "ops/runner.hpp"

namespace attnkit::test {

constexpr double kStressLimit = 1e-4;
constexpr double kBf16PoolLimit = 4e-2;  // once the pool has been rounded between calls

/// The same operation on compact fp64 tensors, for the reference.
Config oracle_config(Config config);

struct Outputs {
  Array actual;
  Array expected;
};

/// Runs calls on a device and on the reference, which gets the same values as compact fp64
/// tensors, and compares outputs and pools. Two rigs of one Config draw the same values.
class Rig {
 public:
  Rig(Context& context, const Config& config);

  Inputs random_inputs(int tokens);

  /// `stage`, `device().launch()` and `verify`.
  Outputs run(const Call& call, const Inputs& inputs);
  Outputs run(const Call& call) { return run(call, random_inputs(call.rows())); }

  /// Rounds the inputs, and puts NaN in every padding row.
  void stage(const Call& call, const Inputs& inputs);
  Runner& device() { return *device_; }
  Outputs verify();

  /// The relative L2 error that the next `verify` allows.
  double limit() const;

 private:
  /// A sequence that has work to do.
  struct Live {
    int index;
    int begin;
    int length;
    std::vector<int> state_slots;  // those that it writes; the first also holds its history
  };

  bool is_real_slot(int slot) const;
  bool is_padding(const Piece& piece) const;
  void check_output(const Outputs& outputs) const;
  void check_history(const std::vector<int>& slots) const;
  void check_states(const std::vector<int>& slots) const;
  void check_kernels() const;

  Context& context_;
  Config config_;
  Random random_{1};
  Weights weights_;
  std::unique_ptr<Runner> device_;
  std::unique_ptr<Runner> oracle_;
  int calls_verified_ = 0;

  // The staged call.
  Call call_;
  Call oracle_call_;
  Inputs inputs_;
  std::vector<Live> live_;
  std::vector<bool> is_live_row_;
};

}  // namespace attnkit::test
