#include "parallel/pieces.hpp"

#include <algorithm>
#include <numeric>

#include "ops/step_ops.hpp"
#include "parallel/agreement.hpp"
#include "parallel/moves.hpp"

namespace attnkit {
namespace {

using detail::PieceTable;
using List = std::vector<std::int32_t>;
using Lengths = std::vector<std::int64_t>;

constexpr std::int64_t kMaxTokens = 1 << 30;

// The cuts of vLLM's Ascend plug-in for one piece a rank, and of vLLM for two.
Lengths even_cut(std::int64_t length, int pieces, int pieces_per_rank) {
  if (length <= 1) return {};
  Lengths cut(pieces);
  const std::int64_t chunk = ceil_div<std::int64_t>(length, pieces);
  for (int piece = 0; piece < pieces; ++piece) {
    cut[piece] = pieces_per_rank == 1 ? length / pieces + (piece < length % pieces ? 1 : 0)
                                      : std::clamp<std::int64_t>(length - piece * chunk, 0, chunk);
  }
  return cut;
}

void check_cuts(std::span<const std::int64_t> lengths, const Pieces::Cuts& cuts, int pieces) {
  std::int64_t tokens = 0;
  for (const std::int64_t length : lengths) {
    require(length >= 0 && length <= kMaxTokens - tokens,
            "lengths must not be negative, and add up to at most ", kMaxTokens, ", got ", length);
    tokens += length;
  }
  for (const auto& [sequence, cut] : cuts) {
    require(sequence >= 0 && sequence < std::ssize(lengths), "cuts names sequence ", sequence,
            ", but there are ", lengths.size());
    if (cut.empty()) continue;
    require(std::ssize(cut) == pieces, "sequence ", sequence, " needs ", pieces, " pieces, got ",
            cut.size());
    const std::int64_t length = lengths[sequence];
    require(std::ranges::min(cut) >= 0 && std::ranges::max(cut) <= length &&
                std::reduce(cut.begin(), cut.end()) == length,
            "the pieces of sequence ", sequence, " must not be negative, and add up to its ",
            length, " tokens");
  }
}

// The table's lists while they are on the CPU.
struct Lists {
  List whole_before = {0}, whole_sources, split_sources, starts, cuts;
  List offsets = {0}, remaining, last_rows;
  std::vector<List> held;
};

void add_rows(std::int64_t count, bool whole, Lists& lists) {
  for (std::int64_t i = 0; i < count; ++i) {
    (whole ? lists.whole_sources : lists.split_sources)
        .push_back(static_cast<std::int32_t>(lists.whole_before.size() - 1));
    lists.whole_before.push_back(static_cast<std::int32_t>(lists.whole_sources.size()));
  }
}

void add_pieces(const Lengths& cut, std::int64_t length, PieceTable& table, Lists& lists) {
  const auto start = static_cast<std::int32_t>(lists.split_sources.size());
  lists.starts.push_back(start);
  std::int32_t done = 0;
  for (int piece = 0; piece < std::ssize(cut); ++piece) {
    const auto count = static_cast<std::int32_t>(cut[piece]);
    const int holder = std::min(piece, 2 * table.ranks - 1 - piece);
    lists.cuts.push_back(count);
    table.longest_piece = std::max(table.longest_piece, cut[piece]);
    for (int i = 0; i < count; ++i) lists.held[holder].push_back(start + done++);
    if (holder != table.rank) continue;
    const std::int32_t end = lists.offsets.back() + count;
    lists.offsets.push_back(end);
    lists.remaining.push_back(static_cast<std::int32_t>(length - done));
    for (int back = kMaxConvWidth; back > 0; --back) {
      lists.last_rows.push_back(back <= count ? end - back : -1);
    }
  }
}

void upload(Context& context, const Lists& lists, PieceTable& table) {
  const std::int64_t most = std::ssize(std::ranges::max(lists.held, {}, &List::size));
  List held(table.ranks * most, -1);
  List holders(table.split_rows);
  for (int rank = 0; rank < table.ranks; ++rank) {
    auto at = static_cast<std::int32_t>(rank * most);
    for (const std::int32_t row : lists.held[rank]) {
      held[at] = row;
      holders[row] = at++;
    }
  }
  const std::initializer_list<std::pair<Tensor*, const List*>> parts = {
      {&table.whole_before, &lists.whole_before},
      {&table.whole_sources, &lists.whole_sources},
      {&table.split_sources, &lists.split_sources},
      {&table.starts, &lists.starts},
      {&table.cuts, &lists.cuts},
      {&table.held, &held},
      {&table.holders, &holders},
      {&table.offsets, &lists.offsets},
      {&table.remaining, &lists.remaining},
      {&table.last_rows, &lists.last_rows}};
  List all;
  for (const auto& [tensor, list] : parts) all.insert(all.end(), list->begin(), list->end());
  table.memory = context.allocate(DType::kI32, {std::ssize(all)});
  context.copy(table.memory.tensor(), Tensor(all.data(), DType::kI32, {std::ssize(all)}));
  std::int64_t first = 0;
  for (const auto& [tensor, list] : parts) {
    *tensor = table.memory.tensor().slice(0, first, std::ssize(*list));
    first += std::ssize(*list);
  }
  table.held = table.held.reshape({table.ranks, most});
  table.last_rows = table.last_rows.reshape({table.remaining.size(0), kMaxConvWidth});
}

// FNV-1a, a word at a time.
void mix(std::uint64_t& hash, std::int64_t value) { hash = (hash ^ value) * 0x100000001B3; }

}  // namespace

const PieceTable& PieceTable::of(const Pieces& pieces) {
  require(pieces.table_ != nullptr, "the pieces were moved from");
  return *pieces.table_;
}

PieceTable PieceTable::cut(Context& context, const Communicator& group, int pieces_per_rank,
                           std::span<const std::int64_t> lengths, const Pieces::Cuts& cuts) {
  const int pieces = group.size() * pieces_per_rank;
  check_cuts(lengths, cuts, pieces);
  PieceTable table{.rank = group.rank(),
                   .ranks = group.size(),
                   .pieces_per_rank = pieces_per_rank,
                   .device = context.device(),
                   .lengths = {lengths.begin(), lengths.end()},
                   .fingerprint = lengths.size()};
  Lists lists;
  lists.held.resize(table.ranks);
  for (std::int64_t sequence = 0; sequence < std::ssize(lengths); ++sequence) {
    const std::int64_t length = lengths[sequence];
    mix(table.fingerprint, length);
    if (length == 0) continue;
    const auto given = cuts.find(sequence);
    const Lengths cut =
        given != cuts.end() ? given->second : even_cut(length, pieces, pieces_per_rank);
    for (const std::int64_t piece : cut) mix(table.fingerprint, ~piece);
    if (cut.empty()) {
      table.longest_whole = std::max(table.longest_whole, length);
    } else {
      add_pieces(cut, length, table, lists);
    }
    add_rows(length, cut.empty(), lists);
  }
  table.whole_rows = std::ssize(lists.whole_sources);
  table.split_rows = std::ssize(lists.split_sources);
  table.split_sequences = std::ssize(lists.starts);
  table.rows = lists.whole_sources;
  for (const std::int32_t row : lists.held[table.rank]) {
    table.rows.push_back(lists.split_sources[row]);
  }
  upload(context, lists, table);
  return table;
}

Pieces::Pieces(Context& context, const Layer& layer, std::span<const std::int64_t> lengths,
               const Cuts& cuts) {
  const Ranks& ranks = layer.ranks();
  require(ranks.prefill != nullptr, "pieces need a layer that was loaded with prefill ranks");
  parallel::agree(context, ranks, [&] {
    table_ = std::make_shared<PieceTable>(PieceTable::cut(
        context, *ranks.prefill, parallel::pieces_per_rank(layer.info()), lengths, cuts));
    return concat(lengths.size(), " sequences\n", table_->tokens(),
                  " tokens\nlengths and cuts with the checksum ", table_->fingerprint);
  });
}

std::span<const std::int64_t> Pieces::lengths() const { return PieceTable::of(*this).lengths; }

std::span<const std::int32_t> Pieces::rows() const { return PieceTable::of(*this).rows; }

namespace parallel {

void check_lengths(const ops::Checker& check, const Batch& batch, const PieceTable& pieces) {
  const Sequences sequences = check.ragged_rows(batch, pieces.tokens());
  check.that(sequences.live_rows == pieces.tokens(), "batch.live_tokens must be the pieces' ",
             pieces.tokens(), " tokens, got ", sequences.live_rows);
  if (!check.reads_contents()) return;
  auto expected = pieces.lengths.begin();
  for (int i = 0; i < sequences.count; ++i) {
    const std::int64_t length = std::int64_t{sequences.offsets[i + 1]} - sequences.offsets[i];
    if (length == 0) continue;
    expected = std::find_if(expected, pieces.lengths.end(), [](auto it) { return it > 0; });
    const std::int64_t cut = expected != pieces.lengths.end() ? *expected++ : 0;
    check.that(length == cut, "batch.offsets gives sequence ", i, " ", length,
               " tokens, but the pieces were cut from ", cut);
  }
  check.that(sequences.offsets[sequences.count] == pieces.tokens(), "batch.offsets ends at ",
             sequences.offsets[sequences.count], ", but the pieces have ", pieces.tokens(),
             " tokens");
}

DividedBatch divide(Step& step, const Batch& batch, const PieceTable& pieces, bool paged) {
  DividedBatch parts{batch, batch};
  const auto divide_into = [&](Batch& part, const Tensor& sources) {
    part.offsets = ops::scratch(step, DType::kI32, batch.offsets.shape());
    part.live_tokens.reset();
    const Tensor room = ops::scratch(step, DType::kI64, sources.shape());
    Tensor& per_token = paged ? part.kv_pages.token_slots : part.parents;
    if (!per_token.defined()) return;
    const Tensor own(room.data(), per_token.dtype(), room.shape(), room.device());
    pick_rows(step, own, per_token, sources);
    per_token = own;
  };
  divide_into(parts.whole, pieces.whole_sources);
  divide_into(parts.split, pieces.split_sources);
  parts.whole.max_length = pieces.longest_whole;
  run_job(step, batch.offsets.size(0),
          DivideOffsets{ints(batch.offsets), ints(pieces.whole_before),
                        static_cast<int>(pieces.tokens()), ints(parts.whole.offsets),
                        ints(parts.split.offsets)});
  return parts;
}

void gather_rows(Step& step, Context& context, Communicator& group, const PieceTable& pieces,
                 const Tensor& own, const Tensor& all) {
  const Arena::Scope scope(step.arena);
  const Tensor padded = ops::scratch(step, own.dtype(), {pieces.held.size(1), own.size(1)});
  copy(step, padded.slice(0, 0, own.size(0)), own);
  const Tensor gathered = all_gather(step, context, group, padded);
  pick_rows(step, all, gathered.reshape({pieces.held.numel(), own.size(1)}), pieces.holders);
}

void take_own_rows(Step& step, const PieceTable& pieces, const Tensor& all, const Tensor& own) {
  pick_rows(step, own, all, pieces.held.select(0, pieces.rank));
}

}  // namespace parallel
}  // namespace attnkit
