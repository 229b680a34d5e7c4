// Sparse MLA: every token caches one latent vector that all heads share, and an indexer picks the
// tokens that each query attends to. There are two ways to the same result.
//
//   sparse  The keys' matrix moves into the queries and the values' matrix behind the attention,
//           which then reads the latent cache as it is.
//   dense   Where every token would be picked, the contexts are expanded into a key and a value
//           for each head. That takes under a third of the arithmetic for each query and key.
#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "core/context_state.hpp"
#include "layers/model_config.hpp"
#include "layers/projection.hpp"
#include "layers/sparse_mla_config.hpp"
#include "layers/sparse_mla_plan.hpp"
#include "layers/sparse_mla_pools.hpp"
#include "ops/checker.hpp"
#include "ops/sparse_ops.hpp"
#include "ops/step_ops.hpp"
#include "parallel/cache_shard.hpp"
#include "parallel/moves.hpp"

namespace attnkit {
namespace {

using detail::PieceTable;

std::vector<Buffer> transposed(std::vector<Buffer> matrices) {
  Context host({DeviceKind::kReference});
  for (Buffer& matrix : matrices) {
    const Tensor view = matrix.tensor().transpose(0, 1);
    const Buffer copy = host.allocate(view.dtype(), view.shape());
    host.copy(copy.tensor(), view);
    matrix = copy;
  }
  return matrices;
}

std::unique_ptr<PackedMatrix> pack_heads(Context& context, const std::vector<Buffer>& heads,
                                         DType activations) {
  std::vector<Tensor> views(heads.size());
  std::ranges::transform(heads, views.begin(), &Buffer::tensor);
  return backend_of(context).pack_heads(views, activations);
}

class SparseMlaLayer final : public detail::LayerBody, public SparseLayer, public SplitLayer {
 public:
  SparseMlaLayer(Context& context, const Identity& identity, const Weights& weights,
                 const SparseMlaConfig& config)
      : LayerBody(identity),
        config_(config),
        working_type_(backend_of(context).working_type(identity.dtype)),
        out_(context, weights, {"out"}, identity.dtype),
        from_input_(config.owns_indexer
                        ? Projection(context, weights,
                                     {"low_rank_q", "kv", "index_key", "index_weights"},
                                     identity.dtype)
                        : Projection(context, weights, {"low_rank_q", "kv"}, identity.dtype)),
        from_low_rank_(config.owns_indexer
                           ? Projection(context, weights, {"q", "index_q"}, identity.dtype)
                           : Projection(context, weights, {"q"}, identity.dtype)),
        from_latent_(context, weights, {"keys", "values"}, identity.dtype),
        absorbed_keys_(
            pack_heads(context, transposed(weights.floating_blocks("keys")), identity.dtype)),
        absorbed_values_(pack_heads(context, weights.floating_blocks("values"), identity.dtype)),
        low_rank_q_norm_(weights.upload(context, {"low_rank_q_norm"}, {config.low_rank})),
        latent_norm_(weights.upload(context, {"latent_norm"}, {config.latent})),
        frequencies_(context.allocate(DType::kF32, {config.rotary / 2})) {
    context.copy(frequencies_.tensor(),
                 Tensor(config_.rope.frequencies.data(), DType::kF32, {config.rotary / 2}));
    if (!config.owns_indexer) return;
    index_norm_scale_ = weights.upload(context, {"index_norm_scale"}, {config.index_dim});
    index_norm_bias_ = weights.upload(context, {"index_norm_shift"}, {config.index_dim});
  }

  const SparseLayer* sparse() const override { return this; }
  const SplitLayer* splits() const override { return this; }

  CacheSpec cache_spec(const CacheOptions& options) const override {
    parallel::check_page_size(ranks(), options.page_size);
    return sparse_cache_spec(config_, options, working_type_);
  }

  using LayerBody::forward;
  void forward(Step& step, Context& context, const LayerCall& given) const override {
    SparseMlaCall call = checked_call(step, given);
    const std::int64_t rows = call.input.size(0);
    const Tensor& pool = given.cache.pool(kLatentPool);
    if (ranks().decode) {
      parallel::check_paged_call(step, ranks(), call.batch, rows, pool, call.lists_read());
    } else {
      const std::int64_t bound = ops::context_bound(step, call.batch, rows, pool);
      if (!given.selection.reuse && !given.selection.force_sparse &&
          dense_pays(config_, rows, call.batch.offsets.size(0) - 1, bound)) {
        call.dense_context = bound;
      }
    }
    run(step, context, call, given.cache);
  }

  void check_call(const Step& step, const LayerCall& given,
                  const PieceTable& pieces) const override {
    const Tensor lists = checked_call(step, given).lists_read();
    parallel::check_paged_call(
        step, ranks(), given.batch, pieces.tokens(), given.cache.pool(kLatentPool),
        lists.defined() ? lists.slice(0, 0, std::ssize(pieces.rows)) : lists, pieces.rows);
  }

  void forward_pieces(Step& step, Context& context, const LayerCall& given,
                      const PieceTable& pieces) const override {
    run_pieces(step, context, checked_call(step, given), given.cache, pieces);
  }

  std::size_t workspace_bytes(Context& context, std::int64_t tokens, std::int64_t sequences,
                              std::optional<std::int64_t> max_context) const override {
    std::size_t most = 0;
    const SparseMlaLimits limits{tokens, sequences, max_context.value_or(config_.max_positions)};
    for (const auto& largest : largest_calls(config_, identity(), working_type_, limits)) {
      if (largest.first.dense_context && ranks().decode) continue;
      const auto plan = [&](Step& step) { run(step, context, largest.first, largest.second); };
      most = std::max(most, plan_step(context, plan));
    }
    return most;
  }

  std::size_t workspace_bytes(Context& context, const PieceTable& pieces,
                              std::int64_t max_context) const override {
    if (pieces.split_rows == 0) return 0;
    std::size_t most = 0;
    const SparseMlaLimits limits{pieces.own_rows(), std::ssize(pieces.lengths), max_context};
    for (const auto& largest : largest_calls(config_, identity(), working_type_, limits)) {
      if (largest.first.dense_context) continue;
      SparseMlaCall call = largest.first;
      // Lists that are reused may have to be gathered.
      for (const bool selects : {config_.owns_indexer, false}) {
        call.selects = selects;
        const auto plan = [&](Step& step) {
          run_pieces(step, context, call, largest.second, pieces);
        };
        most = std::max(most, plan_step(context, plan));
      }
    }
    return most;
  }

 private:
  enum InputPart : std::uint8_t { kLowRankQ, kKv, kIndexKey, kIndexWeights };
  enum QueryPart : std::uint8_t { kQ, kIndexQ };
  enum LatentPart : std::uint8_t { kKeys, kValues };

  // A call's intermediate values.
  struct Flow {
    ops::LatentCache latent;
    Tensor index_cache;
    Tensor from_input;
    Tensor from_low_rank;
    Tensor q_plain;   // [tokens, heads, plain]
    Tensor q_rotary;  // [tokens, heads, rotary]
    /// With decode ranks, this one's part of the caches.
    std::optional<parallel::CacheShard> shard;
    /// If the rows are those of all prefill ranks, the pieces whose output is this one's.
    const PieceTable* pieces = nullptr;

    const Batch& batch(const SparseMlaCall& call) const {
      return shard ? shard->batch() : call.batch;
    }
  };

  const Ranks& ranks() const { return grid().ranks; }

  SparseMlaCall checked_call(const Step& step, const LayerCall& given) const {
    SparseMlaCall call{given.batch, given.input, given.output,
                       checked_lists(step, given.selection, given.input.size(0))};
    call.selects = config_.owns_indexer && !given.selection.reuse;
    check_pools(step, given.cache, call.selects);
    return call;
  }

  Tensor checked_lists(const Step& step, const Selection& selection, std::int64_t rows) const {
    const ops::Checker check(step, "forward");
    const Tensor& lists = selection.indices;
    if (!lists.defined()) {
      check.that(config_.owns_indexer,
                 "this layer has no indexer, so it needs the indices that an earlier layer wrote");
      check.that(!selection.reuse, "reuse needs the indices to attend to");
      return {};
    }
    check.shape("indices", lists, {{"tokens"}, {"top_k", config_.top_k}});
    check.dtype("indices", lists, DType::kI32);
    check.last_axis_contiguous("indices", lists);
    check.that(lists.size(0) >= rows, "indices needs a row for each of the ", rows,
               " tokens, got shape ", lists.shape());
    return lists.slice(0, 0, rows);
  }

  void check_pools(const Step& step, const Cache& cache, bool selects) const {
    const ops::Checker check(step, "cache");
    const Tensor& latent = cache.pool(kLatentPool);
    check.shape(kLatentPool, latent,
                {{"pages"}, {"page_size"}, {"row", latent_row_size(config_, latent.dtype())}});
    check.that(!cache.q_scale() || latent.dtype() == DType::kF8E4M3,
               "q_scale needs a latent pool of type f8, got ", latent.dtype());
    if (!selects) return;
    const Tensor& index = cache.pool(kIndexPool);
    check.shape(kIndexPool, index,
                {{"pages", latent.size(0)},
                 {"page_size", latent.size(1)},
                 {"row", index_row_size(config_, index.dtype())}});
  }

  ops::MlaRope rope() const {
    return {frequencies_.tensor(), config_.rope.amplitude, config_.index_layout};
  }

  Flow start(Step& step, Context& context, const SparseMlaCall& call, const Cache& cache,
             const Tensor& from_input) const {
    Flow flow{.latent = {cache.pool(kLatentPool), cache.k_scale()},
              .index_cache = call.selects ? cache.pool(kIndexPool) : Tensor(),
              .from_input = from_input};
    if (ranks().decode) {
      flow.shard.emplace(step, context, grid(), call.batch, from_input.size(0), flow.latent.rows);
    }
    return flow;
  }

  void run(Step& step, Context& context, const SparseMlaCall& call, const Cache& cache) const {
    std::optional<parallel::DerivedLists> derived;
    if (ranks().decode) derived.emplace(step);
    Flow flow = start(step, context, call, cache, from_input_(step, call.input));
    store_keys(step, call, flow, /*with_query=*/true);
    finish(step, call, flow, cache);
  }

  // Every rank stores the keys of all pieces, and then attends for its own as sequences.
  void run_pieces(Step& step, Context& context, SparseMlaCall call, const Cache& cache,
                  const PieceTable& pieces) const {
    if (grid().decode_spans_prefill) {
      run_all_pieces(step, context, call, cache, pieces);
      return;
    }
    const Tensor own = from_input_(step, call.input);
    {
      const Arena::Scope scope(step.arena);
      const Tensor all = scratch_rows(step, working_type_, pieces.split_rows, own.size(1));
      const auto keys = [&](const Tensor& rows) {
        return from_input_.parts(rows, kKv, call.selects ? kIndexKey : kKv);
      };
      parallel::gather_rows(step, context, *ranks().prefill, pieces, keys(own), keys(all));
      store_keys(step, call, start(step, context, call, cache, all), /*with_query=*/false);
    }
    call.batch =
        parallel::batch_of_pieces(step, ranks(), call.batch, pieces, cache.pool(kLatentPool));
    Flow flow = start(step, context, call, cache, own);
    store_keys(step, call, flow, /*with_query=*/true);  // this batch stores no token
    finish(step, call, flow, cache);
  }

  // The keys lie on all prefill ranks, so each needs every query. Projecting those again costs less
  // than sending them: a row's queries are many times as long as their low-rank form.
  void run_all_pieces(Step& step, Context& context, SparseMlaCall call, const Cache& cache,
                      const PieceTable& pieces) const {
    Communicator& group = *ranks().prefill;
    const std::int64_t rows = pieces.split_rows;
    const Tensor own = from_input_(step, call.input);
    const Tensor all = scratch_rows(step, working_type_, rows, own.size(1));
    parallel::gather_rows(step, context, group, pieces, own, all);
    const Tensor own_lists =
        std::exchange(call.lists, ops::scratch(step, DType::kI32, {rows, config_.top_k}));
    if (!call.selects) {
      // A size query brings no lists.
      const Tensor given = own_lists.defined() ? own_lists : call.lists.slice(0, 0, own.size(0));
      parallel::gather_rows(step, context, group, pieces, given, call.lists);
    }
    Flow flow = start(step, context, call, cache, all);
    flow.pieces = &pieces;
    store_keys(step, call, flow, /*with_query=*/true);
    finish(step, call, flow, cache);
    if (call.selects && own_lists.defined()) {
      parallel::take_own_rows(step, pieces, call.lists, own_lists);
    }
  }

  // All that follows the storing of the keys.
  void finish(Step& step, const SparseMlaCall& call, Flow& flow, const Cache& cache) const {
    const SparseMlaConfig& c = config_;
    const Tensor low_rank = from_input_.part(flow.from_input, kLowRankQ);
    flow.from_low_rank = call.makes_lists() ? from_low_rank_(step, low_rank)
                                            : from_low_rank_.leading(step, low_rank, kQ);
    const Tensor q =
        from_low_rank_.part(flow.from_low_rank, kQ).unflatten(1, {c.heads, c.plain + c.rotary});
    flow.q_plain = q.slice(2, 0, c.plain);
    flow.q_rotary = q.slice(2, c.plain, c.rotary);
    const Tensor attended = call.dense_context ? attend_densely(step, call, flow)
                                               : attend_sparsely(step, call, flow, cache.q_scale());
    ops::linear(step, attended, out_.matrix(), call.output);
  }

  // `with_query` also normalises the low-rank query.
  void store_keys(Step& step, const SparseMlaCall& call, const Flow& flow, bool with_query) const {
    const Tensor kv = from_input_.part(flow.from_input, kKv);
    ops::MlaPrepareKeysArgs args{.latent = kv.slice(1, 0, config_.latent),
                                 .latent_norm = latent_norm_.tensor(),
                                 .rotary = kv.slice(1, config_.latent, config_.rotary),
                                 .epsilon = config_.epsilon,
                                 .rope = rope(),
                                 .cache = flow.latent};
    if (with_query) {
      args.low_rank_q = from_input_.part(flow.from_input, kLowRankQ);
      args.low_rank_q_norm = low_rank_q_norm_.tensor();
    }
    if (call.selects) {
      args.index_key = from_input_.part(flow.from_input, kIndexKey);
      args.index_norm_scale = index_norm_scale_.tensor();
      args.index_norm_bias = index_norm_bias_.tensor();
      args.index_cache = flow.index_cache;
    }
    ops::mla_prepare_keys(step, flow.batch(call), args);
  }

  // Finishes the queries, and fills `lists` if they are given.
  void prepare_and_select(Step& step, const SparseMlaCall& call, const Flow& flow,
                          ops::MlaPrepareQueriesArgs args, const Tensor& lists) const {
    const SparseMlaConfig& c = config_;
    const Arena::Scope scope(step.arena);
    args.q_rotary = flow.q_rotary;
    args.rope = rope();
    if (lists.defined()) {
      args.index_q = from_low_rank_.part(flow.from_low_rank, kIndexQ)
                         .unflatten(1, {c.index_heads, c.index_dim});
      args.index_weights = from_input_.part(flow.from_input, kIndexWeights);
      const DType dtype = flow.index_cache.dtype() == DType::kU8 ? DType::kF8E4M3 : working_type_;
      args.index_output = {ops::scratch(step, dtype, args.index_q.shape()),
                           ops::scratch(step, DType::kF32, args.index_weights.shape())};
    }
    ops::mla_prepare_queries(step, flow.batch(call), args);
    if (!lists.defined()) return;
    if (flow.shard) {
      flow.shard->select({args.index_output, flow.index_cache, lists});
      return;
    }
    step.arena.take(call.room_for_scores);
    ops::select(step, call.batch, {args.index_output, flow.index_cache, lists});
  }

  Tensor attend_sparsely(Step& step, const SparseMlaCall& call, const Flow& flow,
                         std::optional<float> q_scale) const {
    const SparseMlaConfig& c = config_;
    const std::int64_t rows = flow.from_input.size(0);
    const std::int64_t results = call.output.size(0);
    // The absorbed queries, and once they have served, the result.
    const Tensor memory =
        ops::scratch(step, working_type_, {rows * c.heads * std::max(c.latent, c.value_dim)});
    const auto by_head = [&](std::int64_t dim) {
      return memory.slice(0, 0, rows * c.heads * dim).reshape({rows, c.heads, dim});
    };
    const Arena::Scope scope(step.arena);
    ops::SparseAttentionArgs attention{
        .q_latent = by_head(c.latent),
        .q_rotary = flow.q_rotary,
        .cache = flow.latent,
        .indices =
            call.lists.defined() ? call.lists : ops::scratch(step, DType::kI32, {rows, c.top_k}),
        .scale = c.softmax_scale()};
    ops::head_linear(step, flow.q_plain, *absorbed_keys_, attention.q_latent);
    ops::MlaPrepareQueriesArgs queries;
    if (q_scale) {
      const Tensor fp8 = ops::scratch(step, DType::kF8E4M3, {rows, c.heads, c.latent + c.rotary});
      queries = {.q_latent = attention.q_latent, .fp8_output = fp8, .q_scale = *q_scale};
      attention.q_latent = fp8.slice(2, 0, c.latent);
      attention.q_rotary = fp8.slice(2, c.latent, c.rotary);
      attention.q_scale = *q_scale;
    }
    prepare_and_select(step, call, flow, queries, call.selects ? attention.indices : Tensor());
    attention.output = ops::scratch(step, working_type_, {results, c.heads, c.latent});
    if (flow.shard) {
      flow.shard->attend(attention, flow.pieces);
    } else {
      ops::sparse_attention(step, &call.batch, attention,
                            call.selects ? ops::ListSource::kStep : ops::ListSource::kCaller);
    }
    const Tensor attended = by_head(c.value_dim).slice(0, 0, results);
    ops::head_linear(step, attention.output, *absorbed_values_, attended);
    return attended.reshape({results, c.heads * c.value_dim});
  }

  Tensor attend_densely(Step& step, const SparseMlaCall& call, const Flow& flow) const {
    const SparseMlaConfig& c = config_;
    const std::int64_t rows = call.input.size(0);
    prepare_and_select(step, call, flow, {}, call.makes_lists() ? call.lists : Tensor());
    const Tensor attended = scratch_rows(step, working_type_, rows, c.heads * c.value_dim);
    const Arena::Scope scope(step.arena);
    const Dims contexts = {call.batch.offsets.size(0) - 1, *call.dense_context};
    const Tensor gathered =
        scratch_rows(step, working_type_, contexts[0] * contexts[1], c.latent + c.rotary);
    ops::gather_latent(step, call.batch, rows, flow.latent, c.rotary,
                       gathered.unflatten(0, contexts));
    const Tensor expanded = from_latent_(step, gathered.slice(1, 0, c.latent));
    const auto by_head = [&](LatentPart part, std::int64_t dim) {
      return from_latent_.part(expanded, part).unflatten(1, {c.heads, dim}).unflatten(0, contexts);
    };
    ops::dense_attention(
        step, call.batch,
        {.q = flow.q_plain,
         .q_rotary = flow.q_rotary,
         .keys = by_head(kKeys, c.plain),
         .key_rotary = gathered.slice(1, c.latent, c.rotary).unflatten(0, contexts),
         .values = by_head(kValues, c.value_dim),
         .scale = c.softmax_scale(),
         .output = attended.unflatten(1, {c.heads, c.value_dim})});
    return attended;
  }

  SparseMlaConfig config_;
  DType working_type_;
  Projection out_;  // the largest comes first, which lowers the peak memory of loading FP8
  Projection from_input_;
  Projection from_low_rank_;
  Projection from_latent_;
  std::unique_ptr<PackedMatrix> absorbed_keys_;
  std::unique_ptr<PackedMatrix> absorbed_values_;
  Buffer low_rank_q_norm_;
  Buffer latent_norm_;
  Buffer index_norm_scale_;
  Buffer index_norm_bias_;
  Buffer frequencies_;
};

class SparseMlaBlueprint final : public Blueprint {
 public:
  explicit SparseMlaBlueprint(SparseMlaConfig config) : config_(std::move(config)) {}

  LayerInfo info(int index) const override { return config_.info(index); }
  WeightTable weight_table() const override { return config_.weight_table(); }

  std::unique_ptr<detail::LayerBody> build(Context& context,
                                           const detail::LayerBody::Identity& identity,
                                           const Weights& weights, int ranks) const override {
    SparseMlaConfig share = config_;
    share.heads /= ranks;
    return std::make_unique<SparseMlaLayer>(context, identity, weights, share);
  }

 private:
  SparseMlaConfig config_;
};

}  // namespace

std::unique_ptr<Blueprint> read_sparse_mla(const ModelConfig& model, int index) {
  return std::make_unique<SparseMlaBlueprint>(SparseMlaConfig::read(model, index));
}

}  // namespace attnkit
