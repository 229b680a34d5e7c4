#include "cuda/select/select.hpp"

#include <algorithm>

#include "cuda/select/choice.hpp"
#include "cuda/select/kernels.hpp"

namespace attnkit::cuda {
namespace {

using selection::ScorePlan;
using selection::Scorer;

void launch_scores(const Step& step, const Gpu& gpu, Scorer scorer, const ScorePlan& plan) {
  if (plan.indexer.sequences.count == 0 || plan.end_row <= plan.first_row) return;
  switch (scorer) {
    case Scorer::kHopper:
      return selection::launch_hopper_scores(step, gpu, plan);
    case Scorer::kPortable:
      return selection::launch_portable_scores(step, gpu, plan);
    case Scorer::kGeneral:
      return selection::launch_general_scores(step, gpu, plan);
  }
}

// Lists the keys of the rows from `begin` to `end`, whose scores start at row 0 of `scores`.
void list_rows(const Step& step, const Gpu& gpu, const SelectCall& call, const ScoreRows& scores,
               int begin, int end) {
  IndexLists lists = call.indices;
  lists.data = lists.row(begin);
  selection::launch_top_k(
      step, gpu,
      {.call = {.rows = end - begin, .scores = scores, .indices = lists},
       .shape = selection::choose_top_k(gpu, end - begin, scores.columns, lists.k),
       .has_batch = true,
       .sequences = call.indexer.sequences,
       .first_row = begin});
}

}  // namespace

void load_select_kernels(const Gpu& gpu) {
  if (gpu.hopper()) selection::load_hopper_scores();
  selection::load_portable_scores();
  selection::load_general_scores();
  selection::load_top_k(gpu);
}

void run_index_scores(Step& step, const Gpu& gpu, const IndexScoresCall& call) {
  const Scorer scorer = selection::choose_scorer(gpu, call.indexer, step.log);
  ScorePlan plan = selection::plan_scores(scorer, call.indexer);
  plan.scores = call.scores;
  selection::launch_mask_scores(step, gpu, call);
  launch_scores(step, gpu, scorer, plan);
}

void run_top_k(Step& step, const Gpu& gpu, const TopKCall& call) {
  step.log.ran("cuda_top_k");
  selection::launch_top_k(
      step, gpu,
      {call, selection::choose_top_k(gpu, call.rows, call.scores.columns, call.indices.k)});
}

void run_select(Step& step, const Gpu& gpu, const SelectCall& call) {
  const Arena::Scope scope(step.arena);
  const PagedSequences& sequences = call.indexer.sequences;
  const selection::Slab slab =
      selection::choose_slab(sequences, call.indices.k, step.planning ? 0 : step.arena.spare());
  if (slab.rows == 0) {
    step.log.ran("cuda_top_k");
    if (!step.planning) list_rows(step, gpu, call, {}, 0, sequences.rows);
    return;
  }
  const Scorer scorer = selection::choose_scorer(gpu, call.indexer, step.log);
  step.log.ran("cuda_top_k");
  ScorePlan plan = selection::plan_scores(scorer, call.indexer);
  plan.scores = {step.arena.take_array<float>(slab.floats()), slab.row_stride, sequences.capacity};
  plan.first_position = call.indices.k;
  if (step.planning) return;
  for (; plan.first_row < sequences.live_rows; plan.first_row = plan.end_row) {
    plan.end_row = plan.first_row + std::min(slab.rows, sequences.live_rows - plan.first_row);
    launch_scores(step, gpu, scorer, plan);
    // Padding rows need no scores, so they join the last slab.
    const bool last = plan.end_row == sequences.live_rows;
    list_rows(step, gpu, call, plan.scores, plan.first_row, last ? sequences.rows : plan.end_row);
  }
}

}  // namespace attnkit::cuda
