// The bytes that docs/parallel.md gives for a step of each mode.
#include "parallel/ranks.hpp"

namespace attnkit::test {
namespace {

constexpr std::int64_t kHalf = 2;  // bytes of bf16
constexpr std::int64_t kFloat = 4;
constexpr std::int64_t kRanks = 4;
constexpr DeltaSizes kDelta{64, 4, 8, 16, 24, 4};
// hidden, heads, low_rank, latent, plain, rotary, value_dim, index_heads, index_dim, top_k
constexpr SparseMlaSizes kSparse{64, 8, 32, 48, 16, 16, 16, 4, 32, 12};

void expect_received(const Job& job, const Layout& layout, std::int64_t bytes) {
  for (const Outcome& rank : run_job({"cpu"}, job, layout)) {
    EXPECT_EQ(rank.bytes_in_last_call, bytes);
  }
}

TEST(Traffic, TensorRanksAddTheirOutputs) {
  const std::int64_t tokens = 10;
  for (const std::string& config : {gdn_config(kDelta), sparse_mla_config(kSparse)}) {
    expect_received({config, DType::kBF16, {{{9, 1}}}}, {kRanks},
                    2 * (kRanks - 1) * tokens * kDelta.hidden * kHalf / kRanks);
  }
}

TEST(Traffic, DeltaPiecesCostTheSameAtAnyLength) {
  const std::int64_t halo = (kDelta.conv_width - 1) * (2 * kDelta.keys() + kDelta.values()) * kHalf;
  const std::int64_t map =
      kDelta.value_heads * (kDelta.value_dim + kDelta.key_dim) * kDelta.key_dim * kFloat;
  const std::int64_t cut_sequences = 2;
  for (const std::int64_t length : {2, 200}) {
    expect_received({gdn_config(kDelta), DType::kBF16, {{{length, 1, 9}}}}, {1, kRanks},
                    (kRanks - 1) * cut_sequences * (halo + map));
  }
  expect_received({gdn_config(kDelta), DType::kBF16, {{{1, 1}}}}, {1, kRanks}, 0);
}

TEST(Traffic, SparsePiecesExchangeTheirKeys) {
  const std::int64_t tokens = 80;
  const std::int64_t key = (kSparse.latent + kSparse.rotary + kSparse.index_dim) * kHalf;
  expect_received({sparse_mla_config(kSparse), DType::kBF16, {{{tokens, 1}}}}, {1, kRanks},
                  (kRanks - 1) * tokens / kRanks * key);
}

TEST(Traffic, DecodeRanksExchangeCandidatesQueriesAndResults) {
  const std::int64_t tokens = 2;
  const std::int64_t own_heads = kSparse.heads / kRanks;
  const std::int64_t candidates = 8 * kSparse.top_k;
  const std::int64_t query = (kSparse.latent + kSparse.rotary) * kHalf;
  const std::int64_t result = kSparse.latent * kHalf + 16;
  expect_received({.config = sparse_mla_config(kSparse),
                   .dtype = DType::kBF16,
                   .calls = {{{90, 60}}, {{1, 1}}},
                   .partial_output = true},
                  {kRanks, 1, kRanks},
                  (kRanks - 1) * tokens * (candidates + own_heads * (query + result)));
}

}  // namespace
}  // namespace attnkit::test
