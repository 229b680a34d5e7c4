// Softmax attention of a tile of queries that share one KV head, a block of keys at a time:
//
//   logits = queries * keys' + bias      weights = exp(logits - shift)      sums += weights *
//   values
//
// Rows are (token, head of the group) and keys lie along the lanes, so one token or many run the
// same products, with no horizontal sums. A block is widened and transposed once for all rows.
// Blocks start at multiples of kBlockKeys, and a row meets exactly the values that it sees, so its
// bits do not depend on the rest of the tile. Three policies say what is attended:
//
//   Keys        stage_keys(block, Matrix [dim][key]) and stage_values(block, Matrix [key][dim])
//               fill the block's columns. Keys are padded to whole vectors with anything.
//               announce(keys, Lookahead) adds the memory that holds some keys and their values.
//   Visibility  visible(token) is the range of keys that a token of the tile sees.
//   Bias        add(block, logits) may add anything to the block's columns, rounded out to whole
//               vectors. Minus infinity masks a key, whose value must then be finite.
#if defined(ATTNKIT_CPU_ATTENTION_LOOP_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNKIT_CPU_ATTENTION_LOOP_INL
#undef ATTNKIT_CPU_ATTENTION_LOOP_INL
#else
#define ATTNKIT_CPU_ATTENTION_LOOP_INL
#endif

#include <functional>

#include "cpu/attention_product-inl.hpp"
#include "cpu/attention_softmax-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {

inline constexpr int kBlockKeys = 64;
/// Enough rows to repay staging a block, and few enough to stay in L2.
inline constexpr int kMaxTileRows = 256;

struct KeyBlock {
  int origin;        // the key in column 0
  KeyRange columns;  // those that some token of the tile sees
};

struct TileShape {
  int tokens;  // at most
  int group;   // query heads per KV head
  int dim;

  static int max_tokens(int group) { return std::max(1, kMaxTileRows / group); }
  int rows() const { return tokens * group; }
};

struct QueryTile {
  int first_token;  // a row of the activations
  int tokens;
  int kv_head;
  int group;

  int rows() const { return tokens * group; }
  /// Where a row of the tile lies in activations.
  Elements in(const Rows& activations, int row) const {
    return row_of(activations, first_token + row / group, kv_head * group + row % group);
  }
};

class AttentionLoop {
 public:
  AttentionLoop(Arena& arena, TileShape shape)
      : dim_(shape.dim),
        padded_(round_up(shape.dim, kLanes)),
        queries_(skewed_matrix(arena, shape.rows(), padded_)),
        logits_(arena, shape.rows(), kBlockKeys),
        keys_(skewed_matrix(arena, padded_, kBlockKeys)),
        values_(skewed_matrix(arena, kBlockKeys, padded_)) {}

  void load_queries(const QueryTile& tile, const Rows& q, float scale) {
    tile_ = tile;
    for (int row = 0; row < tile.rows(); ++row) {
      float* const query = queries_[row];
      load_row(tile.in(q, row), dim_, query, padded_);
      for (int i = 0; i < padded_; i += kLanes) {
        store(hn::Mul(load(query + i), splat(scale)), query + i);
      }
    }
  }

  /// Adds the keys in `range` to `softmax`. Keys in several segments take one call each.
  template <class Keys, class Visibility, class Bias>
  void attend(KeyRange range, Keys& keys, const Visibility& visibility, Bias& bias,
              const RunningSoftmax& softmax) {
    keys.announce(range.within({0, range.begin - range.begin % kBlockKeys + kBlockKeys}), ahead_);
    for (int origin = range.begin - range.begin % kBlockKeys; origin < range.end;
         origin += kBlockKeys) {
      const KeyRange in_block = range.within({origin, origin + kBlockKeys});
      KeyBlock block{origin, {kBlockKeys, 0}};
      for (int token = 0; token < tile_.tokens; ++token) {
        const KeyRange seen = visibility.visible(token).within(in_block).relative_to(origin);
        seen_[token] = seen.empty() ? KeyRange{} : seen;
        if (seen.empty()) continue;
        block.columns = {std::min(block.columns.begin, seen.begin),
                         std::max(block.columns.end, seen.end)};
      }
      if (block.columns.empty()) continue;
      ahead_.flush();
      keys.announce(range.within({origin + kBlockKeys, origin + 2 * kBlockKeys}), ahead_);
      ahead_.spread_over(2 * steps_of_product(tile_.rows(), dim_, kBlockKeys));
      keys.stage_keys(block, keys_);
      score();
      bias.add(block, logits_);
      weigh(softmax);
      keys.stage_values(block, values_);
      add_values(softmax.value_sums());
    }
  }

 private:
  // Calls `body(first row, rows, columns)` for each run of tokens with equal `columns_of(seen)`.
  template <class ColumnsOf, class Body>
  void for_each_run(const ColumnsOf& columns_of, const Body& body) const {
    for (int first = 0, end = 0; first < tile_.tokens; first = end) {
      const KeyRange columns = columns_of(seen_[first]);
      while (end < tile_.tokens && columns_of(seen_[end]).equals(columns)) ++end;
      if (!columns.empty()) body(first * tile_.group, (end - first) * tile_.group, columns);
    }
  }

  void score() {
    for_each_run(std::mem_fn(&KeyRange::whole_vectors), [&](int row, int rows, KeyRange columns) {
      multiply({corner(logits_, row, columns.begin), corner(queries_, row, 0),
                corner(keys_, 0, columns.begin), rows, dim_, columns.size(), /*adds=*/false,
                &ahead_});
    });
  }

  void weigh(const RunningSoftmax& softmax) const {
    for_each_run(std::identity(), [&](int first, int rows, KeyRange columns) HWY_ATTR {
      for (int row = first; row < first + rows; ++row) softmax.weigh(row, logits_[row], columns);
    });
  }

  void add_values(const Matrix& sums) {
    for_each_run(std::identity(), [&](int row, int rows, KeyRange columns) {
      multiply({corner(sums, row, 0), corner(logits_, row, columns.begin),
                corner(values_, columns.begin, 0), rows, columns.size(), padded_, /*adds=*/true,
                &ahead_});
    });
  }

  int dim_;
  int padded_;
  Matrix queries_;
  Matrix logits_;
  Matrix keys_;
  Matrix values_;
  Lookahead ahead_;
  QueryTile tile_{};
  std::array<KeyRange, kMaxTileRows> seen_;  // each token's columns in the current block
};

}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
