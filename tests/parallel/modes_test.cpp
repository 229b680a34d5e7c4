// Each way of sharing a layer gives what one rank does.
#include <algorithm>

#include "parallel/ranks.hpp"

namespace attnkit::test {
namespace {

// Twelve heads suit 2, 3 and 4 ranks.
constexpr DeltaSizes kOddDelta{37, 12, 24, 9, 5, 4};
constexpr DeltaSizes kTunedDelta{72, 4, 8, 128, 128, 4};
// hidden, heads, low_rank, latent, plain, rotary, value_dim, index_heads, index_dim, top_k
constexpr SparseMlaSizes kOddSparse{37, 12, 11, 13, 7, 6, 5, 5, 12, 9};
constexpr SparseMlaSizes kTunedSparse{72, 12, 32, 512, 32, 64, 32, 32, 128, 32};

// Prefills beside decodes and idle sequences, some shorter than the ranks are many.
const std::vector<Call> kMixedCalls = {
    {{41, 1, 0, 3}}, {{1, 1, 1, 1}}, {{2, 70, 1, 0}}, {{0, 0, 5, 1}}, {{1, 1, 1, 1}}};

class Modes : public TargetTest {
 protected:
  static bool has_tuned_kernels() {
    return GetParam().kind == DeviceKind::kCuda || GetParam().name == "cpu";
  }

  static std::vector<Outcome> expect_reproduced(const Job& job, const Outcome& alone,
                                                const Layout& layout) {
    std::vector<Outcome> ranks = run_job(GetParam(), job, layout);
    EXPECT_TRUE(reproduce(ranks, alone, job))
        << "tp " << layout.tensor << ", pcp " << layout.prefill << ", dcp " << layout.decode
        << " in " << job.dtype << " on " << job.config;
    return ranks;
  }

  static void expect_reproduced(const Job& job, const std::vector<Layout>& layouts) {
    const Outcome alone = run_job(GetParam(), job).front();
    for (const Layout& layout : layouts) expect_reproduced(job, alone, layout);
  }

  // Prefill ranks all keep the whole state.
  static void expect_handed_over(const Job& job, int ranks) {
    const Outcome alone = run_job(GetParam(), job).front();
    const std::vector<Outcome> outcomes = expect_reproduced(job, alone, {.prefill = ranks});
    for (const auto& [name, expected] : alone.states) {
      const Array& first = outcomes.front().states.at(name);
      EXPECT_LE(relative_error(first.values(), expected.values()), error_limit(job.dtype)) << name;
      for (const Outcome& outcome : outcomes) {
        EXPECT_TRUE(same_values(outcome.states.at(name).values(), first.values())) << name;
      }
    }
  }

  static std::vector<Job> delta_jobs(const std::vector<Call>& calls) {
    std::vector<Job> jobs = {{gdn_config(kOddDelta), DType::kF32, calls},
                             {gdn_config(kOddDelta, "qwen3_5"), DType::kF32, calls},
                             {kda_config(kOddDelta), DType::kF32, calls}};
    if (has_tuned_kernels()) {
      jobs.push_back({gdn_config(kTunedDelta), DType::kBF16, calls});
      jobs.push_back({kda_config(kTunedDelta), DType::kBF16, calls});
    }
    return jobs;
  }

  // Only the batch-invariant mode promises that a key has the same bits in any piece.
  static std::vector<Job> sparse_jobs(const std::vector<Call>& calls) {
    std::vector<Job> jobs = {{sparse_mla_config(kOddSparse), DType::kF32, calls}};
    if (has_tuned_kernels()) {
      jobs.push_back({sparse_mla_config(kTunedSparse, "glm_moe_dsa"), DType::kBF16, calls});
    }
    for (Job& job : jobs) job.batch_invariant = true;
    return jobs;
  }
};
ATTNKIT_ON_EVERY_TARGET(Modes);

TEST_P(Modes, TensorRanksOfTheDeltaRule) {
  for (const Job& job : delta_jobs(kMixedCalls)) {
    expect_reproduced(job, job.dtype == DType::kF32 ? std::vector<Layout>{{2}, {3}, {4}}
                                                    : std::vector<Layout>{{2}, {4}});
  }
}

TEST_P(Modes, TensorRanksOfInklingEvenBeyondItsKvHeads) {
  const auto job = [](const InklingConfig& layer, DType dtype) {
    return Job{inkling_config(layer), dtype, kMixedCalls};
  };
  // hidden, heads, kv_heads, dim, profiles, extent, conv_width, local, scaling_floor
  expect_reproduced(job({37, 12, 1, 9, 5, 11, 3, false, 7}, DType::kF32), {{2}, {3}, {4}});
  expect_reproduced(job({37, 12, 12, 10, 3, 5, 4, true}, DType::kF32), {{2}, {3}, {4}});
  if (has_tuned_kernels()) expect_reproduced(job(kTunedLocal, DType::kBF16), {{2}, {4}});
}

TEST_P(Modes, TensorRanksOfSparseMla) {
  for (const Job& job : sparse_jobs(kMixedCalls)) expect_reproduced(job, {{2}, {3}, {4}});
}

TEST_P(Modes, TheSumCanBeLeftToTheCaller) {
  Job job{gdn_config(kOddDelta), DType::kF32, kMixedCalls};
  const Array whole = run_job(GetParam(), job).front().output;
  job.partial_output = true;
  Array sum(whole.tensor().shape());
  for (const Outcome& rank : run_job(GetParam(), job, {3})) {
    EXPECT_EQ(rank.bytes_in_last_call, 0);
    std::ranges::transform(sum.values(), rank.output.values(), sum.values().begin(), std::plus());
  }
  EXPECT_TRUE(close(sum, whole, error_limit(DType::kF32)));
}

TEST_P(Modes, PrefillRanksOfTheDeltaRule) {
  for (const Job& job : delta_jobs(kMixedCalls)) {
    for (const int ranks : {2, 3, 4}) expect_handed_over(job, ranks);
  }
}

TEST_P(Modes, PiecesOfAnyLength) {
  const std::vector<Call> calls = {{{9, 4}, {{0, {0, 9, 0}}, {1, {1, 2, 1}}}},
                                   {{70, 2}, {{0, {1, 0, 69}}, {1, {}}}},
                                   {{3, 1}, {{0, {3, 0, 0}}, {1, {0, 0, 1}}}},
                                   {{1, 1}}};
  for (const Job& job : delta_jobs(calls)) expect_handed_over(job, 3);
  const std::vector<Call> halves = {{{30, 4}, {{0, {0, 29, 0, 1}}, {1, {4, 0, 0, 0}}}},
                                    {{25, 2}, {{0, {0, 0, 25, 0}}, {1, {}}}},
                                    {{1, 1}}};
  for (const Job& job : sparse_jobs(halves)) expect_reproduced(job, {{1, 2}, {1, 2, 2}});
}

TEST_P(Modes, PiecesFollowDraftsAndPendingUpdates) {
  const std::vector<Call> calls = {{{12, 5}}, {{1, 1}}, {{3, 4}, {}, {2, 0}},
                                   {{20, 1}}, {{1, 7}}, {{4, 2}, {}, {4, 1}}};
  for (Job job : delta_jobs(calls)) {
    job.cache.draft_tokens = 3;
    job.cache.deferred = true;
    expect_handed_over(job, 2);
    expect_reproduced(job, {{2, 2}});
  }
  for (Job job : sparse_jobs(calls)) {
    job.cache.draft_tokens = 3;
    expect_reproduced(job, {{2, 1, 2}, {1, 2, 2}});
  }
}

TEST_P(Modes, TensorAndPrefillRanksOfTheDeltaRule) {
  for (const Job& job : delta_jobs(kMixedCalls)) expect_reproduced(job, {{2, 2}, {2, 3}});
}

TEST_P(Modes, PrefillRanksOfSparseMla) {
  for (const Job& job : sparse_jobs(kMixedCalls)) {
    for (const int ranks : {2, 3, 4}) expect_handed_over(job, ranks);
    expect_reproduced(job, {{2, 2}});
  }
}

TEST_P(Modes, DecodeRanksAloneOrAmongTensorRanks) {
  for (const Job& job : sparse_jobs(kMixedCalls)) {
    expect_reproduced(job, {{1, 1, 2}, {1, 1, 3}, {2, 1, 2}, {3, 1, 3}, {4, 1, 4}, {4, 1, 2}});
  }
}

TEST_P(Modes, DecodeRanksAmongPrefillRanks) {
  for (const Job& job : sparse_jobs(kMixedCalls)) {
    expect_reproduced(job, {{1, 2, 2}, {1, 3, 3}, {2, 2, 2}, {2, 2, 4}, {3, 2, 3}});
  }
}

// The short sequences then leave most ranks without a key.
TEST_P(Modes, DecodeRanksHoldRunsOfPositions) {
  for (Job job : sparse_jobs(kMixedCalls)) {
    job.interleave = 4;
    const Outcome alone = run_job(GetParam(), job).front();
    const std::vector<Outcome> ranks = expect_reproduced(job, alone, {3, 1, 3});
    for (const char* name : {"latent 0", "index 1", "latent 3"}) {
      const Array& whole = alone.states.at(name);
      for (std::int64_t at = 0; at < whole.tensor().size(0); ++at) {
        const Array& shard = ranks[at / 4 % 3].states.at(name);
        ASSERT_TRUE(same_values(shard.rows(at / 12 * 4 + at % 4), whole.rows(at))) << name << at;
      }
    }
  }
}

TEST_P(Modes, DecodeRanksSelectForManyRowsInEveryCacheFormat) {
  for (Job job : sparse_jobs({{{300, 7}}, {{1, 1}}})) {
    job.cache.kv_dtype = job.dtype == DType::kF32 ? DType::kF8E4M3 : DType::kU8;
    job.cache.quantise_index = job.dtype != DType::kF32;
    expect_reproduced(job, {{2, 1, 2}});
  }
}

TEST_P(Modes, RanksAttendToListsThatTheyAreGiven) {
  for (Job job : sparse_jobs(kMixedCalls)) {
    job.lists = run_job(GetParam(), job).front().lists;
    expect_reproduced(job, {{1, 2}, {2, 1, 2}, {1, 2, 2}});
  }
}

// Lists that hold whole contexts cannot differ, so this needs no invariant mode.
TEST_P(Modes, SparseMlaInTheDefaultMode) {
  SparseMlaSizes sizes = has_tuned_kernels() ? kTunedSparse : kOddSparse;
  sizes.top_k = 128;
  const Job job{sparse_mla_config(sizes), has_tuned_kernels() ? DType::kBF16 : DType::kF32,
                kMixedCalls};
  expect_reproduced(job, {{3}, {1, 2}, {2, 1, 2}, {2, 2, 4}});
}

}  // namespace
}  // namespace attnkit::test
