// The matrix product behind scores, biases and outputs. An operand's entries are fp32, or for a
// PairProduct two bf16 values each.
#if defined(ATTNKIT_CPU_ATTENTION_PRODUCT_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNKIT_CPU_ATTENTION_PRODUCT_INL
#undef ATTNKIT_CPU_ATTENTION_PRODUCT_INL
#else
#define ATTNKIT_CPU_ATTENTION_PRODUCT_INL
#endif

#include <type_traits>
#include <utility>

#include "cpu/attention_rows-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {

/// result[rows, columns] = left[rows, depth] * right[depth, columns], or += if `adds`. Each entry
/// is summed in order from zero, so its bits do not depend on the tile that it falls in.
struct MatrixProduct {
  Matrix result, left, right;
  int rows;
  int depth;
  int columns;  // a multiple of kLanes
  bool adds;
  Lookahead* ahead = nullptr;
  // Factors of a product of pairs, whose operands could not hold them without rounding.
  float pair_scale = 1;
  const float* row_scales = nullptr;
};

/// A tile that is one vector wide needs this many rows to hide the latency of its sums.
inline constexpr int kTallRows = 2 * kTileRows;

template <class Product, int kRows, int kVectors>
HWY_NOINLINE void multiply_register_tile(const MatrixProduct& product, int row, int column) {
  Vec sums[kRows][kVectors];
  // Unrolled early, these loops let the compiler keep the sums out of memory altogether.
#pragma GCC unroll 32
  for (int at = 0; at < kRows * kVectors; ++at) sums[at / kVectors][at % kVectors] = zero();
  const Matrix left = corner(product.left, row, 0);
  const Matrix right = corner(product.right, 0, column);
  for (int i = 0; i < product.depth; ++i) {
    Vec factors[kVectors];
    for (int c = 0; c < kVectors; ++c) factors[c] = load(right[i] + c * kLanes);
    for (int r = 0; r < kRows; ++r) {
      const Vec factor = splat(left[r][i]);
      for (int c = 0; c < kVectors; ++c) {
        sums[r][c] = Product::mul_add(factor, factors[c], sums[r][c]);
      }
    }
  }
  const Matrix result = corner(product.result, row, column);
  const bool adds = product.adds;
  const Vec scale = splat(product.pair_scale);
  const float* const row_scales = product.row_scales;
#pragma GCC unroll 32
  for (int at = 0; at < kRows * kVectors; ++at) {
    Vec sum = sums[at / kVectors][at % kVectors];
    if constexpr (!std::is_same_v<Product, FloatInputs>) {
      if (row_scales != nullptr) sum = hn::Mul(sum, splat(row_scales[row + at / kVectors]));
      sum = hn::Mul(sum, scale);
    }
    float* to = result[at / kVectors] + at % kVectors * kLanes;
    store(adds ? hn::Add(load(to), sum) : sum, to);
  }
}

template <class Product, int... kIndex>
constexpr auto list_register_tiles(std::integer_sequence<int, kIndex...> /*indices*/) {
  return std::array{
      &multiply_register_tile<Product, kIndex / kTileVectors + 1, kIndex % kTileVectors + 1>...};
}

template <class Product = FloatInputs>
void multiply(const MatrixProduct& product) {
  static constexpr auto kTiles =
      list_register_tiles<Product>(std::make_integer_sequence<int, kTileRows * kTileVectors>());
  for (int column = 0; column < product.columns; column += kTileVectors * kLanes) {
    const int vectors = std::min(kTileVectors, (product.columns - column) / kLanes);
    int row = 0;
    const auto run = [&](const auto& tile, int rows) {
      if (product.ahead != nullptr) product.ahead->keep_pace(rows * vectors * product.depth);
      tile(product, row, column);
      row += rows;
    };
    while (vectors == 1 && product.rows - row >= kTallRows) {
      run(&multiply_register_tile<Product, kTallRows, 1>, kTallRows);
    }
    while (row < product.rows) {
      // The last two tiles are evened out, as a low one cannot hide the latency of its sums.
      const int left = product.rows - row;
      const int rows = left <= kTileRows ? left : std::min(kTileRows, ceil_div(left, 2));
      run(kTiles[(rows - 1) * kTileVectors + vectors - 1], rows);
    }
  }
}

/// For operands whose form is chosen at run time.
inline void multiply_either([[maybe_unused]] bool in_pairs, const MatrixProduct& product) {
#if HWY_TARGET == HWY_AVX3
  if (in_pairs) return multiply<PairProduct>(product);
#endif
  multiply(product);
}

}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
