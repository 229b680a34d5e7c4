// A block takes 16 outputs, and its warps divide the inputs. The weights are the tall operand of
// mma.sync and go straight from global memory to registers: both operands hold the same inputs in
// the same lanes, so their order does not matter. Weights never change, so their first loads
// overlap the earlier kernels.
#include "cuda/skinny_linear.hpp"

#include "cuda/choice.hpp"
#include "cuda/launch.hpp"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/threads.cuh"

namespace attnkit::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kBlockOutputs = 16;
constexpr int kPieceInputs = 8;
constexpr int kRowLanes = 4;                               // that read neighbouring pieces of a row
constexpr int kLinePieces = 8;                             // in a cache line
constexpr int kSteps = 8;                                  // whose weights are in flight at once
constexpr int kRoundPieces = kWarps * kRowLanes * kSteps;  // of each row
constexpr int kOctet = kWarpLanes / kRowLanes;  // the tokens that are one operand's columns
static_assert(kMaxSkinnyTokens == 2 * kOctet);

struct Params {
  const uint4* weights;
  const uint4* input;
  const void* bias;
  void* output;
  std::int64_t input_stride;  // in pieces
  std::int64_t output_stride;
  int tokens, pieces, outputs;
};

// Two steps of a warp cover one cache line of each row.
__device__ __forceinline__ int piece_at(int first, int step) {
  const int warp = static_cast<int>(threadIdx.x / kWarpLanes);
  return first + (step / 2 * kWarps + warp) * kLinePieces + step % 2 * kRowLanes +
         static_cast<int>(threadIdx.x % kRowLanes);
}

// Which of eight tokens, or of eight outputs, the thread reads.
__device__ __forceinline__ int lane_row() {
  return static_cast<int>(threadIdx.x % kWarpLanes / kRowLanes);
}

// The thread's share of the weights that are in flight at once.
struct Round {
  uint4 pieces[kSteps][2];

  // Also starts to bring the next round into L2.
  __device__ __forceinline__ void load(const Params& params, int first) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int output = static_cast<int>(blockIdx.x) * kBlockOutputs + 8 * half + lane_row();
      const uint4* row =
          params.weights + std::int64_t{min(output, params.outputs - 1)} * params.pieces;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int piece = piece_at(first, step);
        pieces[step][half] = ptx::load_once_if(piece < params.pieces, row + piece);
      }
      const int next = piece_at(first + kRoundPieces, static_cast<int>(2 * threadIdx.x % kSteps));
      if (next < params.pieces) ptx::prefetch_l2(row + next);
    }
  }
};

template <class T, int kOctets>
__global__ void __launch_bounds__(kThreads, 2)
    skinny_linear(const __grid_constant__ Params params) {
  __shared__ float2 shares[kWarps][kBlockOutputs][kOctets * kRowLanes];  // of two tokens each
  Round round;
  round.load(params, 0);
  wait_for_earlier_kernels();

  const uint4* input = params.input + lane_row() * params.input_stride;
  float2 sums[kOctets][2] = {};
#pragma unroll 1
  for (int first = 0;;) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int piece = piece_at(first, step);
      const auto& [top, bottom] = round.pieces[step];
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        const bool present = octet * kOctet + lane_row() < params.tokens && piece < params.pieces;
        const uint4 x = present ? input[octet * kOctet * params.input_stride + piece] : uint4{};
        auto& [upper, lower] = sums[octet];
        ptx::mma_m16n8k16<T>(upper, lower, {top.x, bottom.x, top.y, bottom.y}, x.x, x.y);
        ptx::mma_m16n8k16<T>(upper, lower, {top.z, bottom.z, top.w, bottom.w}, x.z, x.w);
      }
    }
    first += kRoundPieces;
    if (first >= params.pieces) break;
    round.load(params, first);
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float2* own = shares[threadIdx.x / kWarpLanes][8 * half + lane_row()] + threadIdx.x % kRowLanes;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) own[octet * kRowLanes] = sums[octet][half];
  }
  __syncthreads();
  const int row = static_cast<int>(threadIdx.x % kBlockOutputs);
  const int pair = static_cast<int>(threadIdx.x / kBlockOutputs);
  const int output = static_cast<int>(blockIdx.x) * kBlockOutputs + row;
  if (2 * pair >= params.tokens || output >= params.outputs) return;
  const float bias =
      params.bias != nullptr ? static_cast<float>(static_cast<const T*>(params.bias)[output]) : 0;
  float2 total = {bias, bias};
#pragma unroll
  for (const auto& share : shares)
    total = {total.x + share[row][pair].x, total.y + share[row][pair].y};
  T* to = static_cast<T*>(params.output) + 2 * pair * params.output_stride + output;
  to[0] = static_cast<T>(total.x);
  if (2 * pair + 1 < params.tokens) to[params.output_stride] = static_cast<T>(total.y);
}

template <class T>
auto kernel_for(int tokens) {
  return tokens <= kOctet ? skinny_linear<T, 1> : skinny_linear<T, 2>;
}

auto select_kernel(DType dtype, int tokens) {
  return dtype == DType::kF16 ? kernel_for<__half>(tokens) : kernel_for<__nv_bfloat16>(tokens);
}

}  // namespace

void load_skinny_linear() {
  for (const DType dtype : {DType::kBF16, DType::kF16}) {
    for (const int tokens : {kOctet, kMaxSkinnyTokens}) load(select_kernel(dtype, tokens));
  }
}

void run_skinny_linear(const Step& step, const Gpu& gpu, const Tensor& input, const Tensor& weights,
                       const Tensor& bias, const Tensor& output) {
  const Params params{.weights = static_cast<const uint4*>(weights.data()),
                      .input = static_cast<const uint4*>(input.data()),
                      .bias = bias.defined() ? bias.data() : nullptr,
                      .output = output.data(),
                      .input_stride = input.stride(0) / kPieceInputs,
                      .output_stride = output.stride(0),
                      .tokens = static_cast<int>(input.size(0)),
                      .pieces = static_cast<int>(weights.size(1) / kPieceInputs),
                      .outputs = static_cast<int>(weights.size(0))};
  launch(step, gpu, select_kernel(input.dtype(), params.tokens),
         {ceil_div(params.outputs, kBlockOutputs), kThreads}, params);
}

}  // namespace attnkit::cuda
