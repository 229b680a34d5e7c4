// Delta-rule prefill on tensor cores, for the sequences that `is_chunked` selects.
#pragma once

#include "core/calls.hpp"
#include "core/step.hpp"
#include "cuda/gpu.hpp"

namespace attnkit::cuda {

/// Why the chunked kernels cannot take the call, or null if they can.
const char* chunked_declines(const Gpu& gpu, const DeltaRuleCall& call);
const char* chunked_declines(const Gpu& gpu, const MixerCall& call);

/// Loads the kernels on the current device, so that no step has to.
void load_chunked_kernels(const Gpu& gpu);

/// They take workspace, log their kernels and honour `step.planning`. Rows of other sequences are
/// left alone.
void run_chunked(Step& step, const Gpu& gpu, const DeltaRuleCall& call);
void run_chunked(Step& step, const Gpu& gpu, const MixerCall& call);

}  // namespace attnkit::cuda
