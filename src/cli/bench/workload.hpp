#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "attnkit/checkpoint.hpp"
#include "attnkit/context.hpp"
#include "attnkit/layer.hpp"
#include "cli/bench/cases.hpp"

namespace attnkit::cli {

/// Runs the reference on a sample of a call that has been made, and returns the sample's error.
using Check = std::function<double()>;

/// One case's tensors on a device, ready to be called.
class Workload {
 public:
  virtual ~Workload() = default;

  /// The kinds of decay to time it with. The one name is empty if there is no choice.
  virtual std::vector<std::string> gates() const { return {""}; }
  virtual void set_gates(const std::string& /*name*/) {}

  /// Calls rotate through this many copies of the state, and of a layer's weights.
  virtual std::int64_t copies() const = 0;
  virtual Work work() const = 0;
  virtual void launch(std::int64_t copy) = 0;
  /// Launches copy 0. The checks need neither the device nor the workload, and may run on any
  /// thread.
  virtual std::vector<Check> launch_and_sample() = 0;
};

/// All reserve the context's workspace. Decode rotates through `rotation_bytes` or more.
std::unique_ptr<Workload> make_op_workload(Context& context, const BenchCase& bench_case,
                                           std::int64_t rotation_bytes);
std::unique_ptr<Workload> make_attention_workload(Context& context, const BenchCase& bench_case,
                                                  std::int64_t rotation_bytes);
std::unique_ptr<Workload> make_sparse_workload(Context& context, const BenchCase& bench_case,
                                               std::int64_t rotation_bytes);
std::unique_ptr<Workload> make_layer_workload(Context& context, const BenchCase& bench_case,
                                              std::int64_t rotation_bytes);
std::unique_ptr<Workload> make_sparse_layer_workload(Context& context, const BenchCase& bench_case,
                                                     std::int64_t rotation_bytes);
std::unique_ptr<Workload> make_static_workload(Context& context, const BenchCase& bench_case,
                                               std::int64_t rotation_bytes);

/// The layer on the reference. It keeps the latest, which cases in a row share.
Layer reference_layer(const Checkpoint& checkpoint);
std::int64_t count_weights(const Checkpoint& checkpoint);
/// How many copies of a layer and its state a case rotates through.
std::int64_t layer_copies(const BenchCase& bench_case, const Checkpoint& checkpoint,
                          std::int64_t rotation_bytes);

}  // namespace attnkit::cli
