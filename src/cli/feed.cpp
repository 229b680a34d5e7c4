#include "cli/feed.hpp"

#include <algorithm>
#include <array>
#include <vector>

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

Buffer read_lists(const SafetensorsFile& file, const std::string& path, const LayerInfo& layer,
                  std::int64_t tokens) {
  const Tensor stored = file.tensor(kListsName);
  const std::int64_t top_k = layer.sparsity->top_k;
  const std::string name = concat(path, ": tensor '", kListsName, "'");
  require(stored.dtype() == DType::kI32 && stored.rank() == 2 && stored.size(0) == tokens &&
              stored.size(1) <= top_k,
          name, " must be i32 [tokens=", tokens, ", at most index_topk=", top_k, "], got ",
          stored.dtype(), " ", stored.shape());
  Buffer lists = allocate_on_host(DType::kI32, {tokens, top_k});
  auto* entries = static_cast<std::int32_t*>(lists.tensor().data());
  std::fill_n(entries, tokens * top_k, -1);
  convert(lists.tensor().slice(1, 0, stored.size(1)), stored);
  std::vector<std::int64_t> listed_by(tokens, -1);
  for (std::int64_t row = 0; row < tokens; ++row) {
    for (const std::int32_t entry : std::span(entries + row * top_k, top_k)) {
      if (entry < 0) continue;
      require(entry <= row, name, " lists position ", entry, " in row ", row,
              ", but a token sees none past its own; an unused entry is -1");
      require(listed_by[entry] != row, name, " lists position ", entry, " twice in row ", row);
      listed_by[entry] = row;
    }
  }
  return lists;
}

Buffer allocate_on_host(DType dtype, const Dims& shape) {
  return Context({DeviceKind::kReference}).allocate(dtype, shape);
}

FedSequence feed(Context& context, const Layer& layer, const Tensor& input,
                 std::span<const std::int64_t> chunks, const CacheOptions& cache_options,
                 const Selection& given) {
  const std::int64_t tokens = input.size(0);
  const std::int64_t longest = std::min(tokens, std::ranges::max(chunks));
  SequencePool pool(context, layer,
                    {.tokens = std::max<std::int64_t>(tokens, 1), .cache = cache_options});
  context.reserve_workspace(pool.workspace_bytes(context, longest));
  FedSequence result{allocate_on_host(DType::kF32, input.shape()), pool.cache()};
  const Buffer piece_in = context.allocate(layer.dtype(), {longest, input.size(1)});
  const Buffer piece_out = context.allocate(layer.dtype(), {longest, input.size(1)});
  Buffer piece_lists;
  const std::optional<Sparsity>& sparsity = layer.info().sparsity;
  if (sparsity) {
    result.lists = allocate_on_host(DType::kI32, {tokens, sparsity->top_k});
    piece_lists = context.allocate(DType::kI32, {longest, sparsity->top_k});
  }

  Progress progress(concat("layer ", layer.info().index, " on ", context.device()), tokens,
                    "tokens");
  for (std::int64_t done = 0, call = 0; done < tokens; ++call) {
    const std::int64_t length = std::min(chunks[call % chunks.size()], tokens - done);
    const Tensor x = piece_in.tensor().slice(0, 0, length);
    const Tensor y = piece_out.tensor().slice(0, 0, length);
    context.copy(x, input.slice(0, done, length));
    Selection selection = given;
    if (sparsity) selection.indices = piece_lists.tensor().slice(0, 0, length);
    if (given.indices.defined())
      context.copy(selection.indices, given.indices.slice(0, done, length));
    pool.forward(context, std::array{length}, x, y, selection);
    if (sparsity) context.copy(result.lists.tensor().slice(0, done, length), selection.indices);
    context.copy(result.output.tensor().slice(0, done, length), y);
    done += length;
    progress.advance(length);
  }
  return result;
}

}  // namespace attnkit::cli
