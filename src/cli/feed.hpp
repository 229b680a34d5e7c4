#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "attnkit/sequence_pool.hpp"
#include "io/safetensors.hpp"

namespace attnkit::cli {

/// The file's `input`, checked against the layer. `path` names the file in errors.
Tensor read_input(const SafetensorsFile& file, const std::string& path, const LayerInfo& layer);

constexpr const char* kListsName = "topk_indices";

/// The file's lists for a sparse layer, checked, as [tokens, top_k] int32 on the CPU.
Buffer read_lists(const SafetensorsFile& file, const std::string& path, const LayerInfo& layer,
                  std::int64_t tokens);

/// Zero-filled CPU memory.
Buffer allocate_on_host(DType dtype, const Dims& shape);

struct FedSequence {
  Buffer output;  // [tokens, hidden_size], fp32, on the CPU
  Cache cache;    // with the final state, in slot 0 if it has slots
  Buffer lists;   // [tokens, top_k] on the CPU, if the layer is sparse
};

/// Runs one new sequence through the layer in calls of these lengths, repeating the list, at least
/// one of which is positive. Only one call's tokens are on the device at a time. Any lists in
/// `given` are the whole sequence's, on the CPU. Each of a layer's ranks gets the whole result.
FedSequence feed(Context& context, const Layer& layer, const Tensor& input,
                 std::span<const std::int64_t> chunks, const CacheOptions& cache_options,
                 const Selection& given = {});

}  // namespace attnkit::cli
