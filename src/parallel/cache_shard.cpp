#include "parallel/cache_shard.hpp"

#include <algorithm>
#include <climits>
#include <limits>

#include "ops/paged_batch.hpp"
#include "ops/sparse_ops.hpp"
#include "ops/step_ops.hpp"
#include "parallel/moves.hpp"

namespace attnkit::parallel {
namespace {

// Bounds the workspace for scores, and the keys that a row scores in vain.
constexpr int kSlabRows = 256;
// A head's result is followed by its log-sum-exp, and both keep this alignment.
constexpr std::int64_t kResultAlignment = 16;

enum RowList : std::uint8_t { kSequence, kVisible, kHeld, kSlot, kRowLists };

// With its contents, if they can be read.
ops::PagedRows check_batch(const ops::Checker& check, const Batch& batch, std::int64_t rows,
                           const Tensor& pool, int ranks) {
  ops::PagedRows paged{.sequences = ops::check_paged_sequences(check, batch, rows)};
  paged.pages = ops::check_page_table(check, ops::kKvTable, batch.kv_pages, paged.sequences,
                                      pool.transpose(1, 2));
  PageMap spans = paged.pages;  // a page on each rank
  spans.page_size = check.count("page_size times the decode ranks", pool.size(1) * ranks, 1,
                                INT_MAX / std::max(spans.pool_pages, 2));
  ops::set_context_bounds(check, batch, spans, paged.sequences);
  ops::limit_contexts(check, "batch.max_context", paged.sequences.max_context, paged.sequences);
  if (check.reads_contents()) {
    ops::check_stores(check, spans.has_token_slots ? paged.pages : spans, paged.sequences);
    ops::check_reads(check, spans, paged.sequences);
  }
  return paged;
}

IndexLists lists_of(const Tensor& lists) {
  return {ints(lists), lists.stride(0), static_cast<int>(lists.size(1))};
}

ScoreRows scores_of(const Tensor& scores) {
  return {static_cast<float*>(scores.data()), scores.stride(0), static_cast<int>(scores.size(1))};
}

Tensor scratch_scores(Step& step, std::int64_t rows, std::int64_t columns) {
  constexpr std::int64_t kLineFloats = 32;
  return ops::scratch(step, DType::kF32, {rows, ceil_div(columns, kLineFloats) * kLineFloats})
      .slice(1, 0, columns);
}

// What rank 0 holds, since no rank holds more and all must send as much.
int most_held(const Shard& shard, int positions) {
  return Shard{0, shard.ranks, shard.interleave}.held(positions);
}

// The last axis of `results` is a head's values, and then its log-sum-exp.
Tensor log_sum_exp_in(const Tensor& results) {
  const auto element = static_cast<std::int64_t>(size_of(results.dtype()));
  const int last = results.rank() - 1;
  const Tensor first = results.select(last, results.size(last) - kResultAlignment / element);
  Dims strides = first.strides();
  for (int axis = 0; axis < last; ++axis) {
    strides[axis] = strides[axis] * element / static_cast<std::int64_t>(sizeof(float));
  }
  return {first.data(), DType::kF32, first.shape(), strides, first.device()};
}

}  // namespace

void check_page_size(const Ranks& ranks, std::int64_t page_size) {
  require(!ranks.decode || page_size % ranks.interleave == 0, "the decode ranks' interleave of ",
          ranks.interleave, " must divide the page size, got ", page_size);
}

void check_paged_call(const Step& step, const Ranks& ranks, const Batch& batch, std::int64_t rows,
                      const Tensor& pool, const Tensor& lists,
                      std::span<const std::int32_t> sources) {
  check_page_size(ranks, pool.size(1));
  const ops::Checker check(step, "forward");
  const PagedSequences sequences =
      check_batch(check, batch, rows, pool, shard_of(ranks).ranks).sequences;
  if (!lists.defined() || !check.reads_contents()) return;
  const auto* entries = static_cast<const std::int32_t*>(check.contents(lists));
  for (int row = 0; row < lists.size(0); ++row) {
    const RowPlace place = place_of(sequences, sources.empty() ? row : sources[row]);
    if (!place.live()) continue;
    const int context = sequences.at(place.sequence).context();
    const std::int32_t* list = entries + row * lists.stride(0);
    const std::int32_t* largest = std::max_element(list, list + lists.size(1));
    check.that(*largest < context, "indices[", row, ", ", largest - list, "] is ", *largest,
               ", but its sequence has ", context, " tokens");
  }
}

Batch batch_of_pieces(Step& step, const Ranks& ranks, const Batch& split, const PieceTable& pieces,
                      const Tensor& pool) {
  const int shards = shard_of(ranks).ranks;
  const auto [sequences, pages] =
      check_batch(ops::Checker(step, "forward"), split, pieces.split_rows, pool, shards);
  const std::int64_t count = pieces.remaining.size(0);
  const int columns = std::max(ceil_div(sequences.capacity, pages.page_size * shards), 1);
  const Batch batch{.offsets = pieces.offsets,
                    .max_length = pieces.longest_piece,
                    .context_lengths = ops::scratch(step, DType::kI32, {count}),
                    .kv_pages = {ops::scratch(step, DType::kI32, {count, columns}),
                                 ops::scratch(step, DType::kI32, {pieces.own_rows()})},
                    .max_context = sequences.capacity};
  run_job(step, count * columns,
          DescribePieces{sequences, pages, ints(pieces.starts), ints(pieces.remaining), columns,
                         ints(batch.context_lengths), ints(batch.kv_pages.pages)});
  fill(step, batch.kv_pages.token_slots, -1);
  return batch;
}

CacheShard::CacheShard(Step& step, Context& context, const Grid& grid, const Batch& batch,
                       std::int64_t rows, const Tensor& pool)
    : step_(step),
      context_(context),
      grid_(grid),
      shard_(shard_of(grid.ranks)),
      paged_(check_batch(ops::Checker(step, "forward"), batch, rows, pool, shard_.ranks)),
      lists_(ops::scratch(step, DType::kI32, {kRowLists, rows})),
      rows_{ints(lists_.select(0, kSequence)), ints(lists_.select(0, kVisible)),
            ints(lists_.select(0, kHeld)), ints(lists_.select(0, kSlot))},
      batch_(batch) {
  run_job(step, rows, PlaceRows{paged_.sequences, paged_.pages, shard_, rows_});
  // The slots say where tokens go, but the table's width must still cover the contexts.
  const int capacity = paged_.sequences.capacity;
  const Tensor unread =
      ops::scratch(step, DType::kI32, {ceil_div(capacity, paged_.pages.page_size)});
  batch_.kv_pages = {repeated(unread, 0, paged_.sequences.count), lists_.select(0, kSlot)};
  batch_.max_context = capacity;
}

// [rows, candidates, 2] int32, whose last axis is a Candidate.
Tensor CacheShard::rank_candidates(const ops::SelectArgs& args, const Tensor& table, int first_row,
                                   int rows) const {
  const PagedSequences& sequences = paged_.sequences;
  const int held = most_held(shard_, sequences.capacity);
  const std::int64_t best = std::min<std::int64_t>(args.indices.size(1), held);
  const Tensor candidates = ops::scratch(step_, DType::kI32, {rows, best, 2});
  const Arena::Scope scope(step_.arena);
  const Batch slab{.offsets = ops::scratch(step_, DType::kI32, {sequences.count + 1}),
                   .max_length = sequences.max_length,
                   .context_lengths = ops::scratch(step_, DType::kI32, {sequences.count}),
                   .kv_pages = {table},
                   .max_context = held + rows};
  run_job(step_, sequences.count + 1,
          DescribeSlab{sequences, rows_, first_row, rows, ints(slab.offsets),
                       ints(slab.context_lengths)});
  const auto of_slab = [&](const Tensor& tensor) { return tensor.slice(0, first_row, rows); };
  const Tensor scores = scratch_scores(step_, rows, held + rows);
  ops::index_scores(step_, slab,
                    {{of_slab(args.queries.q), of_slab(args.queries.weights)}, args.cache, scores});
  const Tensor lists = ops::scratch(step_, DType::kI32, {rows, best});
  ops::top_k(step_, {scores, of_slab(lists_.select(0, kHeld)), lists});
  run_job(step_, lists.numel(),
          NameCandidates{scores_of(scores), lists_of(lists), shard_,
                         static_cast<Candidate*>(candidates.data())});
  return candidates;
}

// A key among the best of all is among the best of its rank. Each rank's best go back to their
// positions in a row of -inf, so that `top_k` breaks ties and orders the list as on one rank.
void CacheShard::select(const ops::SelectArgs& args) const {
  const Arena::Scope scope(step_.arena);
  const PagedSequences& sequences = paged_.sequences;
  const bool takes_all = sequences.capacity <= args.indices.size(1);
  const int columns =
      ceil_div(most_held(shard_, sequences.capacity) + kSlabRows, paged_.pages.page_size);
  const Tensor table = ops::scratch(step_, DType::kI32, {sequences.count, columns});
  if (!takes_all) run_job(step_, table.numel(), WidenTable{paged_.pages, columns, ints(table)});
  for (int first = 0; first < sequences.rows; first += kSlabRows) {
    const Arena::Scope slab_scope(step_.arena);
    const int rows = std::min(kSlabRows, sequences.rows - first);
    const Tensor scores = scratch_scores(step_, rows, sequences.capacity);
    fill(step_, scores, -std::numeric_limits<double>::infinity());
    if (!takes_all) {
      const Tensor all = all_gather(step_, context_, *grid_.ranks.decode,
                                    rank_candidates(args, table, first, rows));
      run_job(step_, all.numel() / 2,
              SpreadCandidates{static_cast<const Candidate*>(all.data()), rows,
                               static_cast<int>(all.size(2)), scores_of(scores)});
    }
    ops::top_k(step_, {scores, lists_.select(0, kVisible).slice(0, first, rows),
                       args.indices.slice(0, first, rows)});
  }
}

// Heads come first in all that is exchanged, so that the ranks' parts join without a copy.
void CacheShard::gather_heads(ops::SparseAttentionArgs& args) const {
  Communicator* group = grid_.head_group();
  if (group == nullptr) return;
  const std::int64_t rows = args.q_latent.size(0);
  const std::int64_t heads = args.q_latent.size(1);
  const std::int64_t latent = args.q_latent.size(2);
  const std::int64_t rotary = args.q_rotary.size(2);
  const Tensor own = ops::scratch(step_, args.q_latent.dtype(), {heads, rows, latent + rotary});
  copy(step_, own.slice(2, 0, latent), args.q_latent.transpose(0, 1));
  copy(step_, own.slice(2, latent, rotary), args.q_rotary.transpose(0, 1));
  const Tensor all = all_gather(step_, context_, *group, own)
                         .reshape({group->size() * heads, rows, latent + rotary})
                         .transpose(0, 1);
  args.q_latent = all.slice(2, 0, latent);
  args.q_rotary = all.slice(2, latent, rotary);
}

// From [the group's heads, rows, result] to [ranks, this rank's heads, its rows or more, result].
Tensor CacheShard::deal_results(const Tensor& results, const PieceTable* pieces) const {
  const int copies = shard_.ranks / grid_.decode_head_shares;
  const std::int64_t rows = pieces != nullptr ? pieces->held.size(1) : results.size(1);
  Tensor sent = results;
  if (copies > 1) {
    sent = ops::scratch(step_, results.dtype(), {copies, results.size(0), rows, results.size(2)});
    pieces != nullptr ? pick(step_, sent, results, pieces->held)
                      : copy(step_, sent, repeated(results, 0, copies));
  }
  const Dims shape = {shard_.ranks, results.size(0) / grid_.decode_head_shares, rows,
                      results.size(2)};
  const Tensor received = ops::scratch(step_, results.dtype(), shape);
  if (!step_.planning) grid_.ranks.decode->all_to_all(context_, sent.reshape(shape), received);
  return received;
}

void CacheShard::attend(const ops::SparseAttentionArgs& args, const PieceTable* pieces) const {
  const Arena::Scope scope(step_.arena);
  const Tensor& output = args.output;
  const std::int64_t latent = output.size(2);
  const auto unit = static_cast<std::int64_t>(kResultAlignment / size_of(output.dtype()));
  const Tensor results = ops::scratch(step_, output.dtype(),
                                      {grid_.decode_head_shares * output.size(1),
                                       args.indices.size(0), (ceil_div(latent, unit) + 1) * unit});
  {
    const Arena::Scope attention_scope(step_.arena);
    ops::SparseAttentionArgs here = args;
    here.indices = ops::scratch(step_, DType::kI32, args.indices.shape());
    run_job(step_, here.indices.numel(),
            ListSlots{lists_of(args.indices), rows_.sequence, paged_.sequences.context_lengths,
                      paged_.pages, shard_, ints(here.indices)});
    gather_heads(here);
    here.output = results.transpose(0, 1).slice(2, 0, latent);
    here.log_sum_exp = log_sum_exp_in(results.transpose(0, 1));
    ops::sparse_attention(step_, nullptr, here);
  }
  const Tensor parts = deal_results(results, pieces).slice(2, 0, output.size(0)).transpose(1, 2);
  ops::merge_attention(step_, {parts.slice(3, 0, latent), log_sum_exp_in(parts), output});
}

}  // namespace attnkit::parallel
