#include "layers/projection.hpp"

#include "core/context_state.hpp"
#include "ops/step_ops.hpp"

namespace attnkit {
namespace {

// In elements: 16 and 128 bytes of a 16-bit type.
constexpr std::int64_t kPartAlignment = 8;
constexpr std::int64_t kRowAlignment = 64;

std::int64_t round_up(std::int64_t value, std::int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace

Tensor scratch_rows(Step& step, DType dtype, std::int64_t tokens, std::int64_t width) {
  return ops::scratch(step, dtype, {tokens, round_up(width, kRowAlignment)}).slice(1, 0, width);
}

Projection::Projection(Context& context, const Weights& weights,
                       std::initializer_list<const char*> parts, DType activations)
    : working_type_(backend_of(context).working_type(activations)) {
  const std::int64_t inputs = weights.blocks(*parts.begin()).front().size(1);
  std::vector<std::uint16_t> zeros(kPartAlignment * inputs);
  std::vector<Buffer> memory;
  std::vector<Tensor> blocks;
  std::int64_t rows = 0;
  for (const char* part : parts) {
    const std::int64_t begin = rows;
    for (const Buffer& block : weights.floating_blocks(part)) {
      blocks.push_back(memory.emplace_back(block).tensor());
      rows += block.tensor().size(0);
    }
    parts_.push_back({begin, rows - begin});
    // A lone part gets no filler, as it may be projected into the caller's tensor.
    const std::int64_t filler = parts.size() > 1 ? round_up(rows, kPartAlignment) - rows : 0;
    if (filler > 0) blocks.emplace_back(zeros.data(), DType::kBF16, Dims{filler, inputs});
    rows += filler;
  }
  matrix_ = backend_of(context).pack(blocks, activations);

  auto columns = parts_.begin();
  for (const char* part : parts) {
    const auto [begin, count] = *columns++;
    const std::string name = concat(part, "_bias");
    if (!weights.contains(name)) continue;
    if (!bias().defined()) bias_ = context.allocate(working_type_, {rows});
    context.copy(bias().slice(0, begin, count), weights.blocks(name).front().select(1, 0));
  }
}

Tensor Projection::operator()(Step& step, const Tensor& input) const {
  return project(step, input, matrix_->outputs());
}

Tensor Projection::leading(Step& step, const Tensor& input, int last) const {
  return project(step, input, parts_[last].begin + parts_[last].count);
}

Tensor Projection::project(Step& step, const Tensor& input, std::int64_t outputs) const {
  const Tensor output = scratch_rows(step, working_type_, input.size(0), outputs);
  ops::linear(step, input, *matrix_, output, bias());
  return output;
}

Tensor Projection::part(const Tensor& projected, int index) const {
  return parts(projected, index, index);
}

Tensor Projection::parts(const Tensor& projected, int first, int last) const {
  const std::int64_t begin = parts_[first].begin;
  return projected.slice(1, begin, parts_[last].begin + parts_[last].count - begin);
}

}  // namespace attnkit
