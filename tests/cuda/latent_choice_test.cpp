// Which kernels take the calls around sparse MLA's attention. None of this needs a GPU.
#include <gmock/gmock.h>

#include <functional>
#include <string>
#include <vector>

#include "cuda/latent/choice.hpp"

namespace attnkit::cuda::latent {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr Gpu kH100{.compute_capability = 90};

Rows rows_of(int heads, int dim) { return Rows::contiguous(nullptr, DType::kBF16, heads, dim); }

template <class Call>
using Changes = std::vector<std::function<void(Call&)>>;

// The call takes vectors, and each change alone ends that.
template <class Call>
void expect_vectors_until(const Call& call, const Changes<Call>& changes) {
  KernelLog log;
  EXPECT_EQ(choose_access(call, log), Access::kVector);
  for (std::size_t i = 0; i < changes.size(); ++i) {
    Call changed = call;
    changes[i](changed);
    log.clear();
    EXPECT_EQ(choose_access(changed, log), Access::kScalar) << "change " << i;
    EXPECT_THAT(log.choices().front().declined_because, HasSubstr("aligned groups of 4"));
  }
}

TEST(LatentChoice, KeysNeedEveryPartInQuads) {
  alignas(16) static constexpr float kWeights[2] = {};
  const MlaKeysCall call{.latent = rows_of(1, 512),
                         .rotary = rows_of(1, 64),
                         .index_key = rows_of(1, 128),
                         .low_rank_q = rows_of(1, 1536),
                         .low_rank = 1536,
                         .has_index = true,
                         .rope = {.dim = 64},
                         .cache = {nullptr, 656, 656, DType::kU8, 1, 512, 64},
                         .index_cache = {nullptr, 132, 128, 1, 128}};
  expect_vectors_until(
      call, {[](auto& c) { c.latent.token_stride += 2; }, [](auto& c) { c.low_rank -= 1; },
             [](auto& c) { c.index_norm_bias = kWeights + 1; },
             [](auto& c) { c.cache.token_bytes += 4; },  // for the rotary bf16
             [](auto& c) { c.index_cache.dtype = DType::kBF16; },
             [](auto& c) { c.rope.dim = c.cache.rotary = 12; }});
}

TEST(LatentChoice, QueriesNeedThePartsThatTheyHaveInQuads) {
  const MlaQueriesCall call{.heads = 16,
                            .q_rotary = rows_of(16, 64),
                            .rope = {.dim = 64},
                            .index_q = rows_of(64, 127),
                            .index_output = {0, 128, rows_of(64, 128)},
                            .q_latent = rows_of(16, 511)};
  expect_vectors_until(
      call, {[](auto& c) { c.q_rotary.group_stride += 1; },
             [](auto& c) { c.index_output.heads = 64; }, [](auto& c) { c.latent = 512; }});
}

TEST(LatentChoice, MergingAndGatheringNeedQuads) {
  expect_vectors_until(
      MergeCall{.dim = 512, .first_part = rows_of(4, 512), .output = rows_of(4, 512)},
      {[](auto& c) { c.part_stride = 2050; }, [](auto& c) { c.dim = 510; }});
  expect_vectors_until(
      GatherLatentCall{.cache = {nullptr, 576, 576, DType::kF8E4M3, 1, 512, 64},
                       .output = rows_of(1, 576)},
      {[](auto& c) { c.cache.page_bytes += 1; }, [](auto& c) { c.output.token_stride += 1; }});
}

DenseAttentionCall dense_call(int dim, int value_dim) {
  return {.sequences = {.count = 1, .rows = 2048, .capacity = 2048},
          .heads = 16,
          .dim = dim,
          .rotary = 64,
          .value_dim = value_dim,
          .q = rows_of(16, dim),
          .q_rotary = rows_of(16, 64),
          .keys = rows_of(16, dim),
          .values = rows_of(16, value_dim),
          .key_rotary = rows_of(1, 64),
          .output = rows_of(16, value_dim)};
}

// Each kernel's name, followed by its reason if it declined.
std::vector<std::string> verdicts(const DenseAttentionCall& call, const Gpu& gpu = kH100) {
  KernelLog log;
  choose_dense(gpu, call, log);
  std::vector<std::string> lines;
  for (const auto& [kernel, reason] : log.choices()) {
    lines.push_back(reason == nullptr ? kernel : concat(kernel, ": ", reason));
  }
  return lines;
}

TEST(LatentChoice, DenseAttentionUsesTensorCoresAtTheReleasedSizes) {
  for (const DenseAttentionCall& call : {dense_call(128, 128), dense_call(192, 256)}) {
    EXPECT_THAT(verdicts(call), ElementsAre("cuda_dense_hopper"));
    EXPECT_THAT(verdicts(call, {.compute_capability = 80}), ElementsAre("cuda_dense_portable"));
    EXPECT_THAT(verdicts(call, {.compute_capability = 90, .portable = true}),
                ElementsAre("cuda_dense_portable"));
  }
}

TEST(LatentChoice, DenseAttentionSaysWhyItDoesNot) {
  const auto general_because = [](const char* reason) {
    return ElementsAre(HasSubstr(reason), HasSubstr(reason), "cuda_dense_general");
  };
  EXPECT_THAT(verdicts(dense_call(128, 256)), general_because("head sizes"));
  DenseAttentionCall call = dense_call(128, 128);
  call.keys.group_stride = 0;
  EXPECT_THAT(verdicts(call), ElementsAre(HasSubstr("share their rows"), "cuda_dense_portable"));
  call.key_rotary.token_stride += 4;
  EXPECT_THAT(verdicts(call), general_because("16-byte"));
  call.sequences.count = 0;
  EXPECT_THAT(verdicts(call), general_because("no keys"));
  call.q.dtype = DType::kF32;
  EXPECT_THAT(verdicts(call), general_because("fp32"));
}

TEST(LatentChoice, FewTokensHaveTheirOwnProductPerHead) {
  const auto refusal = [](int tokens, int inputs, int outputs, DType dtype = DType::kBF16) {
    return skinny_heads_decline(Tensor(nullptr, dtype, {tokens, 8, inputs}),
                                Tensor(nullptr, dtype, {tokens, 8, outputs}));
  };
  EXPECT_EQ(refusal(1, 192, 512), nullptr);
  EXPECT_EQ(refusal(8, 512, 128), nullptr);
  EXPECT_THAT(refusal(9, 512, 128), HasSubstr("tokens"));
  EXPECT_THAT(refusal(4, 1032, 128), HasSubstr("inputs"));
  EXPECT_THAT(refusal(4, 128, 24), HasSubstr("outputs"));
  EXPECT_THAT(refusal(4, 132, 128), HasSubstr("16-byte"));
  EXPECT_THAT(refusal(4, 128, 128, DType::kF32), HasSubstr("fp32"));
}

}  // namespace
}  // namespace attnkit::cuda::latent
