#include "cuda/choice.hpp"

#include "core/fail.hpp"
#include "cuda/refusals.hpp"

namespace attnkit::cuda {
namespace {

constexpr int kOldestCapability = 80;
constexpr int kMaxClusterBlocks = 8;
constexpr int kMaxLineStride = 1 << 22;  // keeps byte offsets within a head to 32 bits

const char* width_declines(const ConvPart& conv) {
  return conv.width > kTunedConvWidth ? "the filter is wider than 4" : nullptr;
}

const char* registers_decline(const DeltaRuleCall& call) {
  if (call.key_dim != kTunedHeadDim || call.value_dim != kTunedHeadDim) {
    return "the head size is not 128";
  }
  const StatePool& pool = call.state;
  const std::int64_t line_stride = pool.key_stride == 1 ? pool.value_stride : pool.key_stride;
  if (!aligned(pool.data, pool.dtype, {pool.slot_stride, pool.head_stride, line_stride}, 4)) {
    return "the state pool is not aligned to 4 elements";
  }
  if (!aligned(call.ring.data, call.ring.dtype, {call.ring.slot_stride}, 4)) {
    return "the ring is not aligned to 4 elements";
  }
  if (ring_copy_bytes(call.ring) > kMaxRingCopyBytes)
    return "the ring has room for too many drafts";
  return line_stride > kMaxLineStride ? "the rows of a state lie too far apart" : nullptr;
}

bool can_group(const DeltaRuleCall& call) {
  return !call.ring.exists() && call.sequences.checkpoint_columns == 0 &&
         registers_decline(call) == nullptr;
}

bool has_few_heads(const Gpu& gpu, const DeltaRuleCall& call) {
  return std::int64_t{2} * call.sequences.count * call.value_heads <= gpu.multiprocessors;
}

const char* chunks_are_useless(const Sequences& sequences) {
  if (sequences.max_length <= kMaxSteppedLength) return "every sequence is short";
  if (sequences.speculation && sequences.speculative == nullptr) {
    return "every sequence is speculative";
  }
  return nullptr;
}

int cluster_blocks(const Gpu& gpu, const DeltaRuleCall& call) {
  const int heads = call.value_heads / call.key_heads;
  int blocks = gpu.hopper() ? kMaxClusterBlocks : 1;
  while (heads % blocks != 0) --blocks;
  return blocks;
}

}  // namespace

void require_supported(const Gpu& gpu, std::string_view name) {
  if (gpu.compute_capability >= kOldestCapability) return;
  fail(ErrorKind::kUnsupported, name, " has compute capability ", gpu.compute_capability / 10, ".",
       gpu.compute_capability % 10,
       ", but attnkit needs 8.0 or later for bf16 tensor cores and asynchronous copies");
}

Access choose_conv(const ConvCall& call, KernelLog& log) {
  const char* refusal = width_declines(call.conv);
  if (refusal == nullptr) refusal = vectors_decline({call.input, call.output}, call.dim);
  if (accepts(log, "cuda.conv_vector", refusal)) return Access::kVector;
  log.ran("cuda.conv_general");
  return Access::kScalar;
}

Access choose_norm(const NormCall& call, KernelLog& log) {
  const char* refusal = vectors_decline({call.input, call.output, call.norm.gate}, call.dim);
  if (accepts(log, "cuda.norm_vector", refusal)) return Access::kVector;
  log.ran("cuda.norm_general");
  return Access::kScalar;
}

const char* skinny_linear_declines(const Tensor& input, std::int64_t outputs) {
  constexpr std::int64_t kMaxSide = 1 << 30;
  if (input.size(0) > kMaxSkinnyTokens) return "there are over 16 tokens";
  if (input.dtype() == DType::kF32) return "fp32 activations are too precise for tensor cores";
  if (input.size(1) > kMaxSide || outputs > kMaxSide) return "the matrix is too large";
  // Every block reads all the tokens, which then weighs more than cuBLASLt's slower start.
  constexpr std::int64_t kMaxWeightsForManyTokens = 1 << 24;
  if (input.size(0) > kMaxSkinnyTokens / 2 && input.size(1) * outputs > kMaxWeightsForManyTokens) {
    return "the matrix is too large for over 8 tokens";
  }
  const Rows rows{.data = input.data(),
                  .token_stride = input.size(0) > 1 ? input.stride(0) : 0,
                  .dtype = input.dtype()};
  return vectors_decline({rows}, static_cast<int>(input.size(1)));
}

// Whole heads take half the instructions, but sum in another order. Memory bounds two tokens, and
// drafts, which each store a state.
bool groups_whole_heads(const Gpu& gpu, const DeltaRuleCall& call) {
  const Sequences& sequences = call.sequences;
  return !gpu.batch_invariant && !sequences.speculation && sequences.max_length > 2 &&
         !has_few_heads(gpu, call);
}

const char* chunks_are_slower(const Gpu& gpu, const DeltaRuleCall& call) {
  // So many steps take as long as one chunk. In [key, value] order few heads cannot be spread.
  const bool cramped = has_few_heads(gpu, call) && call.state.key_stride != 1;
  const int longest = (call.per_channel ? 32 : 24) - (cramped ? 8 : 0);
  const bool steps_win = call.sequences.max_length <= longest && can_group(call);
  return steps_win && !gpu.batch_invariant ? "so few tokens are quicker one by one" : nullptr;
}

RuleRoute choose_rule(const DeltaRuleCall& call, const char* chunked_refusal, KernelLog& log) {
  const char* useless = chunks_are_useless(call.sequences);
  const char* refusal = useless != nullptr ? useless : chunked_refusal;
  if (refusal != nullptr) log.declined("cuda.chunked", refusal);
  const bool chunked = refusal == nullptr;
  const bool ring = call.ring.exists();
  if (!chunked && call.sequences.max_length > 1 && can_group(call)) {
    log.ran("cuda.recurrent_grouped");
    return {RecurrentKernel::kGrouped};
  }
  if (accepts(log, ring ? "cuda.recurrent_ring" : "cuda.recurrent", registers_decline(call))) {
    return {ring ? RecurrentKernel::kDeferred : RecurrentKernel::kTuned, chunked};
  }
  log.ran("cuda.recurrent_general");
  return {RecurrentKernel::kGeneral, chunked};
}

std::optional<MixerRoute> choose_mixer(const Gpu& gpu, const MixerCall& call,
                                       const char* chunked_refusal, KernelLog& log) {
  const char* useless = chunks_are_useless(call.rule.sequences);
  const char* no_chunks = useless != nullptr ? useless : chunked_refusal;
  if (no_chunks != nullptr) log.declined("cuda.chunked_mixer", no_chunks);
  // Composed, long sequences may still reach the chunked delta rule. That rounds differently, so
  // for the same bits in any batch, short ones are composed even when they come alone.
  if ((useless == nullptr || gpu.batch_invariant) && chunked_refusal != nullptr)
    return std::nullopt;
  const char* refusal = registers_decline(call.rule);
  if (refusal == nullptr) refusal = width_declines(call.q_conv);
  const char* name = call.rule.ring.exists() ? "cuda.recurrent_mixer_ring" : "cuda.recurrent_mixer";
  if (!accepts(log, name, refusal)) return std::nullopt;
  return MixerRoute{cluster_blocks(gpu, call.rule), no_chunks == nullptr};
}

}  // namespace attnkit::cuda
