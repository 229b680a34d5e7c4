// The operations of the Llama and Qwen layers, in fp32 arithmetic, for any type, size and
// alignment.
#include <numbers>

#include "core/static_calls.hpp"
#include "cuda/attention/general.cuh"
#include "cuda/attention/kernels.hpp"
#include "cuda/launch.hpp"

namespace attnkit::cuda::attention {
namespace {

constexpr int kRotateWarps = 8;

// The cosine and the sine.
__device__ float2 turn_of(const RotateCall& call, std::int64_t position, int pair) {
  if (!call.paged) {
    return {load_float(call.cos.data, call.cos.dtype, call.cos.offset(position, 0) + pair),
            load_float(call.sin.data, call.sin.dtype, call.sin.offset(position, 0) + pair)};
  }
  // Whole turns come off in fp64, as fp32 would lose the angle of a late position.
  constexpr double kTurnsPerRadian = std::numbers::inv_pi / 2;
  const double turns = static_cast<double>(position) * call.frequencies[pair] * kTurnsPerRadian;
  float2 turn;
  sincospif(static_cast<float>(2 * (turns - rint(turns))), &turn.y, &turn.x);
  return turn;
}

// A warp calls it on a head in shared memory, which it has finished writing.
__device__ void normalize(const RotateCall& call, float* head, const float* gain, int lane) {
  float squares = 0;
  for (int i = lane; i < call.dim; i += kWarpLanes) squares = fmaf(head[i], head[i], squares);
  const float scale =
      rsqrtf(sum_lanes(squares, kWarpLanes) / static_cast<float>(call.dim) + call.epsilon);
  for (int i = lane; i < call.dim; i += kWarpLanes) head[i] *= scale * gain[i];
  __syncwarp();
}

// A block takes one token, and a warp one query head, or one key head with its value.
__global__ void __launch_bounds__(kRotateWarps* kWarpLanes)
    rotate_heads(const __grid_constant__ RotateCall call) {
  __shared__ float heads[kRotateWarps][kMaxHeadDim];
  const int row = static_cast<int>(blockIdx.x);
  const int warp = static_cast<int>(threadIdx.x) / kWarpLanes;
  const int lane = static_cast<int>(threadIdx.x) % kWarpLanes;
  const int number = static_cast<int>(blockIdx.y) * kRotateWarps + warp;
  const bool is_key = number >= call.heads;
  const int index = is_key ? number - call.heads : number;
  wait_for_earlier_kernels();
  const RotateCall::Place place = call.place(row);
  if (!place.live || (is_key && (index >= call.kv_heads || !place.slot.valid()))) return;

  float* const head = heads[warp];
  const Rows& from = is_key ? call.k : call.q;
  const float* const gain = is_key ? call.k_norm : call.q_norm;
  for (int i = lane; i < call.dim; i += kWarpLanes) {
    head[i] = load_float(from.data, from.dtype, from.offset(row, index) + i);
  }
  __syncwarp();
  if (call.norm == HeadNorm::kBeforeRope) normalize(call, head, gain, lane);
  for (int pair = lane; pair < call.dim / 2; pair += kWarpLanes) {
    const float2 turn = turn_of(call, place.position, pair);
    float& a = head[rope_channel(call.input_layout, call.dim, pair, 0)];
    float& b = head[rope_channel(call.input_layout, call.dim, pair, 1)];
    const float turned = a * turn.x - b * turn.y;
    b = a * turn.y + b * turn.x;
    a = turned;
  }
  __syncwarp();
  if (call.norm == HeadNorm::kAfterRope) normalize(call, head, gain, lane);

  void* const to = is_key ? call.keys.data : call.q.data;
  const DType dtype = is_key ? call.keys.dtype : call.q.dtype;
  const std::int64_t first = is_key ? call.keys.offset(place.slot, index) : from.offset(row, index);
  const std::int64_t stride = is_key ? call.keys.channel_stride : 1;
  for (int i = lane; i < call.dim; i += kWarpLanes) {
    store_float(to, dtype,
                first + stride * rope_channel(call.output_layout, call.dim, i / 2, i % 2),
                head[rope_channel(call.input_layout, call.dim, i / 2, i % 2)]);
    if (!is_key) continue;
    store_float(call.values.data, dtype, call.values.offset(place.slot, index) + i,
                load_float(call.v.data, call.v.dtype, call.v.offset(row, index) + i));
  }
}

// The lowest of the block's values, in every thread.
__device__ float lowest_in_block(float value) {
  __shared__ float lowest[kGeneralWarps];
  for (int distance = 1; distance < kWarpLanes; distance *= 2) {
    value = fminf(value, __shfl_xor_sync(~0U, value, distance));
  }
  if (threadIdx.x % kWarpLanes == 0) lowest[threadIdx.x / kWarpLanes] = value;
  __syncthreads();
  for (const float other : lowest) value = fminf(value, other);
  return value;
}

__global__ void __launch_bounds__(kGeneralThreads)
    masked_attention(const __grid_constant__ MaskedAttentionCall call) {
  __shared__ GeneralAttention loop;
  const int token = static_cast<int>(blockIdx.x / call.heads);
  const int head = static_cast<int>(blockIdx.x % call.heads);
  const int kv_head = head / (call.heads / call.kv_heads);
  wait_for_earlier_kernels();
  loop.load_query(call.q, token, head, call.dim);
  const auto slot_of = [&](int column) {
    return PageSlot{token / call.length, column - call.segment_of(column).first_column};
  };
  const auto score = [&](int column) {
    const StridedPool& keys = call.segment_of(column).keys;
    return call.scale *
           loop.dot(keys, keys.offset(slot_of(column), kv_head), keys.channel_stride, call.dim);
  };

  float hidden_logit = INFINITY;
  if (call.masked_softmax) {
    for (int column = static_cast<int>(threadIdx.x); column < call.columns();
         column += kGeneralThreads) {
      hidden_logit = fminf(hidden_logit, score(column));
    }
    hidden_logit = lowest_in_block(hidden_logit) - MaskedAttentionCall::kHiddenMargin;
  }
  const std::int64_t mask_row = call.mask.offset(token % call.length, 0);
  loop.attend(0, call.columns(), call.dim, call.fresh.values.dtype, [&](int column) {
    const bool visible = load_float(call.mask.data, call.mask.dtype, mask_row + column) == 0;
    if (!visible && !call.masked_softmax) return ScoredKey{};
    return ScoredKey{visible ? score(column) : hidden_logit,
                     cached_row(call.segment_of(column).values, slot_of(column), kv_head)};
  });
  loop.store(call.output, token, head, call.dim, 1);
}

}  // namespace

void load_static() {
  load(rotate_heads);
  load(masked_attention);
}

void launch_rotate(const Step& step, const Gpu& gpu, const RotateCall& call) {
  const Grid grid{.blocks = call.rows,
                  .threads = kRotateWarps * kWarpLanes,
                  .blocks_y = ceil_div(call.heads + call.kv_heads, kRotateWarps)};
  launch(step, gpu, rotate_heads, grid, call);
}

void launch_masked(const Step& step, const Gpu& gpu, const MaskedAttentionCall& call) {
  launch(step, gpu, masked_attention,
         {std::int64_t{call.batch} * call.length * call.heads, kGeneralThreads}, call);
}

}  // namespace attnkit::cuda::attention
