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
                 std::span<const std::int64_t> chunks, const CacheOptions& cache_options) {
  const std::int64_t tokens = input.size(0);
  const std::int64_t longest = std::min(tokens, std::ranges::max(chunks));
  SequencePool pool(context, layer,
                    {.tokens = std::max<std::int64_t>(tokens, 1), .cache = cache_options});
  context.reserve_workspace(pool.workspace_bytes(context, longest));
  FedSequence result{allocate_on_host(DType::kF32, input.shape()), pool.cache()};
  const Buffer piece_in = context.allocate(layer.dtype(), {longest, input.size(1)});
  const Buffer piece_out = context.allocate(layer.dtype(), {longest, input.size(1)});

  Progress progress(concat("layer ", layer.info().index, " on ", context.device()), tokens,
                    "tokens");
  for (std::int64_t done = 0, call = 0; done < tokens; ++call) {
    const std::int64_t length = std::min(chunks[call % chunks.size()], tokens - done);
    const Tensor x = piece_in.tensor().slice(0, 0, length);
    const Tensor y = piece_out.tensor().slice(0, 0, length);
    context.copy(x, input.slice(0, done, length));
    pool.forward(context, std::array{length}, x, y);
    context.copy(result.output.tensor().slice(0, done, length), y);
    done += length;
    progress.advance(length);
  }
  return result;
}

}  // namespace attnkit::cli
