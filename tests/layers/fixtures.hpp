// Small models, folders to keep them in, and a layer that tests can call with CPU arrays.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "attnkit/attnkit.hpp"
#include "core/backend.hpp"
#include "layers/seeded.hpp"
#include "support/host_tensors.hpp"

namespace attnkit::test {

/// Heads of the size that the tuned kernels take, and sizes that are multiples of nothing.
constexpr DeltaSizes kTunedSizes{72, 2, 4, 128, 128, 4};
constexpr DeltaSizes kOddSizes{37, 2, 6, 9, 5, 3};

// hidden, heads, kv_heads, dim, profiles, extent, conv_width, local, scaling_floor
constexpr InklingConfig kTunedGlobal{72, 8, 1, 128, 16, 48, 4, false, 20};
constexpr InklingConfig kTunedLocal{72, 8, 2, 128, 16, 40, 4, true};
constexpr InklingConfig kOddGlobal{37, 6, 2, 9, 5, 11, 3, false, 7};
constexpr InklingConfig kOddLocal{37, 6, 3, 10, 3, 5, 7, true};
inline constexpr std::array kSmallInklings = {kTunedGlobal, kTunedLocal, kOddGlobal, kOddLocal};

/// Configs for GDN and KDA at both sizes.
std::vector<std::string> small_configs();
/// `config` with more members, which replace those of the same name.
std::string with_fields(const std::string& config, const std::string& members);

using Tensors = std::map<std::string, Tensor>;
Tensors tensors_of(const Checkpoint& checkpoint);

/// Values that every activation type holds almost exactly.
Array random_input(std::int64_t tokens, std::int64_t hidden, std::uint64_t seed = 1);
Array rows_of(const Array& array, std::int64_t first, std::int64_t count);
Array stacked(const std::vector<Array>& arrays);

/// Calls `forward(x, y)` on device copies, with a workspace of exactly `bytes`.
Array run_on_device(Context& context, DType dtype, const Array& input, std::size_t bytes,
                    const std::function<void(const Tensor&, const Tensor&)>& forward);

/// One new sequence through layer 0 on the reference back end.
Array reference_output(const Checkpoint& checkpoint, const Array& input,
                       const LayerOptions& options = {.dtype = DType::kF64});

testing::AssertionResult close(const Array& actual, const Array& expected, double limit);

/// A seeded layer, and sequences with the outputs that they must give.
class Example {
 public:
  Example(const std::string& config, const std::vector<int>& lengths)
      : checkpoint(seeded_checkpoint(config)),
        hidden(describe_layers(checkpoint)[0].hidden_size),
        trace_(__FILE__, __LINE__, config) {
    for (const int length : lengths) {
      inputs_.push_back(random_input(length, hidden, inputs_.size()));
      outputs_.push_back(reference_output(checkpoint, inputs_.back()));
    }
  }

  Array input(int sequence, int first, int count) const {
    return rows_of(inputs_[sequence], first, count);
  }
  Array output(int sequence, int first, int count) const {
    return rows_of(outputs_[sequence], first, count);
  }

  Checkpoint checkpoint;
  std::int64_t hidden;

 private:
  std::vector<Array> inputs_;
  std::vector<Array> outputs_;
  testing::ScopedTrace trace_;
};

/// A Batch in plain lists. Empty ones are left out.
struct Schedule {
  std::vector<int> lengths;
  std::vector<int> slots;  // one or several columns for each sequence
  std::vector<int> has_state;
  std::vector<int> accepted;
  std::vector<int> speculative;
};

/// Layer 0 of a checkpoint with a cache, on one context.
class LoadedLayer {
 public:
  LoadedLayer(Context& context, const Checkpoint& checkpoint, const LayerOptions& options,
              const CacheOptions& cache_options = {});
  LoadedLayer(Context& context, const Layer& loaded, const CacheOptions& cache_options);

  /// Device memory that lives as long as this object.
  Tensor upload(const Array& values, DType dtype);
  Tensor upload(std::vector<int> values, const Dims& shape);
  Batch upload(const Schedule& schedule);
  Array download(const Tensor& tensor);

  /// Runs with exactly the workspace that the layer asks for.
  Array forward(const Schedule& schedule, const Array& input);
  Array forward_batch(const Batch& batch, const Array& input);
  /// Continues the sequence in slot 0.
  Array forward(const Array& input);

  Context& context;
  Layer layer;
  Cache cache;

 private:
  std::vector<Buffer> buffers_;
};

/// Layer 0 of a checkpoint with a SequencePool, on one context.
class PooledLayer {
 public:
  PooledLayer(Context& context, const Checkpoint& checkpoint, const LayerOptions& options,
              const PoolOptions& pool_options);

  /// Runs with exactly the workspace that the pool asks for.
  Array forward(const std::vector<std::int64_t>& lengths, const Array& input);
  /// Feeds the only sequence in calls of these lengths, repeating the list.
  Array feed(const Array& input, const std::vector<std::int64_t>& cuts);
  /// Feeds it by replaying one recorded step of this length, which on a GPU is a CUDA graph.
  Array replay(const Array& input, std::int64_t length);

  Context& context;
  Layer layer;
  SequencePool pool;
};

/// On a GPU, a CUDA graph. Other back ends make the calls at each replay.
std::unique_ptr<Recording> record(Context& context, const std::function<void()>& calls);

/// A new folder, with a space and an accent in its name, that is removed afterwards.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }
  void write(const std::string& name, const std::string& contents) const;
  std::string read(const std::string& name) const;
  /// The names in it, in order.
  std::vector<std::string> list() const;

 private:
  std::filesystem::path path_;
};

}  // namespace attnkit::test
