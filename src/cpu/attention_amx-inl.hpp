// The attention loop's two products on AMX, for bf16 queries, keys and values. Nothing is rounded:
// the scale follows the first product, and each weight enters the second as three bf16 parts.
#if defined(ATTNKIT_CPU_ATTENTION_AMX_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNKIT_CPU_ATTENTION_AMX_INL
#undef ATTNKIT_CPU_ATTENTION_AMX_INL
#else
#define ATTNKIT_CPU_ATTENTION_AMX_INL
#endif

#include "cpu/amx_square-inl.hpp"
#include "cpu/attention_softmax-inl.hpp"

#if HWY_TARGET == HWY_AVX3
HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {

/// Takes a block of 64 keys through strips of 32 rows. The thread must be in an amx::Session.
class AmxProducts {
 public:
  static constexpr int kKeys = 64;
  static constexpr int kStripRows = Square::kSide;

  static bool takes(int dim, int value_dim) {
    return dim % amx::kStepInputs == 0 && value_dim % Square::kSide == 0;
  }

  AmxProducts(Arena& arena, int rows, int dim, int value_dim)
      : steps_(dim / amx::kStepInputs),
        value_dim_(value_dim),
        queries_(arena.take_array<std::byte>(ceil_div(rows, kStripRows) * steps_ * kStripBytes)),
        keys_(arena.take_array<std::byte>(sizeof(Bf16) * kKeys * dim)),
        values_(arena.take_array<std::byte>(sizeof(Bf16) * kKeys * value_dim)),
        weights_(arena.take_array<std::byte>(kKeySteps * kParts * kStripBytes)),
        sums_(arena, kStripRows, value_dim) {}

  void stage_query(int row, const void* query) const {
    std::byte* to = queries_ + row / kStripRows * steps_ * kStripBytes;
    to += std::int64_t{row % kStripRows} * amx::kLineBytes;
    for (std::int64_t step = 0; step < steps_; ++step) {
      std::memcpy(to + step * kStripBytes,
                  static_cast<const std::byte*>(query) + step * amx::kLineBytes, amx::kLineBytes);
    }
  }

  /// Transposes pairs of channels, into [16 keys][step].
  void stage_keys(const void* const* keys) const {
    auto* to = reinterpret_cast<float*>(keys_);
    for (int first = 0; first < kKeys; first += kLanes) {
      for (std::int64_t step = 0; step < steps_; ++step) {
        Vec square[kLanes];
        for (int key = 0; key < kLanes; ++key) {
          square[key] = load(static_cast<const float*>(keys[first + key]) + step * kLanes);
        }
        transpose(square);
        for (int line = 0; line < kLanes; ++line, to += kLanes) store(square[line], to);
      }
    }
  }

  /// The logits of the strip that starts at `row`. They have room for a whole strip.
  void score(int row, int rows, float scale, const Matrix& logits) const {
    const std::byte* queries = queries_ + row / kStripRows * steps_ * kStripBytes;
    const std::int64_t panel = steps_ * amx::kTileBytes;
    for (int key = 0; key < kKeys; key += Square::kSide) {
      const std::byte* keys = keys_ + key / kLanes * panel;
      Square::clear();
      for (std::int64_t step = 0; step < steps_; ++step, keys += amx::kTileBytes) {
        Square::add(queries + step * kStripBytes, keys, keys + panel);
      }
      Square::store(logits[row] + key, logits.stride);
    }
    for (int at = row; at < row + rows; ++at) {
      float* const line = logits[at];
      for (int i = 0; i < kKeys; i += kLanes)
        store(hn::Mul(load(line + i), splat(scale)), line + i);
    }
  }

  /// Pairs each key with the 16th after it, into [16 channels][step]. A zero weight would not stop
  /// a value that is not finite, so those become zero; returns whether there was one.
  bool stage_values(const void* const* values) const {
    auto* to = reinterpret_cast<float*>(values_);
    auto all_finite = hn::Eq(zero(), zero());
    const auto finite = [&](int key, int channel) HWY_ATTR {
      const Vec value = load(static_cast<const Bf16*>(values[key]) + channel);
      const auto is_finite = hn::IsFinite(value);
      all_finite = hn::And(all_finite, is_finite);
      return hn::IfThenElseZero(is_finite, value);
    };
    for (int channel = 0; channel < value_dim_; channel += kLanes) {
      for (int first = 0; first < kKeys; first += amx::kStepInputs) {
        for (int key = first; key < first + kLanes; ++key, to += kLanes) {
          store(pair(finite(key, channel), finite(key + kLanes, channel)), to);
        }
      }
    }
    return !hn::AllTrue(kFloats, all_finite);
  }

  /// For a row of the strip, whose weights outside `columns` count as zero.
  HWY_INLINE void stage_weights(int row, const float* weights, KeyRange columns) const {
    const auto seen = [&](int at) HWY_ATTR {
      if (columns.size() == kKeys) return load(weights + at);
      const auto before = [&](int end) HWY_ATTR {
        return hn::FirstN(kFloats, std::clamp(end - at, 0, kLanes));
      };
      return hn::IfThenElseZero(hn::AndNot(before(columns.begin), before(columns.end)),
                                load(weights + at));
    };
    std::byte* to = weights_ + std::int64_t{row} * amx::kLineBytes;
    for (int key = 0; key < kKeys; key += amx::kStepInputs) {
      Vec low = seen(key);
      Vec high = seen(key + kLanes);
      for (int part = 0; part < kParts; ++part, to += kStripBytes) {
        store(pair(low, high), reinterpret_cast<float*>(to));
        low = hn::Sub(low, leading_part(low));
        high = hn::Sub(high, leading_part(high));
      }
    }
  }

  /// Adds the staged weights times the staged values to the first `rows` rows.
  void add_values(int rows, const Matrix& totals) const {
    constexpr std::int64_t kPanel = kKeySteps * amx::kTileBytes;
    for (int channel = 0; channel < value_dim_; channel += Square::kSide) {
      const std::byte* values = values_ + channel / kLanes * kPanel;
      Square::clear();
      for (int step = 0; step < kKeySteps; ++step, values += amx::kTileBytes) {
        const std::byte* weights = weights_ + step * kParts * kStripBytes;
        Square::add(weights + 2 * kStripBytes, values, values + kPanel);
        Square::add_again(weights + kStripBytes);
        Square::add_again(weights);
      }
      Square::store(sums_[0] + channel, sums_.stride);
    }
    for (int row = 0; row < rows; ++row) {
      float* const total = totals[row];
      const float* const sum = sums_[row];
      for (int i = 0, end = value_dim_; i < end; i += kLanes) {
        store(hn::Add(load(total + i), load(sum + i)), total + i);
      }
    }
  }

  /// What `stage_values` left out, for one row.
  void add_non_finite(const void* const* values, const float* weights, KeyRange columns,
                      float* total) const {
    for (int key = columns.begin; key < columns.end; ++key) {
      for (int i = 0; i < value_dim_; i += kLanes) {
        const Vec value = load(static_cast<const Bf16*>(values[key]) + i);
        const Vec left_out = hn::IfThenZeroElse(hn::IsFinite(value), value);
        store(hn::MulAdd(splat(weights[key]), left_out, load(total + i)), total + i);
      }
    }
  }

 private:
  static constexpr std::int64_t kStripBytes = 2 * amx::kTileBytes;
  static constexpr std::int64_t kKeySteps = kKeys / amx::kStepInputs;
  static constexpr int kParts = 3;

  // The leading parts of two vectors, lane by lane.
  static HWY_INLINE Vec pair(Vec low, Vec high) {
    const auto shifted = hn::ShiftRight<16>(hn::BitCast(kWords, low));
    return hn::Or(hn::BitCast(kFloats, shifted), leading_part(high));
  }

  std::int64_t steps_;
  int value_dim_;
  std::byte* queries_;  // [strip][step][row]
  std::byte* keys_;
  std::byte* values_;
  std::byte* weights_;  // [step][part][row]
  Matrix sums_;
};

}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
