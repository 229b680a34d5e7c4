// Decides whether and how the chunked kernels run.
#include "cuda/chunked/chunked.hpp"

#include <climits>
#include <cmath>
#include <cstdint>

#include "cuda/chunked/plan.hpp"
#include "cuda/chunked/route.hpp"

namespace attnkit::cuda {
namespace {

using chunked::chunk_count;
using chunked::Method;
using chunked::Plan;
using chunked::Route;
using chunked::Schedule;

constexpr std::int64_t kAccessBytes = 16;

bool aligned(const void* data) {
  return reinterpret_cast<std::uintptr_t>(data) % kAccessBytes == 0;
}

bool aligned(const Rows& rows) {
  const std::int64_t strides = rows.token_stride | rows.group_stride | rows.head_stride;
  return aligned(rows.data) && strides * size_of(rows.dtype) % kAccessBytes == 0;
}

// The same for every route, so that the size for an engine's limits covers every smaller call.
void take_workspace(Step& step, const Gpu& gpu, Plan& plan) {
  constexpr std::int64_t kHead = std::int64_t{chunked::Cuts::kValues} * chunked::kKeyDim;
  const DeltaRuleCall& rule = plan.call.rule;
  Arena& arena = step.arena;
  const std::size_t chunks = plan.chunks;
  if (plan.mixer) {
    const std::size_t values =
        std::size_t{1} * rule.sequences.rows * rule.value_heads * rule.value_dim;
    plan.values = Rows::contiguous(arena.take(size_of(rule.v.dtype) * values), rule.v.dtype,
                                   rule.value_heads, rule.value_dim);
  }
  plan.read = static_cast<chunked::ReadFactors*>(
      arena.take(chunked::kReadFactorBytes * chunks * plan.read_heads));
  plan.write = static_cast<chunked::WriteFactors*>(
      arena.take(chunked::kWriteFactorBytes * chunks * rule.value_heads));
  plan.schedule = {
      arena.take_array<Schedule::Counts>(1), arena.take_array<int>(rule.sequences.count),
      arena.take_array<Schedule::Entry>(chunks), arena.take_array<int>(chunks * plan.read_heads)};
  const std::int64_t slot = kHead * rule.value_heads;
  plan.cuts.pool = {arena.take_array<float>(slot * 2 * chunked::max_cuts(gpu, rule)), slot, kHead,
                    chunked::kKeyDim, 1};
}

void run_in_turn(Step& step, const Gpu& gpu, Plan plan, const Route& route) {
  const auto launch_scan =
      gpu.hopper() ? chunked::launch_hopper_scan : chunked::launch_portable_scan;
  plan.lanes = route.lanes;
  if (plan.lanes > 0) {
    plan.schedule.prepared = nullptr;
    step.log.ran("cuda.chunked_lanes");
    chunked::launch_schedule(step, gpu, plan);
  }
  step.log.ran(plan.mixer ? "cuda.chunked_prepare_mixer" : "cuda.chunked_prepare");
  chunked::launch_prepare(step, gpu, plan);
  if (route.cuts > 0) {
    plan.cuts.count = route.cuts;
    plan.cuts.span = ceil_div(plan.call.rule.sequences.rows, (route.cuts + 1) * chunked::kChunk);
    Plan summaries = plan;
    summaries.mixer = false;
    summaries.summarises = true;
    step.log.ran("cuda.chunked_cuts");
    launch_scan(step, gpu, summaries);
    chunked::launch_combine(step, gpu, plan);
  }
  step.log.ran(gpu.hopper() ? "cuda.chunked_scan_hopper" : "cuda.chunked_scan_portable");
  launch_scan(step, gpu, plan);
}

void run_pipeline(Step& step, const Gpu& gpu, Plan plan, const Route& route) {
  plan.scanners = route.scanners;
  step.log.ran(plan.mixer ? "cuda.chunked_pipeline_mixer" : "cuda.chunked_pipeline");
  chunked::launch_schedule(step, gpu, plan);
  chunked::launch_pipeline(step, gpu, plan);
}

void run_fused(Step& step, const Gpu& gpu, Plan plan) {
  plan.schedule.chunks = nullptr;
  plan.schedule.prepared = nullptr;
  step.log.ran("cuda.chunked_fused");
  chunked::launch_schedule(step, gpu, plan);
  chunked::launch_fused(step, gpu, plan);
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
  plan.values = rule.v;
  take_workspace(step, gpu, plan);
  const Route route = chunked::choose_route(gpu, rule, mixer);
  plan.parts = route.parts;
  if (route.method == Method::kFused) {
    run_fused(step, gpu, plan);
  } else if (route.method == Method::kPipeline) {
    run_pipeline(step, gpu, plan, route);
  } else {
    run_in_turn(step, gpu, plan, route);
  }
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
  chunked::load_combine();
  chunked::load_schedule();
  if (!gpu.hopper()) return chunked::load_portable_scan();
  chunked::load_hopper_scan();
  chunked::load_pipeline();
  chunked::load_fused();
}

void run_chunked(Step& step, const Gpu& gpu, const DeltaRuleCall& call) {
  run(step, gpu, {call}, false);
}

void run_chunked(Step& step, const Gpu& gpu, const MixerCall& call) { run(step, gpu, call, true); }

}  // namespace attnkit::cuda
