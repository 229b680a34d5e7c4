// This folder's kernels, each for the calls that choice.hpp gives it.
#pragma once

#include "cuda/latent/choice.hpp"

namespace attnkit::cuda::latent {

void load_prepare_keys();
void launch_prepare_keys(const Step& step, const Gpu& gpu, const MlaKeysCall& call, Access access);

void load_prepare_queries();
void launch_prepare_queries(const Step& step, const Gpu& gpu, const MlaQueriesCall& call,
                            Access access);

void load_merge_and_gather();
void launch_merge(const Step& step, const Gpu& gpu, const MergeCall& call, Access access);
void launch_gather(const Step& step, const Gpu& gpu, const GatherLatentCall& call, Access access);

void load_dense_hopper();
void launch_dense_hopper(const Step& step, const Gpu& gpu, const DenseAttentionCall& call);
void load_dense_portable();
void launch_dense_portable(const Step& step, const Gpu& gpu, const DenseAttentionCall& call);
void load_dense_general();
void launch_dense_general(const Step& step, const Gpu& gpu, const DenseAttentionCall& call);

void load_skinny_heads();
/// `weights` is a contiguous [heads, outputs, inputs] that no kernel writes.
void launch_skinny_heads(const Step& step, const Gpu& gpu, const Tensor& input,
                         const Tensor& weights, const Tensor& output);

}  // namespace attnkit::cuda::latent
