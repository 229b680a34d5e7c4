// Projections: through cuBLASLt, unless there are few tokens or the batch must not matter.
#pragma once

#include <cublasLt.h>

#include <compare>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>

#include "core/backend.hpp"
#include "cuda/device.hpp"

namespace attnkit::cuda {

/// Stacks `blocks` on device `index` as one row-major matrix of type `dtype`, whose rows
/// divide evenly among `heads`.
std::unique_ptr<PackedMatrix> upload_matrix(int index, std::span<const Tensor> blocks, DType dtype,
                                            cudaStream_t stream, std::int64_t heads = 1);

/// A cuBLASLt handle for the current device, and the algorithms chosen so far.
class Projector {
 public:
  explicit Projector(const Gpu& gpu);

  void run(Step& step, const LinearCall& call);
  void run(Step& step, const HeadLinearCall& call);

 private:
  /// Of rows [tokens, heads, dim].
  struct Spacing {
    std::int64_t row_stride, head_stride;
    std::uint32_t alignment;  // in bytes

    static Spacing of(const Tensor& rows);
    auto operator<=>(const Spacing&) const = default;
  };

  /// All that the choice of an algorithm depends on.
  struct Problem {
    DType dtype;
    std::int64_t tokens, heads, inputs, outputs;
    Spacing input, output;
    bool biased;

    auto operator<=>(const Problem&) const = default;
  };

  using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

  using Product = Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy>;

  struct Plan {
    Layout weight, input, output;
    cublasLtMatmulAlgo_t algorithm;
  };

  static Product make_product(cublasLtEpilogue_t epilogue);
  cublasLtMatmulDesc_t product(bool biased) const {
    return (biased ? biased_product_ : product_).get();
  }
  static Layout make_layout(const Problem& problem, std::int64_t rows, std::int64_t columns,
                            const Spacing& spacing);
  Plan make_plan(const Problem& problem) const;
  const Plan& plan_for(const Problem& problem);
  /// `input` and `output` are [tokens, heads, dim], and `weights` [heads, outputs, inputs].
  void multiply(Step& step, const Tensor& input, const Tensor& weights, const Tensor& bias,
                const Tensor& output, void* workspace);

  Gpu gpu_;
  std::size_t workspace_bytes_;
  Owned<cublasLtHandle_t, cublasLtDestroy> handle_;
  Product product_;
  Product biased_product_;
  std::map<Problem, Plan> plans_;
};

}  // namespace attnkit::cuda
