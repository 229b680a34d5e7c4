// Paged attention on the general loop.
#include "cuda/attention/general.cuh"
#include "cuda/attention/kernels.hpp"
#include "cuda/launch.hpp"

namespace attnkit::cuda::attention {
namespace {

__device__ float bias_at(const BiasPart& bias, int row, int head, int distance) {
  if (distance >= bias.extent) return 0;
  const DType dtype = bias.rows.dtype;
  const std::int64_t offset = bias.rows.offset(row, head);
  if (bias.kind == BiasPart::Kind::kTable) {
    return load_float(bias.rows.data, dtype, offset + distance);
  }
  void* profiles = const_cast<void*>(bias.profile_rows);
  float sum = 0;
  for (int i = 0; i < bias.profiles; ++i) {
    sum = fmaf(load_float(bias.rows.data, dtype, offset + i),
               load_float(profiles, dtype, distance * bias.profiles + i), sum);
  }
  return sum;
}

__global__ void __launch_bounds__(kGeneralThreads)
    general_attention(const __grid_constant__ PagedAttentionCall call) {
  __shared__ GeneralAttention loop;
  const int row = static_cast<int>(blockIdx.x / call.heads);
  const int head = static_cast<int>(blockIdx.x % call.heads);
  const int kv_head = head / (call.heads / call.kv_heads);
  const KvPools& cache = call.cache;
  wait_for_earlier_kernels();
  const int index = call.sequences.owner_of(row);
  const PagedSequence sequence = index < 0 ? PagedSequence{} : call.sequences.at(index);
  const int position = sequence.live() ? sequence.past + row - sequence.begin : -1;
  loop.load_query(call.q, row, head, call.dim);
  loop.attend(call.first_key(position), position + 1, call.dim, cache.values.dtype, [&](int key) {
    const PageSlot slot = cache.pages.locate(index, key);
    if (!slot.valid()) return ScoredKey{};
    const float product = loop.dot(cache.keys, cache.keys.offset(slot, kv_head), 1, call.dim);
    return ScoredKey{
        product * call.scale * cache.k_scale + bias_at(call.bias, row, head, position - key),
        cached_row(cache.values, slot, kv_head)};
  });
  const float log_sum_exp = loop.store(call.output, row, head, call.dim, cache.v_scale);
  if (call.has_log_sum_exp && threadIdx.x == 0) {
    store_float(call.log_sum_exp.data, DType::kF32, call.log_sum_exp.offset(row, head),
                log_sum_exp);
  }
}

}  // namespace

void load_general() { load(general_attention); }

void launch_general(const Step& step, const Gpu& gpu, const PagedAttentionCall& call) {
  launch(step, gpu, general_attention,
         {std::int64_t{call.sequences.rows} * call.heads, kGeneralThreads}, call);
}

}  // namespace attnkit::cuda::attention
