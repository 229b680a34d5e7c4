// What the parts of SequencePool share. Every change is made to a copy of the books, which replaces
// them once nothing can be refused any more.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "attnkit/parallel.hpp"
#include "attnkit/sequence_pool.hpp"
#include "runtime/page_ledger.hpp"

namespace attnkit {
namespace pooling {

constexpr std::int64_t kMaxCallTokens = 1 << 30;
constexpr std::int64_t kMaxDrafts = 64;
/// Every other pool of a paged layer lies in the pages of keys.
constexpr const char* kConvPool = "conv";

/// A run of a plan's table. If empty, the list is left out.
struct Entries {
  std::int64_t first = 0;
  std::int64_t count = 0;

  Tensor in(const Tensor& table) const {
    return count == 0 ? Tensor() : table.slice(0, first, count);
  }
};

/// Pages to copy before a pass, one or -1 for each of its sequences.
struct PageCopies {
  Entries from, to;
};

/// One Layer::forward.
struct Pass {
  std::int64_t first_row = 0;
  std::int64_t rows = 0;
  std::int64_t sequences = 0;
  std::int64_t max_length = 0;
  std::int64_t max_context = 0;
  Entries offsets;
  Entries slots, parents, checkpoint_lengths, checkpoint_slots;    // without pages
  Entries context_lengths, first_positions, kv_pages, conv_pages;  // with pages
  PageCopies kv_copies, conv_copies;

  Batch batch(const Tensor& table) const;
};

/// The rows that a pass gives to one sequence, or to one path through its drafts.
struct Share {
  std::int64_t holder;  // its slot, or its row in the ledgers
  std::int64_t past;
  std::int64_t length;
};

/// What a verify leaves for its commit.
struct Drafts {
  struct Node {
    std::int64_t depth;   // the tokens of the path that ends here
    std::int64_t holder;  // the ledgers' row of a path through it
  };

  std::vector<std::vector<Node>> nodes;  // of each sequence
  // A layer without pages needs its batch again.
  Pass pass;
  std::vector<std::int32_t> table;
};

enum class Use : std::uint8_t { kNever, kTaken, kReleased };

/// All that a call changes outside the cache.
struct Books {
  std::vector<std::int64_t> lengths;
  std::vector<Use> uses;
  // The sequences' rows, and during a verify those of further paths.
  PageLedger kv_pages;
  PageLedger conv_pages;
  std::shared_ptr<const Drafts> drafts;
};

}  // namespace pooling

struct detail::PoolState {
  Layer layer;
  PoolOptions options;
  std::optional<Paging> paging;
  CacheSpec spec;
  Cache cache = Cache();
  std::shared_ptr<const pooling::Books> books;
  // On a GPU. The last is in use, and the others stay because freeing would wait for the device.
  std::vector<Buffer> uploads;
  std::vector<std::int32_t> uploaded;  // what the last holds

  std::int64_t pass_tokens() const {
    return paging && paging->window ? options.step_tokens : pooling::kMaxCallTokens;
  }
  /// The positions that a column of a page table covers: a page on each decode rank.
  std::int64_t page_span() const {
    const Ranks& ranks = layer.ranks();
    return options.cache.page_size * (ranks.decode ? ranks.decode->size() : 1);
  }
  /// The most rows that a sequence can verify.
  std::int64_t max_drafts() const {
    return 1 + std::min(options.cache.draft_tokens, pooling::kMaxDrafts - 1);
  }

  void check_device(const Context& context) const;
  /// No drafts await their commit.
  void check_settled() const;
  /// The sequence exists and was not released.
  void check_sequence(const char* name, std::int64_t sequence) const;
  void check_room(std::int64_t sequence, std::int64_t tokens) const;
  /// There is one for each sequence, and none gives rows to a released one. Returns their sum.
  std::int64_t check_lengths(std::span<const std::int64_t> lengths) const;

  /// The first positions that the token after `length` others reads.
  std::int64_t first_key(std::int64_t length) const;
  std::int64_t first_tap(std::int64_t length) const;
  /// Gives a sequence this length, and lets go of the pages that it does not need then.
  void set_length(pooling::Books& edited, std::int64_t sequence, std::int64_t length) const;
  /// Makes `sequence` what `holder` was after `length` tokens, except for its slot.
  void branch(pooling::Books& edited, std::int64_t sequence, std::int64_t holder,
              std::int64_t length) const;

  /// The list on the context's device, until the next upload. It does not wait.
  Tensor upload(Context& context, const Tensor& list);
  /// Makes these the books, unless the context only validates.
  void adopt(const Context& context, std::shared_ptr<const pooling::Books> edited);
};

struct detail::PlannedCall {
  std::shared_ptr<const pooling::Books> before;
  std::shared_ptr<pooling::Books> after;
  bool for_graph = false;
  std::vector<SavePoint> saves;  // in order of sequences and tokens, which count from the start
  std::vector<pooling::Pass> passes;
  std::vector<std::int32_t> table;
  std::int64_t rows = 0;  // of the caller's tensors
  // If the pass runs paths that share drafts: which of the caller's rows each of its rows is, and
  // the other way round.
  pooling::Entries sources, results;
  std::optional<Pieces> pieces;  // if the one pass is shared among prefill ranks

  /// Adds `value(item)` for each item to the table.
  template <class Items, class Value>
  pooling::Entries append(const Items& items, const Value& value) {
    const pooling::Entries entries{std::ssize(table), std::ssize(items)};
    for (const auto& item : items) table.push_back(static_cast<std::int32_t>(value(item)));
    return entries;
  }
};

namespace pooling {

using detail::PlannedCall;
using detail::PoolState;

inline Tensor list_of(const std::vector<std::int32_t>& values) {
  return {const_cast<std::int32_t*>(values.data()), DType::kI32, {std::ssize(values)}};
}

/// Adds a pass to the call, with its lists and the pages that it writes. It leaves the lengths and
/// the pages behind. Drafts keep the convolution's inputs at every position.
Pass& add_pass(const PoolState& pool, std::span<const Share> shares, bool drafts,
               PlannedCall& call);

/// Enough workspace for any verify of a paged layer with this many rows.
std::size_t path_workspace_bytes(const PoolState& pool, Context& context, std::int64_t tokens);

/// Copies entries of the first axis on the context's stream, and each must be contiguous. Lists of
/// their numbers lie on the device; one that is left out counts from 0.
void copy_entries(Context& context, const Tensor& to, const Tensor& to_numbers, const Tensor& from,
                  const Tensor& from_numbers);

}  // namespace pooling
}  // namespace attnkit
