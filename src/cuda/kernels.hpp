// The kernels other than the chunked prefill, as host code sees them. They need no workspace, and
// launch nothing if `step.planning`.
#pragma once

#include "core/calls.hpp"
#include "core/ring.hpp"
#include "core/step.hpp"
#include "cuda/choice.hpp"
#include "cuda/gpu.hpp"

namespace attnkit::cuda {

/// Each loads its kernels on the current device, so that no step has to.
void load_conv_kernels();
void load_norm_kernels();
void load_recurrent_kernels();
void load_grouped_kernels();
void load_general_recurrent_kernel();
void load_deferred_kernels();
void load_pool_kernels();

/// The compute capability that the code for the current device was compiled for.
int compiled_capability();

void run_conv(const Step& step, const Gpu& gpu, const ConvCall& call, Access access);
void run_norm(const Step& step, const Gpu& gpu, const NormCall& call, Access access);

/// They step through every sequence that the route does not give to the chunked kernels, and zero
/// all padding rows.
void run_recurrent(const Step& step, const Gpu& gpu, const DeltaRuleCall& call, RuleRoute route);
void run_recurrent(const Step& step, const Gpu& gpu, const MixerCall& call, MixerRoute route);
void run_grouped(const Step& step, const Gpu& gpu, const DeltaRuleCall& call);
void run_general_recurrent(const Step& step, const Gpu& gpu, const DeltaRuleCall& call,
                           RuleRoute route);
void run_deferred(const Step& step, const Gpu& gpu, const DeltaRuleCall& call, RuleRoute route);
void run_deferred(const Step& step, const Gpu& gpu, const MixerCall& call, MixerRoute route);

/// These two precede those, and do nothing for a call with neither a ring nor checkpoints. The
/// first folds the rings that the route's kernels cannot, and readies the checkpoints' slots.
void prepare_pools(const Step& step, const Gpu& gpu, const DeltaRuleCall& call, RuleRoute route);
void run_save_histories(const Step& step, const Gpu& gpu, const ConvCall& call, bool before_tails);
/// Follows the general kernel on a ring.
void run_advance_rings(const Step& step, const Gpu& gpu, const DeltaRuleCall& call);

void run_commit(const Step& step, const Gpu& gpu, const CommitCall& call);
void run_fold(const Step& step, const Gpu& gpu, const FoldCall& call);

}  // namespace attnkit::cuda
