#pragma once

#include "cuda/primitives_kernels.hpp"
#include "cuda/ptx/barrier.cuh"
#include "cuda/status.hpp"
#include "cuda/tile/tile.cuh"

namespace attnkit::cuda::testing {

template <class T, class Engine>
__global__ void __launch_bounds__(128) product_kernel(ProductArgs args) {
  using namespace tile;  // NOLINT(google-build-using-namespace)
  __shared__ __align__(1024) Tile tiles[2];
  const int warp = warp_id();
  const auto for_each_piece = [](auto visit) {
    for (int i = static_cast<int>(threadIdx.x); i < kTileSize * kRowPieces; i += 128) {
      visit(i / kRowPieces, i % kRowPieces, i * kPieceSize);
    }
  };
  for_each_piece([&](int row, int piece, int offset) {
    tiles[0].piece(row, piece) = pack<T>(load_floats(args.a + offset));
    tiles[1].piece(row, piece) = pack<T>(load_floats(args.b + offset));
  });
#if __CUDA_ARCH__ >= 900
  ptx::fence_async_proxy();
#endif
  __syncthreads();

  Strip<Fragment> a;
#pragma unroll
  for (int column = 0; column < kBlocks; ++column) {
    a.blocks[column] =
        args.transposed_a ? load_transposed(tiles[0], column, warp) : load(tiles[0], warp, column);
  }
  Strip<Block> product = {};
  product.blocks[0].pairs[0].x = 1000;  // the first product must discard it
  Engine::fence(a, product);
  Engine::template multiply<T>(product, a, tiles[1], false);
  Engine::template multiply<T>(product, a, tiles[1], true);
  Engine::commit();
  Engine::template wait<0>(product);
  __syncthreads();

#pragma unroll
  for (int column = 0; column < kBlocks; ++column) {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const int offset = (warp * kBlockSize + pair_row(pair)) * kTileSize + column * kBlockSize +
                         pair_column(pair);
      *reinterpret_cast<float2*>(args.product + offset) = product.blocks[column].pairs[pair];
    }
    Engine::store_transposed(tiles[0], column, warp, pack<T>(product.blocks[column]));
  }
  __syncthreads();
  for_each_piece([&](int row, int piece, int offset) {
    store_floats(args.transposed + offset, unpack<T>(tiles[0].piece(row, piece)));
  });
}

template <class Engine>
void launch_product(const ProductArgs& args) {
  if (args.f16) {
    product_kernel<__half, Engine><<<1, 128>>>(args);
  } else {
    product_kernel<__nv_bfloat16, Engine><<<1, 128>>>(args);
  }
  check(cudaGetLastError(), "launch a product");
}

}  // namespace attnkit::cuda::testing
