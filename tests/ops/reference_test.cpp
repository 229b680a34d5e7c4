// The reference against values worked out by hand. Every other test trusts it.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "attnkit/ops.hpp"
#include "support/targets.hpp"

namespace attnkit::test {
namespace {

using testing::ElementsAre;
using Doubles = std::vector<double>;
using Floats = std::vector<float>;
using Ints = std::vector<std::int32_t>;

Tensor view(Doubles& values, const Dims& shape) { return {values.data(), DType::kF64, shape}; }
Tensor view(Floats& values, const Dims& shape) { return {values.data(), DType::kF32, shape}; }
Tensor view(Ints& values, const Dims& shape) { return {values.data(), DType::kI32, shape}; }

auto is_near(const Doubles& expected) {
  return testing::Pointwise(testing::DoubleNear(1e-9), expected);
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// One sequence, which speculates over `slots` if `accepted` is given.
class OneSequence {
 public:
  OneSequence(std::int64_t length, const Ints& slots, const Ints& accepted = {})
      : offsets_{0, static_cast<int>(length)}, slots_(slots), accepted_(accepted) {}

  Batch batch() {
    return {.offsets = view(offsets_, {2}),
            .slots = view(slots_, {1, std::ssize(slots_)}),
            .accepted = accepted_.empty() ? Tensor() : view(accepted_, {1})};
  }

 private:
  Ints offsets_;
  Ints slots_;
  Ints accepted_;
};

// One channel. Its taps spell the window as a decimal number, oldest digit first.
Doubles convolve_digits(Doubles input, Doubles& history, const Ints& accepted = {}) {
  Floats taps = {1000, 100, 10, 1};
  Doubles output(input.size());
  const Dims shape{std::ssize(input), 1};
  Doubles pool = history;  // in slot 0; the drafts' slots only hold recurrent states
  pool.resize(3 * history.size());
  ops::causal_conv(reference_context(), OneSequence(shape[0], {0, 1, 2}, accepted).batch(),
                   {view(input, shape),
                    {.weight = view(taps, {1, 4}), .silu = false},
                    view(pool, {3, std::ssize(history), 1}),
                    view(output, shape)});
  std::copy_n(pool.begin(), history.size(), history.begin());
  return output;
}

TEST(Reference, ConvolutionKeepsTheLastInputs) {
  Doubles history = {1, 2, 3, 9};
  EXPECT_THAT(convolve_digits({4}, history), ElementsAre(1234));
  EXPECT_THAT(history, ElementsAre(2, 3, 4, 9));
  EXPECT_THAT(convolve_digits({5, 6, 7, 8}, history), ElementsAre(2345, 3456, 4567, 5678));
  EXPECT_THAT(history, ElementsAre(6, 7, 8, 9));
}

TEST(Reference, SpeculativeConvolutionResumesAfterTheAcceptedTokens) {
  constexpr double kA = 1, kB = 2, kC = 3, kD = 4, kE = 5, kF = 6, kG = 7, kH = 8;
  Doubles history = {kA, kB, kC, 0, 0};
  EXPECT_THAT(convolve_digits({kD, kE, kF}, history, {1}), ElementsAre(1234, 2345, 3456));
  EXPECT_THAT(history, ElementsAre(kB, kC, kD, kE, kF));
  EXPECT_THAT(convolve_digits({kG, kH}, history, {2}), ElementsAre(3457, 4578));
  EXPECT_THAT(history, ElementsAre(kD, kE, kG, kH, kF));
}

TEST(Reference, ConvolutionRoundsToThePoolThenAddsTheBiasBeforeSilu) {
  Doubles input = {1.001};  // 1 in bf16
  Doubles output(1);
  Floats tap = {3};
  Floats bias = {-1};
  ops::causal_conv(reference_context(), OneSequence(1, {0}).batch(),
                   {view(input, {1, 1}),
                    {view(tap, {1, 1}), view(bias, {1})},
                    Tensor(nullptr, DType::kBF16, {1, 0, 1}),
                    view(output, {1, 1})});
  EXPECT_THAT(output, is_near({2 * sigmoid(2)}));
}

// One head with two key channels and one value channel. q and k are so long that the epsilon of
// their norm does not show.
struct TinyRule {
  Doubles q = {3e4, 4e4};
  Doubles k = {0, 2e4};
  Doubles v = {7};
  Doubles decay = {std::log(0.5), std::log(0.25)};
  Doubles beta = {0};
  Doubles state = {2, 4};
  Doubles output = {NAN};

  ops::DeltaRuleArgs args() {
    const std::int64_t tokens = std::ssize(v);
    output.resize(tokens);
    return {.q = view(q, {tokens, 1, 2}),
            .k = view(k, {tokens, 1, 2}),
            .v = view(v, {tokens, 1, 1}),
            .channel_decay = view(decay, {tokens, 1, 2}),
            .decay_gate = ops::DecayGate::kIdentity,
            .beta = view(beta, {tokens, 1}),
            .state = view(state, {std::ssize(state) / 2, 1, 1, 2}),
            .output = view(output, {tokens, 1, 1})};
  }
};

void run_one_token(const ops::DeltaRuleArgs& args) {
  ops::delta_rule(reference_context(), OneSequence(1, {0}).batch(), args);
}

TEST(Reference, DeltaRuleDecaysThenWritesThenReads) {
  TinyRule rule;
  run_one_token(rule.args());
  // The state decays to (1, 1), and u = (7 - 1) / 2.
  EXPECT_THAT(rule.state, is_near({1, 4}));
  EXPECT_THAT(rule.output, is_near({(0.6 * 1 + 0.8 * 4) / std::sqrt(2)}));
}

TEST(Reference, EpsilonIsAddedToTheSumOfSquares) {
  TinyRule rule{.q = {1e-3, 0}, .k = {0, 0}};
  run_one_token(rule.args());
  EXPECT_THAT(rule.state, is_near({1, 1}));
  EXPECT_THAT(rule.output, is_near({0.5}));
}

TEST(Reference, DecayGates) {
  Floats a_log = {1};
  Floats dt_bias = {0.5, -30};
  const double e = std::exp(1);
  const auto decayed_state = [&](ops::DecayGate gate, bool per_channel) {
    TinyRule rule{.k = {0, 0}, .decay = {-1.5, 31}, .state = {1, 1}};
    ops::DeltaRuleArgs args = rule.args();
    args.decay_gate = gate;
    args.lower_bound = gate == ops::DecayGate::kBounded ? -5 : 0;
    args.a_log = view(a_log, {1});
    args.dt_bias = view(dt_bias, per_channel ? Dims{1, 2} : Dims{1});
    if (!per_channel) args.head_decay = std::exchange(args.channel_decay, {}).select(2, 0);
    run_one_token(args);
    return rule.state;
  };
  const double slow = std::pow(1 + 1 / e, -e);
  EXPECT_THAT(decayed_state(ops::DecayGate::kSoftplus, true), is_near({slow, std::pow(1 + e, -e)}));
  EXPECT_THAT(decayed_state(ops::DecayGate::kSoftplus, false), is_near({slow, slow}));
  EXPECT_THAT(decayed_state(ops::DecayGate::kBounded, true),
              is_near({std::exp(-5 * sigmoid(-e)), std::exp(-5 * sigmoid(e))}));
}

TEST(Reference, NeighbouringValueHeadsShareAKeyHead) {
  Doubles q = {1e4, -1e4};
  Doubles k = {1e4, 1e4};
  Doubles v = {1, 2, 3, 4};
  Doubles zeros(4);
  Doubles state(4);
  Doubles output(4);
  run_one_token({.q = view(q, {1, 2, 1}),
                 .k = view(k, {1, 2, 1}),
                 .v = view(v, {1, 4, 1}),
                 .head_decay = view(zeros, {1, 4}),
                 .decay_gate = ops::DecayGate::kIdentity,
                 .beta = view(zeros, {1, 4}),
                 .state = view(state, {1, 4, 1, 1}),
                 .output = view(output, {1, 4, 1})});
  EXPECT_THAT(output, is_near({0.5, 1, -1.5, -2}));
}

TEST(Reference, SpeculationStoresAStatePerToken) {
  // Each token halves the first key channel and moves the second halfway to its value.
  TinyRule rule{.q = {0, 1e4, 0, 1e4},
                .k = {0, 1e4, 0, 1e4},
                .v = {10, 20},
                .decay = {std::log(0.5), 0, std::log(0.5), 0},
                .beta = {0, 0},
                .state = {8, 2, -1, -1, -2, -2, -3, -3}};
  ops::delta_rule(reference_context(), OneSequence(2, {3, 0, 1}, {2}).batch(), rule.args());
  EXPECT_THAT(rule.state, is_near({2, 13, -1, -1, -2, -2, 4, 6}));
}

TEST(Reference, GatedNorm) {
  Doubles input = {1, -7};
  Doubles gate = {2, -1};
  Floats weight = {3, 0.5};
  const auto normed = [&](ops::GateActivation activation) {
    Doubles output(2);
    ops::gated_norm(reference_context(),
                    {view(input, {1, 1, 2}),
                     {view(gate, {1, 1, 2}), view(weight, {2}), 11, activation},
                     view(output, {1, 1, 2})});
    return output;
  };
  // The mean square is 25, so with the epsilon the divisor is 6.
  EXPECT_THAT(normed(ops::GateActivation::kSigmoid),
              is_near({sigmoid(2) / 2, -3.5 / 6 * sigmoid(-1)}));
  EXPECT_THAT(normed(ops::GateActivation::kSilu), is_near({sigmoid(2), 3.5 / 6 * sigmoid(-1)}));
}

}  // namespace
}  // namespace attnkit::test
