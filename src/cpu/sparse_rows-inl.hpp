// Rows of sparse MLA's caches and queries, which may be FP8, to and from fp32.
#if defined(ATTNKIT_CPU_SPARSE_ROWS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNKIT_CPU_SPARSE_ROWS_INL
#undef ATTNKIT_CPU_SPARSE_ROWS_INL
#else
#define ATTNKIT_CPU_SPARSE_ROWS_INL
#endif

#include "core/sparse_calls.hpp"
#include "core/sparse_rules.hpp"
#include "cpu/attention_rows-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {

/// Room for a latent row and its rotary part, or for either with its padding.
using LatentBuffer = std::array<float, kMaxLatentDim + kMaxRotaryDim + kLanes>;

/// Rounds to nearest, ties to even, and saturates.
HWY_INLINE void store(Vec value, F8* to) {
  const Vec magnitude = hn::Min(hn::Abs(value), splat(kF8Max));
  const auto exponent =
      hn::And(hn::BitCast(kWords, hn::Max(magnitude, splat(0x1p-6F))), hn::Set(kWords, 0x7F800000));
  // The last place of this number is one step of FP8 at the value's size.
  const auto rounder = hn::Add(exponent, hn::Set(kWords, 20 << 23));
  const auto steps =
      hn::Sub(hn::BitCast(kWords, hn::Add(magnitude, hn::BitCast(kFloats, rounder))), rounder);
  const auto below = hn::Sub(hn::ShiftRight<20>(exponent), hn::Set(kWords, (127 - 6) << 3));
  const auto sign = hn::ShiftLeft<7>(hn::ShiftRight<31>(hn::BitCast(kWords, value)));
  const auto code = hn::IfThenElse(hn::RebindMask(kWords, hn::IsNaN(value)), hn::Set(kWords, 0x7F),
                                   hn::Or(sign, hn::Add(below, steps)));
  const hn::Rebind<std::uint8_t, FloatTag> bytes;
  hn::StoreU(hn::DemoteTo(bytes, hn::BitCast(hn::RebindToSigned<FloatTag>(), code)), bytes,
             reinterpret_cast<std::uint8_t*>(to));
}

/// Like `row_of`, for any type.
inline void* address_of(const Rows& rows, std::int64_t token, int head) {
  const auto size = static_cast<std::int64_t>(size_of(rows.dtype));
  return static_cast<std::byte*>(rows.data) + rows.offset(token, head) * size;
}

/// to = from * scale, with zeros up to whole vectors.
inline void widen(const void* from, DType dtype, int count, float scale, float* to) {
  visit_cache_type(dtype, [=]<class T>(const T* /*type*/) HWY_ATTR {
    const auto* source = static_cast<const T*>(from);
    const Vec factor = splat(scale);
    const int whole = count - count % kLanes;
    for (int i = 0; i < whole; i += kLanes) store(hn::Mul(load(source + i), factor), to + i);
    if (whole < count) store(hn::Mul(load_some(source + whole, count - whole), factor), to + whole);
  });
}

/// Writes exactly `count` elements, divided by `scale` if they are FP8. `from` is padded.
inline void narrow(const float* from, int count, float scale, void* to, DType dtype) {
  if (dtype != DType::kF8E4M3) {
    store_row(from, count, {to, dtype});
    return;
  }
  auto* codes = static_cast<F8*>(to);
  const int whole = count - count % kLanes;
  for (int i = 0; i < whole; i += kLanes) store(hn::Div(load(from + i), splat(scale)), codes + i);
  if (whole == count) return;
  std::array<F8, kLanes> tail{};
  store(hn::Div(load(from + whole), splat(scale)), tail.data());
  std::copy_n(tail.begin(), count % kLanes, codes + whole);
}

inline int latent_row_bytes(const LatentPool& cache) {
  if (cache.dtype == DType::kU8) return BlockScaledRow::kBytes;
  return (cache.latent + cache.rotary) * static_cast<int>(size_of(cache.dtype));
}

/// A row of the latent cache with its scales applied, and zeros up to whole vectors.
inline void widen_latent(const LatentPool& cache, const void* row, float* to) {
  using Row = BlockScaledRow;
  if (cache.dtype != DType::kU8) {
    widen(row, cache.dtype, cache.latent + cache.rotary, cache.scale, to);
    return;
  }
  const auto* bytes = static_cast<const std::byte*>(row);
  const auto* scales = reinterpret_cast<const float*>(bytes + Row::kScalesAt);
  for (int first = 0; first < Row::kLatent; first += Row::kBlock) {
    widen(bytes + first, DType::kF8E4M3, Row::kBlock, scales[first / Row::kBlock], to + first);
  }
  widen(bytes + Row::kRotaryAt, DType::kBF16, Row::kRotary, 1, to + Row::kLatent);
}

/// to[column][row] = from[row][column]. Both are padded to whole squares of kLanes.
inline void transpose_matrix(const Matrix& from, int rows, int columns, const Matrix& to) {
  for (int row = 0; row < rows; row += kLanes) {
    for (int column = 0; column < columns; column += kLanes) {
      Vec square[kLanes];
      for (int i = 0; i < kLanes; ++i) square[i] = load(from[row + i] + column);
      transpose(square);
      for (int i = 0; i < kLanes; ++i) store(square[i], to[column + i] + row);
    }
  }
}

/// Puts each of `count` rows of `dim` values into a column, and zeros up to whole vectors.
/// `fill(index, row)` gives a row in `band`, which holds kLanes of them.
template <class Fill>
void fill_columns(int count, int dim, const Matrix& band, const Matrix& columns, const Fill& fill) {
  for (int first = 0; first < count; first += kLanes) {
    for (int i = 0; i < kLanes; ++i) {
      if (first + i < count) {
        fill(first + i, band[i]);
      } else {
        std::fill_n(band[i], round_up(dim, kLanes), 0.0F);
      }
    }
    transpose_matrix(band, kLanes, dim, corner(columns, 0, first));
  }
}

}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
