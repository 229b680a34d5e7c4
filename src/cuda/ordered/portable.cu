// 16-bit types on mma.sync, and fp32 without tensor cores.
#include "cuda/ordered/tiles.cuh"

namespace attnkit::cuda::ordered {
namespace {

constexpr int kSide = 16;  // of the block, in threads
constexpr int kOwned = kTileSize / kSide;
constexpr int kDepth = kSide;

using FloatTile = float[kTileSize][kDepth + 1];  // padded against bank conflicts

__device__ __forceinline__ void fetch_floats(FloatTile& to, const Operand& from, int first_row,
                                             int first_column) {
  const int column = static_cast<int>(threadIdx.x % kSide);
  for (int row = static_cast<int>(threadIdx.x / kSide); row < kTileSize; row += kSide) {
    const bool inside = first_row + row < from.rows && first_column + column < from.columns;
    to[row][column] = inside ? *from.at<float>(static_cast<int>(blockIdx.y), first_row + row,
                                               first_column + column)
                             : 0;
  }
}

// A thread owns every 16th row and column of a tile.
__global__ void __launch_bounds__(kSide* kSide)
    multiply_floats(const __grid_constant__ Product product) {
  __shared__ FloatTile inputs;
  __shared__ FloatTile weights;
  const Corner corner = Corner::of(product.output, kTileSize, kTileSize);
  const auto row_of = [](int i) {
    return static_cast<int>(threadIdx.x / kSide) + i / kOwned * kSide;
  };
  const auto column_of = [](int i) {
    return static_cast<int>(threadIdx.x % kSide) + i % kOwned * kSide;
  };
  float sums[kOwned * kOwned] = {};
  wait_for_earlier_kernels();
  for (int first = 0; first < product.input.columns; first += kDepth) {
    fetch_floats(inputs, product.input, corner.token, first);
    fetch_floats(weights, product.weights, corner.output, first);
    __syncthreads();
    float parts[kOwned * kOwned] = {};  // short sums lose less to rounding
#pragma unroll 4
    for (int k = 0; k < kDepth; ++k) {
#pragma unroll
      for (int i = 0; i < kOwned * kOwned; ++i) {
        parts[i] = fmaf(inputs[row_of(i)][k], weights[column_of(i)][k], parts[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kOwned * kOwned; ++i) sums[i] += parts[i];
    __syncthreads();
  }
  const auto* bias = static_cast<const float*>(product.bias);
#pragma unroll
  for (int i = 0; i < kOwned * kOwned; ++i) {
    const int row = corner.token + row_of(i);
    const int column = corner.output + column_of(i);
    if (row >= product.output.rows || column >= product.output.columns) continue;
    *product.output.at<float>(static_cast<int>(blockIdx.y), row, column) =
        sums[i] + (bias != nullptr ? bias[column] : 0);
  }
}

}  // namespace

void load_portable() {
  load(multiply_floats);
  load_tiles<tile::WarpEngine, Medium, Small>();
}

void launch_portable(const Step& step, const Gpu& gpu, const Product& product) {
  if (product.dtype != DType::kF32) {
    launch_tiles<tile::WarpEngine, Medium, Small>(step, gpu, product);
    return;
  }
  const Grid grid{.blocks = product.blocks(kTileSize, kTileSize),
                  .threads = kSide * kSide,
                  .blocks_y = product.heads};
  launch(step, gpu, multiply_floats, grid, product);
}

}  // namespace attnkit::cuda::ordered
