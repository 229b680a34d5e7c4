// The attention kernels, as host code sees them. Each `load` serves the `launch` after it.
#pragma once

#include "core/step.hpp"
#include "cuda/attention/plan.hpp"
#include "cuda/choice.hpp"
#include "cuda/gpu.hpp"

namespace attnkit {
struct RotateCall;
struct MaskedAttentionCall;
}  // namespace attnkit

namespace attnkit::cuda::attention {

void load_prepare();
void launch_prepare(const Step& step, const Gpu& gpu, const InklingPrepareCall& call,
                    Access access);

void load_general();
void launch_general(const Step& step, const Gpu& gpu, const PagedAttentionCall& call);

void load_static();
void launch_rotate(const Step& step, const Gpu& gpu, const RotateCall& call);
void launch_masked(const Step& step, const Gpu& gpu, const MaskedAttentionCall& call);

void load_masked_shares();
std::size_t masked_share_floats(const Gpu& gpu, const MaskedAttentionCall& call);
void launch_masked_shares(const Step& step, const Gpu& gpu, const MaskedAttentionCall& call,
                          float* workspace);

void load_decode();
void launch_decode(const Step& step, const Gpu& gpu, const Plan& plan);

/// It runs after the decode and before the prefill, even if only one of them does.
void load_finish();
void launch_finish(const Step& step, const Gpu& gpu, const Plan& plan);

/// It follows a prefill that may have cut row tiles.
void load_join();
void launch_join(const Step& step, const Gpu& gpu, const Plan& plan);

void load_portable_prefill();
void launch_portable_prefill(const Step& step, const Gpu& gpu, const Plan& plan);

void load_hopper_prefill();
void launch_hopper_prefill(const Step& step, const Gpu& gpu, const Plan& plan, int box_rows);

/// No batch of this many rows and sequences has more row tiles to prefill.
inline std::int64_t max_prefill_work(const Plan& plan) {
  const PagedSequences& sequences = plan.call.sequences;
  const std::int64_t full_tiles = sequences.live_rows * plan.group / kPrefillRows;
  return (full_tiles + sequences.count) * plan.call.kv_heads;
}

}  // namespace attnkit::cuda::attention
