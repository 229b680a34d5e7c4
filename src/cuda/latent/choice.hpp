// Which of this folder's kernels takes a call. Nothing here needs CUDA.
#pragma once

#include <cstdint>

#include "core/sparse_calls.hpp"
#include "core/step.hpp"
#include "cuda/choice.hpp"

namespace attnkit::cuda::latent {

/// What Access::kVector moves at once in this folder.
constexpr int kQuad = 4;

Access choose_access(const MlaKeysCall& call, KernelLog& log);
Access choose_access(const MlaQueriesCall& call, KernelLog& log);
Access choose_access(const MergeCall& call, KernelLog& log);
Access choose_access(const GatherLatentCall& call, KernelLog& log);

/// The head sizes that have tensor-core kernels.
template <int kPlain, int kValues>
struct HeadShape {
  static constexpr int kDim = kPlain;
  static constexpr int kRotary = 64;
  static constexpr int kKeyDim = kDim + kRotary;
  static constexpr int kValueDim = kValues;

  static bool fits(const DenseAttentionCall& call) {
    return call.dim == kDim && call.rotary == kRotary && call.value_dim == kValueDim;
  }
};

using DeepSeekHead = HeadShape<128, 128>;
using GlmHead = HeadShape<192, 256>;

enum class DenseKernel : std::uint8_t { kHopper, kPortable, kGeneral };

DenseKernel choose_dense(const Gpu& gpu, const DenseAttentionCall& call, KernelLog& log);

constexpr int kMaxSkinnyHeadTokens = 8;
constexpr int kMaxSkinnyHeadInputs = 1024;

/// Why cuBLASLt has to project these [tokens, heads, dim], or null if the kernel for few can.
const char* skinny_heads_decline(const Tensor& input, const Tensor& output);

}  // namespace attnkit::cuda::latent
