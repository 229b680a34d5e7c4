#include "core/context_state.hpp"
#include "ops/sparse_ops.hpp"

namespace attnkit::ops {

void mla_prepare_keys(Context& context, const Batch& batch, const MlaPrepareKeysArgs& args) {
  run_step(context, "mla_prepare_keys", [&](Step& step) { mla_prepare_keys(step, batch, args); });
}

void mla_prepare_queries(Context& context, const Batch& batch, const MlaPrepareQueriesArgs& args) {
  run_step(context, "mla_prepare_queries",
           [&](Step& step) { mla_prepare_queries(step, batch, args); });
}

void index_scores(Context& context, const Batch& batch, const IndexScoresArgs& args) {
  run_step(context, "index_scores", [&](Step& step) { index_scores(step, batch, args); });
}

void top_k(Context& context, const TopKArgs& args) {
  run_step(context, "top_k", [&](Step& step) { top_k(step, args); });
}

void select(Context& context, const Batch& batch, const SelectArgs& args) {
  run_step(context, "select", [&](Step& step) { select(step, batch, args); });
}

void sparse_attention(Context& context, const Batch& batch, const SparseAttentionArgs& args) {
  run_step(context, "sparse_attention",
           [&](Step& step) { sparse_attention(step, &batch, args, ListSource::kCaller); });
}

void sparse_attention(Context& context, const SparseAttentionArgs& args) {
  run_step(context, "sparse_attention",
           [&](Step& step) { sparse_attention(step, nullptr, args, ListSource::kCaller); });
}

void merge_attention(Context& context, const MergeAttentionArgs& args) {
  run_step(context, "merge_attention", [&](Step& step) { merge_attention(step, args); });
}

std::size_t workspace_bytes(Context& context, const Batch& batch, const MlaPrepareKeysArgs& args) {
  return plan_step(context, [&](Step& step) { mla_prepare_keys(step, batch, args); });
}

std::size_t workspace_bytes(Context& context, const Batch& batch,
                            const MlaPrepareQueriesArgs& args) {
  return plan_step(context, [&](Step& step) { mla_prepare_queries(step, batch, args); });
}

std::size_t workspace_bytes(Context& context, const Batch& batch, const IndexScoresArgs& args) {
  return plan_step(context, [&](Step& step) { index_scores(step, batch, args); });
}

std::size_t workspace_bytes(Context& context, const TopKArgs& args) {
  return plan_step(context, [&](Step& step) { top_k(step, args); });
}

std::size_t workspace_bytes(Context& context, const Batch& batch, const SelectArgs& args) {
  return plan_step(context, [&](Step& step) { select(step, batch, args); });
}

std::size_t workspace_bytes(Context& context, const Batch& batch, const SparseAttentionArgs& args) {
  return plan_step(context,
                   [&](Step& step) { sparse_attention(step, &batch, args, ListSource::kCaller); });
}

std::size_t workspace_bytes(Context& context, const SparseAttentionArgs& args) {
  return plan_step(context,
                   [&](Step& step) { sparse_attention(step, nullptr, args, ListSource::kCaller); });
}

std::size_t workspace_bytes(Context& context, const MergeAttentionArgs& args) {
  return plan_step(context, [&](Step& step) { merge_attention(step, args); });
}

}  // namespace attnkit::ops
