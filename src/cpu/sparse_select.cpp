// The indexer's scores, and the selection from them.
//
// A task takes a tile of rows through a chunk of keys. It stages each block of keys once, for all
// the rows and heads, as fp32 or as bf16 pairs. Heads lie along the lanes, so the keys need no
// transposition.
#include "cpu/dispatch.hpp"
#include "cpu/sparse_kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/sparse_select.cpp"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "cpu/attention_product-inl.hpp"
#include "cpu/sparse_pairs-inl.hpp"
#include "cpu/sparse_rows-inl.hpp"
#include "cpu/top_k-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {
namespace {

// Whole tiles and whole vectors of keys, which fill about half of L1 when they are widened.
constexpr int kBlockKeys = (kLanes == 16 ? 8 : 4) * kTileRows;
constexpr int kChunkKeys = 576;
// A tile's queries stay in L2.
constexpr int kTileTokens = 8;
// Rows whose scores exist at a time. `select` makes do with one tile.
constexpr int kSlabRows = 8 * kTileTokens;

// Rows that are scored together. Those that see at most `unscored` keys are left out.
struct Slab {
  int first;
  int rows;
  int unscored;
  ScoreRows scores;  // from the slab's first row on
};

class ScoreTask {
 public:
  ScoreTask(Arena& arena, Target target, const Indexer& indexer)
      : indexer_(indexer),
        in_pairs_(multiplies_pairs(target, indexer.queries.q.dtype, indexer.cache.dtype)),
        depth_(ceil_div(indexer.queries.dim, in_pairs_ ? 2 : 1)),
        heads_(round_up(indexer.queries.heads, kLanes)),
        dim_(round_up(depth_, kLanes)),
        queries_(skewed_matrix(arena, tile_tokens() * dim_, heads_)),
        weights_(arena, tile_tokens(), heads_),
        keys_(skewed_matrix(arena, kBlockKeys, dim_)),
        products_(arena, kBlockKeys, heads_) {}

  void run(const Slab& slab, int first_row, int first_key) {
    const int end = std::min(first_row + kTileTokens, slab.first + slab.rows);
    tokens_ = 0;
    for (int row = first_row; row < end; ++row) {
      const RowPlace place = place_of(indexer_.sequences, row);
      if (place.visible() <= std::max(slab.unscored, first_key)) continue;
      if (place.sequence != sequence_) score_chunk(first_key);
      sequence_ = place.sequence;
      add_token(row, {place.visible(), slab.scores.row(row - slab.first)});
    }
    score_chunk(first_key);
  }

 private:
  static_assert(kBlockKeys % kLanes == 0 && kChunkKeys % kBlockKeys == 0);

  struct Token {
    int visible;
    float* scores;
  };

  int tile_tokens() const { return std::min(kTileTokens, indexer_.sequences.rows); }
  Matrix queries_of(int token) const { return corner(queries_, token * dim_, 0); }

  void stage(const void* from, DType dtype, float* to) const {
#if HWY_TARGET == HWY_AVX3
    if (in_pairs_) return copy_as_bf16(from, dtype, indexer_.queries.dim, halves_of(to));
#endif
    widen(from, dtype, indexer_.queries.dim, 1, to);
  }

  void add_token(int row, Token token) {
    const IndexQueryPart& part = indexer_.queries;
    load_row(row_of(part.weights, row, 0), part.heads, weights_[tokens_], heads_);
    fill_columns(part.heads, depth_, keys_, queries_of(tokens_), [&](int head, float* to) {
      stage(address_of(part.q, row, head), part.q.dtype, to);
    });
    tile_[tokens_++] = token;
  }

  // Scores the tokens that were added, which are of one sequence, and forgets them.
  void score_chunk(int first_key) {
    if (tokens_ == 0) return;
    const int end = std::min(first_key + kChunkKeys, tile_[tokens_ - 1].visible);
    for (int first = first_key; first < end; first += kBlockKeys) {
      stage_keys(first, std::min(kBlockKeys, end - first));
      const int next = std::min(first + kBlockKeys, end);
      Lookahead ahead = look_ahead(next, std::min(kBlockKeys, end - next));
      for (int token = 0; token < tokens_; ++token) {
        score_block(token, first, std::min(kBlockKeys, tile_[token].visible - first), ahead);
      }
    }
    tokens_ = 0;
  }

  // Calls body(index, slot) for `count` keys from a position on.
  template <class Body>
  void for_each_slot(int first, int count, const Body& body) const {
    for (int i = 0; i < count;) {
      PageSlot slot = indexer_.pages.locate(sequence_, first + i);
      for (; i < count && slot.token < indexer_.pages.page_size; ++slot.token) body(i++, slot);
    }
  }

  void stage_keys(int first, int count) {
    const IndexPool& cache = indexer_.cache;
    for_each_slot(first, count, [&](int i, PageSlot slot) {
      stage(cache.key(slot), cache.quantised() ? DType::kF8E4M3 : cache.dtype, keys_[i]);
      scales_[i] = cache.quantised() ? *cache.scale(slot) : 1;
    });
  }

  Lookahead look_ahead(int first, int count) {
    for_each_slot(first, count, [&](int i, PageSlot slot) {
      next_keys_[i] = indexer_.cache.key(slot);
      if (indexer_.cache.quantised()) prefetch(indexer_.cache.scale(slot));
    });
    return {std::span(next_keys_.data(), count), indexer_.cache.key_bytes,
            kBlockKeys * heads_ * dim_ / kLanes / 2};
  }

  void score_block(int token, int first, int count, Lookahead& ahead) const {
    if (count <= 0) return;
    multiply_either(in_pairs_, {products_, keys_, queries_of(token), count, depth_, heads_,
                                /*adds=*/false, &ahead});
    const float* weights = weights_[token];
    for (int key = 0; key < count; key += kLanes) {
      // Rows past the count hold anything, and stay in lanes that are not stored.
      Vec sums[kLanes];
      for (Vec& sum : sums) sum = zero();
      for (int i = 0; i < heads_; i += kLanes) {
        for (int k = 0; k < kLanes; ++k) {
          const Vec product = hn::Max(load(products_[key + k] + i), zero());
          sums[k] = hn::MulAdd(product, load(weights + i), sums[k]);
        }
      }
      HWY_ALIGN std::array<float, kLanes> scores;
      store_totals(sums, scores.data());
      store(hn::Mul(load(scores.data()), load(&scales_[key])), scores.data());
      store_row(scores.data(), std::min(kLanes, count - key),
                floats_at(tile_[token].scores + first + key));
    }
  }

  const Indexer& indexer_;
  bool in_pairs_;
  int depth_;  // the entries of a staged row
  int heads_;  // padded, as is `dim_`
  int dim_;
  Matrix queries_;  // [token][channel][head]
  Matrix weights_;
  Matrix keys_;
  Matrix products_;  // [key][head]
  int sequence_ = -1;
  int tokens_ = 0;
  std::array<Token, kTileTokens> tile_;
  std::array<float, kBlockKeys> scales_{};
  std::array<const void*, kBlockKeys> next_keys_;
};

class Scorer {
 public:
  Scorer(const Machine& machine, Arena& arena, const Indexer& indexer)
      : threads_(machine.threads),
        target_(machine.target),
        indexer_(indexer),
        arenas_(arena, threads_, [&](Arena& piece) { ScoreTask(piece, target_, indexer); }) {}

  /// Scores the slab, and then calls `finish(row, the scores that it sees)` for each row.
  template <class Finish>
  void run(const Slab& slab, const Finish& finish) const {
    const auto visible = [&](int i) {
      return place_of(indexer_.sequences, slab.first + i).visible();
    };
    int longest = 0;
    for (int i = 0; i < slab.rows; ++i) longest = std::max(longest, visible(i));
    const int tiles = ceil_div(slab.rows, kTileTokens);
    const int chunks = longest > slab.unscored ? ceil_div(longest, kChunkKeys) : 0;
    threads_.parallel_for(std::int64_t{tiles} * chunks, 1, [&](std::int64_t task, int thread) {
      Arena arena = arenas_.of(thread);
      ScoreTask(arena, target_, indexer_)
          .run(slab, slab.first + static_cast<int>(task % tiles) * kTileTokens,
               static_cast<int>(task / tiles) * kChunkKeys);
    });
    threads_.parallel_for(slab.rows, 1, [&](std::int64_t task, int /*thread*/) {
      const auto i = static_cast<int>(task);
      finish(slab.first + i, std::span<const float>(slab.scores.row(i), visible(i)));
    });
  }

 private:
  const Threads& threads_;
  Target target_;
  const Indexer& indexer_;
  ThreadArenas arenas_;
};

std::span<std::int32_t> list_of(const IndexLists& lists, int row) {
  return {lists.row(row), static_cast<std::size_t>(lists.k)};
}

void run_scores(const Machine& machine, Step& step, const IndexScoresCall& call) {
  const Arena::Scope scope(step.arena);
  const Scorer scorer(machine, step.arena, call.indexer);
  const ScoreRows& scores = call.scores;
  const int rows = call.indexer.sequences.rows;
  for (int first = 0; first < rows && !step.planning; first += kSlabRows) {
    scorer.run(
        {first, std::min(kSlabRows, rows - first), 0, {scores.row(first), scores.row_stride}},
        [&](int row, std::span<const float> seen) {
          std::fill(scores.row(row) + seen.size(), scores.row(row) + scores.columns,
                    -std::numeric_limits<float>::infinity());
        });
  }
}

void run_top_k(const Threads& threads, const TopKCall& call) {
  threads.parallel_for(call.rows, 1, [&](std::int64_t task, int /*thread*/) {
    const auto row = static_cast<int>(task);
    list_largest(std::span(call.scores.row(row), call.length(row)), list_of(call.indices, row));
  });
}

void run_select(const Machine& machine, Step& step, const SelectCall& call) {
  const Arena::Scope scope(step.arena);
  const Scorer scorer(machine, step.arena, call.indexer);
  const int rows = call.indexer.sequences.rows;
  const int capacity = call.indexer.sequences.capacity;
  const std::size_t columns = capacity > call.indices.k ? capacity : 0;
  int slab_rows = kTileTokens;
  while (!step.planning && slab_rows < kSlabRows &&
         columns * sizeof(float) * 2 * slab_rows <= step.arena.spare()) {
    slab_rows *= 2;
  }
  const ScoreRows scores{step.arena.take_array<float>(columns * std::min(slab_rows, rows)),
                         static_cast<std::int64_t>(columns)};
  for (int first = 0; first < rows && !step.planning; first += slab_rows) {
    // A row of at most k keys is listed without a look at its scores.
    scorer.run({first, std::min(slab_rows, rows - first), call.indices.k, scores},
               [&](int row, std::span<const float> seen) {
                 list_largest(seen, list_of(call.indices, row));
               });
  }
}

}  // namespace
}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attnkit::cpu {

void index_scores(const Machine& machine, Step& step, const IndexScoresCall& call) {
  step.log.ran("cpu_index_scores");
  ATTNKIT_FOR_TARGET(machine.target, run_scores)(machine, step, call);
}

void top_k(const Machine& machine, Step& step, const TopKCall& call) {
  step.log.ran("cpu_top_k");
  if (!step.planning) ATTNKIT_FOR_TARGET(machine.target, run_top_k)(machine.threads, call);
}

void select(const Machine& machine, Step& step, const SelectCall& call) {
  step.log.ran("cpu_select");
  ATTNKIT_FOR_TARGET(machine.target, run_select)(machine, step, call);
}

}  // namespace attnkit::cpu
#endif
