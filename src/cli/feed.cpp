#include "cli/feed.hpp"

#include <algorithm>
#include <array>
#include <vector>

#include "cli/progress.hpp"
#include "core/elements.hpp"
#include "core/fail.hpp"
#include "parallel/agreement.hpp"
#include "parallel/host_communicator.hpp"

namespace attnkit::cli {
namespace {

bool leads(const Ranks& ranks) {
  return std::ranges::all_of(std::array{ranks.tensor, ranks.prefill, ranks.decode},
                             [](const auto& group) { return !group || group->rank() == 0; });
}

// Moves the rows that a rank holds of one call between the CPU and the device.
class HeldRows {
 public:
  HeldRows(Context& context, const Layer& layer, std::int64_t length)
      : context_(context), group_(layer.ranks().prefill.get()), length_(length) {
    if (group_ != nullptr) pieces.emplace(context, layer, std::array{length});
  }

  std::int64_t count() const { return pieces ? std::ssize(pieces->rows()) : length_; }

  void upload(const Tensor& held, const Tensor& call) const {
    if (!pieces) {
      context_.copy(held, call);
      return;
    }
    const Buffer picked = allocate_on_host(held.dtype(), held.shape());
    for (std::int64_t i = 0; i < count(); ++i) {
      convert(picked.tensor().select(0, i), call.select(0, pieces->rows()[i]));
    }
    context_.copy(held, picked.tensor());
  }

  /// `call` gets the rows of all prefill ranks.
  void download(const Tensor& call, const Tensor& held) const {
    if (!pieces) {
      context_.copy(call, held);
      return;
    }
    const std::int64_t most = std::ranges::max(parallel::gather_values(context_, *group_, count()));
    std::vector<std::int32_t> own_rows(pieces->rows().begin(), pieces->rows().end());
    own_rows.resize(most, -1);
    std::vector<std::int32_t> rows(most * group_->size());
    parallel::gather_bytes(context_, *group_, own_rows.data(), rows.data(),
                           std::ssize(std::as_bytes(std::span(own_rows))));
    const Buffer own = allocate_on_host(held.dtype(), {most, held.size(1)});
    const Buffer all = allocate_on_host(held.dtype(), {std::ssize(rows), held.size(1)});
    context_.copy(own.tensor().slice(0, 0, count()), held);
    parallel::gather_bytes(context_, *group_, own.tensor().data(), all.tensor().data(),
                           parallel::bytes_of(own.tensor()));
    for (std::int64_t i = 0; i < std::ssize(rows); ++i) {
      if (rows[i] >= 0) convert(call.select(0, rows[i]), all.tensor().select(0, i));
    }
  }

  std::optional<Pieces> pieces;

 private:
  Context& context_;
  Communicator* group_;
  std::int64_t length_;
};

}  // namespace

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
  if (!layer.ranks().prefill) context.reserve_workspace(pool.workspace_bytes(context, longest));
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
    const HeldRows held(context, layer, length);
    const auto of_call = [&](const Tensor& whole) { return whole.slice(0, done, length); };
    const Tensor x = piece_in.tensor().slice(0, 0, held.count());
    const Tensor y = piece_out.tensor().slice(0, 0, held.count());
    held.upload(x, of_call(input));
    Selection selection = given;
    if (sparsity) selection.indices = piece_lists.tensor().slice(0, 0, held.count());
    if (given.indices.defined()) held.upload(selection.indices, of_call(given.indices));
    if (held.pieces) {
      context.reserve_workspace(layer.workspace_bytes(context, *held.pieces, tokens));
      pool.forward_pieces(context, *held.pieces, x, y, selection);
    } else {
      pool.forward(context, std::array{length}, x, y, selection);
    }
    parallel::wait_for_all(context, layer.ranks());
    if (sparsity) held.download(of_call(result.lists.tensor()), selection.indices);
    held.download(of_call(result.output.tensor()), y);
    done += length;
    if (leads(layer.ranks())) progress.advance(length);
  }
  return result;
}

}  // namespace attnkit::cli
