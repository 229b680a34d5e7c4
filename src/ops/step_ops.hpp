// The operations as parts of a larger step. Layers call these; the public ones wrap them.
#pragma once

#include "attnkit/attention.hpp"
#include "attnkit/ops.hpp"
#include "core/backend.hpp"

namespace attnkit::ops {

void linear(Step& step, const Tensor& input, const PackedMatrix& weight, const Tensor& output,
            const Tensor& bias = {});
void causal_conv(Step& step, const Batch& batch, const CausalConvArgs& args);
void delta_rule(Step& step, const Batch& batch, const DeltaRuleArgs& args);
void gated_norm(Step& step, const GatedNormArgs& args);
void delta_mixer(Step& step, const Batch& batch, const DeltaMixerArgs& args);
void commit(Step& step, const Batch& batch, const CommitArgs& args);
void fold(Step& step, const FoldArgs& args);
void inkling_prepare(Step& step, const Batch& batch, const InklingPrepareArgs& args);
void paged_attention(Step& step, const Batch& batch, const PagedAttentionArgs& args);

/// A contiguous tensor in the workspace, with undefined contents.
Tensor scratch(Step& step, DType dtype, const Dims& shape);

}  // namespace attnkit::ops
