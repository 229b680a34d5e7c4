// The attention loop's policies for a paged cache, where a key's index is its position.
#if defined(ATTNKIT_CPU_ATTENTION_POLICIES_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNKIT_CPU_ATTENTION_POLICIES_INL
#undef ATTNKIT_CPU_ATTENTION_POLICIES_INL
#else
#define ATTNKIT_CPU_ATTENTION_POLICIES_INL
#endif

#include "core/attention_calls.hpp"
#include "cpu/attention_loop-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {

/// One KV head of one sequence.
struct PagedKeys {
  const KvPools& cache;
  int sequence;
  int kv_head;

  DType dtype() const { return cache.keys.dtype; }

  template <class Body>
  void for_each(KeyRange positions, const Body& body) const {
    const auto size = static_cast<std::int64_t>(size_of(dtype()));
    const auto address = [&](const PagedPool& pool, PageSlot slot) {
      return static_cast<const std::byte*>(pool.data) + pool.offset(slot, kv_head) * size;
    };
    const std::int64_t key_step = cache.keys.token_stride * size;
    const std::int64_t value_step = cache.values.token_stride * size;
    for (int first = positions.begin, count = 0; first < positions.end; first += count) {
      const PageSlot slot = cache.pages.locate(sequence, first);
      count = std::min(positions.end - first, cache.pages.page_size - slot.token);
      if (!slot.valid()) continue;
      const std::byte* key = address(cache.keys, slot);
      const std::byte* value = address(cache.values, slot);
      for (int i = 0; i < count; ++i) body(first + i, key + i * key_step, value + i * value_step);
    }
  }
};

struct CausalWindow {
  const PagedAttentionCall& call;
  int first_position;

  KeyRange visible(int token) const {
    return {call.first_key(first_position + token), first_position + token + 1};
  }
};

/// A bias by distance, from coefficients and profiles or from a table, or none.
class DistanceBias {
 public:
  DistanceBias(Arena& arena, const BiasPart& part, TileShape shape)
      : part_(part),
        padded_(round_up(part.profiles, kLanes)),
        coefficients_(arena, shape.rows(), padded_),
        band_(skewed_matrix(arena, padded_, kBlockKeys + round_up(shape.tokens, kLanes))) {}

  void start(const QueryTile& tile, int first_position) {
    tile_ = tile;
    first_position_ = first_position;
    if (part_.kind != BiasPart::Kind::kCoefficients) return;
    for (int row = 0; row < tile.rows(); ++row) {
      load_row(tile.in(part_.rows, row), part_.profiles, coefficients_[row], padded_);
    }
  }

  void add(const KeyBlock& block, const Matrix& logits) const {
    const int nearest = first_position_ - (block.origin + block.columns.end - 1);
    if (part_.kind == BiasPart::Kind::kNone || nearest >= part_.extent) return;
    if (part_.kind == BiasPart::Kind::kCoefficients) stage_band(block);
    for (int token = 0; token < tile_.tokens; ++token) {
      const int own_column = first_position_ + token - block.origin;
      const KeyRange columns =
          block.columns.within({own_column + 1 - part_.extent, own_column + 1});
      if (columns.empty()) continue;
      if (part_.kind == BiasPart::Kind::kCoefficients) {
        add_profiles(token, columns.whole_vectors(), logits);
      } else {
        add_table(token, columns, own_column, logits);
      }
    }
  }

 private:
  // Column c of the band has the profiles at the distance from the tile's last token to the
  // block's column c. Each earlier token finds its own one column further right.
  void stage_band(const KeyBlock& block) const {
    const int count = round_up(kBlockKeys + tile_.tokens - 1, kLanes);
    const int farthest = first_position_ + tile_.tokens - 1 - block.origin;
    const Elements profiles{const_cast<void*>(part_.profile_rows), part_.rows.dtype};
    std::array<const void*, kBlockKeys + kMaxTileRows> rows;
    for (int column = 0; column < count; ++column) {
      const std::int64_t distance = farthest - column;
      rows[column] = kZeroRow.data();
      if (distance >= 0 && distance < part_.extent) {
        rows[column] = (profiles + distance * part_.profiles).data;
      }
    }
    transpose_rows({rows.data(), count, 0, part_.profiles, profiles.dtype}, band_);
  }

  void add_profiles(int token, KeyRange columns, const Matrix& logits) const {
    const int row = token * tile_.group;
    multiply({corner(logits, row, columns.begin), corner(coefficients_, row, 0),
              corner(band_, 0, columns.begin + tile_.tokens - 1 - token), tile_.group,
              part_.profiles, columns.size(), /*adds=*/true});
  }

  void add_table(int token, KeyRange columns, int own_column, const Matrix& logits) const {
    const int last = columns.end - 1;
    HWY_ALIGN std::array<float, kBlockKeys> entries;
    for (int row = token * tile_.group; row < (token + 1) * tile_.group; ++row) {
      load_row(tile_.in(part_.rows, row) + (own_column - last), columns.size(), entries.data(), 0);
      for (int i = 0; i < columns.size(); ++i) logits[row][last - i] += entries[i];
    }
  }

  static_assert(kMaxProfiles <= kZeroRow.size());

  const BiasPart& part_;
  int padded_;
  Matrix coefficients_;
  Matrix band_;  // [profile][column]
  QueryTile tile_{};
  int first_position_ = 0;
};

}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
