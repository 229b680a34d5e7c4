// Softmax attention of a tile of queries that share one KV head, a block of keys at a time:
//
//   logits = queries * keys' + bias    weights = exp(logits - shift)    sums += weights * values
//
// Rows are (token, head of the group). For many rows, a block is widened and its keys transposed
// once; a few rows read it where it lies. Blocks start at multiples of kBlockKeys, and a row meets
// exactly the values that it sees, so its bits do not depend on the other rows of the tile. Three
// policies say what is attended:
//
//   Keys        dtype(), and for_each(range, body), which calls body(index, key, value) with the
//               addresses of each key in the range. A key that it leaves out reads as zero.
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
#include <optional>
#include <utility>

#include "cpu/attention_amx-inl.hpp"
#include "cpu/attention_direct-inl.hpp"
#include "cpu/attention_product-inl.hpp"
#include "cpu/attention_softmax-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {

inline constexpr int kBlockKeys = 64;
/// A panel of keys or values stays in L1 beside the rows that pass by.
inline constexpr int kPanelChannels = 64;
/// Enough rows to repay staging a block, and few enough to stay in L2.
inline constexpr int kMaxTileRows = 256;
inline constexpr int kMaxDirectRows = 16;

struct KeyBlock {
  int origin;        // the key in column 0
  KeyRange columns;  // those that some token of the tile sees
};

struct TileShape {
  Target target;
  int tokens;  // at most
  int group;   // query heads per KV head
  int dim;
  int value_dim = dim;  // may differ only if no tile is `whole`

  static int max_tokens(int group) { return std::max(1, kMaxTileRows / group); }
  int rows() const { return tokens * group; }
};

struct QueryTile {
  int first_token;  // a row of the activations
  int tokens;
  int kv_head;
  int group;
  /// Whether its sequence is never cut into tiles. Only then may the number of rows choose the kind
  /// of product, which decides the order of sums.
  bool whole;

  int rows() const { return tokens * group; }
  /// Where a row of the tile lies in activations.
  Elements in(const Rows& activations, int row) const {
    return row_of(activations, first_token + row / group, kv_head * group + row % group);
  }
};

/// The addresses of a block's keys and values.
struct BlockRows {
  std::array<const void*, kBlockKeys> keys;
  std::array<const void*, kBlockKeys> values;
  std::array<const void*, 2 * kBlockKeys> in_order;  // both, as they usually lie in memory
  std::size_t found;

  template <class Keys>
  void locate(const Keys& source, KeyRange range, int origin) {
    keys.fill(kZeroRow.data());
    values.fill(kZeroRow.data());
    std::size_t count = 0;
    source.for_each(range.within({origin, origin + kBlockKeys}),
                    [&](int index, const void* key, const void* value) {
                      in_order[count++] = keys[index - origin] = key;
                      in_order[count++] = values[index - origin] = value;
                    });
    found = count;
  }
};

class AttentionLoop {
 public:
  AttentionLoop(Arena& arena, TileShape shape)
      : dim_(shape.dim),
        value_dim_(shape.value_dim),
        padded_(round_up(shape.dim, kLanes)),
        queries_(skewed_matrix(arena, shape.rows(), padded_)),
        logits_(arena, round_up(shape.rows(), 2 * amx::kLines), kBlockKeys),
        panel_(skewed_matrix(arena, kBlockKeys, kPanelChannels)) {
#if HWY_TARGET == HWY_AVX3
    if (shape.target == Target::kAmx && AmxProducts::takes(dim_, value_dim_)) {
      amx_.emplace(arena, shape.rows(), dim_, value_dim_);
    } else if (shape.target == Target::kAvx512Bf16 && dim_ % 2 == 0) {
      query_pairs_ = skewed_matrix(arena, shape.rows(), dim_ / 2);
    }
#endif
  }

  /// `attend` reads them, since the keys' type decides the form that they take.
  void set_queries(const QueryTile& tile, const Rows& q, float scale) {
    tile_ = tile;
    q_ = q;
    scale_ = scale;
    direct_ = tile.whole && tile.rows() <= kMaxDirectRows && dim_ % (kMaxDirectWidth * kLanes) == 0;
    staged_for_.reset();
  }

  /// Adds the keys in `range`, which must all be readable, to `softmax`. Keys in several segments
  /// take one call each.
  template <class Keys, class Visibility, class Bias>
  void attend(KeyRange range, const Keys& keys, const Visibility& visibility, const Bias& bias,
              const RunningSoftmax& softmax) {
    dtype_ = keys.dtype();
    if (std::exchange(staged_for_, dtype_) != dtype_) stage_queries();
#if HWY_TARGET == HWY_AVX3
    std::optional<amx::Session> session;
    if (amx_ && scores_in_bf16()) session.emplace();
#endif
    int origin = range.begin - range.begin % kBlockKeys;
    BlockRows* current = &located_[0];
    BlockRows* next = &located_[1];
    next->locate(keys, range, origin);
    look_ahead(*next);
    for (; origin < range.end; origin += kBlockKeys) {
      ahead_.flush();
      std::swap(current, next);
      next->locate(keys, range, origin + kBlockKeys);
      look_ahead(*next);
      const KeyBlock block = see(range, origin, visibility);
      if (block.columns.empty()) continue;
#if HWY_TARGET == HWY_AVX3
      if (session) {
        score_on_amx(*current);
        bias.add(block, logits_);
        weigh_and_add_on_amx(*current, softmax);
        continue;
      }
#endif
      direct_ ? score_directly(*current) : score_staged(*current, block.columns);
      bias.add(block, logits_);
      weigh(softmax);
      direct_ ? add_values_directly(*current, softmax.value_sums())
              : add_values_staged(*current, block.columns, softmax.value_sums());
    }
  }

 private:
  static_assert(kPanelChannels == kBlockKeys, "one panel serves keys and values");

  bool scores_in_pairs() const {
#if HWY_TARGET == HWY_AVX3
    return query_pairs_ && scores_in_bf16();
#else
    return false;
#endif
  }

  void stage_queries() {
    for (int row = 0; row < tile_.rows(); ++row) {
      const Elements given = tile_.in(q_, row);
#if HWY_TARGET == HWY_AVX3
      if (scores_in_bf16()) {
        if (amx_) amx_->stage_query(row, given.data);
        if (query_pairs_) std::memcpy((*query_pairs_)[row], given.data, dim_ * sizeof(Bf16));
        continue;
      }
#endif
      float* const query = queries_[row];
      load_row(given, dim_, query, padded_);
      for (int i = 0; i < padded_; i += kLanes) {
        store(hn::Mul(load(query + i), splat(scale_)), query + i);
      }
    }
  }

  void look_ahead(const BlockRows& rows) {
    const bool in_pairs = scores_in_pairs();
    const int depth = padded_ + padded_ / (in_pairs ? 2 : 1);  // of both products
    // A staged block needs L1 for its panel.
    ahead_ = Lookahead({rows.in_order.data(), rows.found}, dim_ * static_cast<int>(size_of(dtype_)),
                       tile_.rows() * kBlockKeys * depth / kLanes, /*into_l1=*/direct_ && in_pairs);
  }

  template <class Visibility>
  KeyBlock see(KeyRange range, int origin, const Visibility& visibility) {
    const KeyRange in_block = range.within({origin, origin + kBlockKeys});
    KeyRange any{kBlockKeys, 0};
    for (int token = 0; token < tile_.tokens; ++token) {
      const KeyRange seen = visibility.visible(token).within(in_block).relative_to(origin);
      seen_[token] = seen.empty() ? KeyRange{} : seen;
      if (!seen.empty()) any = {std::min(any.begin, seen.begin), std::max(any.end, seen.end)};
    }
    return {origin, any};
  }

  // That many `channels` of each of these columns' rows, from `first` on.
  RowList list(const std::array<const void*, kBlockKeys>& rows, KeyRange columns, int first,
               int channels) const {
    return {&rows[columns.begin], columns.size(), first, channels, dtype_};
  }

  // Calls `body(first row, rows, columns)` for each run of tokens with equal `columns_of(seen)`.
  template <class ColumnsOf, class Body>
  void for_each_run(const ColumnsOf& columns_of, const Body& body) const {
    for (int first = 0, end = 0; first < tile_.tokens; first = end) {
      const KeyRange columns = columns_of(seen_[first]);
      while (end < tile_.tokens && columns_of(seen_[end]).equals(columns)) ++end;
      if (!columns.empty()) body(first * tile_.group, (end - first) * tile_.group, columns);
    }
  }

  void score_staged(const BlockRows& block, KeyRange all_columns) {
    const KeyRange staged = all_columns.whole_vectors();
#if HWY_TARGET == HWY_AVX3
    if (scores_in_pairs()) {
      score_panels<PairProduct>(*query_pairs_, key_pairs(block, staged), staged.begin);
      return;
    }
#endif
    score_panels<FloatInputs>(queries_, list(block.keys, staged, 0, dim_), staged.begin);
  }

  template <class Product>
  void score_panels(const Matrix& queries, RowList keys, int first_column) {
    for (const int depth = keys.dim; keys.first < depth; keys.first += kPanelChannels) {
      keys.dim = std::min(kPanelChannels, depth - keys.first);
      transpose_rows(keys, corner(panel_, 0, first_column));
      for_each_run(std::mem_fn(&KeyRange::whole_vectors), [&](int row, int rows, KeyRange columns) {
        multiply<Product>({corner(logits_, row, columns.begin), corner(queries, row, keys.first),
                           corner(panel_, 0, columns.begin), rows, keys.dim, columns.size(),
                           /*adds=*/keys.first > 0, &ahead_, scale_});
      });
    }
  }

  void score_directly(const BlockRows& block) {
    const auto whole_tiles = [](KeyRange seen) { return seen.rounded_out(kMaxDirectWidth); };
    for_each_run(whole_tiles, [&](int row, int rows, KeyRange columns) {
#if HWY_TARGET == HWY_AVX3
      if (scores_in_pairs()) {
        return run_direct_tiles<DirectScores<PairProduct>, float>(
            {corner(logits_, row, columns.begin), corner(*query_pairs_, row, 0), rows,
             key_pairs(block, columns), &ahead_, scale_},
            0);
      }
#endif
      multiply_directly<DirectScores<FloatInputs>>({corner(logits_, row, columns.begin),
                                                    corner(queries_, row, 0), rows,
                                                    list(block.keys, columns, 0, dim_), &ahead_});
    });
  }

  void weigh(const RunningSoftmax& softmax) const {
    for_each_run(std::identity(), [&](int first, int rows, KeyRange columns) HWY_ATTR {
      for (int row = first; row < first + rows; ++row) softmax.weigh(row, logits_[row], columns);
    });
  }

  void add_values_staged(const BlockRows& block, KeyRange staged, const Matrix& sums) {
    for (int first = 0; first < value_dim_; first += kPanelChannels) {
      const RowList values =
          list(block.values, staged, first, std::min(kPanelChannels, value_dim_ - first));
      widen_rows(values, corner(panel_, staged.begin, 0));
      for_each_run(std::identity(), [&](int row, int rows, KeyRange columns) {
        multiply({corner(sums, row, first), corner(logits_, row, columns.begin),
                  corner(panel_, columns.begin, 0), rows, columns.size(),
                  round_up(values.dim, kLanes), /*adds=*/true, &ahead_});
      });
    }
  }

  void add_values_directly(const BlockRows& block, const Matrix& sums) {
    for_each_run(std::identity(), [&](int row, int rows, KeyRange columns) {
      multiply_directly<DirectValues>({corner(sums, row, 0), corner(logits_, row, columns.begin),
                                       rows, list(block.values, columns, 0, dim_), &ahead_});
    });
  }

#if HWY_TARGET == HWY_AVX3
  bool scores_in_bf16() const {
    return (query_pairs_ || (amx_ && !direct_)) && q_.dtype == DType::kBF16 &&
           dtype_ == DType::kBF16;
  }

  RowList key_pairs(const BlockRows& block, KeyRange columns) const {
    RowList pairs = list(block.keys, columns, 0, dim_ / 2);
    pairs.dtype = DType::kF32;  // which is moved bit for bit
    return pairs;
  }

  // Calls `body(first row, rows)` for each strip in which some row sees the block.
  template <class Body>
  void for_each_strip(const Body& body) {
    static_assert(AmxProducts::kKeys == kBlockKeys);
    for (int first = 0; first < tile_.rows(); first += AmxProducts::kStripRows) {
      const int rows = std::min(AmxProducts::kStripRows, tile_.rows() - first);
      ahead_.keep_pace(rows * kBlockKeys * (padded_ / kLanes));
      if (!all_rows_see(first, rows, 0)) body(first, rows);
    }
  }

  bool all_rows_see(int first, int rows, int keys) const {
    return std::all_of(seen_.begin() + first / tile_.group,
                       seen_.begin() + ceil_div(first + rows, tile_.group),
                       [keys](KeyRange seen) { return seen.size() == keys; });
  }

  void score_on_amx(const BlockRows& block) {
    amx_->stage_keys(block.keys.data());
    for_each_strip([&](int first, int rows) { amx_->score(first, rows, scale_, logits_); });
  }

  void weigh_and_add_on_amx(const BlockRows& block, const RunningSoftmax& softmax) {
    const bool left_out = amx_->stage_values(block.values.data());
    for_each_strip([&](int first, int rows) HWY_ATTR {
      const bool whole = !left_out && all_rows_see(first, rows, kBlockKeys);
      for (int row = first; row < first + rows; ++row) {
        float* const weights = logits_[row];
        if (whole) {  // constant bounds let the loops unroll
          softmax.weigh(row, weights, {0, kBlockKeys});
          amx_->stage_weights(row - first, weights, {0, kBlockKeys});
          continue;
        }
        const KeyRange columns = seen_[row / tile_.group];
        if (!columns.empty()) softmax.weigh(row, weights, columns);
        amx_->stage_weights(row - first, weights, columns);
        if (!left_out) continue;
        amx_->add_non_finite(block.values.data(), weights, columns, softmax.value_sums()[row]);
      }
      amx_->add_values(rows, corner(softmax.value_sums(), first, 0));
    });
  }

  std::optional<AmxProducts> amx_;
  std::optional<Matrix> query_pairs_;  // unscaled
#endif

  int dim_;
  int value_dim_;
  int padded_;
  Matrix queries_;
  Matrix logits_;
  Matrix panel_;
  QueryTile tile_{};
  Rows q_;
  std::optional<DType> staged_for_;  // the type of the keys
  float scale_ = 0;
  bool direct_ = false;
  DType dtype_ = DType::kF32;
  std::array<BlockRows, 2> located_;
  Lookahead ahead_;
  std::array<KeyRange, kMaxTileRows> seen_;  // each token's columns in the current block
};

}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
