#include "cli/feed_static.hpp"

#include <algorithm>

#include "cli/feed.hpp"
#include "cli/progress.hpp"
#include "core/elements.hpp"
#include "core/fail.hpp"
#include "layers/staged_step.hpp"

namespace attnkit::cli {

Buffer feed_static(Context& context, const Checkpoint& checkpoint, int index, const Tensor& input,
                   std::span<const std::int64_t> chunks, const StaticLayerOptions& layer_options,
                   StaticOptions options) {
  const StaticLayer layer = StaticLayer::load(context, checkpoint, index, layer_options);
  StaticModel model = describe_static_model(checkpoint);
  model.layers = {model.layers[index]};
  model.vocab_size = 0;
  const std::int64_t tokens = input.size(0);
  if (options.step_lengths.empty()) {
    for (const std::int64_t length : chunks) {
      options.step_lengths.push_back(std::max<std::int64_t>(std::min(length, tokens), 1));
    }
  }
  options.cache_lengths = {model.layers[0].window.value_or(tokens + 1) - 1};
  options.rope_layout = layer_options.rope_layout;
  StaticManager manager(model, options);

  Buffer output = allocate_on_host(DType::kF32, input.shape());
  Progress progress(concat("layer ", index, " on ", context.device()), tokens, "tokens");
  for (std::int64_t call = 0; manager.position() < tokens; ++call) {
    const std::int64_t done = manager.position();
    const std::int64_t rows = std::min(chunks[call % chunks.size()], tokens - done);
    if (rows == 0) continue;
    const StaticStep& step = manager.prepare(rows);
    const Buffer padded = allocate_on_host(layer.dtype(), {1, step.length, input.size(1)});
    const Tensor real = padded.tensor().select(0, 0).slice(0, 0, rows);
    convert(real, input.slice(0, done, rows));
    step_from_host(context, layer, padded.tensor(), step.layers[0], padded.tensor());
    convert(output.tensor().slice(0, done, rows), real);
    manager.commit(0, rows);
    progress.advance(rows);
  }
  return output;
}

}  // namespace attnkit::cli
