// From the lengths of a call to its passes, their batches and their pages.
#include <algorithm>
#include <functional>

#include "core/fail.hpp"
#include "core/sequences.hpp"
#include "runtime/pool_state.hpp"

namespace attnkit {
namespace pooling {
namespace {

std::pair<std::int64_t, std::int64_t> place_of(const SavePoint& save) {
  return {save.sequence, save.tokens};
}

std::span<const SavePoint> saves_within(const PlannedCall& call, const Share& share) {
  const auto after = [&](std::int64_t length) {
    return std::ranges::upper_bound(call.saves, std::pair{share.holder, length}, {}, place_of);
  };
  return {after(share.past), after(share.past + share.length)};
}

void add_saves(const PoolState& pool, std::span<const std::int64_t> lengths,
               std::span<const SavePoint> saves, PlannedCall& call) {
  std::vector<bool> filled(saves.empty() ? 0 : lengths.size());
  for (const SavePoint& save : saves) {
    pool.check_sequence("a save point's sequence", save.sequence);
    pool.check_sequence("the sequence to save into", save.into);
    require(save.tokens >= 1 && save.tokens <= lengths[save.sequence],
            "a save point must lie after 1 to ", lengths[save.sequence], " new tokens of sequence ",
            save.sequence, ", got ", save.tokens);
    require(pool.books->lengths[save.into] == 0 && lengths[save.into] == 0 && !filled[save.into],
            "cannot save into sequence ", save.into,
            ": it must be empty, and get nothing else from this call");
    filled[save.into] = true;
    call.saves.push_back(
        {save.sequence, pool.books->lengths[save.sequence] + save.tokens, save.into});
  }
  std::ranges::sort(call.saves, {}, place_of);
}

void add_slots(std::span<const Share> shares, Pass& pass, PlannedCall& call) {
  pass.slots = call.append(shares, std::mem_fn(&Share::holder));
  std::size_t columns = 0;
  for (const Share& share : shares) columns = std::max(columns, saves_within(call, share).size());
  std::vector<SavePoint> rows;
  for (const Share& share : shares) {
    const std::size_t end = rows.size() + columns;
    for (const SavePoint& save : saves_within(call, share)) {
      rows.push_back({save.sequence, save.tokens - share.past, save.into});
    }
    rows.resize(end, {.into = -1});
  }
  pass.checkpoint_lengths = call.append(rows, std::mem_fn(&SavePoint::tokens));
  pass.checkpoint_slots = call.append(rows, std::mem_fn(&SavePoint::into));
}

// New tokens go into the page that the old ones end in, whether or not they are needed later.
PageCopies unshare_last_pages(const PoolState& pool, PageLedger& ledger,
                              std::span<const Share> shares, PlannedCall& call) {
  std::vector<PageLedger::Copy> copies;
  // A graph must be ready for forks that come later.
  bool needed = call.for_graph && (pool.options.sequences > 1 || shares.size() > 1);
  for (const Share& share : shares) {
    needed |= copies.emplace_back(ledger.unshare(share.holder, share.past)).to >= 0;
  }
  if (!needed) return {};
  return {call.append(copies, std::mem_fn(&PageLedger::Copy::from)),
          call.append(copies, std::mem_fn(&PageLedger::Copy::to))};
}

void take_pages(const PoolState& pool, std::span<const Share> shares, bool drafts, Pass& pass,
                PlannedCall& call) {
  Books& books = *call.after;
  pass.kv_copies = unshare_last_pages(pool, books.kv_pages, shares, call);
  for (const Share& share : shares) {
    books.kv_pages.cover(share.holder, share.past, share.past + share.length);
  }
  if (pool.paging->conv_width == 1) return;
  pass.conv_copies = unshare_last_pages(pool, books.conv_pages, shares, call);
  for (const Share& share : shares) {
    const auto cover_history = [&](std::int64_t length) {
      const std::int64_t first = drafts ? 0 : pool.first_tap(length);
      books.conv_pages.cover(share.holder, std::max(share.past, first), length);
    };
    for (const SavePoint& save : saves_within(call, share)) cover_history(save.tokens);
    cover_history(share.past + share.length);
  }
}

void add_page_tables(const PoolState& pool, std::span<const Share> shares, Pass& pass,
                     PlannedCall& call) {
  const std::optional<std::int64_t> window = pool.paging->window;
  const std::int64_t reach = std::max(window.value_or(1), pool.paging->conv_width) - 1;
  const std::int64_t page_size = pool.page_span();
  // With a window only distances matter, so the layer is told that a sequence starts at the first
  // page that it needs. The tables then stay as small as the cache.
  const auto start = [&](const Share& share) -> std::int64_t {
    return window ? std::max<std::int64_t>(share.past - reach, 0) / page_size * page_size : 0;
  };
  pass.context_lengths = call.append(shares, [&](const Share& share) {
    const std::int64_t context = share.past + share.length - start(share);
    pass.max_context = std::max(pass.max_context, context);
    return context;
  });
  pass.first_positions = call.append(
      shares, [&](const Share& share) { return std::min<std::int64_t>(start(share), INT32_MAX); });
  if (call.for_graph) {
    const std::int64_t most = pool.options.tokens;
    pass.max_context = window ? std::min(most, reach + page_size - 1 + pass.max_length) : most;
  }
  const std::int64_t columns = ceil_div(pass.max_context, page_size);
  const auto add_table = [&](const PageLedger& ledger) {
    const Entries entries{std::ssize(call.table), pass.sequences * columns};
    for (const Share& share : shares) {
      call.table.resize(call.table.size() + columns, -1);
      ledger.write_row(share.holder, start(share) / page_size, std::span(call.table).last(columns));
    }
    return entries;
  };
  pass.kv_pages = add_table(call.after->kv_pages);
  pass.conv_pages = add_table(call.after->conv_pages);
}

void add_counted_pass(const PoolState& pool, std::span<const Share> shares, PlannedCall& call) {
  call.rows += add_pass(pool, shares, /*drafts=*/false, call).rows;
  for (const Share& share : shares) {
    for (const SavePoint& save : saves_within(call, share)) {
      pool.branch(*call.after, save.into, share.holder, save.tokens);
    }
    pool.set_length(*call.after, share.holder, share.past + share.length);
  }
}

}  // namespace

Pass& add_pass(const PoolState& pool, std::span<const Share> shares, bool drafts,
               PlannedCall& call) {
  Pass& pass =
      call.passes.emplace_back(Pass{.first_row = call.rows, .sequences = std::ssize(shares)});
  pass.offsets = {std::ssize(call.table), pass.sequences + 1};
  call.table.push_back(0);
  for (const Share& share : shares) {
    pass.rows += share.length;
    pass.max_length = std::max(pass.max_length, share.length);
    call.table.push_back(static_cast<std::int32_t>(pass.rows));
  }
  if (pool.paging) {
    take_pages(pool, shares, drafts, pass, call);
    add_page_tables(pool, shares, pass, call);
  } else {
    add_slots(shares, pass, call);
  }
  return pass;
}

Batch Pass::batch(const Tensor& table) const {
  const auto matrix = [&](const Entries& entries) {
    if (entries.count == 0) return Tensor();
    return entries.in(table).reshape({sequences, entries.count / sequences});
  };
  return {.offsets = offsets.in(table),
          .slots = slots.in(table),
          .max_length = max_length,
          .context_lengths = context_lengths.in(table),
          .first_positions = first_positions.in(table),
          .kv_pages = {matrix(kv_pages)},
          .conv_pages = {matrix(conv_pages)},
          .max_context = max_context > 0 ? std::optional(max_context) : std::nullopt,
          .parents = parents.in(table),
          .checkpoint_lengths = matrix(checkpoint_lengths),
          .checkpoint_slots = matrix(checkpoint_slots)};
}

}  // namespace pooling

SequencePool::Plan SequencePool::plan(std::span<const std::int64_t> lengths, bool for_graph,
                                      std::span<const SavePoint> saves) const {
  const detail::PoolState& pool = state();
  pool.check_settled();
  pool.check_lengths(lengths);
  require(!for_graph || saves.empty(), "a plan for a graph takes no save points");
  auto call = std::make_shared<detail::PlannedCall>(
      detail::PlannedCall{pool.books, std::make_shared<pooling::Books>(*pool.books), for_graph});
  pooling::add_saves(pool, lengths, saves, *call);
  std::vector<pooling::Share> shares;
  std::int64_t room = pool.pass_tokens();
  for (std::int64_t sequence = 0; sequence < std::ssize(lengths); ++sequence) {
    pool.check_room(sequence, lengths[sequence]);
    for (std::int64_t done = 0; done < lengths[sequence];) {
      // Cuts can change the rounding, so a sequence's own length alone decides them.
      const std::int64_t length = std::min(lengths[sequence] - done, pool.pass_tokens());
      if (length > room) {
        pooling::add_counted_pass(pool, shares, *call);
        shares.clear();
        room = pool.pass_tokens();
      }
      shares.push_back({sequence, pool.books->lengths[sequence] + done, length});
      done += length;
      room -= length;
    }
  }
  if (!shares.empty()) pooling::add_counted_pass(pool, shares, *call);
  return Plan(std::move(call));
}

SequencePool::Plan SequencePool::plan_pieces(const Pieces& pieces) const {
  require(state().layer.ranks().prefill != nullptr,
          "the layer was loaded without prefill ranks, so it takes no pieces");
  auto call = std::make_shared<detail::PlannedCall>(*plan(pieces.lengths()).call_);
  call->pieces = pieces;
  call->rows = std::ssize(pieces.rows());
  return Plan(std::move(call));
}

}  // namespace attnkit
