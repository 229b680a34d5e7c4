#include "cli/bench/sweep_calls.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "attnkit/sparse_mla.hpp"
#include "cli/bench/data.hpp"
#include "cli/bench/sparse_data.hpp"
#include "core/context_state.hpp"
#include "core/sparse_calls.hpp"
#include "ops/step_ops.hpp"

namespace attnkit::cli {
namespace {

constexpr std::int64_t kMostCopies = 32;
constexpr std::int64_t kMostHeldBytes = std::int64_t{1} << 30;  // by several copies
constexpr std::int64_t kDistinctPages = 2048;                   // the longest context's
constexpr std::int64_t kDistinctLists = 61;
constexpr std::int64_t kIndexKeyBytes = SparseOp::kIndexDim + 4;
constexpr std::int64_t kLatentRow = SparseOp::kLatent + SparseOp::kRotary;

Buffer mixed_gates() {
  Buffer biases = allocate_on_host(DType::kF32, {2});
  auto* values = static_cast<float*>(biases.tensor().data());
  values[0] = static_cast<float>(bias_for_decay(kFastDecay));
  values[1] = static_cast<float>(bias_for_decay(kSlowDecay));
  return biases;
}

// Steps of a large prime scatter the positions, and repeat none.
Buffer scattered_lists(std::int64_t rows, std::int64_t context) {
  constexpr std::int64_t kPrime = 1000003;
  Buffer lists = allocate_on_host(DType::kI32, {rows, SparseOp::kTopK});
  auto* entry = static_cast<std::int32_t*>(lists.tensor().data());
  const std::int64_t step = kPrime % context;
  std::int64_t position = 0;
  for (std::int64_t i = 0; i < rows * SparseOp::kTopK; ++i) {
    position += position + step < context ? step : step - context;
    entry[i] = i % SparseOp::kTopK < context ? static_cast<std::int32_t>(position) : -1;
  }
  return lists;
}

}  // namespace

SweepCalls::Pool::Pool(Context& context, DType dtype, std::function<Buffer()> pattern)
    : context_(context), dtype_(dtype), make_pattern_(std::move(pattern)) {}

Tensor SweepCalls::Pool::view(const Dims& shape) {
  const std::int64_t count = Tensor(nullptr, dtype_, shape).numel();
  if (!memory_.tensor().defined() || memory_.tensor().numel() < count) {
    memory_ = {};
    const auto room = static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(count));
    memory_ = context_.allocate(dtype_, {room});
    if (make_pattern_) pattern_ = std::exchange(make_pattern_, nullptr)();
    if (pattern_.tensor().defined())
      fill_with_copies(context_, memory_.tensor(), pattern_.tensor());
  }
  return memory_.tensor().slice(0, 0, count).reshape(shape);
}

SweepCalls::SweepCalls(Context& context, std::int64_t rotation_bytes)
    : context_(context),
      rotation_bytes_(rotation_bytes),
      q_(noise(DType::kBF16, 1, 1)),
      k_(noise(DType::kBF16, 1, 2)),
      v_(noise(DType::kBF16, 1, 3)),
      small_(noise(DType::kBF16, 0.25F, 4)),
      beta_(noise(DType::kBF16, 1, 5)),
      cache_(noise(DType::kBF16, 1, 6)),
      state_(noise(DType::kF32, 0.2F, 7)),
      dt_bias_(context, DType::kF32, mixed_gates),
      zeros_(context, DType::kF32),
      output_(context, DType::kBF16),
      index_q_(noise(DType::kF8E4M3, 128, 8)),
      index_cache_(context, DType::kU8,
                   [] { return SparseData().index_cache(kDistinctPages, SparseOp::kIndexDim); }),
      scaled_cache_(context, DType::kU8, [] { return SparseData().block_scaled_cache(64); }),
      lists_(context, DType::kI32) {}

SweepCalls::Pool SweepCalls::noise(DType dtype, float deviation, unsigned seed) const {
  return {context_, dtype, [=] { return Noise(dtype, {1 << 30}, deviation, seed).period(); }};
}

std::int64_t SweepCalls::copies_for(std::int64_t bytes_read, std::int64_t bytes_held) const {
  const std::int64_t most = std::clamp<std::int64_t>(kMostHeldBytes / bytes_held, 1, kMostCopies);
  return std::min(ceil_div(rotation_bytes_, bytes_read), most);
}

SweepCall SweepCalls::core(const BenchCase& c) {
  SweepCall call = c.inkling           ? paged_attention(c)
                   : !c.sparse         ? delta_rule(c)
                   : c.sparse->selects ? select(c)
                                       : sparse_attention(c);
  call.core = c;
  return call;
}

SweepCall SweepCalls::delta_rule(const BenchCase& c) {
  const DeltaSizes& s = c.sizes;
  const std::int64_t tokens = c.tokens();
  const std::int64_t copies = std::min(copies_for(c.state_bytes(), c.state_bytes()),
                                       c.deferred ? kMostCopies / 4 : kMostCopies);
  const Batches batches(context_, c, c.phase == Phase::kPrefill ? 1 : copies);
  ops::DeltaRuleArgs args{
      .q = q_.view({tokens, s.key_heads, s.key_dim}),
      .k = k_.view({tokens, s.key_heads, s.key_dim}),
      .v = v_.view({tokens, s.value_heads, s.value_dim}),
      .head_decay = c.is_kda ? Tensor() : small_.view({tokens, s.value_heads}),
      .channel_decay = c.is_kda ? small_.view({tokens, s.value_heads, s.key_dim}) : Tensor(),
      .a_log = zeros_.view({s.value_heads}),
      .dt_bias = dt_bias_.view(c.is_kda ? Dims{s.value_heads, s.key_dim} : Dims{s.value_heads}),
      .beta = beta_.view({tokens, s.value_heads}),
      .state = state_.view({batches.slots(), s.value_heads, s.value_dim, s.key_dim}),
      .output = output_.view({tokens, s.value_heads, s.value_dim})};
  const Buffer ring =
      c.deferred ? context_.allocate(DType::kF32, ops::ring_shape(args, 0)) : Buffer();
  args.ring = ring.tensor();
  context_.reserve_workspace(ops::workspace_bytes(context_, batches.at(0), args));
  return {compulsory_work(c, 0), batches.copies(), c.period(),
          [this, batches, args, ring](std::int64_t copy) {
            ops::delta_rule(context_, batches.at(copy), args);
          }};
}

SweepCall SweepCalls::paged_attention(const BenchCase& c) {
  const InklingConfig& s = *c.inkling;
  const std::int64_t page_bytes = s.kv_heads * kPageSize * 2 * s.dim * 2;
  const Batches batches(
      context_, c,
      copies_for(c.state_bytes(), c.sequences() * c.pages_per_sequence() * page_bytes));
  const Tensor cache = cache_.view({batches.pages(), s.kv_heads, kPageSize, 2 * s.dim});
  const ops::PagedAttentionArgs args{
      .q = q_.view({c.tokens(), s.heads, s.dim}),
      .cache = {cache.slice(3, 0, s.dim), cache.slice(3, s.dim, s.dim)},
      .scale = 1 / std::sqrt(static_cast<float>(s.dim)),
      .window = s.window(),
      .bias = {k_.view({c.tokens(), s.heads, s.profiles}), small_.view({s.extent, s.profiles})},
      .output = output_.view({c.tokens(), s.heads, s.dim})};
  context_.reserve_workspace(ops::workspace_bytes(context_, batches.at(0), args));
  return {compulsory_work(c, 0), batches.copies(), 1, [this, batches, args](std::int64_t copy) {
            ops::paged_attention(context_, batches.at(copy), args);
          }};
}

SweepCall SweepCalls::select(const BenchCase& c) {
  const Batches batches(context_, c, copies_for(c.state_bytes(), c.state_bytes()));
  const ops::SelectArgs args{{index_q_.view({c.tokens(), c.sparse->heads, SparseOp::kIndexDim}),
                              state_.view({c.tokens(), c.sparse->heads})},
                             index_cache_.view({batches.pages(), kPageSize, kIndexKeyBytes}),
                             lists_.view({c.tokens(), SparseOp::kTopK})};
  context_.reserve_workspace(
      std::max(kSelectWorkspace, ops::workspace_bytes(context_, batches.at(0), args)));
  return {compulsory_work(c, 0), batches.copies(), 1, [this, batches, args](std::int64_t copy) {
            ops::select(context_, batches.at(copy), args);
          }};
}

SweepCall SweepCalls::sparse_attention(const BenchCase& c) {
  const bool scaled = c.kv_dtype == DType::kU8;
  const std::int64_t held = c.sequences() * c.pages_per_sequence() * kPageSize * kLatentRow * 2;
  const Batches batches(context_, c, copies_for(c.state_bytes(), held));
  const Tensor lists = lists_.view({c.tokens(), SparseOp::kTopK});
  const std::int64_t context = c.past + c.lengths.front();
  fill_with_copies(context_, lists,
                   scattered_lists(std::min(c.tokens(), kDistinctLists), context).tensor());
  const Tensor q = q_.view({c.tokens(), c.sparse->heads, kLatentRow});
  const ops::SparseAttentionArgs args{
      .q_latent = q.slice(2, 0, SparseOp::kLatent),
      .q_rotary = q.slice(2, SparseOp::kLatent, SparseOp::kRotary),
      .cache = {scaled ? scaled_cache_.view({batches.pages(), kPageSize, BlockScaledRow::kBytes})
                       : cache_.view({batches.pages(), kPageSize, kLatentRow})},
      .indices = lists,
      .scale = 1 / std::sqrt(float{kLatentRow}),
      .output = output_.view({c.tokens(), c.sparse->heads, SparseOp::kLatent})};
  context_.reserve_workspace(ops::workspace_bytes(context_, batches.at(0), args));
  return {compulsory_work(c, 0), batches.copies(), 1, [this, batches, args](std::int64_t copy) {
            ops::sparse_attention(context_, batches.at(copy), args);
          }};
}

SweepCall SweepCalls::projection(std::int64_t tokens, std::int64_t inputs, std::int64_t outputs) {
  const std::int64_t bytes = 2 * inputs * outputs;
  if (weights_.empty() || weights_[0]->inputs() != inputs || weights_[0]->outputs() != outputs) {
    weights_.clear();
    Context host({DeviceKind::kReference});
    const Buffer matrix = Noise(DType::kBF16, {outputs, inputs}, 0.02F, 9).upload(host);
    for (std::int64_t copy = 0; copy < copies_for(bytes, bytes); ++copy) {
      weights_.push_back(backend_of(context_).pack({&matrix.tensor(), 1}, DType::kBF16));
    }
  }
  const auto body = [this, input = q_.view({tokens, inputs}),
                     output = output_.view({tokens, outputs})](std::int64_t copy) {
    return [=, this](Step& step) { ops::linear(step, input, *weights_[copy], output); };
  };
  context_.reserve_workspace(plan_step(context_, body(0)));
  return {{static_cast<double>(bytes + 2 * tokens * (inputs + outputs)),
           static_cast<double>(bytes * tokens)},
          std::ssize(weights_),
          1,
          [this, body](std::int64_t copy) { run_step(context_, "linear", body(copy)); }};
}

}  // namespace attnkit::cli
