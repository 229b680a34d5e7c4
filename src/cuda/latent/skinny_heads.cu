// A product for each head with few tokens, bound by reading the weights. A warp takes 16 outputs
// and 128 inputs. Its weights go straight to registers as in skinny_linear.cu, and at the released
// sizes all of them are on their way before the earlier kernel has finished.
#include <bit>

#include "cuda/latent/kernels.hpp"
#include "cuda/launch.hpp"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/threads.cuh"
#include "cuda/tile/tile.cuh"

namespace attnkit::cuda::latent {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kTileOutputs = 16;
constexpr int kRowLanes = 4;  // that read neighbouring pieces of a row
constexpr int kSteps = 4;
constexpr int kWarpPieces = kSteps * kRowLanes;
static_assert(kMaxSkinnyHeadTokens == kWarpLanes / kRowLanes,
              "the tokens are one operand's columns");
static_assert(kWarps * kWarpPieces * tile::kPieceSize == kMaxSkinnyHeadInputs);

struct Params {
  const uint4* weights;
  Rows input, output;
  int tokens, pieces;
  int head_tiles, tiles;
  int split;  // 2 to this power of warps divide a tile's inputs
};

template <class T>
__global__ void __launch_bounds__(kThreads, 4) skinny_heads(const __grid_constant__ Params params) {
  // The padding spreads a warp's writes over all banks.
  __shared__ __align__(16) float shares[kWarps][kMaxSkinnyHeadTokens][kTileOutputs + kQuad];
  const int warp = static_cast<int>(threadIdx.x / kWarpLanes);
  const int row = tile::lane_id() / kRowLanes;
  const int block_tiles = kWarps >> params.split;
  const int first_tile = static_cast<int>(blockIdx.x) * block_tiles;
  const int own_tile = min(first_tile + (warp >> params.split), params.tiles - 1);
  const int first_piece =
      (warp & ((1 << params.split) - 1)) * kWarpPieces + tile::lane_id() % kRowLanes;
  const auto exists = [&](int step) { return first_piece + step * kRowLanes < params.pieces; };

  uint4 weights[kSteps][2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const std::int64_t output = own_tile * kTileOutputs + 8 * half + row;
    const uint4* from = params.weights + output * params.pieces + first_piece;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      weights[step][half] = ptx::load_once_if(exists(step), from + step * kRowLanes);
    }
  }
  const T* input = static_cast<const T*>(params.input.data) + row * params.input.token_stride +
                   own_tile / params.head_tiles * params.input.group_stride +
                   first_piece * tile::kPieceSize;
  wait_for_earlier_kernels();

  const auto* from = reinterpret_cast<const uint4*>(input);
  uint4 inputs[kSteps];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    inputs[step] = row < params.tokens && exists(step) ? from[step * kRowLanes] : uint4{};
  }
  float2 sums[2] = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const auto& [top, bottom] = weights[step];
    const uint4& x = inputs[step];
    ptx::mma_m16n8k16<T>(sums[0], sums[1], {top.x, bottom.x, top.y, bottom.y}, x.x, x.y);
    ptx::mma_m16n8k16<T>(sums[0], sums[1], {top.z, bottom.z, top.w, bottom.w}, x.z, x.w);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    shares[warp][tile::pair_column(0)][8 * half + row] = sums[half].x;
    shares[warp][tile::pair_column(0) + 1][8 * half + row] = sums[half].y;
  }
  __syncthreads();

  constexpr int kTileQuads = kTileOutputs / kQuad;
  const int column = static_cast<int>(threadIdx.x % kTileQuads) * kQuad;
  const int slot = static_cast<int>(threadIdx.x / kTileQuads) & (block_tiles - 1);
  const int token = static_cast<int>(threadIdx.x / kTileQuads << params.split) / kWarps;
  if (first_tile + slot >= params.tiles || token >= params.tokens) return;
  float4 sum = {};
#pragma unroll 1
  for (int part = slot << params.split; part < (slot + 1) << params.split; ++part) {
    const auto share = *reinterpret_cast<const float4*>(&shares[part][token][column]);
    sum = {sum.x + share.x, sum.y + share.y, sum.z + share.z, sum.w + share.w};
  }
  T* output = static_cast<T*>(params.output.data) + token * params.output.token_stride +
              (first_tile + slot) / params.head_tiles * params.output.group_stride +
              (first_tile + slot) % params.head_tiles * kTileOutputs + column;
  *reinterpret_cast<uint2*>(output) = {tile::pack<T>(float2{sum.x, sum.y}),
                                       tile::pack<T>(float2{sum.z, sum.w})};
}

auto kernel_for(DType dtype) {
  return dtype == DType::kF16 ? skinny_heads<__half> : skinny_heads<__nv_bfloat16>;
}

}  // namespace

void load_skinny_heads() {
  for (const DType dtype : {DType::kBF16, DType::kF16}) load(kernel_for(dtype));
}

void launch_skinny_heads(const Step& step, const Gpu& gpu, const Tensor& input,
                         const Tensor& weights, const Tensor& output) {
  Params params{.weights = static_cast<const uint4*>(weights.data()),
                .input = {input.data(), input.stride(0), input.stride(1)},
                .output = {output.data(), output.stride(0), output.stride(1)},
                .tokens = static_cast<int>(input.size(0)),
                .pieces = static_cast<int>(input.size(2) / tile::kPieceSize),
                .head_tiles = static_cast<int>(output.size(2) / kTileOutputs)};
  params.tiles = static_cast<int>(output.size(1)) * params.head_tiles;
  params.split = std::countr_zero(std::bit_ceil<unsigned>(ceil_div(params.pieces, kWarpPieces)));
  launch(step, gpu, kernel_for(input.dtype()),
         {ceil_div(params.tiles, kWarps >> params.split), kThreads}, params);
}

}  // namespace attnkit::cuda::latent
