// Which kernels take a call. Each function goes down an ordered list and logs why it passes a
// kernel over. Nothing here needs CUDA, so choices are tested without a GPU.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "core/calls.hpp"
#include "core/step.hpp"
#include "cuda/gpu.hpp"

namespace attnkit::cuda {

/// The head size of the recurrent kernels that hold the state on the chip.
constexpr int kTunedHeadDim = 128;
/// The widest filter of the fast convolution and of the fused mixer.
constexpr int kTunedConvWidth = 4;

/// The deferred kernel copies a head's ring to shared memory, of which some GPUs have 99 KB.
constexpr int kMaxRingCopyBytes = 84 * 1024;

inline int ring_copy_bytes(const RingPool& ring) {
  return ring.exists() ? (ring.rows - 1) * ring.width * static_cast<int>(sizeof(float)) : 0;
}

/// Throws kUnsupported, naming the GPU, if no kernel runs on it.
void require_supported(const Gpu& gpu, std::string_view name);

enum class Access : std::uint8_t {
  kVector,  // 16 bytes at a time
  kScalar,  // any layout
};

Access choose_conv(const ConvCall& call, KernelLog& log);
Access choose_norm(const NormCall& call, KernelLog& log);

constexpr int kMaxSkinnyTokens = 16;

/// Why cuBLASLt has to project `input`, or null if the kernel for few tokens can.
const char* skinny_linear_declines(const Tensor& input, std::int64_t outputs);

enum class RecurrentKernel : std::uint8_t {
  kTuned,
  kGrouped,   // its counterpart for several tokens a sequence
  kDeferred,  // that on a ring
  kGeneral,   // any size and alignment
};

struct RuleRoute {
  RecurrentKernel recurrent = RecurrentKernel::kGeneral;
  bool chunked = false;  // the chunked kernels take the sequences that `is_chunked` selects
  bool tails = false;    // this is the later pass over their checkpoints; see cuda/tails.cuh
};

/// Whether a block of the grouped kernel takes a whole head, and not a part of its values.
bool groups_whole_heads(const Gpu& gpu, const DeltaRuleCall& call);

/// Why the recurrent kernel is quicker for a call of the delta rule alone, or null.
const char* chunks_are_slower(const Gpu& gpu, const DeltaRuleCall& call);

/// `chunked_refusal` is what `chunked_declines` or `chunks_are_slower` says of the call.
RuleRoute choose_rule(const DeltaRuleCall& call, const char* chunked_refusal, KernelLog& log);

struct MixerRoute {
  /// The value heads of a key head share its convolution history. This many blocks, in one cluster,
  /// divide them.
  int cluster_blocks = 1;
  bool chunked = false;
  bool tails = false;
};

/// Nothing if the mixer has to be composed of the plain operations.
std::optional<MixerRoute> choose_mixer(const Gpu& gpu, const MixerCall& call,
                                       const char* chunked_refusal, KernelLog& log);

}  // namespace attnkit::cuda
