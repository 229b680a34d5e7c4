// The operations of sparse MLA in which a task takes one token: the two preparations, the gather
// of the dense path, and the merge.
#include <cmath>

#include "cpu/dispatch.hpp"
#include "cpu/sparse_kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/sparse_prepare.cpp"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "cpu/math-inl.hpp"
#include "cpu/sparse_rows-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {
namespace {

using IndexBuffer = std::array<float, kMaxIndexDim>;
static_assert(kMaxRotaryDim <= kMaxIndexDim && kMaxIndexHeads <= kMaxIndexDim);

class Rotation {
 public:
  Rotation(const RopePart& rope, int position) : pairs_(rope.dim / 2) {
    for (int pair = 0; pair < pairs_; ++pair) {
      const float angle = static_cast<float>(position) * rope.frequencies[pair];
      cos_[pair] = rope.amplitude * std::cos(angle);
      sin_[pair] = rope.amplitude * std::sin(angle);
    }
  }

  void turn(float* head, RopeLayout layout) const {
    layout == RopeLayout::kInterleaved ? turn_pairs<2>(head, head + 1)
                                       : turn_pairs<1>(head, head + pairs_);
  }

 private:
  template <int kStep>
  void turn_pairs(float* first, float* second) const {
    for (int pair = 0; pair < pairs_; ++pair) {
      const float x = first[kStep * pair];
      const float y = second[kStep * pair];
      first[kStep * pair] = x * cos_[pair] - y * sin_[pair];
      second[kStep * pair] = y * cos_[pair] + x * sin_[pair];
    }
  }

  int pairs_;
  std::array<float, kMaxRotaryDim / 2> cos_, sin_;
};

void load_head(const Rows& rows, int row, int head, int dim, float* to) {
  load_row(row_of(rows, row, head), dim, to, round_up(dim, kLanes));
}

void clear_heads(const Rows& rows, int row, int heads, int dim) {
  for (int head = 0; head < heads; ++head) {
    std::memset(address_of(rows, row, head), 0, dim * size_of(rows.dtype));
  }
}

// Zeros pad the values of this and the next function to whole vectors.
void rms_norm(float* values, int count, const float* weight, float epsilon) {
  const float squares = hn::GetLane(dot(values, values, round_up(count, kLanes)));
  const float scale = 1 / std::sqrt(squares / static_cast<float>(count) + epsilon);
  for (int i = 0; i < count; ++i) values[i] *= scale * weight[i];
}

float largest_magnitude(const float* values, int count) {
  Vec largest = zero();
  for (int i = 0; i < count; i += kLanes) largest = hn::Max(largest, hn::Abs(load(values + i)));
  return hn::GetLane(hn::MaxOfLanes(kFloats, largest));
}

void layer_norm(float* values, int count, const float* weight, const float* bias) {
  Vec sum = zero();
  for (int i = 0; i < count; i += kLanes) sum = hn::Add(sum, load(values + i));
  const float mean = hn::GetLane(total(sum)) / static_cast<float>(count);
  for (int i = 0; i < count; ++i) values[i] -= mean;
  rms_norm(values, count, weight, kIndexNormEpsilon);
  for (int i = 0; i < count; ++i) values[i] += bias[i];
}

// Stores an indexer's key or query head, and gives its scale.
float store_index_head(const float* values, int dim, void* to, DType dtype) {
  const float scale = dtype == DType::kF8E4M3 ? index_scale(largest_magnitude(values, dim)) : 1;
  narrow(values, dim, scale, to, dtype);
  return scale;
}

void store_latent(const LatentPool& cache, PageSlot slot, const float* values) {
  using Row = BlockScaledRow;
  char* row = cache.row(slot);
  if (cache.dtype != DType::kU8) {
    narrow(values, cache.latent + cache.rotary, cache.scale, row, cache.dtype);
    return;
  }
  auto* scales = reinterpret_cast<float*>(row + Row::kScalesAt);
  for (int first = 0; first < Row::kLatent; first += Row::kBlock, ++scales) {
    *scales = latent_block_scale(largest_magnitude(values + first, Row::kBlock));
    narrow(values + first, Row::kBlock, *scales, row + first, DType::kF8E4M3);
  }
  store_row(values + Row::kLatent, Row::kRotary, {row + Row::kRotaryAt, DType::kBF16});
}

void prepare_index_key(const MlaKeysCall& call, int row, PageSlot slot, const Rotation& rotation) {
  const IndexPool& cache = call.index_cache;
  HWY_ALIGN IndexBuffer key;
  load_head(call.index_key, row, 0, cache.dim, key.data());
  layer_norm(key.data(), cache.dim, call.index_norm_scale, call.index_norm_bias);
  rotation.turn(key.data(), call.rope.index_layout);
  const float scale = store_index_head(key.data(), cache.dim, cache.key(slot),
                                       cache.quantised() ? DType::kF8E4M3 : cache.dtype);
  if (cache.quantised()) *cache.scale(slot) = scale;
}

void prepare_keys(const MlaKeysCall& call, std::int64_t task) {
  const auto row = static_cast<int>(task);
  const RowPlace place = place_of(call.sequences, row);
  if (!place.live()) {
    clear_heads(call.low_rank_q, row, call.low_rank > 0 ? 1 : 0, call.low_rank);
    return;
  }
  if (call.low_rank > 0) {
    HWY_ALIGN std::array<float, kMaxLowRank> q;
    load_head(call.low_rank_q, row, 0, call.low_rank, q.data());
    rms_norm(q.data(), call.low_rank, call.low_rank_q_norm, call.epsilon);
    store_row(q.data(), call.low_rank, row_of(call.low_rank_q, row, 0));
  }
  const PageSlot slot = call.pages.destination(place.sequence, row, place.position);
  if (!slot.valid()) return;
  const Rotation rotation(call.rope, place.position);
  HWY_ALIGN LatentBuffer values{};
  float* const rotary = values.data() + call.cache.latent;
  load_head(call.latent, row, 0, call.cache.latent, values.data());
  rms_norm(values.data(), call.cache.latent, call.latent_norm, call.epsilon);
  load_head(call.rotary, row, 0, call.cache.rotary, rotary);
  rotation.turn(rotary, RopeLayout::kInterleaved);
  store_latent(call.cache, slot, values.data());
  if (call.has_index) prepare_index_key(call, row, slot, rotation);
}

void prepare_index_queries(const MlaQueriesCall& call, int row, const Rotation& rotation) {
  const IndexQueryPart& output = call.index_output;
  const float factor = 1 / std::sqrt(static_cast<float>(output.heads * output.dim));
  HWY_ALIGN IndexBuffer weights;
  HWY_ALIGN IndexBuffer q;
  load_head(call.index_weights, row, 0, output.heads, weights.data());
  for (int head = 0; head < output.heads; ++head) {
    load_head(call.index_q, row, head, output.dim, q.data());
    rotation.turn(q.data(), call.rope.index_layout);
    weights[head] *= factor * store_index_head(q.data(), output.dim,
                                               address_of(output.q, row, head), output.q.dtype);
  }
  store_row(weights.data(), output.heads, row_of(output.weights, row, 0));
}

void prepare_queries(const MlaQueriesCall& call, std::int64_t task) {
  const auto row = static_cast<int>(task);
  const IndexQueryPart& index = call.index_output;
  const int width = call.latent + call.rope.dim;
  const RowPlace place = place_of(call.sequences, row);
  if (!place.live()) {
    clear_heads(call.q_rotary, row, call.heads, call.rope.dim);
    clear_heads(call.fp8_output, row, call.latent > 0 ? call.heads : 0, width);
    clear_heads(index.q, row, index.heads, index.dim);
    clear_heads(index.weights, row, index.heads > 0 ? 1 : 0, index.heads);
    return;
  }
  const Rotation rotation(call.rope, place.position);
  HWY_ALIGN LatentBuffer values{};
  float* const rotary = values.data() + call.latent;
  for (int head = 0; head < call.heads; ++head) {
    if (call.latent > 0) load_head(call.q_latent, row, head, call.latent, values.data());
    load_head(call.q_rotary, row, head, call.rope.dim, rotary);
    rotation.turn(rotary, RopeLayout::kInterleaved);
    store_row(rotary, call.rope.dim, row_of(call.q_rotary, row, head));
    if (call.latent == 0) continue;
    narrow(values.data(), width, call.q_scale, address_of(call.fp8_output, row, head),
           DType::kF8E4M3);
  }
  if (index.heads > 0) prepare_index_queries(call, row, rotation);
}

void gather_token(const GatherLatentCall& call, std::int64_t token) {
  const auto index = static_cast<int>(token / call.sequences.capacity);
  const auto position = static_cast<int>(token % call.sequences.capacity);
  const PagedSequence sequence = call.sequences.at(index);
  const int width = call.cache.latent + call.cache.rotary;
  const bool cached = sequence.live() && position < sequence.context();
  const PageSlot slot = cached ? call.pages.locate(index, position) : PageSlot{};
  if (!slot.valid()) {
    clear_heads(call.output, static_cast<int>(token), 1, width);
    return;
  }
  HWY_ALIGN LatentBuffer values;
  widen_latent(call.cache, call.cache.row(slot), values.data());
  store_row(values.data(), width, row_of(call.output, token, 0));
}

void merge_head(const MergeCall& call, std::int64_t task) {
  constexpr float kEmpty = -std::numeric_limits<float>::infinity();
  const std::int64_t row = task / call.heads;
  const auto head = static_cast<int>(task % call.heads);
  const auto* totals = static_cast<const float*>(address_of(call.first_log_sum_exp, row, head));
  float largest = kEmpty;
  for (int part = 0; part < call.parts; ++part) {
    largest = std::max(largest, totals[part * call.log_sum_exp_stride]);
  }
  HWY_ALIGN LatentBuffer sums{};
  HWY_ALIGN LatentBuffer values;
  float weight_sum = 0;
  for (int part = 0; part < call.parts; ++part) {
    const float part_total = totals[part * call.log_sum_exp_stride];
    if (part_total == kEmpty) continue;
    const float weight = std::exp(part_total - largest);
    weight_sum += weight;
    load_row(row_of(call.first_part, row, head) + part * call.part_stride, call.dim, values.data(),
             round_up(call.dim, kLanes));
    for (int i = 0; i < call.dim; i += kLanes) {
      store(hn::MulAdd(load(&values[i]), splat(weight), load(&sums[i])), &sums[i]);
    }
  }
  widen(sums.data(), DType::kF32, call.dim, weight_sum == 0 ? 0 : 1 / weight_sum, sums.data());
  store_row(sums.data(), call.dim, row_of(call.output, row, head));
  if (!call.has_log_sum_exp) return;
  *static_cast<float*>(address_of(call.log_sum_exp, row, head)) = largest + std::log(weight_sum);
}

}  // namespace
}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attnkit::cpu {
namespace {

struct Tasks {
  const char* name;
  std::int64_t count;
  int grain;  // some microseconds of work
};

template <class Call>
void run_tasks(const Machine& machine, Step& step, const Tasks& tasks, const Call& call,
               void (*kernel)(const Call&, std::int64_t)) {
  step.log.ran(tasks.name);
  if (step.planning) return;
  machine.threads.parallel_for(tasks.count, tasks.grain,
                               [&](std::int64_t task, int /*thread*/) { kernel(call, task); });
}

}  // namespace

void mla_prepare_keys(const Machine& machine, Step& step, const MlaKeysCall& call) {
  run_tasks(machine, step, {"cpu_mla_prepare_keys", call.sequences.rows, 8}, call,
            ATTNKIT_FOR_TARGET(machine.target, prepare_keys));
}

void mla_prepare_queries(const Machine& machine, Step& step, const MlaQueriesCall& call) {
  run_tasks(machine, step, {"cpu_mla_prepare_queries", call.sequences.rows, 1}, call,
            ATTNKIT_FOR_TARGET(machine.target, prepare_queries));
}

void gather_latent(const Machine& machine, Step& step, const GatherLatentCall& call) {
  const int tokens = call.sequences.count * call.sequences.capacity;
  run_tasks(machine, step, {"cpu_gather_latent", tokens, 64}, call,
            ATTNKIT_FOR_TARGET(machine.target, gather_token));
}

void merge_attention(const Machine& machine, Step& step, const MergeCall& call) {
  run_tasks(machine, step, {"cpu_merge_attention", std::int64_t{call.rows} * call.heads, 32}, call,
            ATTNKIT_FOR_TARGET(machine.target, merge_head));
}

}  // namespace attnkit::cpu
#endif
