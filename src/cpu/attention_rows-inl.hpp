// Scattered rows of any cache type, widened into a thread's workspace as they are or transposed.
#if defined(ATTNKIT_CPU_ATTENTION_ROWS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNKIT_CPU_ATTENTION_ROWS_INL
#undef ATTNKIT_CPU_ATTENTION_ROWS_INL
#else
#define ATTNKIT_CPU_ATTENTION_ROWS_INL
#endif

#include <limits>
#include <span>

#include "cpu/linear_products-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {

enum class F8 : std::uint8_t {};

HWY_INLINE Vec load(const F8* from) {
  const hn::Rebind<std::uint8_t, FloatTag> bytes;
  const auto bits =
      hn::PromoteTo(kWords, hn::LoadU(bytes, reinterpret_cast<const std::uint8_t*>(from)));
  const auto fields = hn::ShiftLeft<20>(hn::And(bits, hn::Set(kWords, 0x7F)));
  const Vec normal = hn::BitCast(kFloats, hn::Add(fields, hn::Set(kWords, (127 - 7) << 23)));
  // This removes the implicit bit, and is the smaller of the two only for a subnormal.
  const Vec magnitude = hn::Min(normal, hn::MulAdd(normal, splat(2), splat(-0x1p-6F)));
  const Vec value = hn::CopySignToAbs(magnitude, hn::BitCast(kFloats, hn::ShiftLeft<24>(bits)));
  return hn::IfThenElse(hn::Gt(normal, splat(kF8Max)),
                        splat(std::numeric_limits<float>::quiet_NaN()), value);
}

/// Calls `body` with a null pointer of the type.
template <class Body>
HWY_INLINE void visit_cache_type(DType dtype, const Body& body) {
  if (dtype == DType::kF8E4M3) {
    body(static_cast<F8*>(nullptr));
  } else {
    Elements{nullptr, dtype}.visit(body);
  }
}

/// Stands for a row that must not be read. It is zero in every type.
HWY_ALIGN inline constexpr std::array<float, kMaxHeadDim> kZeroRow{};

/// One more cache line per row spreads a strip of columns over all of L1's sets.
inline Matrix skewed_matrix(Arena& arena, int rows, int columns) {
  constexpr int kLine = kCacheLineBytes / sizeof(float);
  return {arena, rows, (ceil_div(columns, kLine) | 1) * kLine};
}

/// The matrix from an entry on.
inline Matrix corner(Matrix matrix, int row, int column) {
  matrix.data = matrix[row] + column;
  return matrix;
}

/// At most kLanes elements, and zeros.
template <class T>
HWY_INLINE Vec load_some(const T* from, int count) {
  if (count >= kLanes) return load(from);
  std::array<T, kLanes> tail{};
  std::memcpy(tail.data(), from, static_cast<unsigned>(count) % kLanes * sizeof(T));
  return load(tail.data());
}

/// Rows that are needed next. Products ask for them as they go, so that memory works while they do;
/// asking for all at once would stall the core.
class Lookahead {
 public:
  Lookahead() = default;
  /// The last row is asked for after about `work` multiply-adds of vectors.
  Lookahead(std::span<const void* const> rows, int row_bytes, int work, bool into_l1 = false)
      : next_(rows.data()),
        end_(next_ + rows.size()),
        row_bytes_(row_bytes),
        work_per_row_(work / std::max(1, static_cast<int>(rows.size()))),
        into_l1_(into_l1) {}

  HWY_INLINE void keep_pace(int work) {
    if (next_ == end_) return;
    for (credit_ += work; credit_ > 0 && next_ != end_; credit_ -= work_per_row_) fetch_next();
  }

  void flush() {
    while (next_ != end_) fetch_next();
  }

 private:
  HWY_INLINE void fetch_next() {
    const auto* line = static_cast<const std::byte*>(*next_++);
    const auto* const end = line + row_bytes_;
    line -= reinterpret_cast<std::uintptr_t>(line) % kCacheLineBytes;
    for (; line < end; line += kCacheLineBytes) into_l1_ ? prefetch_into_l1(line) : prefetch(line);
  }

  const void* const* next_ = nullptr;
  const void* const* end_ = nullptr;
  int row_bytes_ = 0;
  int work_per_row_ = 0;
  int credit_ = 0;
  bool into_l1_ = false;
};

struct RowList {
  const void* const* rows;
  int count;
  int first;  // the element of each row that counts as its first
  int dim;
  DType dtype;

  template <class T>
  const T* row(int index) const {
    return static_cast<const T*>(rows[index]) + first;
  }
};

/// to[row][i] = rows[row][i], with zeros up to whole vectors.
inline void widen_rows(RowList list, Matrix to) {
  visit_cache_type(list.dtype, [=]<class T>(const T* /*type*/) HWY_ATTR {
    const int whole = list.dim - list.dim % kLanes;
    for (int row = 0; row < list.count; ++row) {
      const auto* from = list.row<T>(row);
      float* const target = to[row];
      for (int i = 0; i < whole; i += kLanes) store(load(from + i), target + i);
      if (whole < list.dim) store(load_some(from + whole, list.dim - whole), target + whole);
    }
  });
}

template <class T>
HWY_INLINE void transpose_band(RowList list, int first_row, Matrix to) {
  const auto row = [=](int index) { return list.row<T>(first_row + index); };
  const int dim = list.dim;
  Vec square[kLanes];
  int i = 0;
  if constexpr (std::is_same_v<T, Bf16>) {
    // Moving pairs and widening them afterwards halves the shuffles.
    for (; i + 2 * kLanes <= dim; i += 2 * kLanes) {
      for (int r = 0; r < kLanes; ++r) square[r] = hn::BitCast(kFloats, load_pairs(row(r) + i));
      transpose(square);
      for (int r = 0; r < kLanes; ++r) {
        const auto pairs = hn::BitCast(kWords, square[r]);
        store(hn::BitCast(kFloats, hn::ShiftLeft<16>(pairs)), to[i + 2 * r]);
        store(hn::BitCast(kFloats, hn::And(pairs, hn::Set(kWords, 0xFFFF0000))), to[i + 2 * r + 1]);
      }
    }
  }
  for (; i < dim; i += kLanes) {
    if (i + kLanes <= dim) {
      for (int r = 0; r < kLanes; ++r) square[r] = load(row(r) + i);
    } else {
      HWY_ALIGN std::array<float, kLanes * kLanes> tails;
      for (int r = 0; r < kLanes; ++r) store(load_some(row(r) + i, dim - i), &tails[r * kLanes]);
      for (int r = 0; r < kLanes; ++r) square[r] = load(&tails[r * kLanes]);
    }
    transpose(square);
    for (int r = 0; r < kLanes; ++r) store(square[r], to[i + r]);
  }
}

/// to[i][row] = rows[row][i]. The count is a multiple of kLanes, and `to` has such a height.
inline void transpose_rows(RowList list, Matrix to) {
  visit_cache_type(list.dtype, [=]<class T>(const T* /*type*/) HWY_ATTR {
    for (int row = 0; row < list.count; row += kLanes) {
      transpose_band<T>(list, row, corner(to, 0, row));
    }
  });
}

}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
