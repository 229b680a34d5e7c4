// Verify and commit. KDA and GDN take a tree as it is. A paged layer runs each path from a root to
// a leaf as a fork of the sequence, and the commit keeps one of the forks.
#include <algorithm>
#include <functional>

#include "core/fail.hpp"
#include "runtime/pool_state.hpp"

namespace attnkit {
namespace pooling {
namespace {

using Nodes = std::vector<Drafts::Node>;

// One sequence's drafts.
struct Tree {
  std::int64_t sequence;
  std::int64_t first_row;
  std::span<const std::int64_t> parents;
};

void check_draft_count(const PoolState& pool, std::int64_t sequence, std::int64_t count) {
  require(pool.paging || pool.options.cache.deferred, "verify: a ", pool.layer.info().kind,
          " layer needs a deferred cache");
  require(count <= pool.max_drafts(), "sequence ", sequence, " cannot verify ", count,
          " tokens, only ", pool.max_drafts(),
          ": the cache was made with draft_tokens=", pool.options.cache.draft_tokens);
}

Nodes nodes_of(const PoolState& pool, const Tree& tree) {
  Nodes nodes;
  for (const std::int64_t parent : tree.parents) {
    const std::int64_t index = std::ssize(nodes);
    require(parent >= -1 && parent < index, "parents[", tree.first_row + index,
            "] must be from -1 to ", index - 1, ", an earlier draft of sequence ", tree.sequence,
            ", got ", parent);
    nodes.push_back({parent < 0 ? 1 : nodes[parent].depth + 1, -1});
    pool.check_room(tree.sequence, nodes.back().depth);
  }
  return nodes;
}

// The paths of all trees, as the rows of one pass.
class Paths {
 public:
  Paths(PlannedCall& call, std::int64_t rows)
      : call_(call), holders_(std::ssize(call.after->lengths)), results_(rows) {}

  // Going backwards, a node that no path has passed is a leaf.
  void add(const Tree& tree, Nodes& nodes) {
    const std::int64_t last = std::ssize(nodes) - 1;
    for (std::int64_t leaf = last; leaf >= 0; --leaf) {
      if (nodes[leaf].holder >= 0) continue;
      const std::int64_t holder = leaf == last ? tree.sequence : fork(tree.sequence);
      const std::int64_t first = std::ssize(sources_);
      shares_.push_back({holder, call_.after->lengths[tree.sequence], nodes[leaf].depth});
      sources_.resize(first + nodes[leaf].depth);
      for (std::int64_t node = leaf; node >= 0; node = tree.parents[node]) {
        const std::int64_t row = first + nodes[node].depth - 1;
        sources_[row] = tree.first_row + node;
        results_[tree.first_row + node] = row;
        nodes[node].holder = holder;
      }
    }
  }

  void finish(const PoolState& pool) {
    add_pass(pool, shares_, /*drafts=*/true, call_);
    if (holders_ == pool.options.sequences) return;  // chains are in order already
    call_.sources = call_.append(sources_, std::identity());
    call_.results = call_.append(results_, std::identity());
  }

 private:
  std::int64_t fork(std::int64_t sequence) {
    for (PageLedger* ledger : {&call_.after->kv_pages, &call_.after->conv_pages}) {
      ledger->resize(holders_ + 1);
      ledger->share(holders_, sequence);
    }
    return holders_++;
  }

  PlannedCall& call_;
  std::int64_t holders_;
  std::vector<Share> shares_;
  std::vector<std::int64_t> sources_;
  std::vector<std::int64_t> results_;
};

std::vector<std::int64_t> chains(std::span<const std::int64_t> lengths) {
  std::vector<std::int64_t> parents;
  for (const std::int64_t length : lengths) {
    for (std::int64_t i = 0; i < length; ++i) parents.push_back(i - 1);
  }
  return parents;
}

void commit_slots(PoolState& pool, Context& context, std::span<const std::int64_t> kept) {
  const Drafts& drafts = *pool.books->drafts;
  if (drafts.table.empty()) return;
  std::vector<std::int32_t> lists = drafts.table;
  for (std::size_t sequence = 0; sequence < kept.size(); ++sequence) {
    if (!drafts.nodes[sequence].empty()) lists.push_back(static_cast<std::int32_t>(kept[sequence]));
  }
  const Tensor table = pool.upload(context, list_of(lists));
  pool.layer.commit(context, drafts.pass.batch(table),
                    table.slice(0, std::ssize(drafts.table), drafts.pass.sequences), pool.cache);
}

}  // namespace
}  // namespace pooling

SequencePool::Plan SequencePool::plan_drafts(std::span<const std::int64_t> lengths,
                                             std::span<const std::int64_t> parents,
                                             bool for_graph) const {
  const detail::PoolState& pool = state();
  pool.check_settled();
  const std::int64_t rows = pool.check_lengths(lengths);
  for (std::int64_t i = 0; i < std::ssize(lengths); ++i)
    pooling::check_draft_count(pool, i, lengths[i]);
  const std::vector<std::int64_t> chained = pooling::chains(lengths);
  if (parents.empty()) parents = chained;
  require(std::ssize(parents) == rows, "parents must have one entry for each of the ", rows,
          " drafts, got ", parents.size());

  auto call = std::make_shared<detail::PlannedCall>(
      detail::PlannedCall{pool.books, std::make_shared<pooling::Books>(*pool.books), for_graph});
  auto drafts = std::make_shared<pooling::Drafts>();
  pooling::Paths paths(*call, rows);
  std::vector<pooling::Share> shares;
  for (std::int64_t i = 0, row = 0; i < std::ssize(lengths); row += lengths[i++]) {
    const pooling::Tree tree{i, row, parents.subspan(row, lengths[i])};
    pooling::Nodes& nodes = drafts->nodes.emplace_back(pooling::nodes_of(pool, tree));
    if (pool.paging) paths.add(tree, nodes);
    if (!nodes.empty()) shares.push_back({i, pool.books->lengths[i], lengths[i]});
  }
  if (rows > 0 && pool.paging) paths.finish(pool);
  if (rows > 0 && !pool.paging) {
    pooling::Pass& pass = pooling::add_pass(pool, shares, /*drafts=*/true, *call);
    pass.parents = call->append(parents, std::identity());
    drafts->pass = pass;
    drafts->table = call->table;
  }
  call->rows = rows;
  call->after->drafts = std::move(drafts);
  return Plan(std::move(call));
}

void SequencePool::commit(Context& context, std::span<const std::int64_t> kept) {
  detail::PoolState& pool = state();
  pool.check_device(context);
  require(pool.books->drafts != nullptr, "commit: there are no drafts; call verify first");
  require(std::ssize(kept) == pool.options.sequences, "kept must have one entry for each of the ",
          "cache's ", pool.options.sequences, " sequences, got ", kept.size());
  auto books = std::make_shared<pooling::Books>(*pool.books);
  for (std::int64_t i = 0; i < std::ssize(kept); ++i) {
    const pooling::Nodes& nodes = pool.books->drafts->nodes[i];
    require(kept[i] >= 0 && kept[i] <= std::ssize(nodes), "kept[", i, "] must be from 0 to the ",
            nodes.size(), " drafts of that sequence, got ", kept[i]);
    if (nodes.empty()) continue;
    const pooling::Drafts::Node last =
        kept[i] > 0 ? nodes[kept[i] - 1] : pooling::Drafts::Node{0, i};
    pool.branch(*books, i, last.holder, books->lengths[i] + last.depth);
  }
  books->drafts = nullptr;
  if (pool.paging) {
    books->kv_pages.resize(pool.options.sequences);
    books->conv_pages.resize(pool.options.sequences);
  } else {
    pooling::commit_slots(pool, context, kept);
  }
  pool.adopt(context, std::move(books));
}

}  // namespace attnkit
