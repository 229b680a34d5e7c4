// The delta rule, token by token, for any head size, alignment, pool order and type.
//
// A block keeps 16 value channels of the state S in shared memory, where loops of any length can
// reach it. Half a warp owns each channel.
#include "cuda/gates.cuh"
#include "cuda/kernels.hpp"
#include "cuda/launch.hpp"
#include "cuda/recurrent/share.cuh"
#include "cuda/threads.cuh"

namespace attnkit::cuda {
namespace {

constexpr int kValues = 16;
constexpr int kLanes = 16;  // per value channel
constexpr int kThreads = kValues * kLanes;

struct GeneralParams {
  DeltaRuleCall call;
  Division division;
};

struct Shared {
  float state[kValues][kMaxHeadDim + kLanes];  // a warp's two rows fall in different banks
  float q[kMaxHeadDim];
  float k[kMaxHeadDim];
  float decay[kMaxHeadDim];
};

__device__ float load_entry(const Rows& rows, int row, int head, int channel) {
  return load_float(rows.data, rows.dtype, rows.offset(row, head) + channel);
}

__device__ void stage_token(const DeltaRuleCall& call, int row, int head, Shared& shared) {
#pragma unroll 1
  for (int key = threadIdx.x; key < call.key_dim; key += kThreads) {
    ChannelGate gate;
    gate.load(call, head, key);
    shared.q[key] = load_entry(call.q, row, key_head(), key);
    shared.k[key] = load_entry(call.k, row, key_head(), key);
    shared.decay[key] =
        gate.decay(call, load_entry(call.decay, row, head, call.per_channel ? key : 0));
  }
}

// One token's effect on one row of S. Returns that row's output.
__device__ float step_row(const Shared& shared, float* state, int key_dim, float v, float beta) {
  const int lane = threadIdx.x % kLanes;
  float recalled = 0;
  float k_squares = 0;
  for (int key = lane; key < key_dim; key += kLanes) {
    state[key] *= shared.decay[key];
    recalled = fmaf(state[key], shared.k[key], recalled);
    k_squares = fmaf(shared.k[key], shared.k[key], k_squares);
  }
  const float k_scale = inverse_length(sum_lanes(k_squares, kLanes));
  const float write = beta * k_scale * fmaf(-k_scale, sum_lanes(recalled, kLanes), v);
  float o = 0;
  float q_squares = 0;
  for (int key = lane; key < key_dim; key += kLanes) {
    state[key] = fmaf(write, shared.k[key], state[key]);
    o = fmaf(state[key], shared.q[key], o);
    q_squares = fmaf(shared.q[key], shared.q[key], q_squares);
  }
  return sum_lanes(o, kLanes) * inverse_length(sum_lanes(q_squares, kLanes)) * rsqrtf(key_dim);
}

__device__ void step_through(const GeneralParams& params, const Share& share,
                             const Sequence& sequence) {
  __shared__ Shared shared;
  const DeltaRuleCall& call = params.call;
  const StatePool& pool = call.state;
  const int member = share.member;
  const int head = params.division.head(member);
  const int lane = threadIdx.x % kLanes;
  const bool spare = threadIdx.x / kLanes >= share.values;  // it only joins barriers and shuffles
  const int value = share.first_value + threadIdx.x / kLanes;
  float* state = shared.state[threadIdx.x / kLanes];
  const std::int64_t resumed = pool.offset(sequence.resume_slot, head, value, 0);
  for (int key = lane; key < call.key_dim; key += kLanes) {
    state[key] = sequence.fresh || spare
                     ? 0
                     : load_float(pool.data, pool.dtype, resumed + key * pool.key_stride);
  }

  for (int t = 0; t < sequence.length; ++t) {
    const int row = sequence.begin + t;
    const float v = spare ? 0 : load_entry(call.v, row, head, value);
    const float beta = write_strength(call, load_entry(call.beta, row, head, 0));
    stage_token(call, row, head, shared);
    __syncthreads();
    const float o = step_row(shared, state, call.key_dim, v, beta);
    __syncthreads();
    if (spare) continue;
    if (lane == 0) params.division.output.store(row, member, value, o);
    const int slot = slot_after(call.sequences, params.division, sequence, t);
    if (slot < 0) continue;
    const std::int64_t first = pool.offset(slot, head, value, 0);
    for (int key = lane; key < call.key_dim; key += kLanes) {
      store_float(pool.data, pool.dtype, first + key * pool.key_stride, state[key]);
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    recurrent_general(const __grid_constant__ GeneralParams params) {
  const int value_dim = params.call.value_dim;
  const int blocks_per_head = ceil_div(value_dim, kValues);
  const int member = blockIdx.x / blocks_per_head;
  const int first_value = blockIdx.x % blocks_per_head * kValues;
  const Share share{member, first_value, min(kValues, value_dim - first_value)};
  wait_for_earlier_kernels();
  serve_sequence(params.call.sequences, params.division, share,
                 [&](const Sequence& sequence) { step_through(params, share, sequence); });
}

}  // namespace

void load_general_recurrent_kernel() { load(recurrent_general); }

void run_general_recurrent(const Step& step, const Gpu& gpu, const DeltaRuleCall& call,
                           RuleRoute route) {
  const Division division(call, route.chunked);
  const int blocks = division.heads_per_key * ceil_div(call.value_dim, kValues);
  launch_divided(step, gpu, recurrent_general, {blocks, kThreads}, call,
                 GeneralParams{call, division});
}

}  // namespace attnkit::cuda
