// The attention loop's policies for a step with a mask. A key's index is its place in its segment,
// and the mask is read as one bit for each key, a word for each block.
#if defined(ATTNKIT_CPU_MASK_POLICIES_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNKIT_CPU_MASK_POLICIES_INL
#undef ATTNKIT_CPU_MASK_POLICIES_INL
#else
#define ATTNKIT_CPU_MASK_POLICIES_INL
#endif

#include <bit>

#include "core/static_calls.hpp"
#include "cpu/attention_loop-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {

using KeyBits = std::uint64_t;
using Segment = MaskedAttentionCall::Segment;
static_assert(kBlockKeys == std::numeric_limits<KeyBits>::digits);

inline KeyBits bits_of(KeyRange columns) {
  return columns.empty() ? 0 : ~KeyBits{0} >> (kBlockKeys - columns.size()) << columns.begin;
}

template <class Body>
HWY_INLINE void for_each_bit(KeyBits bits, const Body& body) {
  for (; bits != 0; bits &= bits - 1) body(std::countr_zero(bits));
}

/// From the first to the last key that is set in these blocks.
inline KeyRange span_of(const KeyBits* words, KeyRange blocks) {
  while (!blocks.empty() && words[blocks.begin] == 0) ++blocks.begin;
  while (!blocks.empty() && words[blocks.end - 1] == 0) --blocks.end;
  if (blocks.empty()) return {};
  return {blocks.begin * kBlockKeys + std::countr_zero(words[blocks.begin]),
          blocks.end * kBlockKeys - std::countl_zero(words[blocks.end - 1])};
}

/// Which of `count` mask entries, a block at most, are 0.
inline KeyBits visible_bits(Elements entries, int count) {
  HWY_ALIGN std::array<float, kBlockKeys> values;
  load_row(entries, count, values.data(), kBlockKeys);
  KeyBits word = 0;
  for (int i = 0; i < kBlockKeys; i += kLanes) {
    KeyBits lanes = 0;
    hn::StoreMaskBits(kFloats, hn::Eq(load(&values[i]), zero()),
                      reinterpret_cast<std::uint8_t*>(&lanes));
    word |= lanes << i;
  }
  return word & bits_of({0, count});
}

/// One KV head of one sequence. Keys that are not `wanted` are left out, as they may hold NaN.
struct SegmentKeys {
  const Segment& segment;
  int sequence;
  int kv_head;
  int dim;
  const KeyBits* wanted;
  /// Two blocks of keys, for those that are stored transposed: the loop looks one block ahead.
  void* staging;

  DType dtype() const { return segment.keys.dtype; }

  /// `range` lies in one block.
  template <class Body>
  void for_each(KeyRange range, const Body& body) const {
    if (range.empty()) return;
    const int block = range.begin / kBlockKeys;
    const int origin = block * kBlockKeys;
    const auto first = [&](const StridedPool& pool) {
      return Elements{pool.data, pool.dtype} + pool.offset({sequence, origin}, kv_head);
    };
    Elements keys = first(segment.keys);
    std::int64_t key_stride = segment.keys.token_stride;
    if (segment.keys.channel_stride != 1) {
      keys = stage(keys, block, range.relative_to(origin));
      key_stride = dim;
    }
    const Elements values = first(segment.values);
    for_each_bit(wanted[block] & bits_of(range.relative_to(origin)), [&](int column) {
      body(origin + column, (keys + column * key_stride).data,
           (values + column * segment.values.token_stride).data);
    });
  }

 private:
  Elements stage(Elements keys, int block, KeyRange columns) const {
    const Elements rows = Elements{staging, dtype()} + block % 2 * kBlockKeys * dim;
    const std::int64_t channel_stride = segment.keys.channel_stride;
    keys.visit([=, width = dim]<class T>(const T* from) HWY_ATTR {
      T* const to = static_cast<T*>(rows.data);
      for (int i = 0; i < width; ++i) {
        for (int column = columns.begin; column < columns.end; ++column) {
          to[column * width + i] = from[i * channel_stride + column];
        }
      }
    });
    return rows;
  }
};

/// What each token of a tile sees in one segment. It is both the Visibility, which gives each token
/// the span of its keys, and the Bias, which hides the holes in that span.
class TileMask {
 public:
  enum class Hidden : std::uint8_t {
    kSkipped,
    kMeasured,  // all scores lower their row's entry of `lowest`
    kLowered,   // hidden scores become that entry less the margin
  };

  /// `words` is the first token's row of bits, and the rows lie `stride` apart.
  TileMask(const KeyBits* words, std::int64_t stride, const QueryTile& tile, KeyRange range,
           Hidden hidden, float* lowest)
      : words_(words), stride_(stride), tile_(tile), hidden_(hidden), lowest_(lowest) {
    const KeyRange blocks{range.begin / kBlockKeys, ceil_div(range.end, kBlockKeys)};
    for (int token = 0; token < tile.tokens; ++token) {
      spans_[token] = hidden == Hidden::kSkipped ? span_of(words + token * stride, blocks) : range;
    }
  }

  KeyRange visible(int token) const { return spans_[token]; }

  void add(const KeyBlock& block, const Matrix& logits) const {
    for (int token = 0; token < tile_.tokens; ++token) {
      const KeyBits span = bits_of(spans_[token].relative_to(block.origin).within(block.columns));
      const KeyBits holes = span & ~words_[token * stride_ + block.origin / kBlockKeys];
      for (int row = token * tile_.group; row < (token + 1) * tile_.group; ++row) {
        float* const scores = logits[row];
        if (hidden_ == Hidden::kMeasured) {
          for_each_bit(span, [&](int at) { lowest_[row] = std::min(lowest_[row], scores[at]); });
        } else if (holes != 0) {
          const float value = hidden_ == Hidden::kSkipped
                                  ? kMinusInfinity
                                  : lowest_[row] - MaskedAttentionCall::kHiddenMargin;
          for_each_bit(holes, [&](int at) { scores[at] = value; });
        }
      }
    }
  }

 private:
  const KeyBits* words_;
  std::int64_t stride_;
  const QueryTile& tile_;
  Hidden hidden_;
  float* lowest_;
  std::array<KeyRange, kMaxTileRows> spans_;
};

}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
