// Which CUDA kernels take a call. None of this needs a GPU.
#include "cuda/choice.hpp"

#include <gmock/gmock.h>

#include <array>
#include <string>
#include <vector>

#include "attnkit/error.hpp"

namespace attnkit::cuda {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr Gpu kH100{.compute_capability = 90, .multiprocessors = 132};
constexpr Gpu kA100{.compute_capability = 80, .multiprocessors = 108};

// An address this many bytes past an aligned one. It is never followed.
void* misaligned_by(int bytes) {
  alignas(64) static std::array<char, 64> memory;
  return &memory.at(bytes);
}

DeltaRuleCall decode(int sequences, int key_heads = 16, int value_heads = 32) {
  DeltaRuleCall call{
      .key_heads = key_heads, .value_heads = value_heads, .key_dim = 128, .value_dim = 128};
  call.sequences.count = sequences;
  call.sequences.max_length = 1;
  call.state = {nullptr, std::int64_t{value_heads} * 16384, 16384, 128, 1, DType::kF32};
  return call;
}

DeltaRuleCall prefill() {
  DeltaRuleCall call = decode(1);
  call.sequences.max_length = kMaxSteppedLength + 1;
  return call;
}

MixerCall mixer(const DeltaRuleCall& rule, int width = 4) {
  const ConvPart conv{.width = width};
  return {rule, conv, conv, conv};
}

class ChoiceTest : public testing::Test {
 protected:
  RuleRoute route(const DeltaRuleCall& call, const char* chunked_refusal = nullptr) {
    return choose_rule(call, chunked_refusal, fresh_log());
  }

  std::optional<MixerRoute> route(const MixerCall& call, const char* chunked_refusal = nullptr) {
    return choose_mixer(kH100, call, chunked_refusal, fresh_log());
  }

  KernelLog& fresh_log() {
    log_.clear();
    return log_;
  }

  // "kernel" for one that ran, and "kernel: reason" for one that declined.
  std::vector<std::string> logged() const {
    std::vector<std::string> lines;
    for (const auto& [kernel, reason] : log_.choices()) {
      lines.push_back(reason == nullptr ? kernel : concat(kernel, ": ", reason));
    }
    return lines;
  }

 private:
  KernelLog log_;
};

TEST_F(ChoiceTest, OldGpuIsRefusedByName) {
  EXPECT_THAT(
      [] { require_supported({.compute_capability = 75}, "Tesla T4"); },
      ThrowsMessage<Error>(AllOf(HasSubstr("Tesla T4"), HasSubstr("7.5"), HasSubstr("8.0"))));
  for (const int capability : {80, 86, 89, 90, 120}) {
    EXPECT_NO_THROW(require_supported({.compute_capability = capability}, "a GPU"));
  }
}

TEST_F(ChoiceTest, OnlyLongPlainSequencesAreChunked) {
  DeltaRuleCall call = prefill();
  EXPECT_TRUE(route(call).chunked);
  EXPECT_THAT(logged(), ElementsAre("cuda.recurrent"));

  call.sequences.speculation = true;
  EXPECT_FALSE(route(call).chunked);
  EXPECT_THAT(logged(),
              ElementsAre("cuda.chunked: every sequence is speculative", "cuda.recurrent_grouped"));

  const std::uint8_t mask = 1;
  call.sequences.speculative = &mask;
  EXPECT_TRUE(route(call).chunked);

  call.sequences.max_length = kMaxSteppedLength;
  EXPECT_FALSE(route(call).chunked);
  EXPECT_THAT(logged(),
              ElementsAre("cuda.chunked: every sequence is short", "cuda.recurrent_grouped"));
}

bool steps(DeltaRuleCall call, int length, bool per_channel, const Gpu& gpu = kH100) {
  call.sequences.max_length = length;
  call.per_channel = per_channel;
  return chunks_are_slower(gpu, call) != nullptr;
}

TEST_F(ChoiceTest, AFewTokensAreQuickerOneByOne) {
  EXPECT_TRUE(steps(decode(1), 24, false));
  EXPECT_FALSE(steps(decode(1), 25, false));
  EXPECT_TRUE(steps(decode(2), 32, true));
  EXPECT_FALSE(steps(decode(2), 33, true));
  EXPECT_TRUE(steps(decode(300), 32, true));
  Gpu invariant = kH100;
  invariant.batch_invariant = true;
  EXPECT_FALSE(steps(decode(1), 9, true, invariant));
}

TEST_F(ChoiceTest, FewHeadsInKeyValueOrderTakeChunksSooner) {
  const auto transposed = [](int sequences) {
    DeltaRuleCall call = decode(sequences);
    std::swap(call.state.key_stride, call.state.value_stride);
    return call;
  };
  EXPECT_TRUE(steps(transposed(2), 16, false));
  EXPECT_FALSE(steps(transposed(2), 17, false));
  EXPECT_TRUE(steps(transposed(2), 24, true));
  EXPECT_FALSE(steps(transposed(2), 25, true));
  EXPECT_TRUE(steps(transposed(3), 32, true));
}

TEST_F(ChoiceTest, RecurrentKernelTakesWhatChunksDecline) {
  EXPECT_FALSE(route(prefill(), "a reason").chunked);
  EXPECT_THAT(logged(), ElementsAre("cuda.chunked: a reason", "cuda.recurrent_grouped"));
}

TEST_F(ChoiceTest, ManyPromptsAreGroupedByWholeHeads) {
  DeltaRuleCall call = decode(3);
  call.sequences.max_length = 3;
  EXPECT_TRUE(groups_whole_heads(kH100, call));
  Gpu invariant = kH100;
  invariant.batch_invariant = true;
  EXPECT_FALSE(groups_whole_heads(invariant, call));
  call.sequences.speculation = true;
  EXPECT_FALSE(groups_whole_heads(kH100, call));
  call.sequences.speculation = false;
  call.sequences.count = 2;
  EXPECT_FALSE(groups_whole_heads(kH100, call));
}

TEST_F(ChoiceTest, OneTokenOrACheckpointIsNotGrouped) {
  DeltaRuleCall call = decode(4);
  EXPECT_EQ(route(call).recurrent, RecurrentKernel::kTuned);
  call.sequences.max_length = 2;
  EXPECT_EQ(route(call).recurrent, RecurrentKernel::kGrouped);
  call.sequences.checkpoint_columns = 1;
  EXPECT_EQ(route(call).recurrent, RecurrentKernel::kTuned);
}

TEST_F(ChoiceTest, TunedKernelTakesBothOrdersAndSixteenBitPools) {
  DeltaRuleCall call = decode(1);
  EXPECT_EQ(route(call).recurrent, RecurrentKernel::kTuned);
  std::swap(call.state.key_stride, call.state.value_stride);
  call.state.dtype = DType::kBF16;
  call.state.data = misaligned_by(8);
  EXPECT_EQ(route(call).recurrent, RecurrentKernel::kTuned);
}

TEST_F(ChoiceTest, GeneralKernelTakesOtherSizesAndLayouts) {
  const auto expect_general = [&](const char* reason, const auto& change) {
    DeltaRuleCall call = prefill();
    change(call);
    EXPECT_EQ(route(call).recurrent, RecurrentKernel::kGeneral);
    EXPECT_THAT(logged(), ElementsAre(HasSubstr(reason), "cuda.recurrent_general"));
    EXPECT_FALSE(route(mixer(call)));
  };
  expect_general("head size", [](DeltaRuleCall& call) { call.key_dim = 64; });
  expect_general("head size", [](DeltaRuleCall& call) { call.value_dim = 512; });
  expect_general("aligned", [](DeltaRuleCall& call) { call.state.data = misaligned_by(8); });
  expect_general("aligned", [](DeltaRuleCall& call) { call.state.slot_stride += 2; });
  expect_general("aligned", [](DeltaRuleCall& call) { call.state.value_stride += 1; });
  expect_general("far apart", [](DeltaRuleCall& call) { call.state.value_stride = 1 << 24; });
}

TEST_F(ChoiceTest, MixerIsComposedIfEitherFusedKernelDeclines) {
  EXPECT_TRUE(route(mixer(prefill())).value_or(MixerRoute{}).chunked);
  EXPECT_FALSE(route(mixer(prefill()), "a reason"));
  EXPECT_THAT(logged(), ElementsAre("cuda.chunked_mixer: a reason"));
  EXPECT_FALSE(route(mixer(prefill(), 5)));
  EXPECT_THAT(logged(), ElementsAre("cuda.recurrent_mixer: the filter is wider than 4"));
}

TEST_F(ChoiceTest, DecodeMixerIsFusedWhateverChunksSay) {
  EXPECT_FALSE(route(mixer(decode(8)), "a reason").value_or(MixerRoute{.chunked = true}).chunked);
  EXPECT_THAT(logged(), ElementsAre(HasSubstr("short"), "cuda.recurrent_mixer"));
}

TEST_F(ChoiceTest, OnlyHopperClustersTheHeadsOfAKey) {
  const auto blocks = [&](const Gpu& gpu, int heads_per_key) {
    const MixerCall call = mixer(decode(1, 1, heads_per_key));
    return choose_mixer(gpu, call, nullptr, fresh_log()).value_or(MixerRoute{0}).cluster_blocks;
  };
  EXPECT_EQ(blocks(kH100, 1), 1);
  EXPECT_EQ(blocks(kH100, 3), 3);
  EXPECT_EQ(blocks(kH100, 11), 1);
  EXPECT_EQ(blocks(kH100, 12), 6);
  EXPECT_EQ(blocks(kA100, 2), 1);
  EXPECT_EQ(blocks({.compute_capability = 90, .portable = true}, 2), 1);
}

TEST_F(ChoiceTest, ConvolutionNeedsAlignedRowsAndANarrowFilterForVectors) {
  const Rows rows = Rows::contiguous(nullptr, DType::kBF16, 2, 64);
  ConvCall call{{}, 2, 64, rows, rows, {.width = 4}};
  EXPECT_EQ(choose_conv(call, fresh_log()), Access::kVector);
  call.conv.width = 5;
  EXPECT_EQ(choose_conv(call, fresh_log()), Access::kScalar);
  call.conv.width = 2;
  call.output.token_stride += 4;
  EXPECT_EQ(choose_conv(call, fresh_log()), Access::kScalar);
  EXPECT_THAT(logged(), ElementsAre(HasSubstr("16-byte"), "cuda.conv_general"));
}

TEST_F(ChoiceTest, NormNeedsWholeAlignedVectors) {
  const Rows rows = Rows::contiguous(nullptr, DType::kF32, 2, 64);
  NormCall call{1, 2, 60, rows, rows, {.gate = rows}};
  EXPECT_EQ(choose_norm(call, fresh_log()), Access::kVector);
  call.dim = 62;
  EXPECT_EQ(choose_norm(call, fresh_log()), Access::kScalar);
  call.dim = 64;
  call.norm.gate.data = misaligned_by(4);
  EXPECT_EQ(choose_norm(call, fresh_log()), Access::kScalar);
}

TEST(SkinnyLinearChoice, TakesFewAlignedRowsOf16BitValues) {
  const auto declines = [](DType dtype, std::int64_t tokens, std::int64_t inputs, int offset = 0) {
    return skinny_linear_declines(Tensor(misaligned_by(offset), dtype, {tokens, inputs}), 100);
  };
  EXPECT_EQ(declines(DType::kBF16, 1, 2048), nullptr);
  EXPECT_EQ(declines(DType::kF16, kMaxSkinnyTokens, 8), nullptr);
  EXPECT_THAT(declines(DType::kBF16, kMaxSkinnyTokens + 1, 2048), HasSubstr("tokens"));
  EXPECT_EQ(declines(DType::kBF16, 8, 1 << 18), nullptr);
  EXPECT_THAT(declines(DType::kBF16, 9, 1 << 18), HasSubstr("too large for over 8 tokens"));
  EXPECT_THAT(declines(DType::kF32, 1, 2048), HasSubstr("fp32"));
  EXPECT_THAT(declines(DType::kBF16, 1, 2044), HasSubstr("aligned"));
  EXPECT_THAT(declines(DType::kBF16, 1, 2048, 2), HasSubstr("aligned"));
}

}  // namespace
}  // namespace attnkit::cuda
