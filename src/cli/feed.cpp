#include "cli/feed.hpp"

#include <algorithm>
#include <array>

#include "cli/progress.hpp"
#include "core/elements.hpp"
#include "core/fail.hpp"

namespace attnkit::cli {

Tensor read_input(const SafetensorsFile& file, const std::string& path, const LayerInfo& layer) {
  const Tensor input = file.tensor("input");
  require(input.rank() == 2 && input.size(1) == layer.hidden_size, path,
          ": tensor 'input' must be [tokens, hidden_size=", layer.hidden_size, "] for layer ",
          layer.index, ", got ", input.shape());
  require(is_floating(input.dtype()), path,
          ": tensor 'input' must have type f32, bf16 or f16, got ", input.dtype());
  return input;
}

Buffer allocate_on_host(DType dtype, const Dims& shape) {
  return Context({DeviceKind::kReference}).allocate(dtype, shape);
}

FedSequence feed(Context& context, const Layer& layer, const Tensor& input,
                 std::span<const std::int64_t> chunks) {
  const std::int64_t tokens = input.size(0);
  const std::int64_t longest = std::min(tokens, std::ranges::max(chunks));
  context.reserve_workspace(layer.workspace_bytes(context, longest, 1));
  FedSequence result{allocate_on_host(DType::kF32, input.shape()),
                     Cache(context, layer.cache_spec({}))};
  const Buffer piece_in = context.allocate(layer.dtype(), {longest, input.size(1)});
  const Buffer piece_out = context.allocate(layer.dtype(), {longest, input.size(1)});
  const Buffer offsets = context.allocate(DType::kI32, {2});
  const Buffer slot_zero = context.allocate(DType::kI32, {1});

  Progress progress(concat("layer ", layer.info().index, " on ", context.device()), tokens,
                    "tokens");
  for (std::int64_t done = 0, call = 0; done < tokens; ++call) {
    const std::int64_t length = std::min(chunks[call % chunks.size()], tokens - done);
    std::array<std::int32_t, 2> bounds = {0, static_cast<std::int32_t>(length)};
    context.copy(offsets.tensor(), Tensor(bounds.data(), DType::kI32, {2}));
    const Tensor x = piece_in.tensor().slice(0, 0, length);
    const Tensor y = piece_out.tensor().slice(0, 0, length);
    context.copy(x, input.slice(0, done, length));
    layer.forward(context, {.offsets = offsets.tensor(), .slots = slot_zero.tensor()}, x,
                  result.cache, y);
    context.copy(result.output.tensor().slice(0, done, length), y);
    done += length;
    progress.advance(length);
  }
  return result;
}

}  // namespace attnkit::cli
