// The CPU back end's operations. Each follows Backend's contract, and its result depends on the
// target but neither on the thread count nor on the other sequences of the batch.
#pragma once

#include <memory>

#include "core/backend.hpp"
#include "cpu/target.hpp"
#include "cpu/threads.hpp"

namespace attnkit::cpu {

struct Machine {
  Target target;
  Threads threads;
};

void linear(const Machine& machine, Step& step, const LinearCall& call);
void causal_conv(const Machine& machine, Step& step, const ConvCall& call);
void delta_rule(const Machine& machine, Step& step, const DeltaRuleCall& call);
void gated_norm(const Machine& machine, Step& step, const NormCall& call);
void delta_mixer(const Machine& machine, Step& step, const MixerCall& call);
void commit(const Machine& machine, Step& step, const CommitCall& call);
void fold(const Machine& machine, Step& step, const FoldCall& call);
void inkling_prepare(const Machine& machine, Step& step, const InklingPrepareCall& call);
void paged_attention(const Machine& machine, Step& step, const PagedAttentionCall& call);
void rotate(const Machine& machine, Step& step, const RotateCall& call);
void masked_attention(const Machine& machine, Step& step, const MaskedAttentionCall& call);

/// A back end on any supported target, where `make_cpu_backend` takes the best.
std::unique_ptr<Backend> make_backend(const Machine& machine);

}  // namespace attnkit::cpu
