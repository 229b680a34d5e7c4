#include "layers/sparse_fixtures.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "support/targets.hpp"

namespace attnkit::test {
namespace {

constexpr int kNonsense = 1 << 29;

CacheOptions with_pages(CacheOptions format, int sequences, int positions) {
  format.pages = sequences * ceil_div<std::int64_t>(positions, format.page_size);
  return format;
}

Tensor as_bytes(const Tensor& pool) {
  const auto size = static_cast<std::int64_t>(pool.numel() * size_of(pool.dtype()));
  return {pool.data(), DType::kU8, {size}, pool.device()};
}

}  // namespace

double share_kept(const Lists& actual, const Lists& expected, std::int64_t top_k) {
  double listed = 0;
  double kept = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    if (expected[i] < 0) continue;
    const auto row = std::span(actual).subspan(i / top_k * top_k, top_k);
    listed += 1;
    kept += std::ranges::find(row, expected[i]) != row.end() ? 1 : 0;
  }
  return kept / listed;
}

Tensor tensor_of(const Lists& lists, std::int64_t top_k) {
  return {const_cast<int*>(lists.data()), DType::kI32, {std::ssize(lists) / top_k, top_k}};
}

SparseResult SparseResult::rows(std::int64_t first, std::int64_t count) const {
  const std::int64_t top_k = std::ssize(lists) / output.tensor().size(0);
  return {rows_of(output, first, count),
          Lists(lists.begin() + first * top_k, lists.begin() + (first + count) * top_k)};
}

SparseEngine::SparseEngine(Context& context, const Checkpoint& checkpoint,
                           const LayerOptions& options, int sequences, int positions,
                           CacheOptions format)
    : loaded(context, checkpoint, options, with_pages(format, sequences, positions)),
      top_k(loaded.layer.info().sparsity->top_k),
      positions_(positions) {
  for (const char* name : {"latent", "index"}) {
    if (!loaded.cache.contains(name)) continue;
    const Tensor pool = as_bytes(loaded.cache.pool(name));
    std::vector<std::uint8_t> nans(pool.numel(), 0xFF);
    context.copy(pool, Tensor(nans.data(), DType::kU8, pool.shape()));
  }
  const int columns = static_cast<int>(ceil_div<std::int64_t>(positions, format.page_size));
  std::vector<int> pages(std::int64_t{sequences} * columns);
  for (int i = 0; i < sequences * columns; ++i) pages[i] = i % columns * sequences + i / columns;
  table_ = loaded.upload(pages, {sequences, columns});
}

Batch SparseEngine::batch(const std::vector<int>& lengths, const std::vector<int>& contexts) {
  std::vector<int> offsets = {0};
  std::partial_sum(lengths.begin(), lengths.end(), std::back_inserter(offsets));
  return {.offsets = loaded.upload(offsets, {std::ssize(offsets)}),
          .max_length = lengths.empty() ? 1 : std::ranges::max(lengths),
          .context_lengths = loaded.upload(contexts, {std::ssize(contexts)}),
          .kv_pages = {table_.slice(0, 0, std::ssize(lengths))},
          .max_context = contexts.empty() ? 0 : std::ranges::max(contexts)};
}

SparseResult SparseEngine::forward(const SparseCall& call, const Array& input) {
  return forward(batch(call.lengths, call.contexts), call, input);
}

SparseResult SparseEngine::forward(const Batch& batch, const SparseCall& call, const Array& input) {
  const std::int64_t rows = input.tensor().size(0);
  const Layer& layer = loaded.layer;
  Context& context = loaded.context;
  Lists lists = call.given.empty() ? Lists(rows * top_k, kNonsense) : call.given;
  const Tensor indices = loaded.upload(lists, tensor_of(lists, top_k).shape());
  const Tensor x = loaded.upload(input, layer.dtype());
  const Tensor y = loaded.upload(Array(x.shape(), NAN), layer.dtype());
  context.use_workspace(nullptr, 0);
  context.reserve_workspace(workspace.value_or(
      layer.workspace_bytes(context, rows, batch.offsets.size(0) - 1, positions_)));
  layer.forward(context, batch, x, loaded.cache, y, {indices, call.reuse, call.force_sparse});
  context.copy(tensor_of(lists, top_k), indices);
  return {loaded.download(y), lists};
}

SparseResult SparseEngine::feed(const Array& input, const std::vector<int>& cuts,
                                const Lists& given) {
  const auto tokens = static_cast<int>(input.tensor().size(0));
  std::vector<Array> outputs;
  Lists lists;
  for (int done = 0; done < tokens;) {
    const int length = std::min(cuts[outputs.size() % cuts.size()], tokens - done);
    SparseCall call{.lengths = {length}, .contexts = {done + length}, .reuse = !given.empty()};
    if (call.reuse) call.given = SparseResult{input, given}.rows(done, length).lists;
    const SparseResult piece = forward(call, rows_of(input, done, length));
    outputs.push_back(piece.output);
    lists.insert(lists.end(), piece.lists.begin(), piece.lists.end());
    done += length;
  }
  return {stacked(outputs), lists};
}

std::vector<std::uint8_t> SparseEngine::bytes_of(const char* pool) {
  const Tensor memory = as_bytes(loaded.cache.pool(pool));
  std::vector<std::uint8_t> bytes(memory.numel());
  loaded.context.copy(Tensor(bytes.data(), DType::kU8, memory.shape()), memory);
  return bytes;
}

SparseResult sparse_reference(const Checkpoint& checkpoint, const Array& input,
                              const CacheOptions& format, const Lists& given) {
  const auto tokens = static_cast<int>(input.tensor().size(0));
  return SparseEngine(reference_context(), checkpoint, {DType::kF64}, 1, tokens, format)
      .forward({{tokens}, {tokens}, given, !given.empty(), /*force_sparse=*/true}, input);
}

}  // namespace attnkit::test
