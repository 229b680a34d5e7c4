// Inputs that give finite, plausible and wrong numbers in a careless kernel.
#include <algorithm>
#include <cmath>
#include <functional>

#include "core/context_state.hpp"
#include "ops/rig.hpp"
#include "support/targets.hpp"

namespace attnkit::test {
namespace {

constexpr int kTokens = 130;
constexpr int kDim = 128;

using HardCase = TargetTest;

// Two heads whose log-decay and beta are given directly, for GDN and KDA in every type.
void for_each_plain_gate(const std::function<void(const Config&)>& body) {
  for (const bool per_channel : {false, true}) {
    for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF32}) {
      const Config config{.per_channel = per_channel,
                          .dtype = dtype,
                          .key_heads = 2,
                          .gate = ops::DecayGate::kIdentity,
                          .beta_sigmoid = false,
                          .slots = 1};
      SCOPED_TRACE(concat(name_of(config), " ", dtype));
      body(config);
    }
  }
}

void for_each_delta_op(const std::function<void(const Config&)>& body) {
  for (const Config& config : delta_configs()) {
    SCOPED_TRACE(name_of(config));
    body(config);
  }
}

Inputs inputs_with_decay(Rig& rig, const std::function<double(int token, int channel)>& log_decay) {
  Inputs inputs = rig.random_inputs(kTokens);
  for (double& beta : inputs.beta.values()) beta /= 2;
  for (int token = 0; token < kTokens; ++token) {
    int channel = 0;
    for (double& g : inputs.decay.rows(token)) g = log_decay(token, channel++);
  }
  return inputs;
}

void expect_decay_matches(Context& context, const std::function<double(int, int)>& log_decay) {
  for_each_plain_gate([&](Config config) {
    for (const Op op : {Op::kCore, Op::kMixer}) {
      config.op = op;
      Rig rig(context, config);
      rig.run({{resumed(kTokens, 0)}}, inputs_with_decay(rig, log_decay));
    }
  });
}

// Head `index` among the two of q, the two of k and the two of v.
std::span<double> head_of(Inputs& inputs, int token, int index) {
  return inputs.qkv.rows(token).subspan(index * kDim, kDim);
}

double dot(std::span<const double> a, std::span<const double> b) {
  double sum = 0;
  for (std::size_t i = 0; i < a.size(); ++i) sum += a[i] * b[i];
  return sum;
}

// The output of a state that holds only the current token: beta (q . k) v / sqrt(dim).
Array memoryless_output(Inputs inputs) {
  Array output(Dims{kTokens, 2, kDim});
  for (int token = 0; token < kTokens; ++token) {
    for (int head = 0; head < 2; ++head) {
      const auto q = head_of(inputs, token, head);
      const auto k = head_of(inputs, token, 2 + head);
      const auto v = head_of(inputs, token, 4 + head);
      const double cosine = dot(q, k) / std::sqrt(dot(q, q) * dot(k, k));
      const double scale = inputs.beta.rows(token)[head] * cosine / std::sqrt(kDim);
      for (int i = 0; i < kDim; ++i) output.rows(token)[head * kDim + i] = scale * v[i];
    }
  }
  return output;
}

Inputs repeated_keys(Rig& rig, double noise) {
  Inputs inputs = inputs_with_decay(rig, [](int /*token*/, int /*channel*/) { return 0; });
  std::ranges::fill(inputs.beta.values(), 1);
  Random random(2);
  const Array key = Array::normal(random, {2 * kDim});
  for (int token = 0; token < kTokens; ++token) {
    const std::span<double> row = inputs.qkv.rows(token);
    for (int i = 0; i < 2 * kDim; ++i) {
      row[i] = row[2 * kDim + i] = key.values()[i] + noise * random.normal();
    }
  }
  return inputs;
}

TEST_P(HardCase, StrongDecay) {
  expect_decay_matches(context(), [](int /*token*/, int /*channel*/) { return -6; });
}

TEST_P(HardCase, TotalDecayLeavesOnlyTheCurrentToken) {
  for_each_plain_gate([](const Config& config) {
    Rig rig(context(), config);
    const Inputs inputs =
        inputs_with_decay(rig, [](int /*token*/, int /*channel*/) { return -100; });
    const Outputs outputs = rig.run({{resumed(kTokens, 0)}}, inputs);
    const Array expected = memoryless_output(inputs.rounded_for(config));
    EXPECT_LE(relative_error(outputs.actual.values(), expected.values()), rig.limit());
  });
}

TEST_P(HardCase, ChannelsAlternateBetweenNoDecayAndTotalDecay) {
  expect_decay_matches(context(), [](int /*token*/, int channel) { return channel % 2 * -100; });
}

TEST_P(HardCase, OneHugeDecayAmongSmallOnes) {
  expect_decay_matches(context(),
                       [](int token, int /*channel*/) { return token == 70 ? -10000 : -0.01; });
}

TEST_P(HardCase, RepeatedKeyRecallsTheLatestValue) {
  for_each_plain_gate([](const Config& config) {
    Rig rig(context(), config);
    const Inputs inputs = repeated_keys(rig, 0);
    const Outputs outputs = rig.run({{fresh(kTokens, 0)}}, inputs);
    // With q = k and beta = 1 this is v / sqrt(dim).
    const Array expected = memoryless_output(inputs.rounded_for(config));
    EXPECT_LE(relative_error(outputs.actual.values(), expected.values()), rig.limit());
  });
}

TEST_P(HardCase, NearlyRepeatedKeys) {
  for_each_plain_gate([](Config config) {
    config.stress = true;
    for (const Op op : {Op::kCore, Op::kMixer}) {
      config.op = op;
      Rig rig(context(), config);
      rig.run({{fresh(kTokens, 0)}}, repeated_keys(rig, 0.01));
    }
  });
}

TEST_P(HardCase, CutsDoNotMatter) {
  const std::vector<std::vector<int>> cuts = {{64, 136}, {37, 163}, {199, 1}, {1, 2, 1, 196}};
  for (const DType dtype : {DType::kBF16, DType::kF32}) {
    for_each_delta_op([&](Config config) {
      config.dtype = dtype;
      config.slots = 1;
      Rig rig(context(), config);
      const Inputs inputs = rig.random_inputs(200);
      const Array whole = rig.run({{fresh(200, 0)}}, inputs).expected;
      for (const std::vector<int>& lengths : cuts) {
        Array joined(whole.tensor().shape());
        int begin = 0;
        for (const int length : lengths) {
          rig.stage({{{length, {0}, begin == 0}}}, inputs.slice(begin, length));
          rig.device().launch();
          rig.device().fetch({0}, {0});
          std::ranges::copy(rig.device().output().values(), joined.rows(begin, length).begin());
          begin += length;
        }
        EXPECT_LE(relative_error(joined.values(), whole.values()), rig.limit())
            << dtype << " cut as " << testing::PrintToString(lengths);
      }
    });
  }
}

TEST_P(HardCase, AFewTokensOfOneSequenceAreNotChunked) {
  if (GetParam().kind != DeviceKind::kCuda) GTEST_SKIP() << "it is a choice among GPU kernels";
  for (const int length : {24, 25}) {
    Rig(context(), {.slots = 1}).run({{resumed(length, 0)}});
    EXPECT_EQ(ran_kernel(context(), "chunked_prepare"), length == 25);
  }
}

// A hint that calls every sequence a decode keeps them on the kernel that takes one token at a
// time.
TEST_P(HardCase, StagingTokensInGroupsChangesNoBit) {
  if (GetParam().kind != DeviceKind::kCuda) GTEST_SKIP() << "it is a choice among GPU kernels";
  for_each_delta_op([](Config config) {
    if (config.op != Op::kCore) return;
    for (const StateOrder order : {StateOrder::kValueKey, StateOrder::kKeyValue}) {
      for (const DType state_dtype : {DType::kF32, DType::kBF16}) {
        config.state_order = order;
        config.state_dtype = state_dtype;
        const auto outputs_with = [&](LengthHint hint) {
          Rig rig(context(), config);
          const Array first =
              rig.run({.pieces = {resumed(11, 2), fresh(8, 0), resumed(1, 1)}, .hint = hint})
                  .actual;
          EXPECT_EQ(ran_kernel(context(), "recurrent_grouped"), hint == LengthHint::kExact);
          return std::pair(first, rig.run(decode({0, 1, 2})).actual);
        };
        const auto grouped = outputs_with(LengthHint::kExact);
        const auto single = outputs_with(LengthHint::kTooSmall);
        EXPECT_TRUE(same_values(grouped.first.values(), single.first.values()));
        EXPECT_TRUE(same_values(grouped.second.values(), single.second.values()));
      }
    }
  });
}

// Records `recorded`, then replays it on the contents of each later call, which has its shapes.
void expect_replays_match(Context& context, const Config& config, const Call& recorded,
                          const std::vector<Call>& replayed) {
  Rig rig(context, config);
  rig.stage(recorded, rig.random_inputs(recorded.rows()));
  const auto recording = backend_of(context).record([&](void* stream) {
    context.set_stream(stream);
    const std::shared_ptr<void> restore(nullptr, [&](void*) { context.set_stream(nullptr); });
    rig.device().launch();
  });
  for (const Call& call : replayed) {
    rig.stage(call, rig.random_inputs(call.rows()));
    recording->replay();
    rig.verify();
  }
}

TEST_P(HardCase, RecordedDecodeReadsItsSlotsAtReplay) {
  for_each_delta_op([](Config config) {
    config.slots = 6;
    expect_replays_match(context(), config, decode({0, 1, 2, 3}),
                         {decode({2, 0, 5, -1}), decode({-1, 5, -1, 2})});
  });
}

TEST_P(HardCase, RecordedPrefillReadsItsLengthsAtReplay) {
  for_each_delta_op([](const Config& config) {
    const auto call = [](const std::vector<Piece>& pieces, int trailing_rows) {
      return Call{.pieces = pieces, .trailing_rows = trailing_rows, .hint = LengthHint::kAbsent};
    };
    expect_replays_match(context(), config, call({fresh(30, 0), fresh(30, 1), fresh(30, 2)}, 0),
                         {call({resumed(1, 3), fresh(70, 0), resumed(19, 1)}, 0),
                          call({fresh(0, 1), resumed(12, 0), resumed(40, -1)}, 38)});
  });
}

ATTNKIT_ON_EVERY_TARGET(HardCase);

}  // namespace
}  // namespace attnkit::test
