// Which attention kernels take a call. Nothing here needs CUDA.
#pragma once

#include "core/attention_calls.hpp"
#include "core/static_calls.hpp"
#include "core/step.hpp"
#include "cuda/attention/plan.hpp"
#include "cuda/choice.hpp"
#include "cuda/gpu.hpp"

namespace attnkit::cuda::attention {

/// Whether tensor cores take the call's types and sizes, whatever its layout in memory.
bool suits_tensor_cores(const PagedAttentionCall& call);
bool suits_tensor_cores(const MaskedAttentionCall& call);

/// With neither decode nor prefill, the general kernel takes the call.
struct Route {
  bool decode = false;
  bool prefill = false;
  int decode_length = 0;  // the longest sequence that the decode kernel takes
  int box_rows = 0;       // keys per TMA copy in the prefill; 0 if it gathers them with cp.async
  bool cuts = false;      // the prefill may cut row tiles, so a kernel that joins them follows
};

/// How many cut row tiles, and rows of each, teams of warps merge at once. Without any tiles, a
/// single warp merges each row.
struct Teams {
  int tiles = 0;
  int rows = 0;
};

Teams choose_teams(const Gpu& gpu, const Plan& plan);
Route choose_route(const Gpu& gpu, const PagedAttentionCall& call, KernelLog& log);
/// False if the general kernel has to take the call.
bool choose_masked_shares(const MaskedAttentionCall& call, KernelLog& log);
Access choose_prepare(const InklingPrepareCall& call, KernelLog& log);

}  // namespace attnkit::cuda::attention
