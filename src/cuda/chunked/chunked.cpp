// Decides whether and how the chunked kernels run.
#include "cuda/chunked/chunked.hpp"

#include <climits>
#include <cmath>
#include <cstdint>

#include "cuda/chunked/plan.hpp"

namespace attnkit::cuda {
namespace {

using chunked::Plan;

constexpr std::int64_t kAccessBytes = 16;

bool aligned(const void* data) {
  return reinterpret_cast<std::uintptr_t>(data) % kAccessBytes == 0;
}

bool aligned(const Rows& rows) {
  const std::int64_t strides = rows.token_stride | rows.group_stride | rows.head_stride;
  return aligned(rows.data) && strides * size_of(rows.dtype) % kAccessBytes == 0;
}

std::int64_t chunk_count(const Sequences& sequences) {
  return std::int64_t{sequences.rows} / chunked::kChunk + sequences.count;
}

void run(Step& step, const Gpu& gpu, const MixerCall& call, bool mixer) {
  const DeltaRuleCall& rule = call.rule;
  if (rule.sequences.count == 0) return;
  const Arena::Scope scope(step.arena);
  Plan plan{call, mixer};
  plan.chunks = static_cast<int>(chunk_count(rule.sequences));
  plan.read_heads = rule.per_channel ? rule.value_heads : rule.key_heads;
  plan.group = rule.value_heads / rule.key_heads;
  plan.query_scale = 1 / std::sqrt(static_cast<float>(rule.key_dim));
  plan.read = static_cast<chunked::ReadFactors*>(
      step.arena.take(chunked::kReadFactorBytes * plan.chunks * plan.read_heads));
  plan.write = static_cast<chunked::WriteFactors*>(
      step.arena.take(chunked::kWriteFactorBytes * plan.chunks * rule.value_heads));
  plan.values = rule.v;
  if (mixer) {
    void* data = step.arena.take(size_of(rule.v.dtype) * rule.sequences.rows * rule.value_heads *
                                 rule.value_dim);
    plan.values = Rows::contiguous(data, rule.v.dtype, rule.value_heads, rule.value_dim);
  }
  step.log.ran(mixer ? "cuda.chunked_prepare_mixer" : "cuda.chunked_prepare");
  step.log.ran(gpu.hopper() ? "cuda.chunked_scan_hopper" : "cuda.chunked_scan_portable");
  chunked::launch_prepare(step, gpu, plan);
  gpu.hopper() ? chunked::launch_hopper_scan(step, gpu, plan)
               : chunked::launch_portable_scan(step, gpu, plan);
}

}  // namespace

const char* chunked_declines(const Gpu& /*gpu*/, const DeltaRuleCall& call) {
  if (call.q.dtype == DType::kF32) return "fp32 activations are too precise for tensor cores";
  if (call.key_dim > chunked::kKeyDim) return "key_dim is over 128";
  if (call.key_dim % 8 != 0 || call.value_dim % 8 != 0) return "a head size is no multiple of 8";
  if (call.value_heads / call.key_heads > chunked::kMaxGroup) {
    return "over 64 value heads share a key head";
  }
  if (!aligned(call.q) || !aligned(call.k) || !aligned(call.v) || !aligned(call.output) ||
      (call.per_channel && !(aligned(call.decay) && aligned(call.dt_bias)))) {
    return "rows are not aligned to 16 bytes";
  }
  const std::int64_t blocks =
      chunk_count(call.sequences) * call.value_heads * ceil_div(call.value_dim, chunked::kSlab);
  return blocks > INT_MAX ? "the grid would be too large" : nullptr;
}

const char* chunked_declines(const Gpu& gpu, const MixerCall& call) {
  const DeltaRuleCall& rule = call.rule;
  if (const char* reason = chunked_declines(gpu, rule)) return reason;
  if (rule.value_dim > chunked::kMaxSlabs * chunked::kSlab) return "value_dim is over 128";
  if (rule.per_channel && rule.value_heads != rule.key_heads) {
    return "heads with a channel decay share a key head's history";
  }
  if (!aligned(call.norm.gate) || !aligned(call.norm.weight)) {
    return "the norm's gate or weight is not aligned to 16 bytes";
  }
  for (const ConvPart* conv : {&call.q_conv, &call.k_conv, &call.v_conv}) {
    if (conv->width != chunked::kConvWidth) return "the convolution's width is not 4";
    if (!aligned(conv->weight) || !aligned(conv->bias))
      return "the filter is not aligned to 16 bytes";
    if (conv->history.dtype != rule.q.dtype && conv->history.dtype != DType::kF32) {
      return "the history's type would round the inputs";
    }
  }
  return nullptr;
}

void load_chunked_kernels(const Gpu& gpu) {
  chunked::load_prepare();
  gpu.hopper() ? chunked::load_hopper_scan() : chunked::load_portable_scan();
}

void run_chunked(Step& step, const Gpu& gpu, const DeltaRuleCall& call) {
  run(step, gpu, {call}, false);
}

void run_chunked(Step& step, const Gpu& gpu, const MixerCall& call) { run(step, gpu, call, true); }

}  // namespace attnkit::cuda
