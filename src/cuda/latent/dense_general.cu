// Dense attention on the general loop, for any type, size and alignment.
#include "core/sparse_rules.hpp"
#include "cuda/attention/general.cuh"
#include "cuda/latent/kernels.hpp"
#include "cuda/launch.hpp"

namespace attnkit::cuda::latent {
namespace {

__global__ void __launch_bounds__(attention::kGeneralThreads)
    dense_general(const __grid_constant__ DenseAttentionCall call) {
  static_assert(kMaxRotaryDim <= attention::kGeneralThreads);
  __shared__ attention::GeneralAttention loop;
  __shared__ float q_rotary[kMaxRotaryDim];
  const int row = static_cast<int>(blockIdx.x / call.heads);
  const int head = static_cast<int>(blockIdx.x % call.heads);
  const DType dtype = call.q.dtype;
  wait_for_earlier_kernels();
  const RowPlace place = place_of(call.sequences, row);
  if (threadIdx.x < call.rotary) {
    q_rotary[threadIdx.x] =
        load_float(call.q_rotary.data, dtype, call.q_rotary.offset(row, head) + threadIdx.x);
  }
  loop.load_query(call.q, row, head, call.dim);
  loop.attend(0, place.visible(), call.value_dim, dtype, [&](int position) {
    const int key = place.sequence * call.sequences.capacity + position;
    float product = loop.dot({.data = call.keys.data, .dtype = dtype}, call.keys.offset(key, head),
                             1, call.dim);
    const std::int64_t rotary = call.key_rotary.offset(key, 0);
    for (int i = 0; i < call.rotary; ++i) {
      product = fmaf(q_rotary[i], load_float(call.key_rotary.data, dtype, rotary + i), product);
    }
    return attention::ScoredKey{product * call.scale,
                                address_of(call.values.data, dtype, call.values.offset(key, head))};
  });
  loop.store(call.output, row, head, call.value_dim, 1);
}

}  // namespace

void load_dense_general() { load(dense_general); }

void launch_dense_general(const Step& step, const Gpu& gpu, const DenseAttentionCall& call) {
  launch(step, gpu, dense_general,
         {std::int64_t{call.sequences.rows} * call.heads, attention::kGeneralThreads}, call);
}

}  // namespace attnkit::cuda::latent
