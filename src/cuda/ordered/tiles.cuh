// The product of 16-bit matrices. A block holds some 64x64 tiles of the output in registers, four
// warps to a row of tiles, while the inputs pass through a ring in shared memory, 64 at a time.
#pragma once

#include <type_traits>

#include "cuda/launch.hpp"
#include "cuda/ordered/product.hpp"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/threads.cuh"
#include "cuda/tile/tile.cuh"

namespace attnkit::cuda::ordered {

using tile::kBlockSize;
using tile::kPieceSize;
using tile::kRowPieces;
using tile::kTileSize;
using tile::Tile;

/// A block's tiles along the tokens and the outputs, and the length of its ring.
template <int kRowTiles, int kColumnTiles, int kRingStages>
struct Shape {
  static constexpr int kRows = kRowTiles;
  static constexpr int kColumns = kColumnTiles;
  static constexpr int kStages = kRingStages;
  static constexpr int kThreads = kRows * tile::kBlocks * kWarpLanes;
  static constexpr int kSharedBytes = kStages * (kRows + kColumns) * sizeof(Tile);
  static_assert(kRows * kColumns <= kStages * (kRows + kColumns), "results leave through the ring");

  static std::int64_t blocks(const Product& product) {
    return product.blocks(kRows * kTileSize, kColumns * kTileSize);
  }
  /// Whether it gives most multiprocessors a block that is more than half full.
  static bool fills(const Gpu& gpu, const Product& product) {
    return product.output.rows > kRows * kTileSize / 2 &&
           product.output.columns > kColumns * kTileSize / 2 &&
           3 * blocks(product) * product.heads > gpu.multiprocessors * (kColumns / kRows);
  }
};

using Small = Shape<1, 1, 6>;
using Medium = Shape<2, 2, 3>;
using Large = Shape<2, 4, 4>;  // too large for most GPUs before Hopper

/// A block's first token and output. Blocks go down bands of tokens, so that those which run
/// together share their operands in L2.
struct Corner {
  int token, output;

  __device__ __forceinline__ static Corner of(const Operand& result, int tokens, int outputs) {
    constexpr int kBandBlocks = 16;
    const int block = static_cast<int>(blockIdx.x);
    const int across = ceil_div(result.columns, outputs);
    const int top = block / (kBandBlocks * across) * kBandBlocks;
    const int height = min(kBandBlocks, ceil_div(result.rows, tokens) - top);
    const int within = block - top * across;
    return {(top + within % height) * tokens, within / height * outputs};
  }
};

/// Starts to fill `kTiles` tiles, one below the other. What lies outside the matrix is zero.
template <int kTiles, int kThreads>
__device__ __forceinline__ void fetch(Tile* tiles, const Operand& from, int first_row,
                                      int first_column) {
  constexpr int kPassRows = kThreads / kRowPieces;
  const int own_row = static_cast<int>(threadIdx.x / kRowPieces);
  const int piece = static_cast<int>(threadIdx.x % kRowPieces);
  const int column = first_column + piece * kPieceSize;
  const int rows = column < from.columns ? from.rows - first_row - own_row : 0;
  const auto* source =
      from.at<std::uint16_t>(static_cast<int>(blockIdx.y), first_row + own_row, column);
  uint4* to = &tiles->piece(own_row, piece);  // the swizzle repeats in every pass
  if (from.in_vectors) {
#pragma unroll
    for (int row = 0; row < kTiles * kTileSize; row += kPassRows) {
      ptx::copy_async(to + row * kRowPieces,
                      row < rows ? source + row * from.row_stride : from.data, row < rows);
    }
    return;
  }
#pragma unroll 1
  for (int row = 0; row < kTiles * kTileSize; row += kPassRows) {
    auto* values = reinterpret_cast<std::uint16_t*>(to + row * kRowPieces);
#pragma unroll 1
    for (int i = 0; i < kPieceSize; ++i) {
      values[i] = row < rows && column + i < from.columns ? source[row * from.row_stride + i] : 0;
    }
  }
}

/// Writes a warp's strip, by way of its own rows of `scratch`, so that stores are whole lines.
template <class T>
__device__ __forceinline__ void store_strip(const Product& product, tile::Strip<tile::Block>& sums,
                                            Tile& scratch, int warp, Corner corner) {
  const Operand& output = product.output;
  const auto bias = [&](int column) {
    const bool given = product.bias != nullptr && column < output.columns;
    return given ? static_cast<float>(static_cast<const T*>(product.bias)[column]) : 0.0F;
  };
#pragma unroll
  for (int block = 0; block < tile::kBlocks; ++block) {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const int column = corner.output + block * kBlockSize + tile::pair_column(pair);
      sums.blocks[block].pairs[pair].x += bias(column);
      sums.blocks[block].pairs[pair].y += bias(column + 1);
    }
    tile::store_pairs(scratch, warp, block, tile::pack<T>(sums.blocks[block]));
  }
  __syncwarp();
  const int piece = tile::lane_id() % kRowPieces;
  const int column = corner.output + piece * kPieceSize;
  const int count = min(kPieceSize, output.columns - column);
#pragma unroll 1
  for (int i = tile::lane_id() / kRowPieces; i < kBlockSize; i += kWarpLanes / kRowPieces) {
    const int row = warp * kBlockSize + i;
    if (corner.token + row >= output.rows || count <= 0) break;
    auto* to = output.at<std::uint16_t>(static_cast<int>(blockIdx.y), corner.token + row, column);
    const uint4& values = scratch.piece(row, piece);
    if (output.in_vectors) {
      *reinterpret_cast<uint4*>(to) = values;
      continue;
    }
#pragma unroll 1
    for (int k = 0; k < count; ++k) to[k] = reinterpret_cast<const std::uint16_t*>(&values)[k];
  }
}

template <class T, class Engine, class S>
__global__ void __launch_bounds__(S::kThreads, S::kColumns > 2 ? 1 : 2)
    multiply_tiles(const __grid_constant__ Product product) {
  extern __shared__ __align__(1024) uint4 shared[];
  Tile* const ring = reinterpret_cast<Tile*>(shared);
  const auto stage = [&](unsigned step) {
    return ring + step % S::kStages * (S::kRows + S::kColumns);
  };
  const Corner corner = Corner::of(product.output, S::kRows * kTileSize, S::kColumns * kTileSize);
  const int steps = ceil_div(product.input.columns, kTileSize);
  const auto fetch_step = [&](int step) {
    if (step < steps) {
      fetch<S::kRows, S::kThreads>(stage(step), product.input, corner.token, step * kTileSize);
      fetch<S::kColumns, S::kThreads>(stage(step) + S::kRows, product.weights, corner.output,
                                      step * kTileSize);
    }
    ptx::commit_copies();
  };
  const int row_tile = tile::warp_id() / tile::kBlocks;
  const int warp = tile::warp_id() % tile::kBlocks;
  wait_for_earlier_kernels();
#pragma unroll 1
  for (int step = 0; step < S::kStages - 1; ++step) fetch_step(step);

  tile::Strip<tile::Block> sums[S::kColumns] = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    ptx::wait_for_copy_groups<S::kStages - 2>();
    if constexpr (!std::is_same_v<Engine, tile::WarpEngine>) ptx::fence_async_proxy();
    __syncthreads();
    tile::Strip<tile::Fragment> inputs;
#pragma unroll
    for (int block = 0; block < tile::kBlocks; ++block) {
      inputs.blocks[block] = tile::load(stage(step)[row_tile], warp, block);
    }
#pragma unroll
    for (auto& strip : sums) Engine::fence(inputs, strip);
#pragma unroll
    for (int column = 0; column < S::kColumns; ++column) {
      Engine::template multiply<T>(sums[column], inputs, stage(step)[S::kRows + column], true);
    }
    Engine::commit();
    fetch_step(step + S::kStages - 1);
#pragma unroll
    for (auto& strip : sums) Engine::template wait<0>(inputs, strip);
  }

  __syncthreads();
#pragma unroll
  for (int column = 0; column < S::kColumns; ++column) {
    store_strip<T>(product, sums[column], ring[row_tile * S::kColumns + column], warp,
                   {corner.token + row_tile * kTileSize, corner.output + column * kTileSize});
  }
}

template <class Engine, class S>
auto tile_kernel(DType dtype) {
  return dtype == DType::kF16 ? multiply_tiles<__half, Engine, S>
                              : multiply_tiles<__nv_bfloat16, Engine, S>;
}

template <class Engine, class... Shapes>
void load_tiles() {
  for (const DType dtype : {DType::kBF16, DType::kF16}) {
    (load(tile_kernel<Engine, Shapes>(dtype), Shapes::kSharedBytes), ...);
  }
}

/// Takes the first shape that fills the GPU, or else the last.
template <class Engine, class S, class... Smaller>
void launch_tiles(const Step& step, const Gpu& gpu, const Product& product) {
  if constexpr (sizeof...(Smaller) > 0) {
    if (!S::fills(gpu, product)) {
      launch_tiles<Engine, Smaller...>(step, gpu, product);
      return;
    }
  }
  const Grid grid{.blocks = S::blocks(product),
                  .threads = S::kThreads,
                  .shared_bytes = S::kSharedBytes,
                  .blocks_y = product.heads};
  launch(step, gpu, tile_kernel<Engine, S>(product.dtype), grid, product);
}

}  // namespace attnkit::cuda::ordered
