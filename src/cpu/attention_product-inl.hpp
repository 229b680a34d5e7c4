// The one matrix product behind scores, biases and outputs.
#if defined(ATTNKIT_CPU_ATTENTION_PRODUCT_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNKIT_CPU_ATTENTION_PRODUCT_INL
#undef ATTNKIT_CPU_ATTENTION_PRODUCT_INL
#else
#define ATTNKIT_CPU_ATTENTION_PRODUCT_INL
#endif

#include <utility>

#include "cpu/attention_rows-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {

/// Cache lines that are needed next. Products ask for a few with each step, so that memory works
/// while they do; asking for all at once would stall the core.
class Lookahead {
 public:
  /// Lines beyond the capacity are left to the hardware.
  void add(const void* data, std::int64_t bytes) {
    const auto* line = static_cast<const std::byte*>(data);
    const auto* const end = line + bytes;
    line -= reinterpret_cast<std::uintptr_t>(line) % kCacheLineBytes;
    int size = size_;
    for (; line < end && size < kCapacity; line += kCacheLineBytes) lines_[size++] = line;
    size_ = size;
  }

  void spread_over(int steps) { per_step_ = std::max(1, ceil_div(size_, steps)); }

  /// Asks for all that remain, and starts a new list.
  void flush() {
    for (int i = taken_; i < size_; ++i) prefetch(lines_[i]);
    size_ = taken_ = 0;
  }

  /// Calls `step(i)` for each i in [0, steps).
  template <class Step>
  HWY_INLINE void interleave(int steps, const Step& step) {
    int i = 0;
    if (taken_ < size_) {
      const int per_step = per_step_;
      const int busy_steps = std::min(steps, (size_ - taken_) / per_step);
      const void* const* line = lines_.data() + taken_;
      taken_ += busy_steps * per_step;
      for (; i < busy_steps; ++i) {
        for (const auto* end = line + per_step; line != end; ++line) prefetch(*line);
        step(i);
      }
    }
    for (; i < steps; ++i) step(i);
  }

 private:
  static constexpr int kCapacity = 1280;

  int size_ = 0;
  int taken_ = 0;
  int per_step_ = 1;
  std::array<const void*, kCapacity> lines_;
};

/// result[rows, columns] = left[rows, depth] * right[depth, columns], or += if `adds`. Each entry
/// is summed in order from zero, so its bits do not depend on the tile that it falls in.
struct MatrixProduct {
  Matrix result, left, right;
  int rows;
  int depth;
  int columns;  // a multiple of kLanes
  bool adds;
  Lookahead* ahead = nullptr;
};

template <int kRows, int kVectors>
HWY_NOINLINE void multiply_register_tile(const MatrixProduct& product, int row, int column) {
  Vec sums[kRows][kVectors];
  // Unrolled early, these loops let the compiler keep the sums out of memory altogether.
#pragma GCC unroll 32
  for (int at = 0; at < kRows * kVectors; ++at) sums[at / kVectors][at % kVectors] = zero();
  const Matrix left = corner(product.left, row, 0);
  const Matrix right = corner(product.right, 0, column);
  const auto step = [&](int i) HWY_ATTR {
    Vec factors[kVectors];
    for (int c = 0; c < kVectors; ++c) factors[c] = load(right[i] + c * kLanes);
    for (int r = 0; r < kRows; ++r) {
      const Vec factor = splat(left[r][i]);
      for (int c = 0; c < kVectors; ++c) sums[r][c] = hn::MulAdd(factor, factors[c], sums[r][c]);
    }
  };
  if (product.ahead != nullptr) {
    product.ahead->interleave(product.depth, step);
  } else {
    for (int i = 0; i < product.depth; ++i) step(i);
  }
  const Matrix result = corner(product.result, row, column);
  const bool adds = product.adds;
#pragma GCC unroll 32
  for (int at = 0; at < kRows * kVectors; ++at) {
    const Vec sum = sums[at / kVectors][at % kVectors];
    float* to = result[at / kVectors] + at % kVectors * kLanes;
    store(adds ? hn::Add(load(to), sum) : sum, to);
  }
}

template <int... kIndex>
constexpr auto list_register_tiles(std::integer_sequence<int, kIndex...> /*indices*/) {
  return std::array{
      &multiply_register_tile<kIndex / kTileVectors + 1, kIndex % kTileVectors + 1>...};
}

/// How many steps the register tiles of such a product take in all.
inline int steps_of_product(int rows, int depth, int columns) {
  return ceil_div(rows, kTileRows) * depth * ceil_div(columns, kTileVectors * kLanes);
}

inline void multiply(const MatrixProduct& product) {
  static constexpr auto kTiles =
      list_register_tiles(std::make_integer_sequence<int, kTileRows * kTileVectors>());
  for (int column = 0; column < product.columns; column += kTileVectors * kLanes) {
    const int vectors = std::min(kTileVectors, (product.columns - column) / kLanes);
    for (int row = 0; row < product.rows;) {
      // The last two tiles are evened out, as a low one cannot hide the latency of its sums.
      const int left = product.rows - row;
      const int rows = left <= kTileRows ? left : std::min(kTileRows, ceil_div(left, 2));
      kTiles[(rows - 1) * kTileVectors + vectors - 1](product, row, column);
      row += rows;
    }
  }
}

}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
