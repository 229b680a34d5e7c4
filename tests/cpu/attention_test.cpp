// What the shared attention suite cannot see: every instruction set, and results to the last bit.
#include <cmath>
#include <vector>

#include "attention/attention_rig.hpp"
#include "attention/prepare_rig.hpp"
#include "core/elements.hpp"
#include "cpu/instruction_sets.hpp"

namespace attnkit::test {
namespace {

// Prefills of many tiles, and steps whose keys are cut into parts. fp32 hides no difference.
AttentionCase mixed_case() {
  return {.batch = {{{150, 40}, {1, 2100}, {0, 9}, {5, 1030}, {1, 0}, {9, 1100}}},
          .dtype = DType::kF32,
          .heads = 6,
          .dim = 40,
          .extent = 100,
          .profiles = 5,
          .page_size = 24,
          .row_step = 7};
}

std::vector<double> values_of(const std::vector<Tensor>& tensors) {
  std::vector<double> all;
  for (const Tensor& tensor : tensors) {
    const Array array(tensor);
    all.insert(all.end(), array.values().begin(), array.values().end());
  }
  return all;
}

class CpuAttention : public InstructionSetTest {
 protected:
  /// Runs a case, checks it, and returns everything that it wrote.
  template <class Rig, class Case>
  static std::vector<double> checked_results(const Case& c, int threads) {
    Context cpu = context(threads);
    Rig rig(cpu);
    rig.stage(c);
    rig.run();
    rig.check();
    return values_of(rig.written);
  }

  /// Attends again with `length` rows of a sequence alone, the last of them at `end` - 1.
  static std::vector<double> rerun(const AttentionRig& rig, int sequence, int row, int length,
                                   int end) {
    std::array offsets{0, length};
    const Batch batch{.offsets = Tensor(offsets.data(), DType::kI32, {2}),
                      .context_lengths = Tensor(&end, DType::kI32, {1}),
                      .kv_pages = {rig.batch.kv_pages.pages.slice(0, sequence, 1)}};
    ops::PagedAttentionArgs args = rig.args;
    args.q = args.q.slice(0, row, length);
    args.bias.coefficients = args.bias.coefficients.slice(0, row, length);
    Context cpu = context();
    const Buffer output = cpu.allocate(args.q.dtype(), args.q.shape());
    args.output = output.tensor();
    args.log_sum_exp = {};
    cpu.reserve_workspace(ops::workspace_bytes(cpu, batch, args));
    ops::paged_attention(cpu, batch, args);
    return values_of({output.tensor()});
  }

  static std::vector<double> output_rows(const AttentionRig& rig, int row, int length) {
    return values_of({rig.args.output.slice(0, row, length)});
  }

  /// A position of the first sequence, as [kv_heads, dim].
  static Tensor cached(const AttentionRig& rig, const Tensor& pool, int position) {
    const auto* pages = static_cast<const std::int32_t*>(rig.batch.kv_pages.pages.data());
    return pool.select(0, pages[position / pool.size(2)]).select(1, position % pool.size(2));
  }
};

TEST_P(CpuAttention, ThreadCountChangesNoBit) {
  std::vector<AttentionCase> cases(5, mixed_case());
  cases[1].cache_dtype = DType::kBF16;
  cases[1].window = 1050;
  cases[2].cache_dtype = DType::kF8E4M3;
  cases[2].bias = Bias::kTable;
  cases[3].dim = 64;  // short steps then read the cache in place
  cases[4].dim = 96;
  cases[4].dtype = DType::kBF16;  // for AMX
  for (const AttentionCase& c : cases) {
    EXPECT_TRUE(
        same_values(checked_results<AttentionRig>(c, 7), checked_results<AttentionRig>(c, 1)));
  }
}

TEST_P(CpuAttention, Bf16HeadsOfPartPairsVectorsAndPanels) {
  for (const int dim : {2, 41, 42, 128, 130, 256}) {
    SCOPED_TRACE(dim);
    AttentionCase c = mixed_case();
    c.dim = dim;
    c.dtype = DType::kBF16;
    checked_results<AttentionRig>(c, 2);
  }
}

TEST_P(CpuAttention, ThreadCountChangesNoBitOfThePreparation) {
  const PrepareCase c{.batch = {{{70, 5}, {1, 30}, {0, 4}, {33, 0}}},
                      .dtype = DType::kF32,
                      .heads = 6,
                      .dim = 42,
                      .profiles = 5};
  EXPECT_TRUE(same_values(checked_results<PrepareRig>(c, 7), checked_results<PrepareRig>(c, 1)));
}

TEST_P(CpuAttention, OtherSequencesAndCutsOfAPrefillChangeNoBit) {
  Context cpu = context(3);
  for (const auto& [dim, dtype] :
       {std::pair{40, DType::kF32}, {64, DType::kF32}, {64, DType::kBF16}}) {
    AttentionCase c = mixed_case();
    c.dim = dim;
    c.dtype = dtype;
    AttentionRig rig(cpu);
    rig.stage(c);
    rig.run();
    EXPECT_TRUE(same_values(rerun(rig, 1, 150, 1, 2101), output_rows(rig, 150, 1)));
    EXPECT_TRUE(same_values(rerun(rig, 3, 151, 5, 1035), output_rows(rig, 151, 5)));
    EXPECT_TRUE(same_values(rerun(rig, 0, 13, 77, 130), output_rows(rig, 13, 77)));
  }
}

TEST_P(CpuAttention, LargeBatchesRunInSeveralWaves) {
  // With 64 KV heads the partial results of three such steps fill a wave.
  AttentionCase c{.dtype = DType::kF32, .heads = 64, .kv_heads = 64, .dim = 2, .profiles = 2};
  c.batch.sequences.assign(4, {3, 1030});
  checked_results<AttentionRig>(c, 2);
  c.heads = c.kv_heads = 1;
  c.batch.sequences.assign(150, {2, 3});
  checked_results<AttentionRig>(c, 2);
}

TEST_P(CpuAttention, NanValueSpoilsOnlyTheTokensThatSeeIt) {
  AttentionCase c = mixed_case();
  c.batch = {{{40, 0}}};
  c.window = 10;
  c.dim = 32;
  Context cpu = context();
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    c.dtype = dtype;
    AttentionRig rig(cpu);
    rig.stage(c);
    convert(cached(rig, rig.args.cache.values, 17), Array({c.kv_heads, c.dim}, NAN).tensor());
    rig.run();
    for (int row = 0; row < 40; ++row) {
      EXPECT_EQ(std::isnan(root_mean_square(output_rows(rig, row, 1))), row >= 17 && row < 27)
          << row << " in " << dtype;
    }
  }
}

// A weight that lost bits would move the output across a rounding boundary far more often.
TEST_P(CpuAttention, Bf16OutputsAreTheRoundedFp32Ones) {
  Context cpu = context(2);
  AttentionRig rig(cpu);
  rig.stage({.batch = {{{200, 100}}}});
  rig.run();
  const std::vector<double> narrow = output_rows(rig, 0, 200);
  std::vector<Buffer> wide;
  for (Tensor* tensor :
       {&rig.args.q, &rig.args.bias.coefficients, &rig.args.bias.profiles, &rig.args.output}) {
    convert(wide.emplace_back(cpu.allocate(DType::kF32, tensor->shape())).tensor(), *tensor);
    *tensor = wide.back().tensor();
  }
  cpu.reserve_workspace(ops::workspace_bytes(cpu, rig.batch, rig.args));
  ops::paged_attention(cpu, rig.batch, rig.args);
  const Array rounded = Array(rig.args.output.slice(0, 0, 200)).rounded_to(DType::kBF16);
  std::size_t moved = 0;
  for (std::size_t i = 0; i < narrow.size(); ++i) moved += narrow[i] != rounded.values()[i] ? 1 : 0;
  EXPECT_LT(moved, narrow.size() / 1000);
}

TEST_P(CpuAttention, EveryFp8CodeIsReadExactly) {
  constexpr int kCodes = 256;
  Context cpu = context();
  AttentionRig rig(cpu);
  rig.stage({.batch = {{{1, 0}}},
             .dtype = DType::kF32,
             .cache_dtype = DType::kF8E4M3,
             .heads = 1,
             .kv_heads = 1,
             .dim = kCodes});
  rig.args.cache.v_scale = 1;
  auto* codes = static_cast<std::uint8_t*>(cached(rig, rig.args.cache.values, 0).data());
  std::vector<double> expected;
  for (int code = 0; code < kCodes; ++code) {
    codes[code] = code;
    expected.push_back(f8_to_float(code));
  }
  rig.run();
  EXPECT_TRUE(same_values(output_rows(rig, 0, 1), expected));
}

ATTNKIT_ON_EVERY_INSTRUCTION_SET(CpuAttention);

}  // namespace
}  // namespace attnkit::test
