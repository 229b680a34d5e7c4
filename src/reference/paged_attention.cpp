#include <algorithm>
#include <limits>

#include "reference/operations.hpp"
#include "reference/support.hpp"

namespace attnkit::reference {
namespace {

// The query's bias at each distance below `distances`.
Vector bias_by_distance(const BiasPart& bias, int row, int head, int distances) {
  const int biased = std::min(distances, bias.extent);
  Vector values;
  if (bias.kind == BiasPart::Kind::kTable) {
    values = load_head(bias.rows, row, head, biased);
  } else if (bias.kind == BiasPart::Kind::kCoefficients) {
    const Vector coefficients = load_head(bias.rows, row, head, bias.profiles);
    for (std::int64_t distance = 0; distance < biased; ++distance) {
      values.push_back(dot(coefficients, load_values(bias.profile_rows, bias.rows.dtype,
                                                     distance * bias.profiles, bias.profiles)));
    }
  }
  values.resize(distances);
  return values;
}

void store_log_sum_exp(const PagedAttentionCall& call, int row, int head, double value) {
  if (call.has_log_sum_exp) store_head(call.log_sum_exp, row, head, {value});
}

// The heads of one row that share a KV head.
void attend(const PagedAttentionCall& call, int index, int row, int position, int kv_head) {
  const KvPools& cache = call.cache;
  const int group = call.heads / call.kv_heads;
  const int first_head = kv_head * group;
  const int distances = std::min(position + 1, call.window);
  const auto cached = [&](const PagedPool& pool, int distance) {
    return load_slot(pool, cache.pages.locate(index, position - distance), kv_head, call.dim);
  };

  std::vector<Vector> queries;
  std::vector<Vector> weights;
  for (int head = first_head; head < first_head + group; ++head) {
    queries.push_back(load_head(call.q, row, head, call.dim));
    weights.push_back(bias_by_distance(call.bias, row, head, distances));
  }
  for (int distance = 0; distance < distances; ++distance) {
    const Vector key = cached(cache.keys, distance);
    for (int g = 0; g < group; ++g) {
      weights[g][distance] += dot(queries[g], key) * call.scale * cache.k_scale;
    }
  }
  for (int g = 0; g < group; ++g) store_log_sum_exp(call, row, first_head + g, softmax(weights[g]));

  std::vector<Vector> sums(group, Vector(call.dim));
  for (int distance = 0; distance < distances; ++distance) {
    const Vector value = cached(cache.values, distance);
    for (int g = 0; g < group; ++g) {
      for (int i = 0; i < call.dim; ++i) sums[g][i] += weights[g][distance] * value[i];
    }
  }
  for (int g = 0; g < group; ++g) {
    store_head(call.output, row, first_head + g, scaled(sums[g], cache.v_scale));
  }
}

}  // namespace

void paged_attention(const PagedAttentionCall& call) {
  const PagedSequences& sequences = call.sequences;
  clear_rows(call.output, sequences.rows, call.heads, call.dim);
  for (int row = 0; row < sequences.rows; ++row) {
    for (int head = 0; head < call.heads; ++head) {
      store_log_sum_exp(call, row, head, -std::numeric_limits<double>::infinity());
    }
  }
  for_each_task(std::int64_t{sequences.rows} * call.kv_heads, [&](std::int64_t task) {
    const auto row = static_cast<int>(task / call.kv_heads);
    const int index = sequences.owner_of(row);
    if (index < 0) return;
    const PagedSequence sequence = sequences.at(index);
    if (!sequence.live()) return;
    attend(call, index, row, sequence.past + row - sequence.begin,
           static_cast<int>(task % call.kv_heads));
  });
}

}  // namespace attnkit::reference
