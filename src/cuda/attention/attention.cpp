#include "cuda/attention/attention.hpp"

#include <algorithm>

#include "cuda/attention/choice.hpp"
#include "cuda/attention/kernels.hpp"

namespace attnkit::cuda {
namespace {

using attention::Plan;

// As many as are resident at once, so that all of them finish together.
int decode_blocks(const Gpu& gpu) {
  constexpr std::size_t kReservedBytes = 1024;
  const auto fitting = static_cast<int>((gpu.shared_bytes_per_block + kReservedBytes) /
                                        (attention::kDecodeSharedBytes + kReservedBytes));
  return gpu.multiprocessors * std::clamp(fitting, 1, attention::kDecodeBlocksPerSm);
}

Plan make_plan(Arena& arena, const Gpu& gpu, const PagedAttentionCall& call) {
  Plan plan{.call = call, .group = call.heads / call.kv_heads};
  plan.decode_blocks = decode_blocks(gpu);
  plan.partial_rows = static_cast<int>(std::min<std::int64_t>(
      std::int64_t{call.sequences.rows} * plan.group, attention::kDecodeRows));
  plan.merges = arena.take_array<attention::Merge>(plan.decode_blocks);
  plan.partials = arena.take_array<float>(std::size_t{2} * plan.decode_blocks * plan.partial_rows *
                                          attention::partial_floats(call.dim));
  plan.tickets = arena.take_array<int>(1);
  return plan;
}

}  // namespace

void load_attention_kernels(const Gpu& gpu) {
  attention::load_prepare();
  attention::load_general();
  attention::load_static();
  attention::load_masked_shares();
  attention::load_decode();
  attention::load_finish();
  gpu.hopper() ? attention::load_hopper_prefill() : attention::load_portable_prefill();
}

void run_inkling_prepare(Step& step, const Gpu& gpu, const InklingPrepareCall& call) {
  attention::launch_prepare(step, gpu, call, attention::choose_prepare(call, step.log));
}

void run_paged_attention(Step& step, const Gpu& gpu, const PagedAttentionCall& call) {
  const Arena::Scope scope(step.arena);
  // The workspace is the same for every layout, so that a layer can name its size in advance.
  Plan plan = attention::suits_tensor_cores(call) ? make_plan(step.arena, gpu, call) : Plan{};
  const attention::Route route = attention::choose_route(gpu, call, step.log);
  if (!route.decode && !route.prefill) {
    attention::launch_general(step, gpu, call);
    return;
  }
  plan.decode_length = route.decode_length;
  if (route.decode) attention::launch_decode(step, gpu, plan);
  attention::launch_finish(step, gpu, plan);
  if (!route.prefill) return;
  gpu.hopper() ? attention::launch_hopper_prefill(step, gpu, plan, route.box_rows)
               : attention::launch_portable_prefill(step, gpu, plan);
}

void run_rotate(Step& step, const Gpu& gpu, const RotateCall& call) {
  step.log.ran("cuda_rotate");
  attention::launch_rotate(step, gpu, call);
}

void run_masked_attention(Step& step, const Gpu& gpu, const MaskedAttentionCall& call) {
  const Arena::Scope scope(step.arena);
  float* workspace = step.arena.take_array<float>(
      attention::suits_tensor_cores(call) ? attention::masked_share_floats(gpu, call) : 0);
  attention::choose_masked_shares(call, step.log)
      ? attention::launch_masked_shares(step, gpu, call, workspace)
      : attention::launch_masked(step, gpu, call);
}

}  // namespace attnkit::cuda
