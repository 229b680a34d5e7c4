#include <numeric>

#include "core/sparse_rules.hpp"
#include "reference/sparse_mla.hpp"
#include "reference/support.hpp"

namespace attnkit::reference {
namespace {

constexpr double kScaleFloor = 1e-4;

Vector rms_norm(Vector values, const float* weight, double epsilon) {
  const double root = std::sqrt(sum_of_squares(values) / std::ssize(values) + epsilon);
  for (double& value : values) value *= *weight++ / root;
  return values;
}

Vector layer_norm(Vector values, const float* weight, const float* bias) {
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / std::ssize(values);
  for (double& value : values) value -= mean;
  values = rms_norm(values, weight, kIndexNormEpsilon);
  for (double& value : values) value += *bias++;
  return values;
}

Vector turned(Vector values, const RopePart& rope, RopeLayout layout, int position) {
  const int pairs = rope.dim / 2;
  const bool interleaved = layout == RopeLayout::kInterleaved;
  for (int i = 0; i < pairs; ++i) {
    const double angle = static_cast<float>(position) * rope.frequencies[i];
    double& first = values[interleaved ? 2 * i : i];
    double& second = values[interleaved ? 2 * i + 1 : i + pairs];
    const double x = first;
    first = rope.amplitude * (x * std::cos(angle) - second * std::sin(angle));
    second = rope.amplitude * (second * std::cos(angle) + x * std::sin(angle));
  }
  return values;
}

double largest_magnitude(const Vector& values) {
  double largest = 0;
  for (const double value : values) largest = std::max(largest, std::abs(value));
  return largest;
}

double power_of_two_from(double value) { return std::exp2(std::ceil(std::log2(value))); }

double indexer_scale(const Vector& values) {
  return power_of_two_from(std::max(largest_magnitude(values), kScaleFloor) / kF8Max);
}

void store_latent(const LatentPool& cache, PageSlot slot, const Vector& latent,
                  const Vector& rotary) {
  using Row = BlockScaledRow;
  char* row = cache.row(slot);
  if (cache.dtype != DType::kU8) {
    store_values(row, cache.dtype, 0, scaled(joined(latent, rotary), 1.0 / cache.scale));
    return;
  }
  for (int first = 0; first < Row::kLatent; first += Row::kBlock) {
    const Vector block(latent.begin() + first, latent.begin() + first + Row::kBlock);
    const double scale =
        power_of_two_from(std::max(largest_magnitude(block) / kF8Max, kScaleFloor));
    store_values(row, DType::kF8E4M3, first, scaled(block, 1 / scale));
    store_element(row + Row::kScalesAt, DType::kF32, first / Row::kBlock, scale);
  }
  store_values(row + Row::kRotaryAt, DType::kBF16, 0, rotary);
}

void store_index_key(const IndexPool& cache, PageSlot slot, const Vector& key) {
  if (!cache.quantised()) {
    store_values(cache.key(slot), cache.dtype, 0, key);
    return;
  }
  const double scale = indexer_scale(key);
  store_values(cache.key(slot), DType::kF8E4M3, 0, scaled(key, 1 / scale));
  *cache.scale(slot) = static_cast<float>(scale);
}

// A padding row reads as zeros, whatever it holds.
Vector load_live(const Rows& rows, int row, RowPlace place, int head, int dim) {
  return place.live() ? load_head(rows, row, head, dim) : Vector(dim);
}

void prepare_index_queries(const MlaQueriesCall& call, int row, RowPlace place) {
  const IndexQueryPart& output = call.index_output;
  Vector weights = load_live(call.index_weights, row, place, 0, output.heads);
  for (int head = 0; head < output.heads; ++head) {
    const Vector q = turned(load_live(call.index_q, row, place, head, output.dim), call.rope,
                            call.rope.index_layout, std::max(place.position, 0));
    const double scale = output.q.dtype == DType::kF8E4M3 ? indexer_scale(q) : 1;
    store_head(output.q, row, head, scaled(q, 1 / scale));
    weights[head] *= scale / std::sqrt(output.heads * output.dim);
  }
  store_head(output.weights, row, 0, weights);
}

}  // namespace

void mla_prepare_keys(const MlaKeysCall& call) {
  for_each_task(call.sequences.rows, [&](std::int64_t task) {
    const auto row = static_cast<int>(task);
    const RowPlace place = place_of(call.sequences, row);
    if (call.low_rank > 0) {
      Vector q = load_live(call.low_rank_q, row, place, 0, call.low_rank);
      if (place.live()) q = rms_norm(q, call.low_rank_q_norm, call.epsilon);
      store_head(call.low_rank_q, row, 0, q);
    }
    if (!place.live()) return;
    const PageSlot slot = call.pages.destination(place.sequence, row, place.position);
    if (!slot.valid()) return;
    const Vector latent = load_head(call.latent, row, 0, call.cache.latent);
    const Vector rotary = load_head(call.rotary, row, 0, call.cache.rotary);
    store_latent(call.cache, slot, rms_norm(latent, call.latent_norm, call.epsilon),
                 turned(rotary, call.rope, RopeLayout::kInterleaved, place.position));
    if (!call.has_index) return;
    const Vector key = layer_norm(load_head(call.index_key, row, 0, call.index_cache.dim),
                                  call.index_norm_scale, call.index_norm_bias);
    store_index_key(call.index_cache, slot,
                    turned(key, call.rope, call.rope.index_layout, place.position));
  });
}

void mla_prepare_queries(const MlaQueriesCall& call) {
  for_each_task(call.sequences.rows, [&](std::int64_t task) {
    const auto row = static_cast<int>(task);
    const RowPlace place = place_of(call.sequences, row);
    for (int head = 0; head < call.heads; ++head) {
      const Vector rotary =
          turned(load_live(call.q_rotary, row, place, head, call.rope.dim), call.rope,
                 RopeLayout::kInterleaved, std::max(place.position, 0));
      store_head(call.q_rotary, row, head, rotary);
      if (call.latent == 0) continue;
      const Vector whole = joined(load_live(call.q_latent, row, place, head, call.latent), rotary);
      store_head(call.fp8_output, row, head, scaled(whole, 1.0 / call.q_scale));
    }
    if (call.index_output.heads > 0) prepare_index_queries(call, row, place);
  });
}

}  // namespace attnkit::reference
