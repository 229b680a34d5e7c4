// The exact k largest of a row, by radix selection on keys that order as the scores do. Vector
// compares skip the scores that cannot matter, so only a few reach the histograms.
#if defined(ATTNKIT_CPU_TOP_K_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNKIT_CPU_TOP_K_INL
#undef ATTNKIT_CPU_TOP_K_INL
#else
#define ATTNKIT_CPU_TOP_K_INL
#endif

#include <bit>
#include <numeric>
#include <span>

#include "core/sparse_rules.hpp"
#include "cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {

inline constexpr hn::RebindToSigned<FloatTag> kIntegers;
/// Turns a `score_key` into a signed integer of the same order, and back.
inline constexpr std::uint32_t kKeyBias = 0x80000000;

HWY_INLINE auto load_signed_keys(const float* scores) {
  constexpr std::int32_t kInfinity = 0x7F800000;
  const auto bits = hn::BitCast(kIntegers, load(scores));
  const auto magnitude = hn::And(bits, hn::Set(kIntegers, 0x7FFFFFFF));
  const auto key = hn::IfThenElse(hn::Lt(bits, hn::Zero(kIntegers)), hn::Neg(magnitude), magnitude);
  return hn::IfThenElse(hn::Gt(magnitude, hn::Set(kIntegers, kInfinity)),
                        hn::Set(kIntegers, -kInfinity), key);
}

/// Both ends count.
struct KeySpan {
  std::uint32_t least;
  std::uint32_t most;
};

/// Calls `body(position, key)` in order, for each score whose key is in the span.
template <class Body>
HWY_INLINE void for_each_key(std::span<const float> scores, KeySpan span, const Body& body) {
  const auto least = hn::Set(kIntegers, static_cast<std::int32_t>(span.least ^ kKeyBias));
  const auto most = hn::Set(kIntegers, static_cast<std::int32_t>(span.most ^ kKeyBias));
  const auto count = static_cast<int>(scores.size());
  HWY_ALIGN std::array<std::int32_t, kLanes> lanes;
  int first = 0;
  for (; first + kLanes <= count; first += kLanes) {
    const auto keys = load_signed_keys(&scores[first]);
    const auto inside = hn::Not(hn::Or(hn::Lt(keys, least), hn::Gt(keys, most)));
    std::array<std::uint8_t, 8> bytes{};
    hn::StoreMaskBits(kIntegers, inside, bytes.data());
    hn::Store(keys, kIntegers, lanes.data());
    for (unsigned bits = bytes[0] | bytes[1] << 8; bits != 0; bits &= bits - 1) {
      const int lane = std::countr_zero(bits);
      body(first + lane, static_cast<std::uint32_t>(lanes[lane]) ^ kKeyBias);
    }
  }
  for (; first < count; ++first) {
    const std::uint32_t key = score_key(scores[first]);
    if (key >= span.least && key <= span.most) body(first, key);
  }
}

/// Keys that include the k largest. If the scores fall into k groups, each group's largest reaches
/// the least of those.
inline KeySpan bound_largest(std::span<const float> scores, int k) {
  const int segments = ceil_div(k, kLanes);
  const int vectors = static_cast<int>(scores.size()) / kLanes / segments;
  if (vectors == 0) return {kLowestScoreKey, UINT32_MAX};
  auto least = hn::Set(kIntegers, INT32_MAX);
  const float* next = scores.data();
  for (int segment = 0; segment < segments; ++segment) {
    auto largest = hn::Set(kIntegers, INT32_MIN);
    for (int i = 0; i < vectors; ++i, next += kLanes) {
      largest = hn::Max(largest, load_signed_keys(next));
    }
    least = hn::Min(least, largest);
  }
  const std::int32_t bound = hn::GetLane(hn::MinOfLanes(kIntegers, least));
  return {static_cast<std::uint32_t>(bound) ^ kKeyBias, UINT32_MAX};
}

/// For a row of at most k scores.
inline void list_all(int count, std::span<std::int32_t> list) {
  std::iota(list.begin(), list.begin() + count, 0);
  std::fill(list.begin() + count, list.end(), -1);
}

inline void list_largest(std::span<const float> scores, std::span<std::int32_t> list) {
  constexpr int kDigitBits = 11;
  if (scores.size() <= list.size()) {
    list_all(static_cast<int>(scores.size()), list);
    return;
  }
  // The span narrows to the k-th largest key, and `wanted` counts the winners still inside it.
  auto wanted = static_cast<int>(list.size());
  KeySpan span = bound_largest(scores, wanted);
  while (span.least < span.most) {
    const int shift =
        std::max(0, static_cast<int>(std::bit_width(span.most - span.least)) - kDigitBits);
    std::array<int, 1 << kDigitBits> counts{};
    for_each_key(scores, span, [&, least = span.least](int /*position*/, std::uint32_t key) {
      ++counts[(key - least) >> shift];
    });
    std::uint32_t digit = (span.most - span.least) >> shift;
    for (; counts[digit] < wanted; --digit) wanted -= counts[digit];
    span.least += digit << shift;
    span.most = span.least + std::min(span.most - span.least, (1U << shift) - 1);
  }
  std::int32_t* next = list.data();
  for_each_key(scores, {span.least, UINT32_MAX}, [&](int position, std::uint32_t key) {
    if (key > span.least || wanted-- > 0) *next++ = position;
  });
}

}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
