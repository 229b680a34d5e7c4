// A block of listed latent rows, staged once to serve as both keys and values. The two forms share
// an interface: `set_queries`, and then for each block `stage`, `score` and `add_values`.
#if defined(ATTNKIT_CPU_SPARSE_BLOCKS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNKIT_CPU_SPARSE_BLOCKS_INL
#undef ATTNKIT_CPU_SPARSE_BLOCKS_INL
#else
#define ATTNKIT_CPU_SPARSE_BLOCKS_INL
#endif

#include "cpu/attention_product-inl.hpp"
#include "cpu/sparse_pairs-inl.hpp"
#include "cpu/sparse_rows-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {

inline constexpr int kListedKeys = 48;
static_assert(kListedKeys % kLanes == 0);

/// In fp32, with the scales applied.
class WidenedBlock {
 public:
  /// `most_heads` is a multiple of kLanes.
  WidenedBlock(Arena& arena, const SparseAttentionCall& call, int most_heads)
      : call_(call),
        width_(call.cache.latent + call.cache.rotary),
        queries_(skewed_matrix(arena, round_up(width_, kLanes), most_heads)),
        keys_(skewed_matrix(arena, kListedKeys, width_ + kLanes)) {}

  void set_queries(int row, int first_head, int heads) {
    heads_ = heads;
    fill_columns(heads, width_, keys_, queries_, [&](int i, float* to) {
      const auto load_part = [&](const Rows& q, int count, int first) {
        widen(address_of(q, row, first_head + i), q.dtype, count, call_.scale, to + first);
      };
      load_part(call_.q_latent, call_.cache.latent, 0);
      load_part(call_.q_rotary, call_.cache.rotary, call_.cache.latent);
    });
  }

  void stage(std::span<const void* const> rows) {
    count_ = 0;
    for (const void* row : rows) widen_latent(call_.cache, row, keys_[count_++]);
  }

  /// `logits` is [key][head].
  void score(const Matrix& logits, Lookahead& ahead) const {
    for (int first = 0; first < width_; first += kStripChannels) {
      multiply({logits, corner(keys_, 0, first), corner(queries_, first, 0), count_,
                std::min(kStripChannels, width_ - first), round_up(heads_, kLanes),
                /*adds=*/first > 0, &ahead});
    }
  }

  /// `weights` is [head][key].
  void add_values(const Matrix& weights, const Matrix& sums, Lookahead& ahead) const {
    multiply({sums, weights, keys_, heads_, count_, round_up(call_.cache.latent, kLanes),
              /*adds=*/true, &ahead});
  }

 private:
  // A strip of the queries this deep stays in L1 while the keys pass by.
  static constexpr int kStripChannels = 192;

  const SparseAttentionCall& call_;
  int width_;
  Matrix queries_;  // [channel][head]
  Matrix keys_;
  int heads_ = 0;
  int count_ = 0;
};

#if HWY_TARGET == HWY_AVX3
/// In bf16 pairs, without the scales, which would round them. The logits take those after each
/// strip, and the values as they are widened into L1, a panel at a time.
class PairedBlock {
 public:
  PairedBlock(Arena& arena, const SparseAttentionCall& call, int most_heads)
      : call_(call),
        depth_(ceil_div(call.cache.latent + call.cache.rotary, 2)),
        queries_(skewed_matrix(arena, round_up(depth_, kLanes), most_heads)),
        keys_(skewed_matrix(arena, kListedKeys, depth_ + kLanes)),
        scales_(arena, ceil_div(depth_, kStripPairs), kListedKeys),
        panel_(arena, kListedKeys, kPanelChannels) {}

  void set_queries(int row, int first_head, int heads) {
    heads_ = heads;
    fill_columns(heads, depth_, keys_, queries_, [&](int i, float* to) {
      const auto copy_part = [&](const Rows& q, int count, int first) {
        copy_as_bf16(address_of(q, row, first_head + i), q.dtype, count, halves_of(to) + first);
      };
      to[depth_ - 1] = 0;  // after an odd latent, neither copy may reach the last half
      copy_part(call_.q_latent, call_.cache.latent, 0);
      copy_part(call_.q_rotary, call_.cache.rotary, call_.cache.latent);
    });
    // Only the blocks of a BlockScaledRow replace this.
    std::fill(scales_[0], scales_[ceil_div(depth_, kStripPairs)], call_.cache.scale);
  }

  void stage(std::span<const void* const> rows) {
    const LatentPool& cache = call_.cache;
    count_ = static_cast<int>(rows.size());
    for (int key = 0; key < count_; ++key) {
      Bf16* const to = halves_of(keys_[key]);
      if (cache.dtype != DType::kU8) {
        copy_as_bf16(rows[key], cache.dtype, cache.latent + cache.rotary, to);
        continue;
      }
      const auto* bytes = static_cast<const std::byte*>(rows[key]);
      copy_as_bf16(bytes, DType::kF8E4M3, Row::kLatent, to);
      copy_as_bf16(bytes + Row::kRotaryAt, DType::kBF16, Row::kRotary, to + Row::kLatent);
      const auto* scales = reinterpret_cast<const float*>(bytes + Row::kScalesAt);
      for (int strip = 0; strip < Row::kLatent / Row::kBlock; ++strip) {
        scales_[strip][key] = scales[strip];
      }
    }
  }

  void score(const Matrix& logits, Lookahead& ahead) const {
    for (int first = 0; first < depth_; first += kStripPairs) {
      multiply<PairProduct>({logits, corner(keys_, 0, first), corner(queries_, first, 0), count_,
                             std::min(kStripPairs, depth_ - first), round_up(heads_, kLanes),
                             /*adds=*/first > 0, &ahead, call_.scale,
                             scales_[first / kStripPairs]});
    }
  }

  void add_values(const Matrix& weights, const Matrix& sums, Lookahead& ahead) const {
    const int channels = round_up(call_.cache.latent, kLanes);
    for (int first = 0; first < channels; first += kPanelChannels) {
      const int columns = std::min(kPanelChannels, channels - first);
      widen_panel(first, columns);
      multiply({corner(sums, 0, first), weights, panel_, heads_, count_, columns, /*adds=*/true,
                &ahead});
    }
  }

 private:
  using Row = BlockScaledRow;
  static constexpr int kStripPairs = Row::kBlock / 2;
  static constexpr int kPanelChannels = kTileVectors * kLanes;
  static_assert(Row::kBlock % kPanelChannels == 0, "a panel has one scale for each key");

  // Whole vectors of one type, so it leaves out the checks that `widen` would make for each key.
  void widen_panel(int first, int columns) const {
    const float* scales = scales_[first / Row::kBlock];
    const Matrix keys = keys_;
    const Matrix panel = panel_;
    for (int key = 0, count = count_; key < count; ++key) {
      const Bf16* from = halves_of(keys[key]) + first;
      const Vec scale = splat(scales[key]);
      for (int i = 0; i < kPanelChannels && i < columns; i += kLanes) {
        store(hn::Mul(load(from + i), scale), panel[key] + i);
      }
    }
  }

  const SparseAttentionCall& call_;
  int depth_;
  Matrix queries_;  // [pair][head]
  Matrix keys_;
  Matrix scales_;  // [strip][key]
  Matrix panel_;
  int heads_ = 0;
  int count_ = 0;
};
#endif

}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
