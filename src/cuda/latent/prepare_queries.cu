// Turns and quantises the queries in one launch, bound by reading and writing them once. A block
// works on one token, and each of its warps on a job of eight quads to the lane, all in flight at
// once: some rotary heads, eight of the indexer's heads, or one latent head.
#include <bit>
#include <cmath>

#include "cuda/latent/kernels.hpp"
#include "cuda/latent/rotary.cuh"
#include "cuda/launch.hpp"
#include "cuda/tile/tile.cuh"

namespace attnkit::cuda::latent {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kWarpShift = 5;
constexpr int kJobQuads = 8;
static_assert(kJobQuads * kWarpValues >= kMaxLatentDim);

struct Params {
  MlaQueriesCall call;
  int rotary_shift;  // a rotary head takes 2 to this power of lanes
  int rotary_jobs, index_jobs;
  int token_blocks;
  float weight_scale;
};

// A lane's quads in one tensor lie in rows that are `step` bytes apart.
struct Strip {
  Row row;
  std::int64_t step;

  __device__ __forceinline__ static Strip of(Rows rows, DType dtype, int token, int head,
                                             int head_step, int dim) {
    rows.dtype = dtype;
    const Row row = Row::of(rows, token, head, dim);
    return {row, head_step * rows.group_stride * row.value_bytes()};
  }

  __device__ __forceinline__ Row operator[](int i) const {
    return {row.data + i * step, row.dtype, row.size};
  }
};

// Calls `visit(i)` for each i below `count`, with i known at compile time.
template <class Visit>
__device__ __forceinline__ void for_quads(int count, const Visit& visit) {
#pragma unroll
  for (int i = 0; i < kJobQuads; ++i) {
    if (i >= count) break;
    visit(i);
  }
}

// One warp's work, which is one of three.
template <Access kAccess>
class Job {
 public:
  __device__ __forceinline__ Job(const Params& params, DType dtype, int token, Turns& turns)
      : params_(params), call_(params.call), dtype_(dtype), token_(token), turns_(turns) {}

  __device__ __forceinline__ void turn_rotary_heads(int number) {
    const int shift = kWarpShift - params_.rotary_shift;  // of the heads that lie side by side
    const int head = (number * kJobQuads << shift) + (lane() >> params_.rotary_shift);
    const int first = (lane() & ((1 << params_.rotary_shift) - 1)) * kQuad;
    const int count = (call_.heads - head + (1 << shift) - 1) >> shift;
    const int dim = call_.rope.dim;
    const Strip rows = Strip::of(call_.q_rotary, dtype_, token_, head, 1 << shift, dim);
    for_quads(count, [&](int i) { raw_[i] = load_quad<kAccess>(rows[i], first); });
    find_turns();
    const Rotation<kAccess> turn(turns_, dim, RopeLayout::kInterleaved, first);
    Strip fp8 = Strip::of(call_.fp8_output, DType::kF8E4M3, token_, head, 1 << shift, dim);
    fp8.row.data += call_.latent;
    for_quads(count, [&](int i) {
      const Quad x = turn(quad(i));
      store_quad<kAccess>(rows[i], first, x);
      if (call_.latent > 0) store_quad<kAccess>(fp8[i], first, x / call_.q_scale);
    });
  }

  __device__ __forceinline__ void prepare_index_heads(int number) {
    const IndexQueryPart& output = call_.index_output;
    const int head = number * kJobQuads;
    const int count = min(output.heads - head, kJobQuads);
    const int first = lane() * kQuad;
    const Strip from = Strip::of(call_.index_q, dtype_, token_, head, 1, output.dim);
    for_quads(count, [&](int i) { raw_[i] = load_quad<kAccess>(from[i], first); });
    const Rows& weights = call_.index_weights;
    const Bits weight = lane() < count ? load_bits(weights.data, dtype_,
                                                   token_ * weights.token_stride + head + lane())
                                       : 0;
    find_turns();
    const Rotation<kAccess> turn(turns_, call_.rope.dim, call_.rope.index_layout, first);
    const Strip to = Strip::of(output.q, output.q.dtype, token_, head, 1, output.dim);
    float own_scale = 0;
    for_quads(count, [&](int i) {
      const float scale = store_index_head<kAccess>(to[i], first, turn(quad(i)));
      if (lane() == i) own_scale = scale;
    });
    if (lane() >= count) return;
    static_cast<float*>(output.weights.data)[token_ * output.weights.token_stride + head + lane()] =
        live_ ? widen(weight, dtype_) * own_scale * params_.weight_scale : 0;
  }

  __device__ __forceinline__ void quantise_latent_head(int head) {
    if (head >= call_.heads || call_.latent == 0) return;
    const int count = ceil_div(call_.latent, kWarpValues);
    const auto first = [&](int i) { return i * kWarpValues + lane() * kQuad; };
    const Row from = Strip::of(call_.q_latent, dtype_, token_, head, 0, call_.latent).row;
    for_quads(count, [&](int i) { raw_[i] = load_quad<kAccess>(from, first(i)); });
    live_ = place_of(call_.sequences, token_).live();
    const Row to = Strip::of(call_.fp8_output, DType::kF8E4M3, token_, head, 0, call_.latent).row;
    for_quads(count, [&](int i) { store_quad<kAccess>(to, first(i), quad(i) / call_.q_scale); });
  }

 private:
  __device__ __forceinline__ static int lane() {
    return static_cast<int>(threadIdx.x % kWarpLanes);
  }

  __device__ __forceinline__ void find_turns() {
    const float2 frequencies = Turns::load_frequencies(call_.rope);
    const RowPlace place = place_of(call_.sequences, token_);
    live_ = place.live();
    turns_.fill(call_.rope, frequencies, max(place.position, 0));
  }

  __device__ __forceinline__ Quad quad(int i) const {
    return widen_quad(live_ ? raw_[i] : RawQuad{}, dtype_);
  }

  const Params& params_;
  const MlaQueriesCall& call_;
  DType dtype_;
  int token_;
  Turns& turns_;
  bool live_ = false;
  RawQuad raw_[kJobQuads];
};

template <class Io>
__global__ void __launch_bounds__(kThreads) prepare_queries(const __grid_constant__ Params params) {
  __shared__ Turns turns[kWarps];
  const int warp = tile::warp_id();
  const int token = static_cast<int>(blockIdx.x / params.token_blocks);
  const int number = static_cast<int>(blockIdx.x % params.token_blocks) * kWarps + warp;
  Job<Io::kAccess> job(params, Io::dtype(params.call.q_rotary), token, turns[warp]);
  wait_for_earlier_kernels();
  if (number < params.rotary_jobs) {
    job.turn_rotary_heads(number);
  } else if (number < params.rotary_jobs + params.index_jobs) {
    job.prepare_index_heads(number - params.rotary_jobs);
  } else {
    job.quantise_latent_head(number - params.rotary_jobs - params.index_jobs);
  }
}

}  // namespace

void load_prepare_queries() {
  for_all_activations([]<class Io>(Io) { load(prepare_queries<Io>); });
}

void launch_prepare_queries(const Step& step, const Gpu& gpu, const MlaQueriesCall& call,
                            Access access) {
  const IndexQueryPart& index = call.index_output;
  Params params{.call = call};
  params.rotary_shift = std::countr_zero(std::bit_ceil<unsigned>(ceil_div(call.rope.dim, kQuad)));
  params.rotary_jobs = ceil_div(call.heads, kJobQuads * (kWarpLanes >> params.rotary_shift));
  params.index_jobs = ceil_div(index.heads, kJobQuads);
  const int latent_jobs = call.latent > 0 ? call.heads : 0;
  params.token_blocks = ceil_div(params.rotary_jobs + params.index_jobs + latent_jobs, kWarps);
  if (index.heads > 0)
    params.weight_scale = static_cast<float>(1 / std::sqrt(index.heads * index.dim));
  const Grid grid{std::int64_t{call.sequences.rows} * params.token_blocks, kThreads};
  with_activations(access, call.q_rotary.dtype,
                   [&]<class Io>(Io) { launch(step, gpu, prepare_queries<Io>, grid, params); });
}

}  // namespace attnkit::cuda::latent
