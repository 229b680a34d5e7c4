#include "cuda/ordered/ordered_linear.hpp"

#include "cuda/ordered/product.hpp"
#include "cuda/refusals.hpp"

namespace attnkit::cuda {
namespace {

constexpr std::int64_t kMaxSide = 1 << 30;

ordered::Operand operand_of(const Tensor& tensor, int row_axis) {
  const int head_axis = 1 - row_axis;
  const auto stride = [&](int axis) { return tensor.size(axis) > 1 ? tensor.stride(axis) : 0; };
  if (tensor.size(row_axis) > kMaxSide || tensor.size(2) > kMaxSide) {
    fail(ErrorKind::kUnsupported, "linear: the batch-invariant mode takes at most ", kMaxSide,
         " rows and columns, got ", tensor.shape());
  }
  return {tensor.data(),
          stride(row_axis),
          stride(head_axis),
          static_cast<int>(tensor.size(row_axis)),
          static_cast<int>(tensor.size(2)),
          aligned(tensor.data(), tensor.dtype(), {stride(0), stride(1), tensor.size(2)},
                  vector_length(tensor.dtype()))};
}

}  // namespace

void load_ordered_linear(const Gpu& gpu) {
  ordered::load_portable();
  if (gpu.hopper()) ordered::load_hopper();
}

void run_ordered_linear(const Step& step, const Gpu& gpu, const Tensor& input,
                        const Tensor& weights, const Tensor& bias, const Tensor& output) {
  const ordered::Product product{operand_of(input, 0),  operand_of(weights, 1),
                                 operand_of(output, 0), bias.data(),
                                 weights.dtype(),       static_cast<int>(weights.size(0))};
  const bool hopper = gpu.hopper() && product.dtype != DType::kF32;
  step.log.ran(hopper ? "cuda.ordered_linear_hopper" : "cuda.ordered_linear_portable");
  hopper ? ordered::launch_hopper(step, gpu, product)
         : ordered::launch_portable(step, gpu, product);
}

}  // namespace attnkit::cuda
