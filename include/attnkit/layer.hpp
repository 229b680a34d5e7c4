#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "attnkit/batch.hpp"
#include "attnkit/cache.hpp"
#include "attnkit/checkpoint.hpp"
#include "attnkit/context.hpp"

namespace attnkit {

namespace detail {
class LayerBody;
}
class Pieces;  // in attnkit/parallel.hpp
struct Ranks;  // likewise

/// Which of a sequence's positions a paged layer still reads.
struct Paging {
  /// A token sees this many keys, counting its own. Without it, a token sees all.
  std::optional<std::int64_t> window;
  /// It reads the convolution's pool at the conv_width - 1 positions before its own.
  std::int64_t conv_width = 1;
};

/// How a sparse MLA layer comes by the keys that each token attends to.
struct Sparsity {
  std::int64_t top_k = 0;
  /// If false, it shares the lists of the nearest earlier layer that owns one.
  bool owns_indexer = true;
};

/// What a checkpoint's config says about one of its layers.
struct LayerInfo {
  int index = 0;
  /// "kda", "gdn", "inkling", "sparse_mla" or "static"; if unsupported, the config's word.
  std::string kind;
  bool supported = false;
  std::string description;  // its sizes, or why it is not supported
  std::int64_t hidden_size = 0;
  std::int64_t cache_bytes_per_sequence = 0;  // with bf16 activations and an fp32 state
  std::int64_t cache_bytes_per_token = 0;     // on top of that
  std::optional<Paging> paging;               // if its cache has pages rather than slots
  std::optional<Sparsity> sparsity;           // if it is sparse MLA
};

/// Reads only the config. Multi-token-prediction layers follow the main ones.
std::vector<LayerInfo> describe_layers(const Checkpoint& checkpoint);

struct LayerOptions {
  /// The type of the input, the output and the convolution pools.
  DType dtype = DType::kBF16;
  /// Loads only this rank's heads, of `tensor_parallel_size` equal shares.
  int tensor_parallel_rank = 0;
  int tensor_parallel_size = 1;
  /// Leaves the sum over ranks to the caller. Several ranks without a communicator require it.
  bool partial_output = false;
};

/// The keys that each token of a sparse MLA layer attends to.
struct Selection {
  /// [tokens or more, top_k] int32, last axis contiguous: positions in the row's sequence, and -1
  /// in unused entries. A layer that owns an indexer writes the call's rows, and can do without
  /// them. Any other layer reads them.
  Tensor indices;
  /// Attends to the given lists, and leaves them and the indexer's cache alone.
  bool reuse = false;
  /// A prefill whose contexts fit in top_k may otherwise attend densely, without reading the lists.
  bool force_sparse = false;
};

/// One attention layer with its weights packed for a device. It takes the normalised hidden state
/// and adds no residual. Copies share the weights; threads may too, each with its own context.
class Layer {
 public:
  /// The checkpoint is not needed afterwards.
  static Layer load(Context& context, const Checkpoint& checkpoint, int index,
                    const LayerOptions& options = {});
  /// Every rank makes this call, and if it fails on one, or their settings differ, it fails on all.
  /// A tensor group decides the rank's heads. One thread uses such a layer at a time.
  static Layer load(Context& context, const Checkpoint& checkpoint, int index,
                    const LayerOptions& options, const Ranks& ranks);

  const LayerInfo& info() const;
  const Ranks& ranks() const;
  DType dtype() const;
  Device device() const;

  CacheSpec cache_spec(const CacheOptions& options) const;
  /// Enough workspace for any call of at most this many tokens and sequences, on any cache.
  /// Only sparse MLA's grows with the context, by default the config's max_position_embeddings.
  std::size_t workspace_bytes(Context& context, std::int64_t tokens, std::int64_t sequences) const;
  std::size_t workspace_bytes(Context& context, std::int64_t tokens, std::int64_t sequences,
                              std::int64_t max_context) const;
  /// Enough for `forward_pieces` with these pieces.
  std::size_t workspace_bytes(Context& context, const Pieces& pieces,
                              std::int64_t max_context) const;

  /// `input` and `output` are [tokens, hidden_size], with any row stride. It neither allocates nor
  /// waits for the device, so it can be captured in a CUDA graph.
  void forward(Context& context, const Batch& batch, const Tensor& input, const Cache& cache,
               const Tensor& output) const;
  /// Other layers than sparse MLA take only an empty selection.
  void forward(Context& context, const Batch& batch, const Tensor& input, const Cache& cache,
               const Tensor& output, const Selection& selection) const;
  /// Shares a call among the prefill ranks, where `forward` would repeat it on each. `batch` is the
  /// whole call's. The other tensors have the rows that this rank holds, and then any padding.
  void forward_pieces(Context& context, const Batch& batch, const Pieces& pieces,
                      const Tensor& input, const Cache& cache, const Tensor& output,
                      const Selection& selection = {}) const;
  /// After `forward` on a batch with `parents`, keeps one path of each speculative sequence's
  /// drafts. `kept` is as in ops::CommitArgs. Like `fold`, it can be captured too.
  void commit(Context& context, const Batch& batch, const Tensor& kept, const Cache& cache) const;
  /// Makes the pool "recurrent" of a deferred cache hold the whole state of these slots, [count]
  /// int32, and drops their drafts. Other caches need nothing.
  void fold(Context& context, const Tensor& slots, const Cache& cache) const;

 private:
  explicit Layer(std::shared_ptr<const detail::LayerBody> body);

  std::shared_ptr<const detail::LayerBody> body_;
};

}  // namespace attnkit
