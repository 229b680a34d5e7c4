#include "attnkit/sequence_pool.hpp"

#include <algorithm>
#include <climits>
#include <vector>

#include "core/backend.hpp"
#include "core/fail.hpp"
#include "layers/sparse_mla_pools.hpp"
#include "runtime/page_ledger.hpp"

namespace attnkit {
namespace {

constexpr std::int64_t kMaxCallTokens = 1 << 30;
constexpr std::int64_t kMaxPagedTokens = 1 << 30;

// All that a call changes outside the cache. A plan works on a copy.
struct Books {
  std::vector<std::int64_t> lengths;
  PageLedger kv_pages;
  PageLedger conv_pages;
};

// The rows that a pass gives to one sequence.
struct Share {
  std::int64_t sequence;
  std::int64_t length;
};

// One Layer::forward. Its part of the table holds the offsets, then the slots, or else the context
// lengths, the first positions and the two page tables.
struct Pass {
  std::int64_t first_row = 0;
  std::int64_t rows = 0;
  std::int64_t first_entry = 0;
  std::int64_t sequences = 0;
  std::int64_t columns = 0;
  std::int64_t max_length = 0;
  std::int64_t max_context = 0;
};

}  // namespace

struct detail::PoolState {
  Layer layer;
  PoolOptions options;
  std::optional<Paging> paging;
  CacheSpec spec;
  Cache cache = Cache();
  std::shared_ptr<const Books> books;
  Buffer table;  // for `forward`

  std::int64_t pass_tokens() const {
    return paging && paging->window ? options.step_tokens : kMaxCallTokens;
  }
};

struct detail::PlannedCall {
  std::shared_ptr<const Books> before;
  std::shared_ptr<Books> after;
  bool for_graph = false;
  std::vector<Pass> passes;
  std::vector<std::int32_t> table;
  std::int64_t rows = 0;
};

namespace {

using detail::PlannedCall;
using detail::PoolState;

void check_range(const char* name, std::int64_t value, std::int64_t most) {
  require(value >= 1 && value <= most, name, " must be from 1 to ", most, ", got ", value);
}

void check_device(const PoolState& pool, const Context& context) {
  require(context.device() == pool.layer.device(), "the layer was loaded for ", pool.layer.device(),
          ", but the context is on ", context.device());
}

void check_sequence(const PoolState& pool, const Context& context, std::int64_t sequence) {
  check_device(pool, context);
  require(sequence >= 0 && sequence < pool.options.sequences, "sequence must be from 0 to ",
          pool.options.sequences - 1, ", got ", sequence);
}

Buffer host_floats(const Dims& shape) {
  const Tensor layout(nullptr, DType::kF32, shape);
  const auto values = std::make_shared<std::vector<float>>(layout.numel());
  return {values, Tensor(values->data(), DType::kF32, shape)};
}

// Sets the counts of slots and pages to the most that the sequences can hold at once.
void size_cache(const std::optional<Paging>& paging, PoolOptions& options) {
  check_range("sequences", options.sequences, INT_MAX);
  check_range("tokens", options.tokens, paging && !paging->window ? kMaxPagedTokens : INT64_MAX);
  check_range("step_tokens", options.step_tokens, kMaxCallTokens / 2);
  CacheOptions& cache = options.cache;
  cache.slots = options.sequences;
  if (!paging) return;
  check_range("page_size", cache.page_size, kMaxPagedTokens);
  cache.page_size = std::min(cache.page_size, options.tokens);
  cache.conv_page_size = cache.page_size;
  const auto pages_for = [&](std::int64_t tokens) {
    return tokens == 0 ? 0 : (tokens - 1) / cache.page_size + 1;
  };
  const std::int64_t whole = std::min<std::int64_t>(pages_for(options.tokens), INT_MAX);
  // During a pass a sequence holds its old history and its new one, and either may straddle pages.
  cache.conv_pages =
      options.sequences * std::min(whole, 2 * (pages_for(paging->conv_width - 1) + 1));
  cache.pages = options.sequences * whole;
  if (paging->window) {
    cache.pages = std::min(cache.pages, options.sequences * (pages_for(*paging->window - 1) + 2) +
                                            pages_for(options.step_tokens));
  }
}

void check_lengths(const PoolState& pool, std::span<const std::int64_t> lengths) {
  require(std::ssize(lengths) == pool.options.sequences, "lengths must have one entry for each of ",
          "the cache's ", pool.options.sequences, " sequences, got ", lengths.size());
  std::int64_t rows = 0;
  for (std::size_t i = 0; i < lengths.size(); ++i) {
    const std::int64_t past = pool.books->lengths[i];
    require(lengths[i] >= 0, "lengths[", i, "] must not be negative, got ", lengths[i]);
    require(lengths[i] <= pool.options.tokens - past, "sequence ", i, " has ", past,
            " tokens and cannot take ", lengths[i],
            " more: the cache was made with tokens=", pool.options.tokens);
    require(lengths[i] <= kMaxCallTokens - rows, "a call takes at most ", kMaxCallTokens,
            " tokens");
    rows += lengths[i];
  }
}

void add_page_tables(const PoolState& pool, std::span<const Share> shares, Pass& pass,
                     PlannedCall& call) {
  const std::optional<std::int64_t> window = pool.paging->window;
  const std::int64_t history = pool.paging->conv_width - 1;
  const std::int64_t reach = std::max(window.value_or(1) - 1, history);
  const std::int64_t page_size = pool.options.cache.page_size;
  Books& books = *call.after;
  // With a window only distances matter, so the layer is told that a sequence starts at the first
  // page that it needs. The tables then stay as small as the cache.
  const auto first_column = [&](const Share& share) -> std::int64_t {
    if (!window) return 0;
    return std::max<std::int64_t>(books.lengths[share.sequence] - reach, 0) / page_size;
  };
  for (const Share& share : shares) {
    const std::int64_t past = books.lengths[share.sequence];
    const std::int64_t end = past + share.length;
    books.kv_pages.cover(share.sequence, past, end);
    books.conv_pages.cover(share.sequence, std::max(past, end - history), end);
    const std::int64_t context = end - first_column(share) * page_size;
    call.table.push_back(static_cast<std::int32_t>(context));
    pass.max_context = std::max(pass.max_context, context);
  }
  for (const Share& share : shares) {
    const std::int64_t first = first_column(share) * page_size;
    call.table.push_back(static_cast<std::int32_t>(std::min<std::int64_t>(first, INT32_MAX)));
  }
  if (call.for_graph) {
    const std::int64_t most = pool.options.tokens;
    pass.max_context = window ? std::min(most, reach + page_size - 1 + pass.max_length) : most;
  }
  pass.columns = ceil_div(pass.max_context, page_size);
  for (const PageLedger* ledger : {&books.kv_pages, &books.conv_pages}) {
    for (const Share& share : shares) {
      call.table.resize(call.table.size() + pass.columns, -1);
      ledger->write_row(share.sequence, first_column(share),
                        std::span(call.table).last(pass.columns));
    }
  }
  for (const Share& share : shares) {
    const std::int64_t end = books.lengths[share.sequence] + share.length;
    if (window) books.kv_pages.release_before(share.sequence, end - (*window - 1));
    books.conv_pages.release_before(share.sequence, end - history);
  }
}

void add_pass(const PoolState& pool, std::span<const Share> shares, PlannedCall& call) {
  Pass pass{.first_row = call.rows,
            .first_entry = std::ssize(call.table),
            .sequences = std::ssize(shares)};
  call.table.push_back(0);
  for (const Share& share : shares) {
    pass.rows += share.length;
    pass.max_length = std::max(pass.max_length, share.length);
    call.table.push_back(static_cast<std::int32_t>(pass.rows));
  }
  if (pool.paging) add_page_tables(pool, shares, pass, call);
  for (const Share& share : shares) {
    if (!pool.paging) call.table.push_back(static_cast<std::int32_t>(share.sequence));
    call.after->lengths[share.sequence] += share.length;
  }
  call.rows += pass.rows;
  call.passes.push_back(pass);
}

Batch batch_of(const Pass& pass, const Tensor& table, bool paged) {
  std::int64_t next = pass.first_entry;
  const auto take = [&](std::int64_t entries) {
    return table.slice(0, std::exchange(next, next + entries), entries);
  };
  Batch batch{.offsets = take(pass.sequences + 1), .max_length = pass.max_length};
  (paged ? batch.context_lengths : batch.slots) = take(pass.sequences);
  if (!paged) return batch;
  batch.first_positions = take(pass.sequences);
  for (PageTable* pages : {&batch.kv_pages, &batch.conv_pages}) {
    pages->pages = take(pass.sequences * pass.columns).reshape({pass.sequences, pass.columns});
  }
  batch.max_context = pass.max_context;
  return batch;
}

const PlannedCall& current(const PoolState& pool, const std::shared_ptr<const PlannedCall>& call) {
  require(call != nullptr && call->before == pool.books,
          "the plan is stale, or belongs to another pool");
  return *call;
}

}  // namespace

Tensor SequencePool::Plan::table() const {
  require(call_ != nullptr, "the plan was moved from");
  return {const_cast<std::int32_t*>(call_->table.data()), DType::kI32, {std::ssize(call_->table)}};
}

SequencePool::SequencePool(Context& context, const Layer& layer, const PoolOptions& options)
    : state_(std::make_unique<PoolState>(PoolState{layer, options, layer.info().paging})) {
  PoolState& pool = *state_;
  check_device(pool, context);
  size_cache(pool.paging, pool.options);
  pool.spec = layer.cache_spec(pool.options.cache);
  pool.cache = Cache(context, pool.spec);
  const PageLedger no_pages(pool.paging ? options.sequences : 0, pool.options.cache.page_size);
  pool.books = std::make_shared<Books>(
      Books{std::vector<std::int64_t>(options.sequences), no_pages, no_pages});
}

SequencePool::SequencePool(SequencePool&&) noexcept = default;
SequencePool& SequencePool::operator=(SequencePool&&) noexcept = default;
SequencePool::~SequencePool() = default;

PoolState& SequencePool::state() const {
  require(state_ != nullptr, "the pool was moved from");
  return *state_;
}

std::vector<std::int64_t> SequencePool::lengths() const { return state().books->lengths; }

const Cache& SequencePool::cache() const { return state().cache; }

const CacheSpec& SequencePool::cache_spec() const { return state().spec; }

std::size_t SequencePool::workspace_bytes(Context& context, std::int64_t tokens) const {
  const PoolState& pool = state();
  const std::int64_t rows = std::min(tokens, pool.pass_tokens());
  return pool.layer.workspace_bytes(context, rows, std::min(rows, pool.options.sequences),
                                    pool.options.tokens);
}

SequencePool::Plan SequencePool::plan(std::span<const std::int64_t> lengths, bool for_graph) const {
  const PoolState& pool = state();
  check_lengths(pool, lengths);
  auto call = std::make_shared<PlannedCall>(
      PlannedCall{pool.books, std::make_shared<Books>(*pool.books), for_graph});
  std::vector<Share> shares;
  std::int64_t room = pool.pass_tokens();
  for (std::int64_t sequence = 0; sequence < std::ssize(lengths); ++sequence) {
    for (std::int64_t left = lengths[sequence]; left > 0;) {
      // Cuts can change the rounding, so a sequence's own length alone decides them.
      const std::int64_t length = std::min(left, pool.pass_tokens());
      if (length > room) {
        add_pass(pool, shares, *call);
        shares.clear();
        room = pool.pass_tokens();
      }
      shares.push_back({sequence, length});
      left -= length;
      room -= length;
    }
  }
  if (!shares.empty()) add_pass(pool, shares, *call);
  return Plan(std::move(call));
}

void SequencePool::run(Context& context, const Plan& plan, const Tensor& table, const Tensor& input,
                       const Tensor& output, const Selection& selection) const {
  const PoolState& pool = state();
  const PlannedCall& call = current(pool, plan.call_);
  require(table.shape() == plan.table().shape(), "table must be a copy of the plan's, of shape ",
          plan.table().shape(), ", got ", table.shape());
  for (const auto& [name, rows] : {std::pair{"input", &input}, {"output", &output}}) {
    require(rows->rank() == 2 && rows->size(0) == call.rows, name, " must be [tokens=", call.rows,
            ", hidden_size], as the lengths add up to that, got ", rows->shape());
  }
  // Whatever else a later pass would refuse, the first one refuses too.
  if (call.passes.size() > 1) {
    const std::size_t needed = workspace_bytes(context, call.rows);
    require(needed <= context.workspace_bytes(), "forward: needs a workspace of ", needed,
            " bytes, but the context has ", context.workspace_bytes(),
            "; call reserve_workspace first");
  }
  for (const Pass& pass : call.passes) {
    pool.layer.forward(context, batch_of(pass, table, pool.paging.has_value()),
                       input.slice(0, pass.first_row, pass.rows), pool.cache,
                       output.slice(0, pass.first_row, pass.rows), selection);
  }
}

void SequencePool::commit(const Plan& plan) {
  PoolState& pool = state();
  pool.books = current(pool, plan.call_).after;
}

void SequencePool::forward(Context& context, std::span<const std::int64_t> lengths,
                           const Tensor& input, const Tensor& output, const Selection& selection) {
  const Plan planned = plan(lengths);
  check_device(state(), context);
  Tensor table = planned.table();
  if (context.device().kind == DeviceKind::kCuda) {
    Buffer& memory = state().table;
    if (!memory.tensor().defined() || memory.tensor().numel() < table.numel()) {
      memory = context.allocate(DType::kI32, {2 * table.numel()});
    }
    table = memory.tensor().slice(0, 0, table.numel());
    context.copy(table, planned.table());
  }
  run(context, planned, table, input, output, selection);
  commit(planned);
}

void SequencePool::reset(Context& context, std::int64_t sequence) {
  PoolState& pool = state();
  check_sequence(pool, context, sequence);
  auto books = std::make_shared<Books>(*pool.books);
  books->lengths[sequence] = 0;
  if (pool.paging) {
    books->kv_pages.release_all(sequence);
    books->conv_pages.release_all(sequence);
  } else {
    for (const PoolSpec& spec : pool.spec.pools) {
      const Tensor slot = pool.cache.pool(spec.name).select(0, sequence);
      std::vector<std::byte> zeros(slot.numel() * size_of(slot.dtype()));
      context.copy(slot, Tensor(zeros.data(), slot.dtype(), slot.shape()));
    }
  }
  pool.books = std::move(books);
}

Buffer SequencePool::read(Context& context, std::string_view pool, std::int64_t sequence) const {
  const PoolState& own = state();
  check_sequence(own, context, sequence);
  const Tensor& memory = own.cache.pool(pool);
  const auto read_entry = [&](std::int64_t index) {
    const Tensor entry = memory.select(0, index);
    if (own.layer.info().sparsity) return read_sparse_page(context, pool, entry);
    Buffer values = host_floats(entry.shape());
    context.copy(values.tensor(), entry);
    return values;
  };
  if (!own.paging) return read_entry(sequence);
  const bool is_conv = pool == "conv";
  const PageLedger& ledger = is_conv ? own.books->conv_pages : own.books->kv_pages;
  const std::int64_t end = own.books->lengths[sequence];
  const std::int64_t span = is_conv ? own.paging->conv_width : own.paging->window.value_or(end + 1);
  const std::int64_t first = std::max<std::int64_t>(end - (span - 1), 0);
  const Dims page_shape = read_entry(0).tensor().shape();  // [kv_heads, page_size, row]
  const std::int64_t page_size = page_shape[1];
  Buffer rows = host_floats({end - first, page_shape[0], page_shape[2]});
  for (std::int64_t at = first, count = 0; at < end; at += count) {
    count = std::min(end - at, page_size - at % page_size);
    const Buffer page = read_entry(ledger.page_of(sequence, at));
    context.copy(rows.tensor().slice(0, at - first, count),
                 page.tensor().slice(1, at % page_size, count).transpose(0, 1));
  }
  return rows;
}

}  // namespace attnkit
