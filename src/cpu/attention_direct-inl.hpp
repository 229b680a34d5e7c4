// Products of a few rows with keys or values that are read where they lie. Staging them first would
// cost more than these products do.
#if defined(ATTNKIT_CPU_ATTENTION_DIRECT_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNKIT_CPU_ATTENTION_DIRECT_INL
#undef ATTNKIT_CPU_ATTENTION_DIRECT_INL
#else
#define ATTNKIT_CPU_ATTENTION_DIRECT_INL
#endif

#include "cpu/attention_rows-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {

/// A tile spans at most this many keys in scores, and this many vectors of channels in values.
inline constexpr int kMaxDirectWidth = 4;
inline constexpr int kDirectSums = 4 * kTileVectors;

struct DirectProduct {
  Matrix result, left;
  int rows;
  RowList right;  // of whole vectors, and for values a multiple of kMaxDirectWidth of them
  Lookahead* ahead;
  float pair_scale = 1;
};

/// result[row][key] = left[row] . right[key], for a multiple of kMaxDirectWidth keys.
template <class Product>
struct DirectScores {
  template <class T, int kRows, int kWidth>
  static HWY_NOINLINE void run(Matrix result, Matrix left, const DirectProduct& product) {
    const RowList right = product.right;
    const Vec scale = splat(product.pair_scale);
    Lookahead ahead = *product.ahead;  // in registers
    for (int key = 0; key < right.count; key += kWidth) {
      ahead.keep_pace(kRows * kWidth * right.dim / kLanes);
      Vec sums[kRows * kWidth];
#pragma GCC unroll 16
      for (int at = 0; at < kRows * kWidth; ++at) sums[at] = zero();
      for (int i = 0; i < right.dim; i += kLanes) {
        Vec keys[kWidth];
        for (int k = 0; k < kWidth; ++k) keys[k] = load(right.row<T>(key + k) + i);
        for (int r = 0; r < kRows; ++r) {
          const Vec query = load(left[r] + i);
          for (int k = 0; k < kWidth; ++k) {
            sums[r * kWidth + k] = Product::mul_add(query, keys[k], sums[r * kWidth + k]);
          }
        }
      }
      HWY_ALIGN std::array<float, round_up(kRows * kWidth, kLanes)> totals;
      store_totals(sums, totals.data());
      if constexpr (!std::is_same_v<Product, FloatInputs>) {
        static_assert(kRows * kWidth <= kLanes);
        store(hn::Mul(load(totals.data()), scale), totals.data());
      }
      for (int r = 0; r < kRows; ++r) {
        std::memcpy(result[r] + key, &totals[r * kWidth], kWidth * sizeof(float));
      }
    }
    *product.ahead = ahead;
  }
};

/// result[row] += the sum over keys of left[row][key] * right[key].
struct DirectValues {
  static constexpr int kPacedKeys = 8;

  template <class T, int kRows, int kWidth>
  static HWY_NOINLINE void run(Matrix result, Matrix left, const DirectProduct& product) {
    const RowList right = product.right;
    Lookahead ahead = *product.ahead;
    for (int i = 0; i < right.dim; i += kWidth * kLanes) {
      Vec sums[kRows * kWidth];
#pragma GCC unroll 16
      for (int at = 0; at < kRows * kWidth; ++at) sums[at] = zero();
      for (int key = 0; key < right.count; ++key) {
        if (key % kPacedKeys == 0) ahead.keep_pace(kRows * kWidth * kPacedKeys);
        Vec values[kWidth];
        for (int c = 0; c < kWidth; ++c) values[c] = load(right.row<T>(key) + i + c * kLanes);
        for (int r = 0; r < kRows; ++r) {
          const Vec weight = splat(left[r][key]);
          for (int c = 0; c < kWidth; ++c) {
            sums[r * kWidth + c] = hn::MulAdd(weight, values[c], sums[r * kWidth + c]);
          }
        }
      }
#pragma GCC unroll 16
      for (int at = 0; at < kRows * kWidth; ++at) {
        float* to = result[at / kWidth] + i + at % kWidth * kLanes;
        store(hn::Add(load(to), sums[at]), to);
      }
    }
    *product.ahead = ahead;
  }
};

// Covers the rows from `row` on with tiles whose heights are powers of two.
template <class Kernel, class T, int kRows = kDirectSums / 2>
void run_direct_tiles(const DirectProduct& product, int row) {
  for (; row + kRows <= product.rows; row += kRows) {
    Kernel::template run<T, kRows, std::min(kMaxDirectWidth, kDirectSums / kRows)>(
        corner(product.result, row, 0), corner(product.left, row, 0), product);
  }
  if constexpr (kRows > 1) run_direct_tiles<Kernel, T, kRows / 2>(product, row);
}

template <class Kernel>
void multiply_directly(const DirectProduct& product) {
  visit_cache_type(product.right.dtype,
                   [&]<class T>(const T* /*type*/) { run_direct_tiles<Kernel, T>(product, 0); });
}

}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
