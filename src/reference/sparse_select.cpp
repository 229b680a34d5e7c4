#include <limits>
#include <numeric>
#include <span>

#include "core/sparse_rules.hpp"
#include "reference/sparse_mla.hpp"
#include "reference/support.hpp"

namespace attnkit::reference {
namespace {

constexpr float kUnseen = -std::numeric_limits<float>::infinity();

// The scores of the keys that a row sees.
std::vector<float> score_row(const Indexer& indexer, int row, RowPlace place) {
  const IndexQueryPart& queries = indexer.queries;
  const IndexPool& cache = indexer.cache;
  const Vector weights = load_head(queries.weights, row, 0, queries.heads);
  std::vector<Vector> heads(queries.heads);
  for (int head = 0; head < queries.heads; ++head) {
    heads[head] = load_head(queries.q, row, head, queries.dim);
  }
  std::vector<float> scores(place.visible());
  for (int position = 0; position < place.visible(); ++position) {
    const PageSlot slot = indexer.pages.locate(place.sequence, position);
    const Vector key = load_values(cache.key(slot),
                                   cache.quantised() ? DType::kF8E4M3 : cache.dtype, 0, cache.dim);
    double sum = 0;
    for (int head = 0; head < queries.heads; ++head) {
      sum += weights[head] * std::max(0.0, dot(heads[head], key));
    }
    scores[position] = static_cast<float>(cache.quantised() ? sum * *cache.scale(slot) : sum);
  }
  return scores;
}

void list_largest(std::span<const float> scores, const IndexLists& lists, int row) {
  const auto rank = [&](int position) {
    return std::isnan(scores[position]) ? kUnseen : scores[position];
  };
  std::vector<int> positions(scores.size());
  std::iota(positions.begin(), positions.end(), 0);
  std::ranges::sort(positions,
                    [&](int a, int b) { return rank(a) == rank(b) ? a < b : rank(a) > rank(b); });
  positions.resize(std::min<std::size_t>(positions.size(), lists.k));
  std::ranges::sort(positions);
  positions.resize(lists.k, -1);
  std::ranges::copy(positions, lists.row(row));
}

}  // namespace

void index_scores(const IndexScoresCall& call) {
  for_each_task(call.indexer.sequences.rows, [&](std::int64_t task) {
    const auto row = static_cast<int>(task);
    std::vector<float> scores = score_row(call.indexer, row, place_of(call.indexer.sequences, row));
    scores.resize(call.scores.columns, kUnseen);
    std::ranges::copy(scores, call.scores.row(row));
  });
}

void top_k(const TopKCall& call) {
  for_each_task(call.rows, [&](std::int64_t task) {
    const auto row = static_cast<int>(task);
    list_largest(std::span(call.scores.row(row), call.length(row)), call.indices, row);
  });
}

void select(const SelectCall& call) {
  for_each_task(call.indexer.sequences.rows, [&](std::int64_t task) {
    const auto row = static_cast<int>(task);
    const RowPlace place = place_of(call.indexer.sequences, row);
    const bool takes_all = place.visible() <= call.indices.k;
    list_largest(
        takes_all ? std::vector<float>(place.visible()) : score_row(call.indexer, row, place),
        call.indices, row);
  });
}

}  // namespace attnkit::reference
