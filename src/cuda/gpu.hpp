// What host code needs to choose a kernel. It includes nothing of CUDA, so choices can be tested
// without a GPU.
#pragma once

#include <cstddef>

#include "core/sequences.hpp"

namespace attnkit::cuda {

struct Gpu {
  int compute_capability = 0;  // 90 for 9.0
  int multiprocessors = 0;
  std::size_t shared_bytes_per_block = 0;  // the most that a kernel can opt in to
  bool portable = false;                   // leave out what sm_80 lacks
  bool batch_invariant = false;            // a sequence's bits must not depend on the batch

  bool hopper() const { return compute_capability == 90 && !portable; }
};

/// Up to this many tokens, stepping through a sequence beats padding it to a chunk.
constexpr int kMaxSteppedLength = 8;

/// When a call uses the chunked kernels, they take these sequences, whole. The recurrent kernel
/// takes the others, and zeroes all padding rows.
ATTNKIT_HOST_DEVICE bool is_chunked(const Sequence& sequence) {
  return !sequence.padding && !sequence.speculative && sequence.length > kMaxSteppedLength;
}

}  // namespace attnkit::cuda
