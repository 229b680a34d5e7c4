// A pool's memory: how large it is, and how it is read. The pool_*.cpp files hold the calls.
#include "attnkit/sequence_pool.hpp"

#include <algorithm>
#include <climits>
#include <vector>

#include "core/context_state.hpp"
#include "core/fail.hpp"
#include "layers/sparse_mla_pools.hpp"
#include "parallel/agreement.hpp"
#include "parallel/cache_shard.hpp"
#include "runtime/pool_state.hpp"

namespace attnkit {
namespace {

using detail::PoolState;
using pooling::Books;

constexpr std::int64_t kMaxPagedTokens = 1 << 30;
constexpr std::int64_t kLeastUploads = 1024;

void check_range(const char* name, std::int64_t value, std::int64_t most) {
  require(value >= 1 && value <= most, name, " must be from 1 to ", most, ", got ", value);
}

Buffer host_floats(const Dims& shape) {
  const Tensor layout(nullptr, DType::kF32, shape);
  const auto values = std::make_shared<std::vector<float>>(layout.numel());
  return {values, Tensor(values->data(), DType::kF32, shape)};
}

// Sets the counts of slots and pages to the most that the sequences can hold at once.
void size_cache(PoolState& own) {
  const std::optional<Paging>& paging = own.paging;
  PoolOptions& options = own.options;
  check_range("sequences", options.sequences, INT_MAX);
  check_range("tokens", options.tokens, paging && !paging->window ? kMaxPagedTokens : INT64_MAX);
  check_range("step_tokens", options.step_tokens, pooling::kMaxCallTokens / 2);
  CacheOptions& cache = options.cache;
  cache.slots = options.sequences;
  require(paging || !options.pages, "pages does not apply to a ", own.layer.info().kind,
          " layer, which has none");
  if (!paging) return;
  require(cache.draft_tokens >= 0, "draft_tokens must not be negative, got ", cache.draft_tokens);
  check_range("page_size", cache.page_size, kMaxPagedTokens);
  const Ranks& ranks = own.layer.ranks();
  parallel::check_page_size(ranks, cache.page_size);
  const std::int64_t unit = ranks.decode ? ranks.interleave : 1;
  if (options.tokens < cache.page_size) cache.page_size = ceil_div(options.tokens, unit) * unit;
  cache.conv_page_size = cache.page_size;
  const auto pages_for = [&](std::int64_t tokens) {
    return tokens == 0 ? 0 : (tokens - 1) / own.page_span() + 1;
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
  // Each path through a tree may straddle pages, and the more paths, the shorter they are.
  std::int64_t path_pages = 0;
  for (std::int64_t paths = 1; paths <= own.max_drafts() && cache.draft_tokens > 0; ++paths) {
    path_pages = std::max(path_pages, paths * (pages_for(own.max_drafts() - paths) + 1));
  }
  cache.conv_pages += options.sequences * path_pages;
  cache.pages = options.pages.value_or(cache.pages + options.sequences * path_pages);
  require(cache.pages >= options.sequences, "pages must be at least the ", options.sequences,
          " sequences, got ", cache.pages);
}

// What all of a layer's ranks must have in common.
std::string settings_of(const PoolState& own) {
  const PoolOptions& options = own.options;
  const CacheOptions& cache = options.cache;
  std::string settings = concat(
      options.sequences, " sequences\ntokens=", options.tokens,
      "\nstep_tokens=", options.step_tokens, "\ndraft_tokens=", cache.draft_tokens, "\nthe scales ",
      cache.k_scale, ", ", cache.v_scale, " and ", cache.q_scale.value_or(0));
  for (const PoolSpec& pool : own.spec.pools) {
    settings += concat("\nthe pool '", pool.name, "' as ", pool.dtype, " ", pool.shape);
  }
  return settings;
}

Buffer read_slot(PoolState& own, Context& context, std::string_view name, std::int64_t sequence) {
  Tensor slot = own.cache.pool(name).select(0, sequence);
  const CacheOptions& options = own.options.cache;
  if (options.deferred && name.starts_with(pooling::kConvPool)) {
    slot = slot.slice(0, 0, slot.size(0) - 1 - options.draft_tokens);  // the rest is for drafts
  } else if (options.deferred) {
    const std::vector slots = {static_cast<std::int32_t>(sequence)};
    own.layer.fold(context, own.upload(context, pooling::list_of(slots)), own.cache);
  }
  Buffer values = host_floats(slot.shape());
  context.copy(values.tensor(), slot);
  return values;
}

}  // namespace

Tensor PoolState::upload(Context& context, const Tensor& list) {
  check_device(context);
  if (context.device().kind != DeviceKind::kCuda) return list;
  require(!is_capturing(context),
          "this call of a pool cannot be captured in a CUDA graph; only the run of a plan can");
  if (uploads.empty() || uploads.back().tensor().numel() < list.numel()) {
    uploads.push_back(context.allocate(DType::kI32, {std::max(2 * list.numel(), kLeastUploads)}));
    uploaded.clear();
  }
  const Tensor& memory = uploads.back().tensor();
  const std::span values(static_cast<const std::int32_t*>(list.data()), list.numel());
  // Without pages, one decode step has the list of the one before.
  if (!std::ranges::equal(values, uploaded)) {
    uploaded.clear();
    upload_list(context, memory, list);
    uploaded.assign(values.begin(), values.end());
  }
  return memory.slice(0, 0, list.numel());
}

Tensor SequencePool::Plan::table() const {
  require(call_ != nullptr, "the plan was moved from");
  return pooling::list_of(call_->table);
}

SequencePool::SequencePool(Context& context, const Layer& layer, const PoolOptions& options)
    : state_(std::make_unique<PoolState>(PoolState{layer, options, layer.info().paging})) {
  PoolState& own = *state_;
  parallel::agree(context, layer.ranks(), [&] {
    own.check_device(context);
    size_cache(own);
    own.spec = layer.cache_spec(own.options.cache);
    own.cache = Cache(context, own.spec);
    return settings_of(own);
  });
  const CacheOptions& cache = own.options.cache;
  const auto ledger = [&](std::int64_t pages) {
    return own.paging ? PageLedger(options.sequences, own.page_span(), pages) : PageLedger();
  };
  own.books = std::make_shared<Books>(Books{std::vector<std::int64_t>(options.sequences),
                                            std::vector<pooling::Use>(options.sequences),
                                            ledger(cache.pages), ledger(cache.conv_pages)});
}

SequencePool::SequencePool(SequencePool&&) noexcept = default;
SequencePool& SequencePool::operator=(SequencePool&&) noexcept = default;
SequencePool::~SequencePool() = default;

PoolState& SequencePool::state() const {
  require(state_ != nullptr, "the pool was moved from");
  return *state_;
}

std::vector<std::int64_t> SequencePool::lengths() const { return state().books->lengths; }

std::int64_t SequencePool::free_pages() const { return state().books->kv_pages.free_pages(); }

const Cache& SequencePool::cache() const { return state().cache; }

const CacheSpec& SequencePool::cache_spec() const { return state().spec; }

std::size_t SequencePool::workspace_bytes(Context& context, std::int64_t tokens) const {
  const PoolState& own = state();
  const std::int64_t rows = std::min(tokens, own.pass_tokens());
  const std::size_t plain = own.layer.workspace_bytes(
      context, rows, std::min(rows, own.options.sequences), own.options.tokens);
  if (!own.paging || own.max_drafts() == 1) return plain;
  return std::max(plain, pooling::path_workspace_bytes(own, context, tokens));
}

Buffer SequencePool::read(Context& context, std::string_view pool, std::int64_t sequence) const {
  const PoolState& own = state();
  own.check_device(context);
  own.check_settled();
  own.check_sequence("sequence", sequence);
  const Tensor& memory = own.cache.pool(pool);
  const auto read_entry = [&](std::int64_t index) {
    const Tensor entry = memory.select(0, index);
    if (own.layer.info().sparsity) return read_sparse_page(context, pool, entry);
    Buffer values = host_floats(entry.shape());
    context.copy(values.tensor(), entry);
    return values;
  };
  if (!own.paging) return read_slot(*state_, context, pool, sequence);
  const bool is_conv = pool == pooling::kConvPool;
  const PageLedger& ledger = is_conv ? own.books->conv_pages : own.books->kv_pages;
  // A decode rank reads the positions that it holds.
  const Shard shard = parallel::shard_of(own.layer.ranks());
  const std::int64_t length = own.books->lengths[sequence];
  const std::int64_t end = shard.ranks > 1 ? shard.held(static_cast<int>(length)) : length;
  const std::int64_t span = is_conv ? own.paging->conv_width : own.paging->window.value_or(end + 1);
  const std::int64_t first = std::max<std::int64_t>(end - (span - 1), 0);
  const Dims page_shape = read_entry(0).tensor().shape();  // [kv_heads, page_size, row]
  const std::int64_t page_size = page_shape[1];
  Buffer rows = host_floats({end - first, page_shape[0], page_shape[2]});
  for (std::int64_t at = first, count = 0; at < end; at += count) {
    count = std::min(end - at, page_size - at % page_size);
    const Buffer page = read_entry(ledger.page_of(sequence, at * shard.ranks));
    context.copy(rows.tensor().slice(0, at - first, count),
                 page.tensor().slice(1, at % page_size, count).transpose(0, 1));
  }
  return rows;
}

}  // namespace attnkit
