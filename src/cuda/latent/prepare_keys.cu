// Norms, RoPE, quantisation and both cache writes in one launch. A token has one block for its
// caches and one for its low-rank query. A decode step waits on latency alone, so each block starts
// all its loads before it looks up where its token stands.
#include "cuda/gates.cuh"
#include "cuda/latent/kernels.hpp"
#include "cuda/latent/rotary.cuh"
#include "cuda/launch.hpp"

namespace attnkit::cuda::latent {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kBlockValues = kThreads * kQuad;
constexpr int kRotaryWarp = 2;
constexpr int kIndexWarp = 3;
static_assert(BlockScaledRow::kBlock == kWarpValues && BlockScaledRow::kLatent == kBlockValues);
static_assert(kMaxIndexDim <= kWarpValues && kMaxRotaryDim <= kWarpValues);

// A block calls it once.
__device__ __forceinline__ float sum_over_block(float value) {
  __shared__ float sums[kWarps];
  value = sum_lanes(value, kWarpLanes);
  if (threadIdx.x % kWarpLanes == 0) sums[threadIdx.x / kWarpLanes] = value;
  __syncthreads();
  return sums[0] + sums[1] + sums[2] + sums[3];
}

// A thread's share of `kCount * kBlockValues` values from `begin` on, with their norm's weights.
template <Access kAccess, int kCount>
class Share {
 public:
  __device__ __forceinline__ Share(const Row& row, const float* norm, int begin)
      : dtype_(row.dtype), begin_(begin) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values_[i] = load_quad<kAccess>(row, first(i));
      weights_[i] = load_quad<kAccess>(Row::of(norm, row.size), first(i));
    }
  }

  __device__ __forceinline__ int first(int i) const {
    return begin_ + i * kBlockValues + static_cast<int>(threadIdx.x) * kQuad;
  }

  __device__ __forceinline__ float squares() const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum += sum_of_squares(widen_quad(values_[i], dtype_));
    return sum;
  }

  __device__ __forceinline__ Quad normalized(int i, float scale) const {
    return each([&](float x, float weight) { return normalize(x, scale) * weight; },
                widen_quad(values_[i], dtype_), widen_quad(weights_[i], DType::kF32));
  }

 private:
  DType dtype_;
  int begin_;
  RawQuad values_[kCount], weights_[kCount];
};

template <class Io>
__device__ __forceinline__ void normalize_query(const MlaKeysCall& call, int token) {
  constexpr Access kAccess = Io::kAccess;
  constexpr int kCount = 4;  // enough to hold the released models' rows
  constexpr int kHeld = kCount * kBlockValues;
  const Row row = Io::row(call.low_rank_q, token, 0, call.low_rank);
  Share<kAccess, kCount> share(row, call.low_rank_q_norm, 0);
  const bool live = place_of(call.sequences, token).live();
  float squares = share.squares();
#pragma unroll 1
  for (int first = share.first(kCount); first < row.size; first += kBlockValues) {
    squares += sum_of_squares(widen_quad(load_quad<kAccess>(row, first), row.dtype));
  }
  const float scale = inverse_rms(sum_over_block(squares), row.size, call.epsilon);
#pragma unroll 1
  for (int begin = kHeld;; begin += kHeld) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (share.first(i) >= row.size) break;
      store_quad<kAccess>(row, share.first(i), live ? share.normalized(i, scale) : Quad{});
    }
    if (begin >= row.size) break;
    share = {row, call.low_rank_q_norm, begin};
  }
}

// Over the whole warp. Lanes past the end hold zeros, before and after.
__device__ __forceinline__ Quad layer_norm(Quad x, RawQuad scale, RawQuad bias, int first,
                                           int dim) {
  const float sum = sum_lanes(x.at[0] + x.at[1] + x.at[2] + x.at[3], kWarpLanes);
  const float mean = first < dim ? sum / static_cast<float>(dim) : 0;
  x = each([&](float value) { return value - mean; }, x);
  return each([](float value, float factor, float offset) { return fmaf(value, factor, offset); },
              x * inverse_rms(sum_lanes(sum_of_squares(x), kWarpLanes), dim, kIndexNormEpsilon),
              widen_quad(scale, DType::kF32), widen_quad(bias, DType::kF32));
}

template <class Io>
__device__ __forceinline__ void cache_token(const MlaKeysCall& call, int token) {
  constexpr Access kAccess = Io::kAccess;
  __shared__ Turns turns;
  const LatentPool& cache = call.cache;
  const IndexPool& index = call.index_cache;
  const int warp = static_cast<int>(threadIdx.x / kWarpLanes);
  const int first = static_cast<int>(threadIdx.x % kWarpLanes) * kQuad;
  const int index_dim = warp == kIndexWarp && call.has_index ? index.dim : 0;

  constexpr int kCount = kMaxLatentDim / kBlockValues;
  const Share<kAccess, kCount> latent(Io::row(call.latent, token, 0, cache.latent),
                                      call.latent_norm, 0);
  const RawQuad key =
      load_quad<kAccess>(warp == kRotaryWarp ? Io::row(call.rotary, token, 0, cache.rotary)
                                             : Io::row(call.index_key, token, 0, index_dim),
                         first);
  const RawQuad key_scale = load_quad<kAccess>(Row::of(call.index_norm_scale, index_dim), first);
  const RawQuad key_bias = load_quad<kAccess>(Row::of(call.index_norm_bias, index_dim), first);
  const float2 frequencies = Turns::load_frequencies(call.rope);
  const RowPlace place = place_of(call.sequences, token);
  if (!place.live()) return;
  const PageSlot slot = call.pages.destination(place.sequence, token, place.position);
  if (warp == kRotaryWarp) turns.fill(call.rope, frequencies, place.position);
  const float scale = inverse_rms(sum_over_block(latent.squares()), cache.latent, call.epsilon);
  if (!slot.valid()) return;

#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i * kBlockValues >= cache.latent) break;
    Quad x = latent.normalized(i, scale) / cache.scale;
    if (cache.dtype == DType::kU8) {
      const float unit = latent_block_scale(largest_magnitude(x));
      x = x * inverse_of_power(unit);
      if (first == 0) block_scales(cache, slot)[warp] = unit;
    }
    store_quad<kAccess>(latent_part(cache, slot), latent.first(i), x);
  }

  const Quad x = widen_quad(key, Io::dtype(call.rotary));
  if (warp == kRotaryWarp) {
    const Rotation<kAccess> turn(turns, call.rope.dim, RopeLayout::kInterleaved, first);
    store_quad<kAccess>(rotary_part(cache, slot), first, turn(x) / cache.scale);
  } else if (index_dim > 0) {
    const Rotation<kAccess> turn(turns, call.rope.dim, call.rope.index_layout, first);
    const Row to{index.key(slot), index.quantised() ? DType::kF8E4M3 : index.dtype, index_dim};
    const float unit = store_index_head<kAccess>(
        to, first, turn(layer_norm(x, key_scale, key_bias, first, index_dim)));
    if (index.quantised() && first == 0) *index.scale(slot) = unit;
  }
}

template <class Io>
__global__ void __launch_bounds__(kThreads) prepare_keys(const __grid_constant__ MlaKeysCall call) {
  wait_for_earlier_kernels();
  const int token = static_cast<int>(blockIdx.x);
  blockIdx.y == 0 ? cache_token<Io>(call, token) : normalize_query<Io>(call, token);
}

}  // namespace

void load_prepare_keys() {
  for_all_activations([]<class Io>(Io) { load(prepare_keys<Io>); });
}

void launch_prepare_keys(const Step& step, const Gpu& gpu, const MlaKeysCall& call, Access access) {
  const Grid grid{
      .blocks = call.sequences.rows, .threads = kThreads, .blocks_y = call.low_rank > 0 ? 2 : 1};
  with_activations(access, call.latent.dtype,
                   [&]<class Io>(Io) { launch(step, gpu, prepare_keys<Io>, grid, call); });
}

}  // namespace attnkit::cuda::latent
