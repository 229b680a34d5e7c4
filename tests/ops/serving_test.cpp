// Deferred state writes, drafts and checkpoints.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/context_state.hpp"
#include "core/ring.hpp"
#include "ops/rig.hpp"
#include "ops/serving_rig.hpp"
#include "support/errors.hpp"
#include "support/targets.hpp"

namespace attnkit::test {
namespace {

using Serving = TargetTest;
using Change = std::function<void(Config&)>;

Config deferred(Config config, int slots, int drafts) {
  config.deferred = true;
  config.slots = slots;
  config.drafts = drafts;
  return config;
}

void for_each(const std::vector<Config>& configs, const std::function<void(const Config&)>& body) {
  for (const Config& c : configs) {
    SCOPED_TRACE(concat(name_of(c), " ", c.dtype, " ", c.key_dim, "x", c.value_dim, ", state ",
                        c.state_dtype, c.state_order == StateOrder::kValueKey ? "" : " by key",
                        c.deferred ? ", deferred" : ""));
    body(c);
  }
}

std::vector<Config> mixers() { return {delta_configs()[2], delta_configs()[3]}; }

// Between them, they reach every kernel, and every way in which one holds a state. The reference
// and the portable CPU kernels run the same code for all, so they get a sample.
std::vector<Config> varied_configs(const Target& target) {
  const std::vector<Change> changes = {
      [](Config& /*c*/) {},
      [](Config& c) { c.dtype = DType::kF32, c.stress = true; },
      [](Config& c) {
        c.state_order = StateOrder::kKeyValue, c.layout = Layout::kInterleaved;
        c.history_channels_first = c.bias = true, c.slot_gap = 4;
      },
      [](Config& c) { c.dtype = c.state_dtype = DType::kF16, c.three_histories = true; },
      [](Config& c) { c.state_dtype = DType::kBF16, c.state_order = StateOrder::kKeyValue; },
      [](Config& c) { c.key_dim = 64, c.value_dim = 72, c.value_heads = 3 * c.key_heads; },
      [](Config& c) {
        c.dtype = DType::kF32, c.key_dim = 21, c.value_dim = 19, c.width = 6, c.unaligned = true;
        c.state_order = c.op == Op::kCore ? StateOrder::kValueKey : StateOrder::kKeyValue;
      },
      [](Config& c) { c.width = 2, c.history_dtype = DType::kF16; }};
  const int stride = target.kind == DeviceKind::kCuda ? 1 : target.name == "cpu" ? 2 : 8;
  std::vector<Config> configs;
  int count = 0;
  for (const Change& change : changes) {
    for (Config config : delta_configs()) {
      change(config);
      if (count++ % stride == 0) configs.push_back(config);
    }
    count += 3;
  }
  return configs;
}

std::vector<int> binary_tree(int nodes) {
  std::vector<int> parents = {-1};
  for (int node = 1; node < nodes; ++node) parents.push_back((node - 1) / 2);
  return parents;
}

std::vector<int> first_slots(int count) {
  std::vector<int> slots(count);
  std::iota(slots.begin(), slots.end(), 0);
  return slots;
}

Piece afresh(Piece piece) {
  piece.fresh = true;
  return piece;
}

TEST_P(Serving, EveryKindOfStepFollowsEveryOther) {
  for_each(varied_configs(GetParam()), [](Config config) {
    config.nan_slots = {0, 3, 4, 5};
    ServingRig rig(context(), deferred(config, 6, 6));
    rig.run({{fresh(13, 0), resumed(1, 1), resumed(3, 2), fresh(1, 3)}});
    for (int step = 0; step < kFoldPeriod + 3; ++step) rig.run(decode({1, -1, 0}));
    rig.run({{saving(resumed(70, 0), {{67, 5}}), tree({-1, 0, 0, -1, 2, 1, 4}, 1), resumed(1, 2),
              chain(3, -1), afresh(tree({-1, -1, 0, 1}, 4)), resumed(0, 3)}});
    rig.commit({9, 7, 9, 1, 4, 9});
    for (const int kept : {7, 6, 0, 2}) {
      rig.run({{chain(7, 1), tree({-1, 0, -1, 2, 1}, 4)}});
      rig.commit({kept, std::min(kept, 5)});
    }
    rig.run({{chain(7, 1), chain(2, 5), resumed(1, 0)}});
    rig.commit({7, 1, 0});
    rig.run({{chain(2, 2), resumed(1, 1)}});  // never committed
    rig.run({{resumed(1, 2), resumed(5, 4), saving(resumed(1, 0), {{1, 3}})}});
    rig.run({{saving(resumed(20, 5), {{2, 4}}), resumed(1, 3)}});
    rig.expect_slots(first_slots(6));
  });
}

TEST_P(Serving, MostDecodeStepsLeaveTheStateAlone) {
  ServingRig rig(context(), deferred(mixers()[0], 1, 0));
  Array before = rig.device().state(0);
  std::vector<int> writes(2);
  for (int step = 0; step < 2 * kFoldPeriod; ++step) {
    rig.run(decode({0}));
    const Array after = rig.device().state(0);
    for (const int head : {0, 1}) writes[head] += !same_values(before.rows(head), after.rows(head));
    before = after;
  }
  EXPECT_THAT(writes, testing::Each(2));
  EXPECT_TRUE(GetParam().kind != DeviceKind::kCuda || ran_kernel(context(), "mixer_ring"));
}

TEST_P(Serving, CheckpointsAnywhereLeaveTheOutputAlone) {
  std::vector<Config> configs = varied_configs(GetParam());
  configs.push_back({.op = Op::kConv, .value_heads = 1});
  bool ring = false;
  for_each(configs, [&](Config config) {
    config.slots = 10;
    config.nan_slots = {1, 2, 3, 4, 5, 6, 8, 9};
    config.deferred = (ring = !ring) != config.per_channel;
    ServingRig plain(context(), config);
    const Array expected = plain.run({{resumed(200, 0), resumed(5, 7)}});
    ServingRig rig(context(), config);
    const std::vector<Save> saves = {{150, 4}, {1, 1},  {0, 9},   {37, 2},
                                     {64, 3},  {9, -1}, {200, 5}, {150, 6}};
    const Array actual =
        rig.run({{saving(resumed(200, 0), saves), saving(resumed(5, 7), {{2, 8}})}});
    EXPECT_TRUE(same_values(actual.values(), expected.values()));
    rig.expect_slots(first_slots(9));
    rig.run({{resumed(3, 1), resumed(12, 2), resumed(1, 3), resumed(9, 4), resumed(1, 6),
              saving(fresh(11, 0), {{2, 9}})}});
    rig.expect_slots({9});
  });
}

TEST_P(Serving, CheckpointsOnEveryRouteOfAGpu) {
  if (GetParam().kind != DeviceKind::kCuda) GTEST_SKIP() << "only a GPU has routes";
  for (Scenario scenario : route_scenarios()) {
    if (!scenario.name.ends_with("_plain")) continue;
    SCOPED_TRACE(scenario.name);
    Piece& first = scenario.calls.front().pieces.front();
    const int slot = std::exchange(scenario.config.slots, scenario.config.slots + 3);
    first.checkpoints = {{first.length - 30, slot}, {128, slot + 1}, {first.length / 2, slot + 2}};
    ServingRig rig(context(), scenario.config);
    rig.run(scenario.calls.front());
    rig.expect_slots({first.slots[0], slot, slot + 1, slot + 2});
  }
}

TEST_P(Serving, AnyPrefixOfAChainCanBeKept) {
  ServingRig rig(context(), deferred(mixers()[0], 9, 7));
  Call call;
  for (const int slot : first_slots(9)) call.pieces.push_back(chain(8, slot));
  rig.run(call);
  rig.commit(first_slots(9));
  rig.expect_slots(first_slots(9));
}

TEST_P(Serving, AnyPathOfATreeCanBeKept) {
  ServingRig rig(context(), deferred(mixers()[1], 16, 14));
  Call call;
  for (const int slot : first_slots(16)) call.pieces.push_back(tree(binary_tree(15), slot));
  rig.run(call);
  rig.commit(first_slots(16));
  rig.expect_slots(first_slots(16));
}

TEST_P(Serving, TheMostDraftsFit) {
  for_each(mixers(), [](const Config& config) {
    ServingRig rig(context(), deferred(config, 2, kMaxDrafts - 1));
    rig.run({{chain(kMaxDrafts, 0), tree(binary_tree(kMaxDrafts), 1)}});
    rig.commit({kMaxDrafts, kMaxDrafts});
    rig.run(decode({0, 1}));
    rig.expect_slots({0, 1});
  });
}

TEST_P(Serving, AConvolutionAloneSeesOnlyAncestors) {
  ServingRig rig(context(), deferred({.op = Op::kConv, .value_heads = 1}, 3, 14));
  rig.run({{tree(binary_tree(15), 0), resumed(9, 2), afresh(chain(4, 1))}});
  rig.expect_slots({0, 1, 2});
}

TEST(ServingMemory, FifteenDraftsTakeLessThanAState) {
  constexpr std::int64_t kHeads = 32;
  constexpr std::int64_t kDim = 128;
  const Tensor state(nullptr, DType::kF32, {1, kHeads, kDim, kDim});
  const Tensor ring(nullptr, DType::kF32,
                    ops::ring_shape({.channel_decay = state, .state = state}, 14));
  const std::int64_t history = 15 * 3 * kHeads * kDim;  // at its widest, fp32 too
  EXPECT_LT(ring.numel() + history, state.numel());
}

// The reference's ring is narrower than its arithmetic here, so this is for the other back ends.
TEST_P(Serving, NeitherDraftsNorFoldsChangeABit) {
  if (GetParam().kind == DeviceKind::kReference) GTEST_SKIP();
  std::vector<Config> configs = delta_configs();
  configs.push_back({.op = Op::kMixer, .key_dim = 24, .state_order = StateOrder::kKeyValue});
  for_each(configs, [](Config config) {
    constexpr int kTokens = 20;
    config.dtype = DType::kF32;
    ServingRig decoded(context(), deferred(config, 1, 5));
    ServingRig drafted(context(), deferred(config, 1, 5));
    const Inputs inputs = decoded.random_inputs(kTokens + 2);
    for (int first = 0; first < kTokens; first += 4) {
      const Array outputs = drafted.run({{chain(6, 0)}}, inputs.slice(first, 6));
      drafted.commit({4});
      for (int t = 0; t < 4; ++t) {
        const Array output = decoded.run(decode({0}), inputs.slice(first + t, 1));
        EXPECT_TRUE(same_values(output.values(), outputs.rows(t))) << "token " << first + t;
      }
      if (first == 8) decoded.expect_slots({0});
    }
    EXPECT_TRUE(
        same_values(decoded.expect_slots({0}).values(), drafted.expect_slots({0}).values()));
  });
}

TEST_P(Serving, TheBatchAndTheThreadsChangeNoBit) {
  const auto invariant = [](int threads) {
    return Context({GetParam().kind},
                   {.threads = threads, .portable = GetParam().portable, .batch_invariant = true});
  };
  Context one_thread = invariant(1);
  Context many_threads = invariant(7);
  std::vector<Config> configs = {mixers()[0], mixers()[1], delta_configs()[0]};
  configs[0].state_dtype = DType::kBF16;
  configs[1].dtype = DType::kF32;
  for_each(configs, [&](const Config& config) {
    ServingRig alone(one_thread, deferred(config, 3, 5));
    ServingRig crowded(many_threads, deferred(config, 3, 5));
    for (const Piece& piece : {resumed(12, 1), resumed(1, 1), chain(6, 1), chain(6, 1),
                               tree(binary_tree(5), 1), resumed(1, 1), resumed(2, 1)}) {
      const Inputs inputs = alone.random_inputs(10 + piece.length + 2);
      const Array expected = alone.run({{piece}}, inputs.slice(10, piece.length));
      const Array actual = crowded.run({{resumed(10, 0), piece, chain(2, 2)}}, inputs);
      EXPECT_TRUE(same_values(actual.rows(10, piece.length), expected.values()));
      if (piece.parents.empty()) continue;
      alone.commit({piece.length});
      crowded.commit({0, piece.length, 1});
    }
    EXPECT_TRUE(same_values(alone.expect_slots({1}).values(), crowded.expect_slots({1}).values()));
  });
}

TEST_P(Serving, ManyDecodesBesideAPromptChangeNoBit) {
  if (GetParam().kind != DeviceKind::kCuda) GTEST_SKIP() << "only a GPU has lanes for them";
  constexpr int kDecodes = 40;
  constexpr int kPrompt = 200;
  Context invariant({GetParam().kind}, {.portable = GetParam().portable, .batch_invariant = true});
  for (const bool per_channel : {false, true}) {
    const Config config{.op = Op::kMixer,
                        .per_channel = per_channel,
                        .key_heads = 16,
                        .value_heads = 16,
                        .slots = kDecodes + 1};
    const Inputs inputs = Rig(invariant, config).random_inputs(kDecodes + kPrompt);
    const auto output_of = [&](const Call& call, int first_row) {
      Rig rig(invariant, config);
      rig.stage(call, inputs.slice(first_row, call.rows()));
      rig.device().launch();
      std::vector<int> slots;
      slots.reserve(call.pieces.size());
      for (const Piece& piece : call.pieces) slots.push_back(piece.slots.front());
      rig.device().fetch(slots, slots);
      return rig.device().output();
    };
    const Piece prompt = resumed(kPrompt, kDecodes);
    const Array expected = output_of({{prompt}}, kDecodes);
    Call call = decode(first_slots(kDecodes));
    call.pieces.push_back(prompt);
    const Array actual = output_of(call, 0);
    EXPECT_TRUE(ran_kernel(invariant, "lanes"));
    EXPECT_TRUE(same_values(actual.rows(kDecodes, kPrompt), expected.values()));
  }
}

TEST_P(Serving, ARecordingReadsDraftsAndCheckpointsAtReplay) {
  for_each(mixers(), [](const Config& config) {
    ServingRig rig(context(), deferred(config, 5, 3));
    std::unique_ptr<Recording> recording;
    rig.launch = [&] {
      if (recording == nullptr) {
        recording = backend_of(context()).record([&](void* stream) {
          context().set_stream(stream);
          const std::shared_ptr<void> restore(nullptr,
                                              [](void*) { context().set_stream(nullptr); });
          rig.device().launch();
        });
      }
      recording->replay();
    };
    rig.run({{saving(resumed(80, 0), {{70, 3}}), resumed(1, 1), chain(4, 2)}});
    rig.commit({0, 0, 3});
    rig.run({{tree({-1, 0, 0}, 3), saving(resumed(81, 2), {{5, 4}}), resumed(1, -1)}});
    rig.commit({3, 0, 0});
    rig.run({{resumed(1, 4), chain(4, 0), saving(resumed(80, 1), {{64, -1}})}});
    rig.expect_slots(first_slots(5));
  });
}

// Subnormals in the state would make every later step slow.
TEST_P(Serving, AFadingStateSkipsTheSubnormalsOnTheCpu) {
  if (GetParam().kind != DeviceKind::kCpu) GTEST_SKIP();
  const Config config{
      .dtype = DType::kF32, .gate = ops::DecayGate::kIdentity, .beta_sigmoid = false};
  ServingRig rig(context(), deferred(config, 1, 0));
  Inputs inputs = rig.random_inputs(1);
  std::ranges::fill(inputs.beta.values(), 0);
  std::ranges::fill(inputs.decay.values(), -85.0 / 3);  // typical entries reach the range's edge
  Runner& device = rig.device();
  device.stage(decode({0}), inputs);
  for (int step = 0; step < 3; ++step) device.launch();
  ops::fold(context(), device.fold_args({0}));
  device.fetch({}, {0});
  const auto count = [state = device.state(0)](int kind) {
    return std::ranges::count_if(
        state.values(), [=](double x) { return std::fpclassify(static_cast<float>(x)) == kind; });
  };
  EXPECT_EQ(count(FP_SUBNORMAL), 0);
  EXPECT_GT(count(FP_ZERO), 0);
  EXPECT_GT(count(FP_NORMAL), 0);
}

struct BadPiece {
  Piece piece;
  std::string message;
};

TEST_P(Serving, ImpossibleContentsAreErrorsOrOnAGpuPadding) {
  const std::vector<BadPiece> cases = {
      {tree({-1, 1}, 0), "batch.parents[1] must be from -1 to 0, got 1"},
      {tree({-2, 0}, 0), "batch.parents[0] must be from -1 to -1, got -2"},
      {tree({-1, 0, 1 << 30}, 0), "batch.parents[2]"},
      {chain(5, 0), "has 5 tokens, but the ring has room for 4"},
      {chain(2, 3), "slot 3, but the pool has 3 slots"},
      {saving(resumed(9, 0), {{10, 2}}), "for 10 tokens, but it has 9"},
      {saving(resumed(9, 0), {{4, 3}}), "checkpoint_slots gives sequence 0 slot 3"},
      {saving(chain(2, 0), {{1, 2}}), "is speculative, so it cannot save a checkpoint"}};
  const bool on_gpu = GetParam().kind == DeviceKind::kCuda;
  const std::vector<Config> configs = {mixers()[0], {.op = Op::kMixer, .key_dim = 24}};
  for_each(configs, [&](const Config& config) {
    ServingRig rig(context(), deferred(config, 3, 3));
    for (const BadPiece& bad : cases) {
      const Call call{{bad.piece, chain(2, 1)}};
      if (on_gpu) {
        rig.run(call);
        rig.commit({1, 2});
        continue;
      }
      rig.device().stage(call, rig.random_inputs(call.rows()));
      EXPECT_THAT([&] { rig.device().launch(); }, fails_with(bad.message));
      rig.device().expect_untouched();
    }
    rig.run({{chain(3, 0)}});
    const auto expect_refused = [&](int kept, const std::string& message) {
      const auto commit = [&] { rig.commit({kept}); };
      if (on_gpu) return commit();
      EXPECT_THAT(commit, fails_with(message));
    };
    expect_refused(4, "kept[0] must be from 0 to 3, got 4");
    expect_refused(-1, "kept[0] must be from 0 to 3, got -1");
    rig.commit({2});
    expect_refused(2, "slot 0 holds 0 drafts");
    rig.expect_slots({0, 1, 2});
  });
}

TEST_P(Serving, BadArgumentsAreNamedAndChangeNothing) {
  ServingRig rig(context(), deferred(mixers()[0], 3, 3));
  Runner& r = rig.device();
  const auto refuses = [&](const std::string& message, const std::function<void()>& act) {
    r.stage({{chain(2, 0), saving(resumed(3, 1), {{1, 2}})}}, rig.random_inputs(5));
    const auto call = [&] {
      act();
      r.launch();
    };
    EXPECT_THAT(call, fails_with(message));
    r.expect_untouched();
  };
  Tensor& ring = r.args.rule.ring;
  refuses("batch.parents needs a ring", [&] { ring = {}; });
  refuses("width=264", [&] { ring = ring.slice(3, 0, 260); });
  refuses("the ring's rows must be from 10", [&] { ring = ring.slice(2, 0, 9); });
  refuses("contiguous within a slot", [&] { ring = ring.slice(2, 0, 11); });
  refuses("q_history needs 4 rows", [&] { r.args.q_history = r.args.q_history.slice(1, 0, 3); });
  refuses("batch.parents must be [tokens=5]", [&] { r.batch.parents = r.batch.slots; });
  refuses("batch.checkpoint_slots is missing", [&] { r.batch.checkpoint_slots = {}; });
  refuses("not both", [&] {
    r.batch.accepted = r.batch.offsets.slice(0, 0, 2);
    r.batch.slots = r.batch.slots.unflatten(0, {2, 1});
  });
  refuses("kept must be [sequences=2]",
          [&] { ops::commit(context(), r.batch, r.commit_args({1})); });
  if (GetParam().kind == DeviceKind::kCuda) return;
  refuses("with its checkpoints, batch.slots uses slot 1 twice",
          [&] { r.batch.checkpoint_slots = r.batch.checkpoint_lengths; });
  refuses("slots[1] is 3", [&] { ops::fold(context(), r.fold_args({0, 3})); });
  refuses("slot 1 twice", [&] { ops::fold(context(), r.fold_args({1, -1, 1})); });
}

ATTNKIT_ON_EVERY_TARGET(Serving);

}  // namespace
}  // namespace attnkit::test
