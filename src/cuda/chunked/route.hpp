// How a prefill is spread over the GPU. Nothing here needs CUDA, so it is tested without a GPU.
#pragma once

#include <cstdint>

#include "core/calls.hpp"
#include "cuda/gpu.hpp"

namespace attnkit::cuda::chunked {

enum class Method : std::uint8_t {
  kInTurn,    // prepare all chunks, then scan each sequence
  kCut,       // likewise, but scan pieces of the sequences side by side
  kPipeline,  // some multiprocessors scan while the others still prepare; for KDA
  kFused,     // each block prepares the chunks that it scans, and no factor reaches memory; for GDN
};

struct Route {
  Method method = Method::kInTurn;
  int cuts = 0;      // kCut: how many, over the whole batch
  int scanners = 0;  // kPipeline: the blocks that scan from the start
  int parts = 1;     // kInTurn: the prepare tasks that share out a key head's value heads
  /// kInTurn and kCut: if set, the chunked sequences are listed, and scanned so many at a time.
  /// Otherwise every sequence has blocks of its own, even a decode.
  int lanes = 0;
};

/// An upper bound on the chunks of a batch.
std::int64_t chunk_count(const Sequences& sequences);

/// No route of this call, or of one with fewer rows or sequences, has more cuts.
int max_cuts(const Gpu& gpu, const DeltaRuleCall& call);

/// The route that a model of their times expects to be fastest, given the host's bounds.
Route choose_route(const Gpu& gpu, const DeltaRuleCall& call, bool mixer);

}  // namespace attnkit::cuda::chunked
