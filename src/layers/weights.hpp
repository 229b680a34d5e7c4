#pragma once

#include <cstddef>
#include <initializer_list>
#include <map>
#include <string>
#include <vector>

#include "attnkit/layer.hpp"
#include "layers/block_scaled.hpp"
#include "layers/weight_table.hpp"

namespace attnkit {

/// What the names of a layer's tensors may begin with, the usual one first.
std::vector<std::string> tensor_prefixes(int index, const WeightTable& table);

/// One rank's share of one layer's tensors, checked against its table and cut into parts. It holds
/// views, so the checkpoint must outlive it.
class Weights {
 public:
  Weights(const Checkpoint& checkpoint, int index, const WeightTable& table,
          const LayerOptions& options);

  bool contains(const std::string& part) const { return parts_.contains(part); }
  /// A part as CPU matrices with contiguous rows, to be stacked in order.
  const std::vector<Tensor>& blocks(const std::string& part) const { return parts_.at(part); }
  /// The same, with FP8 blocks dequantised into memory that the caller drops once it has packed
  /// them.
  std::vector<Buffer> floating_blocks(const std::string& part) const;
  /// The parts stacked into one fp32 tensor of this shape on the context's device.
  Buffer upload(Context& context, std::initializer_list<const char*> parts,
                const Dims& shape) const;

 private:
  Tensor as_matrix(const std::string& name, const Tensor& tensor, const WeightSpec& spec,
                   bool block_scaled);
  void cut(const Tensor& matrix, const WeightSpec& spec, std::int64_t rank, std::int64_t ranks);

  std::map<std::string, std::vector<Tensor>> parts_;
  std::vector<std::vector<std::byte>> compacted_;          // copies of strided tensors
  std::map<std::string, BlockScaledMatrix> block_scaled_;  // by part
  DType activations_;
};

}  // namespace attnkit
