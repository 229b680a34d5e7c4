// How a prefill of the delta rule is spread over a GPU. None of this needs one.
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "cuda/chunked/plan.hpp"
#include "cuda/chunked/route.hpp"

namespace attnkit::cuda::chunked {
namespace {

constexpr Gpu kH100{.compute_capability = 90, .multiprocessors = 132};
constexpr Gpu kA100{.compute_capability = 80, .multiprocessors = 108};

DeltaRuleCall gdn(const std::vector<int>& lengths, int key_heads = 16, int value_heads = 32) {
  DeltaRuleCall call{
      .key_heads = key_heads, .value_heads = value_heads, .key_dim = 128, .value_dim = 128};
  call.sequences.count = static_cast<int>(lengths.size());
  call.sequences.rows = std::reduce(lengths.begin(), lengths.end());
  call.sequences.max_length = std::ranges::max(lengths);
  call.q = call.k = Rows::contiguous(nullptr, DType::kBF16, key_heads, 128);
  call.v = call.output = Rows::contiguous(nullptr, DType::kBF16, value_heads, 128);
  return call;
}

DeltaRuleCall kda(const std::vector<int>& lengths, int heads = 32) {
  DeltaRuleCall call = gdn(lengths, heads, heads);
  call.per_channel = true;
  return call;
}

Method method(const DeltaRuleCall& call, const Gpu& gpu = kH100, bool mixer = false) {
  return choose_route(gpu, call, mixer).method;
}

TEST(ChunkedRoute, OneSequenceOfManyHeadsGoesInTurnOrThroughThePipeline) {
  EXPECT_EQ(method(gdn({512})), Method::kInTurn);
  EXPECT_EQ(method(gdn({8192})), Method::kInTurn);
  EXPECT_EQ(method(kda({512})), Method::kInTurn);
  EXPECT_EQ(method(kda({8192})), Method::kPipeline);
  EXPECT_EQ(method(kda({1300, 547, 2048, 963, 271, 3063})), Method::kPipeline);
  EXPECT_EQ(method(kda({2100, 1300, 3, 1472})), Method::kPipeline);
  EXPECT_EQ(method(kda({8192}), kA100), Method::kInTurn);
}

TEST(ChunkedRoute, AMixerKeepsItsPreparersUnlessThereAreFurtherPrompts) {
  const auto scanners = [](const DeltaRuleCall& call) {
    return choose_route(kH100, call, true).scanners;
  };
  EXPECT_EQ(choose_route(kH100, kda({8192}), false).scanners, 44);
  EXPECT_EQ(choose_route(kH100, kda({1300, 547, 2048, 963, 271, 3063}), false).scanners, 48);
  EXPECT_EQ(scanners(kda({8192, 1, 1, 1})), 32);
  EXPECT_EQ(scanners(kda({4096, 4096})), 41);
  EXPECT_EQ(scanners(kda(std::vector(8, 2048))), 44);
}

TEST(ChunkedRoute, ALongSequenceOfFewHeadsIsCutOnAnyGpu) {
  EXPECT_EQ(choose_route(kH100, gdn({32768}, 2, 8), false).cuts, 7);
  EXPECT_EQ(method(kda({32768}, 4), kA100, true), Method::kCut);
  EXPECT_EQ(method(gdn({5003, 1, 1100}, 1, 2)), Method::kCut);
  EXPECT_EQ(method(gdn({1024}, 2, 8)), Method::kInTurn);
  EXPECT_NE(method(gdn(std::vector(64, 512), 2, 8)), Method::kCut);
}

TEST(ChunkedRoute, ManySequencesAreFusedIfTmaAndBf16Allow) {
  DeltaRuleCall call = gdn(std::vector(16, 2048));
  EXPECT_EQ(method(call), Method::kFused);
  EXPECT_EQ(method(gdn({1300, 547, 2048, 963, 271, 3063})), Method::kFused);
  EXPECT_EQ(method(call, kH100, true), Method::kInTurn);
  EXPECT_EQ(method(call, kA100), Method::kInTurn);
  call.k.group_stride = 0;
  EXPECT_EQ(method(call), Method::kInTurn);
  call.k = call.q;
  call.q.dtype = DType::kF16;
  EXPECT_EQ(method(call), Method::kInTurn);
}

TEST(ChunkedRoute, ManyDecodesBesideAPromptGetNoBlocksOfTheScan) {
  const auto route = [](int decodes, int prompt, int heads) {
    std::vector lengths(decodes, 1);
    lengths.push_back(prompt);
    return choose_route(kH100, gdn(lengths, heads / 2, heads), true);
  };
  EXPECT_EQ(route(128, 2048, 32).lanes, 8);
  EXPECT_EQ(route(8, 2048, 32).lanes, 0);
  // They do not take the prompt's cuts either.
  EXPECT_EQ(route(512, 32768, 8).cuts, route(0, 32768, 8).cuts);
  EXPECT_GT(route(512, 32768, 8).lanes, 0);
}

TEST(ChunkedRoute, ManyPromptsFillTheGpuWhateverTheHintSays) {
  for (const int heads : {2, 8, 32, 96}) {
    for (const int length : {9, 64, 256}) {
      DeltaRuleCall call = gdn(std::vector(300, length), heads, heads);
      call.sequences.max_length = call.sequences.rows;
      const int lanes = choose_route(kH100, call, true).lanes;
      EXPECT_EQ(lanes == 0, length == 256) << heads << " heads, " << length << " tokens";
      EXPECT_TRUE(lanes == 0 || lanes * kMaxSlabs * heads > kH100.multiprocessors) << lanes;
    }
  }
}

TEST(ChunkedRoute, TheInvariantModeHasOneRoute) {
  Gpu gpu = kH100;
  gpu.batch_invariant = true;
  for (const DeltaRuleCall& call : {gdn({32768}, 2, 8), gdn(std::vector(16, 2048)), kda({8192})}) {
    EXPECT_EQ(method(call, gpu), Method::kInTurn);
  }
}

TEST(ChunkedRoute, OnlyASmallCallWithoutAConvolutionSharesOutItsKeyHeads) {
  EXPECT_EQ(choose_route(kH100, gdn({512}), false).parts, 2);
  EXPECT_EQ(choose_route(kA100, gdn({512}, 16, 96), false).parts, 2);
  EXPECT_EQ(choose_route(kH100, gdn({512}), true).parts, 1);
  EXPECT_EQ(choose_route(kH100, gdn({8192}), false).parts, 1);
}

TEST(ChunkedRoute, TheWorkspaceOfALargerCallHasRoomForItsCuts) {
  for (const int heads : {1, 4, 8, 48, 200}) {
    int room = 0;
    for (int length = 9; length < 300000; length += length / 3) {
      const DeltaRuleCall call = gdn({length}, heads, heads);
      EXPECT_GE(max_cuts(kH100, call), room);
      room = max_cuts(kH100, call);
      EXPECT_LE(choose_route(kH100, call, false).cuts, room);
      EXPECT_LE(room, kMaxCuts);
    }
  }
}

}  // namespace
}  // namespace attnkit::cuda::chunked
