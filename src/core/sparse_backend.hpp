#pragma once

#include "core/sparse_calls.hpp"
#include "core/step.hpp"

namespace attnkit {

/// A back end's operations for sparse MLA, under the rules of Backend.
class SparseBackend {
 public:
  virtual ~SparseBackend() = default;

  virtual void mla_prepare_keys(Step& step, const MlaKeysCall& call) = 0;
  virtual void mla_prepare_queries(Step& step, const MlaQueriesCall& call) = 0;
  virtual void index_scores(Step& step, const IndexScoresCall& call) = 0;
  virtual void top_k(Step& step, const TopKCall& call) = 0;
  virtual void select(Step& step, const SelectCall& call) = 0;
  virtual void sparse_attention(Step& step, const SparseAttentionCall& call) = 0;
  virtual void merge_attention(Step& step, const MergeCall& call) = 0;
  virtual void gather_latent(Step& step, const GatherLatentCall& call) = 0;
  virtual void dense_attention(Step& step, const DenseAttentionCall& call) = 0;
};

}  // namespace attnkit
