#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "attnkit/layer.hpp"

namespace attnkit {

namespace detail {
struct PoolState;
struct PlannedCall;
}  // namespace detail

struct PoolOptions {
  std::int64_t sequences = 1;
  /// The most tokens in each sequence. A paged layer without a window reserves memory for them all.
  std::int64_t tokens = 0;
  /// A layer with a window runs at most this many tokens at a time, and reuses the pages that
  /// fall behind the window in between. So its memory depends on this, and not on `tokens`.
  std::int64_t step_tokens = 2048;
  /// The types, scales, page size and drafts. The pool chooses the counts and the convolution's
  /// page size.
  CacheOptions cache;
  /// The pages of keys that all sequences share, at least one for each. Without it there are so
  /// many that no call lacks any.
  std::optional<std::int64_t> pages;
};

/// Asks a call to keep what `sequence` holds after the first `tokens` of its new rows. The empty
/// sequence `into`, which gets no rows itself, becomes a fork from there.
struct SavePoint {
  std::int64_t sequence = 0;
  std::int64_t tokens = 0;
  std::int64_t into = 0;
};

/// Owns one layer's cache for several sequences, of any kind of layer, and builds each Batch.
/// One thread uses a pool at a time. A call that is refused, as for a full pool, changes nothing.
class SequencePool {
 public:
  /// The batches and the pages of one call.
  class Plan {
   public:
    /// A list of int32 on the CPU, which lives as long as the plan.
    Tensor table() const;

   private:
    friend class SequencePool;
    explicit Plan(std::shared_ptr<const detail::PlannedCall> call) : call_(std::move(call)) {}

    std::shared_ptr<const detail::PlannedCall> call_;
  };

  /// All of a layer's ranks make this call, and if it fails on one it fails on all.
  SequencePool(Context& context, const Layer& layer, const PoolOptions& options);
  SequencePool(SequencePool&&) noexcept;
  SequencePool& operator=(SequencePool&&) noexcept;
  ~SequencePool();

  /// How many tokens each sequence has had.
  std::vector<std::int64_t> lengths() const;
  /// Pages of keys that no sequence holds; 0 for a layer without pages.
  std::int64_t free_pages() const;
  /// Sequence i of a layer without pages is in slot i.
  const Cache& cache() const;
  const CacheSpec& cache_spec() const;
  /// Enough workspace for any call of at most this many tokens in all.
  std::size_t workspace_bytes(Context& context, std::int64_t tokens) const;

  /// Continues sequence i by lengths[i] rows, which may be 0. The tensors are as in Layer::forward.
  /// It does not wait for the device, but may allocate room for its batch, and cannot be captured.
  void forward(Context& context, std::span<const std::int64_t> lengths, const Tensor& input,
               const Tensor& output, const Selection& selection = {},
               std::span<const SavePoint> saves = {});
  /// As `forward` with the pieces' lengths, on the rows that this prefill rank holds.
  void forward_pieces(Context& context, const Pieces& pieces, const Tensor& input,
                      const Tensor& output, const Selection& selection = {});

  /// As `forward`, but the rows are drafts, at most 1 + draft_tokens for a sequence. Each row's
  /// entry in `parents` is the earlier draft of its sequence that it follows, counted from 0, or -1
  /// to follow the sequence itself. Without `parents` the drafts are chains. KDA and GDN need a
  /// deferred cache. No sequence can be read or changed again until `commit`.
  void verify(Context& context, std::span<const std::int64_t> lengths,
              std::span<const std::int64_t> parents, const Tensor& input, const Tensor& output,
              const Selection& selection = {});
  /// Keeps the path that ends in draft kept[i] - 1 of sequence i: of a chain, its first kept[i].
  void commit(Context& context, std::span<const std::int64_t> kept);

  /// Takes an empty sequence: the first that was released or has never been used. One that has
  /// never been used also works without this.
  std::int64_t add(Context& context);
  /// Takes a sequence that continues from where `parent` is. They share each page until one of
  /// them writes to it. The slot of a layer without pages is copied.
  std::int64_t fork(Context& context, std::int64_t parent);
  /// Frees a sequence and its pages. Its number is refused until `add` or `fork` returns it again.
  void release(Context& context, std::int64_t sequence);
  /// Drops the tokens from `length` on. It is kUnsupported if the cache no longer holds what the
  /// next token would read: a recurrent state, or pages behind a window or a convolution.
  void rollback(Context& context, std::int64_t sequence, std::int64_t length);
  /// Starts a sequence afresh.
  void reset(Context& context, std::int64_t sequence);
  /// An fp32 copy, on the CPU, of what a sequence holds in a pool: its slot, or else the positions
  /// that later tokens read, as [positions, kv_heads, row]. FP8 values come without the
  /// cache's k_scale and v_scale. Sparse MLA has one head, and the scales in its rows are applied.
  Buffer read(Context& context, std::string_view pool, std::int64_t sequence) const;

  // `forward` and `verify` in three parts, for a CUDA graph. `run` takes a copy of
  // plan.table() on the context's device. Only `commit` counts the tokens, or makes the drafts
  // await their own commit. It makes all plans stale, as does any other change.

  /// Plans `for_graph` with equal lengths differ only in their table's contents. So a CUDA graph
  /// that captured the run of one runs a later one once that table is copied over the old.
  Plan plan(std::span<const std::int64_t> lengths, bool for_graph = false,
            std::span<const SavePoint> saves = {}) const;
  Plan plan_pieces(const Pieces& pieces) const;
  /// Plans `for_graph` must have equal parents too.
  Plan plan_drafts(std::span<const std::int64_t> lengths, std::span<const std::int64_t> parents,
                   bool for_graph = false) const;
  void run(Context& context, const Plan& plan, const Tensor& table, const Tensor& input,
           const Tensor& output, const Selection& selection = {}) const;
  void commit(const Plan& plan);

 private:
  detail::PoolState& state() const;

  std::unique_ptr<detail::PoolState> state_;
};

}  // namespace attnkit
