#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <vector>

#include "core/backend.hpp"
#include "layers/weights.hpp"

namespace attnkit {

/// [tokens, width] in the workspace, with each row aligned for the GPU kernels.
Tensor scratch_rows(Step& step, DType dtype, std::int64_t tokens, std::int64_t width);

/// One or several weight matrices that read the same input, packed as one.
class Projection {
 public:
  /// Stacks the parts in order, each starting on a 16-byte boundary of the output. A part
  /// "x" has the bias "x_bias", if the weights hold one.
  Projection(Context& context, const Weights& weights, std::initializer_list<const char*> parts,
             DType activations);

  const PackedMatrix& matrix() const { return *matrix_; }
  /// Not defined if no part has one.
  const Tensor& bias() const { return bias_.tensor(); }
  /// Projects into the workspace.
  Tensor operator()(Step& step, const Tensor& input) const;
  /// The same for the parts up to number `last` only.
  Tensor leading(Step& step, const Tensor& input, int last) const;
  /// The columns of such a result that belong to the constructor's part number `index`.
  Tensor part(const Tensor& projected, int index) const;
  /// Those of several parts, with what lies between them.
  Tensor parts(const Tensor& projected, int first, int last) const;

 private:
  struct Columns {
    std::int64_t begin;
    std::int64_t count;
  };

  Tensor project(Step& step, const Tensor& input, std::int64_t outputs) const;

  std::unique_ptr<PackedMatrix> matrix_;
  Buffer bias_;
  std::vector<Columns> parts_;
  DType working_type_;
};

}  // namespace attnkit
