// The delta rule or the mixer. Heads and sequences do not interact, so the reference can follow one
// head of one sequence from end to end.
#include <algorithm>
#include <numeric>
#include <utility>

#include "attnkit/ops.hpp"
#include "cli/bench/data.hpp"
#include "cli/bench/workload.hpp"
#include "core/elements.hpp"
#include "core/sequences.hpp"

namespace attnkit::cli {
namespace {

constexpr std::int64_t kMostSampledRows = 256;

struct Operands {
  Buffer q, k, v, decay, beta, gate, output;
  Buffer a_log, dt_bias, filter, norm_weight;
  Buffer state, history;

  ops::DeltaMixerArgs args(const BenchCase& c) const {
    const std::int64_t keys = q.tensor().size(1) * c.sizes.key_dim;
    const Tensor& pool = history.tensor();
    return {.rule = {.q = q.tensor(),
                     .k = k.tensor(),
                     .v = v.tensor(),
                     .head_decay = c.is_kda ? Tensor() : decay.tensor(),
                     .channel_decay = c.is_kda ? decay.tensor() : Tensor(),
                     .a_log = a_log.tensor(),
                     .dt_bias = dt_bias.tensor(),
                     .beta = beta.tensor(),
                     .state = state.tensor(),
                     .output = output.tensor()},
            .filter = {filter.tensor()},
            .q_history = pool.slice(2, 0, keys),
            .k_history = pool.slice(2, keys, keys),
            .v_history = pool.slice(2, 2 * keys, pool.size(2) - 2 * keys),
            .norm = {.gate = gate.tensor(),
                     .weight = norm_weight.tensor(),
                     .activation =
                         c.is_kda ? ops::GateActivation::kSigmoid : ops::GateActivation::kSilu}};
  }
};

void reserve_for(Context& context, Scope scope, const Batch& batch,
                 const ops::DeltaMixerArgs& args) {
  context.reserve_workspace(scope == Scope::kCore ? ops::workspace_bytes(context, batch, args.rule)
                                                  : ops::workspace_bytes(context, batch, args));
}

void call(Context& context, Scope scope, const Batch& batch, const ops::DeltaMixerArgs& args) {
  scope == Scope::kCore ? ops::delta_rule(context, batch, args.rule)
                        : ops::delta_mixer(context, batch, args);
}

// One head of one sequence, on the CPU.
struct Sample {
  std::int64_t sequence = 0;
  std::int64_t head = 0;
  std::int64_t first_token = 0;
  std::int64_t length = 0;
  Operands before;  // the weights and pools; activations are drawn again when they are needed
  Buffer output;    // of the rows that `row` gives
  Buffer state;

  std::int64_t rows() const { return std::min(length, kMostSampledRows); }
  // Spread from the first token to the last.
  std::int64_t row(std::int64_t index) const {
    return index * (length - 1) / std::max<std::int64_t>(rows() - 1, 1);
  }
};

// What the host keeps of a case, which is enough to check a sample.
class Activations {
 public:
  explicit Activations(const BenchCase& c)
      : case_(c),
        q_(DType::kBF16, {c.tokens(), c.sizes.key_heads, c.sizes.key_dim}, 1, 1),
        k_(DType::kBF16, {c.tokens(), c.sizes.key_heads, c.sizes.key_dim}, 1, 2),
        v_(DType::kBF16, value_shape(), 1, 3),
        gate_(DType::kBF16, value_shape(), 1, 4),
        decay_(DType::kBF16, with_decay_axes({c.tokens()}), 0.5, 5),
        beta_(DType::kBF16, {c.tokens(), c.sizes.value_heads}, 1, 6) {}

  double error_of(const Sample& sample) const {
    Context reference({DeviceKind::kReference});
    const auto draw = [&](const Noise& noise, std::int64_t head) {
      return noise.head(sample.first_token, sample.length, head);
    };
    Operands operands = sample.before;
    operands.q = draw(q_, key_head_of(sample.head));
    operands.k = draw(k_, key_head_of(sample.head));
    operands.v = draw(v_, sample.head);
    operands.decay = draw(decay_, sample.head);
    operands.beta = draw(beta_, sample.head);
    if (case_.scope == Scope::kMixer) operands.gate = draw(gate_, sample.head);
    operands.output = allocate_on_host(DType::kF64, operands.v.tensor().shape());

    BenchCase alone = case_;
    alone.lengths = {static_cast<int>(sample.length)};
    if (std::exchange(alone.deferred, false)) alone.phase = Phase::kPrefill;
    const Batches batches(reference, alone, 1);
    const ops::DeltaMixerArgs args = operands.args(alone);
    reserve_for(reference, alone.scope, batches.at(0), args);
    for (int step = 0; step < sampled_calls(); ++step) {
      call(reference, alone.scope, batches.at(0), args);
    }

    const Buffer expected = allocate_on_host(DType::kF64, sample.output.tensor().shape());
    for (std::int64_t i = 0; i < sample.rows(); ++i) {
      convert(expected.tensor().select(0, i),
              args.rule.output.select(0, sample.row(i)).select(0, 0));
    }
    return worse_error(relative_error(sample.output.tensor(), expected.tensor()),
                       relative_error(sample.state.tensor(), args.rule.state));
  }

 protected:
  // On a ring, enough to pass a fold.
  int sampled_calls() const { return case_.deferred ? case_.period() + 2 : 1; }

  Dims value_shape() const {
    return {case_.tokens(), case_.sizes.value_heads, case_.sizes.value_dim};
  }

  Dims with_decay_axes(Dims shape) const {
    shape.push_back(case_.sizes.value_heads);
    if (case_.is_kda) shape.push_back(case_.sizes.key_dim);
    return shape;
  }

  std::int64_t key_head_of(std::int64_t head) const {
    return head / (case_.sizes.value_heads / case_.sizes.key_heads);
  }

  BenchCase case_;
  Noise q_, k_, v_, gate_, decay_, beta_;
};

class OpWorkload final : public Workload, private Activations {
 public:
  OpWorkload(Context& context, const BenchCase& c, std::int64_t copies)
      : Activations(c), context_(context), batches_(context, c, copies) {
    const DeltaSizes& s = c.sizes;
    const std::int64_t slots = batches_.slots();
    const std::int64_t channels = s.channels();
    const auto random = [&](DType dtype, const Dims& shape, float deviation) {
      return Noise(dtype, shape, deviation, 7).upload(context);
    };
    operands_ = {.q = q_.upload(context),
                 .k = k_.upload(context),
                 .v = v_.upload(context),
                 .decay = decay_.upload(context),
                 .beta = beta_.upload(context),
                 .gate = c.scope == Scope::kMixer ? gate_.upload(context) : Buffer(),
                 .output = context.allocate(DType::kBF16, value_shape()),
                 .a_log = context.allocate(DType::kF32, {s.value_heads}),
                 .dt_bias = context.allocate(DType::kF32, with_decay_axes({})),
                 .filter = random(DType::kF32, {channels, s.conv_width}, 0.5),
                 .norm_weight = random(DType::kF32, {s.value_dim}, 1),
                 .state = random(DType::kF32, {slots, s.value_heads, s.value_dim, s.key_dim}, 0.2F),
                 .history = random(DType::kBF16, {slots, s.conv_width - 1, channels}, 1)};
    args_ = operands_.args(c);
    if (c.deferred) {
      ring_ = context.allocate(DType::kF32, ops::ring_shape(args_.rule, c.lengths.front() - 1));
      args_.rule.ring = ring_.tensor();
    }
    reserve_for(context, c.scope, batches_.at(0), args_);
  }

  std::vector<std::string> gates() const override {
    if (case_.phase != Phase::kPrefill) return {"mixed"};
    return {"fast", "slow", "mixed"};
  }

  // Mixed gates alternate by head in GDN, and by channel in KDA.
  void set_gates(const std::string& name) override {
    const Tensor& dt_bias = operands_.dt_bias.tensor();
    std::vector<double> values(dt_bias.numel());
    for (std::size_t i = 0; i < values.size(); ++i) {
      const bool fast = name == "mixed" ? i % 2 == 0 : name == "fast";
      values[i] = bias_for_decay(fast ? kFastDecay : kSlowDecay);
    }
    context_.copy(dt_bias, Tensor(values.data(), DType::kF64, dt_bias.shape()));
  }

  std::int64_t copies() const override { return batches_.copies(); }
  Work work() const override { return compulsory_work(case_, 0); }

  void launch(std::int64_t copy) override {
    const Batch batch = batches_.at(copy);
    call(context_, case_.scope, batch, args_);
    if (batch.parents.defined()) ops::commit(context_, batch, {batches_.kept(), ring_.tensor()});
  }

  std::vector<Check> launch_and_sample() override {
    std::vector<Sample> samples = {
        start_sample(0, 0), start_sample(case_.sequences() - 1, case_.sizes.value_heads - 1)};
    for (int step = 0; step < sampled_calls(); ++step) launch(0);
    if (case_.deferred) {
      ops::fold(context_, {.slots = batches_.at(0).slots.select(1, 0),
                           .state = args_.rule.state,
                           .ring = ring_.tensor()});
    }
    std::vector<Check> checks;
    for (Sample& sample : samples) {
      finish_sample(sample);
      checks.emplace_back([kept = Activations(*this), sample] { return kept.error_of(sample); });
    }
    return checks;
  }

 private:
  // The convolution channels that feed one value head, out of `axis` of a tensor on the device.
  Buffer fetch_channels(const Tensor& tensor, int axis, std::int64_t head) {
    const DeltaSizes& s = case_.sizes;
    const Buffer all = fetch(context_, tensor, DType::kF32);
    const Tensor& source = all.tensor();
    Buffer part =
        allocate_on_host(DType::kF32, source.slice(axis, 0, 2 * s.key_dim + s.value_dim).shape());
    const auto take = [&](std::int64_t to, std::int64_t from, std::int64_t count) {
      convert(part.tensor().slice(axis, to, count), source.slice(axis, from, count));
    };
    take(0, key_head_of(head) * s.key_dim, s.key_dim);
    take(s.key_dim, (s.key_heads + key_head_of(head)) * s.key_dim, s.key_dim);
    take(2 * s.key_dim, 2 * s.keys() + head * s.value_dim, s.value_dim);
    return part;
  }

  Tensor slots_of(const Buffer& pool, const Sample& sample) const {
    const int columns = case_.slots_per_sequence();
    return pool.tensor().slice(0, sample.sequence * columns, columns);
  }

  Buffer fetch_state(const Sample& sample) {
    const Tensor source = slots_of(operands_.state, sample).slice(1, sample.head, 1);
    Buffer state = allocate_on_host(DType::kF64, source.shape());
    for (std::int64_t slot = 0; slot < source.size(0); ++slot) {
      context_.copy(state.tensor().select(0, slot), source.select(0, slot));
    }
    return state;
  }

  Sample start_sample(std::int64_t sequence, std::int64_t head) {
    const auto lengths = case_.lengths.begin();
    Sample sample{sequence, head, std::reduce(lengths, lengths + sequence), lengths[sequence]};
    const auto of_head = [&](const Buffer& weights) {
      return fetch(context_, weights.tensor().slice(0, head, 1), DType::kF32);
    };
    sample.before = {.a_log = of_head(operands_.a_log),
                     .dt_bias = of_head(operands_.dt_bias),
                     .filter = fetch_channels(operands_.filter.tensor(), 0, head),
                     .norm_weight = fetch(context_, operands_.norm_weight.tensor(), DType::kF32),
                     .state = fetch_state(sample),
                     .history = fetch_channels(slots_of(operands_.history, sample), 2, head)};
    return sample;
  }

  void finish_sample(Sample& sample) {
    sample.state = fetch_state(sample);
    sample.output = allocate_on_host(DType::kF64, {sample.rows(), case_.sizes.value_dim});
    const Tensor output = operands_.output.tensor().select(1, sample.head);
    for (std::int64_t i = 0; i < sample.rows(); ++i) {
      context_.copy(sample.output.tensor().select(0, i),
                    output.select(0, sample.first_token + sample.row(i)));
    }
  }

  Context& context_;
  Batches batches_;
  Operands operands_;
  Buffer ring_;
  ops::DeltaMixerArgs args_;
};

}  // namespace

std::unique_ptr<Workload> make_op_workload(Context& context, const BenchCase& bench_case,
                                           std::int64_t rotation_bytes) {
  const bool rotates = bench_case.phase != Phase::kPrefill;
  const std::int64_t copies = rotates ? ceil_div(rotation_bytes, bench_case.state_bytes()) : 1;
  return std::make_unique<OpWorkload>(context, bench_case, copies);
}

}  // namespace attnkit::cli
