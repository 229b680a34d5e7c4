// A sequence's life in a pool: the rules that all calls keep, and those that only change the books.
#include <algorithm>

#include "core/context_state.hpp"
#include "runtime/pool_state.hpp"

namespace attnkit {
namespace {

using detail::PoolState;
using pooling::Books;
using pooling::Use;

std::shared_ptr<Books> books_to_edit(const PoolState& pool, const Context& context) {
  pool.check_device(context);
  pool.check_settled();
  return std::make_shared<Books>(*pool.books);
}

std::int64_t free_sequence(const PoolState& pool, const Books& books) {
  const auto found = std::ranges::find_if(books.uses, [](Use use) { return use != Use::kTaken; });
  require(found != books.uses.end(), "the pool is full: all of its ", pool.options.sequences,
          " sequences are in use; release one, or make a larger pool");
  return found - books.uses.begin();
}

void clear_slot(const PoolState& pool, Context& context, std::int64_t sequence) {
  if (pool.paging || detail::ContextState::of(context).validating) return;
  for (const PoolSpec& spec : pool.spec.pools) {
    const Tensor slot = pool.cache.pool(spec.name).select(0, sequence);
    std::vector<std::byte> zeros(slot.numel() * size_of(slot.dtype()));
    context.copy(slot, Tensor(zeros.data(), slot.dtype(), slot.shape()));
  }
}

void check_can_roll_back(const PoolState& pool, std::int64_t sequence, std::int64_t length) {
  const Books& books = *pool.books;
  if (pool.paging && books.kv_pages.holds(sequence, pool.first_key(length), length) &&
      books.conv_pages.holds(sequence, pool.first_tap(length), length)) {
    return;
  }
  fail(ErrorKind::kUnsupported, "sequence ", sequence, " cannot go back from ",
       books.lengths[sequence], " to ", length, " tokens: ",
       pool.paging ? "the pages that it would read have been reused"
                   : "a recurrent state holds only the present",
       "; keep a fork or a save point there, or verify the tokens as drafts");
}

}  // namespace

void PoolState::check_device(const Context& context) const {
  require(context.device() == layer.device(), "the layer was loaded for ", layer.device(),
          ", but the context is on ", context.device());
}

void PoolState::check_settled() const {
  require(books->drafts == nullptr,
          "the cache holds drafts; commit them first, keeping 0 to drop them");
}

void PoolState::check_sequence(const char* name, std::int64_t sequence) const {
  require(sequence >= 0 && sequence < options.sequences, name, " must be from 0 to ",
          options.sequences - 1, ", got ", sequence);
  require(books->uses[sequence] != Use::kReleased, "sequence ", sequence,
          " was released; take a new one with add or fork");
}

void PoolState::check_room(std::int64_t sequence, std::int64_t tokens) const {
  const std::int64_t past = books->lengths[sequence];
  require(tokens <= options.tokens - past, "sequence ", sequence, " has ", past,
          " tokens and cannot take ", tokens,
          " more: the cache was made with tokens=", options.tokens);
}

std::int64_t PoolState::check_lengths(std::span<const std::int64_t> lengths) const {
  require(std::ssize(lengths) == options.sequences, "lengths must have one entry for each of ",
          "the cache's ", options.sequences, " sequences, got ", lengths.size());
  std::int64_t rows = 0;
  for (std::int64_t i = 0; i < options.sequences; ++i) {
    require(lengths[i] >= 0, "lengths[", i, "] must not be negative, got ", lengths[i]);
    if (lengths[i] > 0) check_sequence("sequence", i);
    require(lengths[i] <= pooling::kMaxCallTokens - rows, "a call takes at most ",
            pooling::kMaxCallTokens, " tokens");
    rows += lengths[i];
  }
  return rows;
}

std::int64_t PoolState::first_key(std::int64_t length) const {
  return paging->window ? std::max<std::int64_t>(length - (*paging->window - 1), 0) : 0;
}

std::int64_t PoolState::first_tap(std::int64_t length) const {
  return std::max<std::int64_t>(length - (paging->conv_width - 1), 0);
}

void PoolState::set_length(Books& edited, std::int64_t sequence, std::int64_t length) const {
  edited.lengths[sequence] = length;
  edited.uses[sequence] = Use::kTaken;
  if (!paging) return;
  edited.kv_pages.keep(sequence, first_key(length), length);
  edited.conv_pages.keep(sequence, first_tap(length), length);
}

void PoolState::branch(Books& edited, std::int64_t sequence, std::int64_t holder,
                       std::int64_t length) const {
  if (paging) {
    edited.kv_pages.share(sequence, holder);
    edited.conv_pages.share(sequence, holder);
  }
  set_length(edited, sequence, length);
}

void PoolState::adopt(const Context& context, std::shared_ptr<const Books> edited) {
  if (!detail::ContextState::of(context).validating) books = std::move(edited);
}

std::int64_t SequencePool::add(Context& context) {
  PoolState& own = state();
  const auto books = books_to_edit(own, context);
  const std::int64_t sequence = free_sequence(own, *books);
  if (books->uses[sequence] == Use::kReleased) clear_slot(own, context, sequence);
  own.set_length(*books, sequence, 0);
  own.adopt(context, books);
  return sequence;
}

std::int64_t SequencePool::fork(Context& context, std::int64_t parent) {
  PoolState& own = state();
  const auto books = books_to_edit(own, context);
  own.check_sequence("parent", parent);
  books->uses[parent] = Use::kTaken;
  const std::int64_t child = free_sequence(own, *books);
  own.branch(*books, child, parent, books->lengths[parent]);
  for (const PoolSpec& spec : own.spec.pools) {
    if (own.paging) break;
    const Tensor& slots = own.cache.pool(spec.name);
    pooling::copy_entries(context, slots.slice(0, child, 1), {}, slots.slice(0, parent, 1), {});
  }
  own.adopt(context, books);
  return child;
}

void SequencePool::release(Context& context, std::int64_t sequence) {
  PoolState& own = state();
  const auto books = books_to_edit(own, context);
  own.check_sequence("sequence", sequence);
  own.set_length(*books, sequence, 0);
  books->uses[sequence] = Use::kReleased;
  own.adopt(context, books);
}

void SequencePool::rollback(Context& context, std::int64_t sequence, std::int64_t length) {
  PoolState& own = state();
  const auto books = books_to_edit(own, context);
  own.check_sequence("sequence", sequence);
  const std::int64_t held = books->lengths[sequence];
  require(length >= 0 && length <= held, "length must be from 0 to the ", held,
          " tokens of sequence ", sequence, ", got ", length);
  if (length == 0) {
    clear_slot(own, context, sequence);
  } else if (length < held) {
    check_can_roll_back(own, sequence, length);
  }
  // Resetting every sequence of a new pool must leave some to add.
  if (books->uses[sequence] == Use::kTaken) own.set_length(*books, sequence, length);
  own.adopt(context, books);
}

void SequencePool::reset(Context& context, std::int64_t sequence) {
  const std::vector<Use>& uses = state().books->uses;
  const bool released =
      sequence >= 0 && sequence < std::ssize(uses) && uses[sequence] == Use::kReleased;
  if (!released) rollback(context, sequence, 0);
}

}  // namespace attnkit
