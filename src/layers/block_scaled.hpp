#pragma once

#include <string>
#include <vector>

#include "attnkit/checkpoint.hpp"
#include "attnkit/context.hpp"

namespace attnkit {

/// After an FP8 tensor's name. Despite it, these scales multiply.
constexpr const char* kBlockScalesSuffix = "_scale_inv";

/// A checkpoint's FP8 matrix with a scale for each block, of which those at the edges are partial.
class BlockScaledMatrix {
 public:
  /// `matrix` is the contiguous tensor `name`, and `block` is [rows, columns].
  BlockScaledMatrix(const Checkpoint& checkpoint, const std::string& name, const Tensor& matrix,
                    const Dims& block);

  /// The weights of any rectangle of the matrix, in bf16 if that is exact or the activations'
  /// type, and otherwise in fp32.
  Buffer dequantise(const Tensor& rectangle, DType activations) const;

 private:
  template <class Value, class Round>
  void multiply(const Tensor& rectangle, Value* out, const Round& round) const;

  Tensor matrix_;
  Dims block_;
  std::int64_t blocks_per_row_;
  std::vector<float> scales_;
  bool powers_of_two_ = true;
};

}  // namespace attnkit
