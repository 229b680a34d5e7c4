// Small models, folders to keep them in, and a layer that tests can call with CPU arrays.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "attnkit/attnkit.hpp"
#include "layers/seeded.hpp"
#include "support/host_tensors.hpp"

namespace attnkit::test {

/// Heads of the size that the tuned kernels take, and sizes that are multiples of nothing.
constexpr DeltaSizes kTunedSizes{72, 2, 4, 128, 128, 4};
constexpr DeltaSizes kOddSizes{37, 2, 6, 9, 5, 3};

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

/// One new sequence through layer 0 on the reference back end.
Array reference_output(const Checkpoint& checkpoint, const Array& input,
                       const LayerOptions& options = {.dtype = DType::kF64});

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
  Batch upload(const Schedule& schedule);
  Array download(const Tensor& tensor);

  /// Runs with exactly the workspace that the layer asks for.
  Array forward(const Schedule& schedule, const Array& input);
  /// Continues the sequence in slot 0.
  Array forward(const Array& input);

  Context& context;
  Layer layer;
  Cache cache;

 private:
  std::vector<Buffer> buffers_;
};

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
