// Every operation in float64, one token at a time, written to be read. They define the results of
// the other back ends and share no arithmetic with them. Unlike those, they use the heap.
#pragma once

#include <memory>
#include <span>

#include "core/backend.hpp"

namespace attnkit::reference {

/// Keeps the weights exactly as they come.
std::unique_ptr<PackedMatrix> pack(std::span<const Tensor> blocks);

void linear(const LinearCall& call);
void causal_conv(const ConvCall& call);
void delta_rule(const DeltaRuleCall& call);
void commit(const CommitCall& call);
void fold(const FoldCall& call);
void gated_norm(const NormCall& call);
void inkling_prepare(const InklingPrepareCall& call);
void paged_attention(const PagedAttentionCall& call);
void rotate(const RotateCall& call);
void masked_attention(const MaskedAttentionCall& call);

}  // namespace attnkit::reference
