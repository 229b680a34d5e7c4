#include "cuda/attention/attention.hpp"

#include <algorithm>

#include "cuda/attention/choice.hpp"
#include "cuda/attention/cuts.hpp"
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

// What one launch of the decode may use in the batch-invariant mode.
struct WaveLimits {
  static constexpr std::int64_t kMaxBlocks = 1 << 14;
  static constexpr std::int64_t kMaxPartialRows = 1 << 16;

  std::int64_t blocks;
  std::int64_t partial_rows;

  // They depend on neither the hints nor the pages, so the workspace does not.
  explicit WaveLimits(const Plan& plan) {
    const std::int64_t sequences = std::max(plan.call.sequences.count, 1);
    const std::int64_t all =
        sequences * std::max(attention::kMaxSequenceBlocks, plan.call.kv_heads);
    blocks = std::min(all, kMaxBlocks);
    partial_rows = std::min(all * plan.partial_rows, kMaxPartialRows);
  }
};

Plan make_plan(Arena& arena, const Gpu& gpu, const PagedAttentionCall& call) {
  Plan plan{.call = call, .group = call.heads / call.kv_heads};
  plan.decode_blocks = decode_blocks(gpu);
  plan.partial_rows = static_cast<int>(std::min<std::int64_t>(
      std::int64_t{call.sequences.rows} * plan.group, attention::kDecodeRows));
  const WaveLimits wave(plan);
  const std::int64_t rows = gpu.batch_invariant
                                ? wave.partial_rows
                                : std::int64_t{2} * plan.decode_blocks * plan.partial_rows;
  plan.merges =
      arena.take_array<attention::Merge>(gpu.batch_invariant ? wave.blocks : plan.decode_blocks);
  plan.partials = arena.take_array<float>(rows * attention::partial_floats(call.dim));
  plan.tickets = arena.take_array<int>(1);
  plan.cuts = arena.take_array<attention::Cuts>(1);
  return plan;
}

// Takes as many sequences at a time as the workspace has partial results for.
void decode_in_waves(const Step& step, const Gpu& gpu, Plan plan) {
  const PagedAttentionCall& call = plan.call;
  const PagedSequences& sequences = call.sequences;
  const WaveLimits limits(plan);
  const std::int64_t tokens = std::clamp(sequences.max_length, 1, attention::kDecodeRows);
  // A window's keys may begin and end inside a tile.
  const std::int64_t keys = std::min<std::int64_t>(sequences.max_context,
                                                   call.window + tokens + attention::kPortableKeys);
  const std::int64_t tiles = ceil_div<std::int64_t>(keys, attention::kPortableKeys);
  plan.max_pieces = static_cast<int>(
      std::max<std::int64_t>(std::min<std::int64_t>(tiles / attention::kMinPieceTiles,
                                                    attention::kMaxSequenceBlocks / call.kv_heads),
                             1));
  plan.partial_rows =
      static_cast<int>(std::min<std::int64_t>(plan.partial_rows, tokens * plan.group));
  const int sequence_blocks = call.kv_heads * plan.max_pieces;
  const std::int64_t blocks =
      plan.max_pieces == 1 ? limits.blocks
                           : std::min(limits.blocks, limits.partial_rows / plan.partial_rows);
  const int waves = ceil_div(sequences.count, static_cast<int>(blocks / sequence_blocks));
  for (int left = waves; left > 0; --left) {
    const int count = (sequences.count - plan.first_sequence) / left;
    plan.decode_blocks = count * sequence_blocks;
    attention::launch_decode(step, gpu, plan);
    attention::launch_finish(step, gpu, plan);
    plan.first_sequence += count;
  }
}

}  // namespace

void load_attention_kernels(const Gpu& gpu) {
  attention::load_prepare();
  attention::load_general();
  attention::load_static();
  attention::load_masked_shares();
  attention::load_decode();
  attention::load_finish();
  attention::load_join();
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
  if (route.cuts) plan.cut_blocks = plan.decode_blocks / attention::kMaxCutWaves;
  if (!gpu.batch_invariant) {
    if (route.decode) attention::launch_decode(step, gpu, plan);
    attention::launch_finish(step, gpu, plan);
  } else if (call.sequences.count > 0) {
    decode_in_waves(step, gpu, plan);
  } else {
    plan.decode_length = 0;  // there are only rows to zero
    attention::launch_finish(step, gpu, plan);
  }
  if (!route.prefill) return;
  gpu.hopper() ? attention::launch_hopper_prefill(step, gpu, plan, route.box_rows)
               : attention::launch_portable_prefill(step, gpu, plan);
  if (route.cuts) attention::launch_join(step, gpu, plan);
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
