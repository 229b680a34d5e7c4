#include "ops/checker.hpp"
#include "ops/step_ops.hpp"

namespace attnkit::ops {

void linear(Step& step, const Tensor& input, const PackedMatrix& weight, const Tensor& output,
            const Tensor& bias) {
  const Checker check(step, "linear");
  check.shape("input", input, {{"tokens"}, {"inputs", weight.inputs()}});
  check.shape("output", output, {{"tokens", input.size(0)}, {"outputs"}});
  check.that(output.size(1) <= weight.outputs(), "output has ", output.size(1),
             " columns, but the weights have only ", weight.outputs(), " outputs");
  check.last_axis_contiguous("input", input);
  check.last_axis_contiguous("output", output);
  check.writable("output", output);
  if (bias.defined()) {
    check.list("bias", bias, {"outputs", weight.outputs()},
               step.backend.working_type(input.dtype()));
  }
  if (input.size(0) > 0) step.backend.linear(step, {input, &weight, output, bias});
}

Tensor scratch(Step& step, DType dtype, const Dims& shape) {
  void* data = step.arena.take(Tensor(nullptr, dtype, shape).numel() * size_of(dtype));
  return {data, dtype, shape, step.backend.device()};
}

}  // namespace attnkit::ops
