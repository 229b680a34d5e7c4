// The gated RMS norm, bound by reading the input and gate and writing the output once.
//
// Neighbouring lanes share a head. Each holds 16 of its entries in registers from the sum of
// squares until the store, so the output may be the input.
#include <bit>

#include "cuda/elements.cuh"
#include "cuda/gates.cuh"
#include "cuda/kernels.hpp"
#include "cuda/launch.hpp"
#include "cuda/threads.cuh"

namespace attnkit::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kEntriesPerLane = kMaxHeadDim / kWarpLanes;

struct NormParams {
  NormCall call;
  int lanes;  // per head; a power of two
};

template <class Io>
__global__ void __launch_bounds__(kThreads) gated_norm(const __grid_constant__ NormParams params) {
  constexpr int kPieces = kEntriesPerLane / Io::kLength;
  const NormCall& call = params.call;
  const NormPart& norm = call.norm;
  const DType dtype = call.input.dtype;
  const std::int64_t item =
      (std::int64_t{blockIdx.x} * kThreads + threadIdx.x) >> (__ffs(params.lanes) - 1);
  const std::int64_t row = item / call.heads;
  const int head = static_cast<int>(item - row * call.heads);
  const int dim = row < call.rows ? call.dim : 0;  // spare lanes still join the shuffles
  const int lane = threadIdx.x & (params.lanes - 1);
  const auto first_entry = [&](int piece) { return (piece * params.lanes + lane) * Io::kLength; };
  const std::int64_t input = call.input.offset(row, head);
  const std::int64_t gate = norm.gate.offset(row, head);
  const std::int64_t output = call.output.offset(row, head);
  wait_for_earlier_kernels();

  typename Io::Raw inputs[kPieces] = {};
  typename Io::Raw gates[kPieces] = {};
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
    if (first_entry(piece) >= dim) continue;
    inputs[piece] = Io::load(call.input.data, dtype, input + first_entry(piece));
    gates[piece] = Io::load(norm.gate.data, dtype, gate + first_entry(piece));
  }
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kEntriesPerLane; ++i) {
    const float x = Io::element(inputs[i / Io::kLength], dtype, i % Io::kLength);
    squares = fmaf(x, x, squares);
  }
  const float scale = inverse_rms(sum_lanes(squares, params.lanes), call.dim, norm.epsilon);
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
    if (first_entry(piece) >= dim) continue;
    const float* weights = norm.weight + first_entry(piece);
    float values[Io::kLength];
#pragma unroll
    for (int i = 0; i < Io::kLength; ++i) {
      const float factor =
          weights[i] * activate(Io::element(gates[piece], dtype, i), norm.activation);
      values[i] = normalize(Io::element(inputs[piece], dtype, i), scale * factor);
    }
    Io::store(call.output.data, dtype, output + first_entry(piece), values);
  }
}

}  // namespace

void load_norm_kernels() {
  for_each_access([]<class Io>(Io) { load(gated_norm<Io>); });
}

void run_norm(const Step& step, const Gpu& gpu, const NormCall& call, Access access) {
  const auto lanes = static_cast<int>(std::bit_ceil<unsigned>(ceil_div(call.dim, kEntriesPerLane)));
  const std::int64_t threads = std::int64_t{call.rows} * call.heads * lanes;
  const Grid grid{ceil_div<std::int64_t>(threads, kThreads), kThreads};
  const auto run = [&]<class Io>(Io) {
    launch(step, gpu, gated_norm<Io>, grid, NormParams{call, lanes});
  };
  access == Access::kVector ? with_vector(call.input.dtype, run) : run(Scalar());
}

}  // namespace attnkit::cuda
