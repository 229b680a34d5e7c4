// What the kernels of `run_ordered_linear` are told.
#pragma once

#include <cstdint>

#include "core/step.hpp"
#include "cuda/gpu.hpp"

namespace attnkit::cuda::ordered {

/// A matrix for each head, with contiguous rows.
struct Operand {
  void* data = nullptr;
  std::int64_t row_stride = 0;
  std::int64_t head_stride = 0;
  int rows = 0;
  int columns = 0;
  bool in_vectors = false;  // every row is made of aligned 16 bytes

  template <class T>
  ATTNKIT_HOST_DEVICE T* at(int head, int row, int column) const {
    return static_cast<T*>(data) + head * head_stride + row * row_stride + column;
  }
};

struct Product {
  Operand input, weights, output;
  const void* bias = nullptr;
  DType dtype = DType::kBF16;
  int heads = 1;

  /// For each head, if a block takes this many tokens and outputs.
  std::int64_t blocks(int tokens, int outputs) const {
    return std::int64_t{ceil_div(output.rows, tokens)} * ceil_div(output.columns, outputs);
  }
};

void load_portable();
void launch_portable(const Step& step, const Gpu& gpu, const Product& product);

/// For 16-bit types.
void load_hopper();
void launch_hopper(const Step& step, const Gpu& gpu, const Product& product);

}  // namespace attnkit::cuda::ordered
