// What must not change a single bit of a sequence's output and state.
#include <vector>

#include "cpu/instruction_sets.hpp"
#include "ops/rig.hpp"

namespace attnkit::test {
namespace {

constexpr int kSlots = 32;

// fp32 throughout, since rounding to 16 bits would hide most differences.
std::vector<Config> configs() {
  std::vector<Config> all = delta_configs();
  all.push_back({.op = Op::kConv});
  for (Config& config : all) {
    config.dtype = DType::kF32;
    config.key_dim = 32;
    config.value_dim = 64;
    config.slots = kSlots;
    config.drafts = 3;
  }
  return all;
}

// Follows one sequence through calls, and gathers its output.
class Trace {
 public:
  Trace(Context context, const Config& config, int tokens)
      : context_(std::move(context)),
        config_(config),
        rig_(context_, config),
        inputs_(rig_.random_inputs(tokens)) {}

  /// The sequence is piece `place` of the call, and continues where it stopped.
  Trace& run(const Call& call, int place = 0) {
    int begin = 0;
    for (int i = 0; i < place; ++i) begin += call.pieces[i].length;
    const int length = call.pieces[place].length;
    Inputs mixed = rig_.random_inputs(call.rows());
    for (const auto part : {&Inputs::qkv, &Inputs::gate, &Inputs::decay, &Inputs::beta}) {
      std::ranges::copy((inputs_.*part).rows(done_, length), (mixed.*part).rows(begin).begin());
    }
    const Outputs outputs = rig_.run(call, mixed);
    const auto rows = outputs.actual.rows(begin, length);
    values_.insert(values_.end(), rows.begin(), rows.end());
    done_ += length;
    return *this;
  }

  /// Its output, then its recurrent state.
  std::vector<double> finish(int slot = 0) {
    if (config_.op == Op::kConv) return values_;
    const Array state = rig_.device().state(slot);
    values_.insert(values_.end(), state.values().begin(), state.values().end());
    return values_;
  }

 private:
  Context context_;
  Config config_;
  Rig rig_;
  Inputs inputs_;
  int done_ = 0;
  std::vector<double> values_;
};

class CpuInvariance : public InstructionSetTest {
 protected:
  static std::vector<double> alone(const Config& config, int tokens, int threads = 1) {
    return Trace(context(threads), config, tokens).run({{resumed(tokens, 0)}}).finish();
  }
};

TEST_P(CpuInvariance, ThreadCount) {
  for (Config config : configs()) {
    config.key_heads = 3;
    config.value_heads = 6;
    config.slots = 1;
    for (const int tokens : {1, 200}) {
      EXPECT_TRUE(same_values(alone(config, tokens, 7), alone(config, tokens)))
          << name_of(config) << ", " << tokens << " tokens";
    }
  }
}

TEST_P(CpuInvariance, OtherSequences) {
  for (const Config& config : configs()) {
    for (const auto& [tokens, place] : {std::pair{200, 0}, {200, 17}, {5, 31}, {1, 9}}) {
      Call call;
      for (int slot = 1; slot < kSlots; ++slot) {
        call.pieces.push_back({slot * 5 % 14, {slot}, slot % 3 == 0});
      }
      call.pieces.insert(call.pieces.begin() + place, resumed(tokens, 0));
      EXPECT_TRUE(same_values(Trace(context(3), config, tokens).run(call, place).finish(),
                              alone(config, tokens)))
          << name_of(config) << ", " << tokens << " tokens at place " << place;
    }
  }
}

TEST_P(CpuInvariance, CutsBetweenChunks) {
  for (const Config& config : configs()) {
    Trace cut(context(), config, 56);
    for (const int length : {12, 36, 8}) cut.run({{resumed(length, 0)}});
    EXPECT_TRUE(same_values(cut.finish(), alone(config, 56))) << name_of(config);
  }
}

TEST_P(CpuInvariance, DraftsEqualPlainDecoding) {
  for (const Config& config : configs()) {
    Trace decoded(context(), config, 4);
    for (int token = 0; token < 4; ++token) decoded.run(decode({0}));
    const std::vector<double> expected = decoded.finish();
    // A padding column sends the state through a copy instead of from slot to slot.
    for (const int second_slot : {1, -1}) {
      Trace verified(context(), config, 4);
      verified.run({{drafted(4, {0, second_slot, 2, 3}, 1)}});
      EXPECT_TRUE(same_values(verified.finish(3), expected)) << name_of(config);
    }
  }
}

TEST_P(CpuInvariance, WorkspaceDoesNotGrowWithThePrompt) {
  for (const Config& config : configs()) {
    Context cpu = context(2);
    Rig rig(cpu, config);
    rig.stage(decode({0}), rig.random_inputs(1));
    const std::size_t for_one_token = cpu.workspace_bytes();
    rig.stage({{fresh(512, 0)}}, rig.random_inputs(512));
    EXPECT_EQ(cpu.workspace_bytes(), for_one_token) << name_of(config);
  }
}

ATTNKIT_ON_EVERY_INSTRUCTION_SET(CpuInvariance);

}  // namespace
}  // namespace attnkit::test
