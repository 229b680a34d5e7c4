#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "attnkit/sequence_pool.hpp"
#include "io/safetensors.hpp"

namespace attnkit::cli {

/// The file's `input`, checked against the layer. `path` names the file in errors.
Tensor read_input(const SafetensorsFile& file, const std::string& path, const LayerInfo& layer);

/// Zero-filled CPU memory.
Buffer allocate_on_host(DType dtype, const Dims& shape);

struct FedSequence {
  Buffer output;  // [tokens, hidden_size], fp32, on the CPU
  Cache cache;    // with the final state, in slot 0 if it has slots
};

/// Runs one new sequence through the layer in calls of these lengths, repeating the list, at least
/// one of which is positive. Only one call's tokens are on the device at a time.
FedSequence feed(Context& context, const Layer& layer, const Tensor& input,
                 std::span<const std::int64_t> chunks, const CacheOptions& cache_options);

}  // namespace attnkit::cli
