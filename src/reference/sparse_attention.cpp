#include <limits>

#include "core/sparse_rules.hpp"
#include "reference/sparse_mla.hpp"
#include "reference/support.hpp"

namespace attnkit::reference {
namespace {

constexpr double kNoKeys = -std::numeric_limits<double>::infinity();
// The heads of a task share its widened keys.
constexpr int kTaskHeads = 16;

// The latent values and then the rotary ones, with the cache's scales applied.
Vector load_latent(const LatentPool& cache, PageSlot slot) {
  using Row = BlockScaledRow;
  const char* row = cache.row(slot);
  if (cache.dtype != DType::kU8) {
    return scaled(load_values(row, cache.dtype, 0, cache.latent + cache.rotary), cache.scale);
  }
  Vector values = load_values(row, DType::kF8E4M3, 0, Row::kLatent);
  const Vector scales =
      load_values(row + Row::kScalesAt, DType::kF32, 0, Row::kLatent / Row::kBlock);
  for (int i = 0; i < Row::kLatent; ++i) values[i] *= scales[i / Row::kBlock];
  return joined(values, load_values(row + Row::kRotaryAt, DType::kBF16, 0, Row::kRotary));
}

// Adds as many of the first `values` as `sums` has.
void add_weighted(Vector& sums, double weight, const Vector& values) {
  for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += weight * values[i];
}

void attend(const SparseAttentionCall& call, int row, int first_head) {
  const int heads = std::min(kTaskHeads, call.heads - first_head);
  std::vector<PageSlot> slots;
  for (int i = 0; i < call.indices.k; ++i) {
    const PageSlot slot = call.locate(call.reach(row), call.indices.row(row)[i]);
    if (slot.valid()) slots.push_back(slot);
  }
  std::vector<Vector> queries(heads);
  for (int i = 0; i < heads; ++i) {
    queries[i] = joined(load_head(call.q_latent, row, first_head + i, call.cache.latent),
                        load_head(call.q_rotary, row, first_head + i, call.cache.rotary));
  }
  std::vector<Vector> weights(heads);
  for (const PageSlot slot : slots) {
    const Vector key = load_latent(call.cache, slot);
    for (int i = 0; i < heads; ++i) weights[i].push_back(call.scale * dot(queries[i], key));
  }
  for (int i = 0; i < heads; ++i) {
    const double total = slots.empty() ? kNoKeys : softmax(weights[i]);
    if (call.has_log_sum_exp) store_head(call.log_sum_exp, row, first_head + i, {total});
  }
  std::vector<Vector> sums(heads, Vector(call.cache.latent));
  for (std::size_t key = 0; key < slots.size(); ++key) {
    const Vector value = load_latent(call.cache, slots[key]);
    for (int i = 0; i < heads; ++i) add_weighted(sums[i], weights[i][key], value);
  }
  for (int i = 0; i < heads; ++i) store_head(call.output, row, first_head + i, sums[i]);
}

void merge_head(const MergeCall& call, int row, int head) {
  const Rows& parts = call.first_part;
  const Rows& totals = call.first_log_sum_exp;
  Vector weights;
  std::vector<Vector> values;
  for (int part = 0; part < call.parts; ++part) {
    const double total = load_element(totals.data, totals.dtype,
                                      totals.offset(row, head) + part * call.log_sum_exp_stride);
    if (total == kNoKeys) continue;
    weights.push_back(total);
    values.push_back(load_values(parts.data, parts.dtype,
                                 parts.offset(row, head) + part * call.part_stride, call.dim));
  }
  const double total = weights.empty() ? kNoKeys : softmax(weights);
  Vector sums(call.dim);
  for (std::size_t i = 0; i < values.size(); ++i) add_weighted(sums, weights[i], values[i]);
  store_head(call.output, row, head, sums);
  if (call.has_log_sum_exp) store_head(call.log_sum_exp, row, head, {total});
}

// One head of every row of a live sequence.
void attend_densely(const DenseAttentionCall& call, int index, int head) {
  const PagedSequence sequence = call.sequences.at(index);
  std::vector<Vector> keys;
  std::vector<Vector> values;
  for (int position = 0; position < sequence.context(); ++position) {
    const int token = index * call.sequences.capacity + position;
    keys.push_back(joined(load_head(call.keys, token, head, call.dim),
                          load_head(call.key_rotary, token, 0, call.rotary)));
    values.push_back(load_head(call.values, token, head, call.value_dim));
  }
  for (int i = 0; i < sequence.length; ++i) {
    const int row = sequence.begin + i;
    const Vector query = joined(load_head(call.q, row, head, call.dim),
                                load_head(call.q_rotary, row, head, call.rotary));
    const int visible = sequence.past + i + 1;
    Vector weights(visible);
    for (int key = 0; key < visible; ++key) weights[key] = call.scale * dot(query, keys[key]);
    softmax(weights);
    Vector sums(call.value_dim);
    for (int key = 0; key < visible; ++key) add_weighted(sums, weights[key], values[key]);
    store_head(call.output, row, head, sums);
  }
}

}  // namespace

void sparse_attention(const SparseAttentionCall& call) {
  const int groups = ceil_div(call.heads, kTaskHeads);
  for_each_task(std::int64_t{call.sequences.rows} * groups, [&](std::int64_t task) {
    attend(call, static_cast<int>(task / groups), static_cast<int>(task % groups) * kTaskHeads);
  });
}

void merge_attention(const MergeCall& call) {
  for_each_task(call.rows, [&](std::int64_t row) {
    for (int head = 0; head < call.heads; ++head) merge_head(call, static_cast<int>(row), head);
  });
}

void gather_latent(const GatherLatentCall& call) {
  const int capacity = call.sequences.capacity;
  for_each_task(call.sequences.count * capacity, [&](std::int64_t token) {
    const auto index = static_cast<int>(token / capacity);
    const auto position = static_cast<int>(token % capacity);
    const PagedSequence sequence = call.sequences.at(index);
    store_head(call.output, token, 0,
               sequence.live() && position < sequence.context()
                   ? load_latent(call.cache, call.pages.locate(index, position))
                   : Vector(call.cache.latent + call.cache.rotary));
  });
}

void dense_attention(const DenseAttentionCall& call) {
  clear_rows(call.output, call.sequences.rows, call.heads, call.value_dim);
  for_each_task(std::int64_t{call.sequences.count} * call.heads, [&](std::int64_t task) {
    const auto index = static_cast<int>(task / call.heads);
    if (call.sequences.at(index).live()) {
      attend_densely(call, index, static_cast<int>(task % call.heads));
    }
  });
}

}  // namespace attnkit::reference
