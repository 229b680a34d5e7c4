// Which kernel takes a sparse attention, and in how many pieces. None of this needs a GPU.
#include <gmock/gmock.h>

#include <string>

#include "cuda/sparse/choice.hpp"
#include "cuda/sparse/plan.hpp"

namespace attnkit::cuda::sparse {
namespace {

using testing::HasSubstr;

constexpr Gpu kH100{.compute_capability = 90, .multiprocessors = 132};
constexpr Gpu kA100{.compute_capability = 80, .multiprocessors = 108};

SparseAttentionCall decode(int rows, int heads, DType dtype = DType::kBF16) {
  constexpr int kPageSize = 64;
  SparseAttentionCall call{.heads = heads,
                           .q_latent = Rows::contiguous(nullptr, dtype, heads, kLatent),
                           .q_rotary = Rows::contiguous(nullptr, dtype, heads, kRotary),
                           .cache = {nullptr, std::int64_t{kPageSize} * BlockScaledRow::kBytes,
                                     BlockScaledRow::kBytes, DType::kU8, 1, kLatent, kRotary},
                           .output = Rows::contiguous(nullptr, dtype, heads, kLatent)};
  call.sequences.rows = rows;
  call.sequences.max_context = 32768;
  call.pages.page_size = kPageSize;
  call.pages.pool_pages = 1000;
  call.indices.k = 2048;
  return call;
}

Route route(const Gpu& gpu, const SparseAttentionCall& call) {
  KernelLog log;
  return choose_route(gpu, call, log);
}

std::string reason_for_general(const SparseAttentionCall& call) {
  KernelLog log;
  if (choose_route(kH100, call, log).kernel != Kernel::kGeneral) return "";
  return log.choices().front().declined_because;
}

TEST(SparseChoice, FewHeadsAndOlderGpusTakeTheNarrowKernel) {
  EXPECT_EQ(route(kH100, decode(4, 16)).kernel, Kernel::kNarrow);
  EXPECT_EQ(route(kH100, decode(4, 17)).kernel, Kernel::kWide);
  EXPECT_EQ(route(kH100, decode(128, 16)).kernel, Kernel::kWide);
  Gpu invariant = kH100;
  invariant.batch_invariant = true;
  EXPECT_EQ(route(invariant, decode(128, 16)).kernel, Kernel::kNarrow);
  EXPECT_EQ(route(kA100, decode(128, 128)).kernel, Kernel::kNarrow);
  EXPECT_EQ(route(kA100, decode(128, 8)).group_heads, 16);
  EXPECT_EQ(route(kA100, decode(128, 128)).group_heads, 32);
}

TEST(SparseChoice, TheGeneralKernelComesWithAReason) {
  EXPECT_THAT(reason_for_general(decode(1, 64, DType::kF32)), HasSubstr("fp32"));
  EXPECT_THAT(reason_for_general(decode(1, 64, DType::kF16)), HasSubstr("range of bf16"));
  SparseAttentionCall call = decode(1, 64);
  call.pages.pool_pages = 1'636'000;
  EXPECT_EQ(reason_for_general(call), "");
  call.pages.pool_pages = 1'637'000;
  EXPECT_THAT(reason_for_general(call), HasSubstr("64 GiB"));
  call = decode(1, 64);
  call.q_rotary.token_stride += 4;
  EXPECT_THAT(reason_for_general(call), HasSubstr("16-byte"));
}

TEST(SparseChoice, ListsAreCutOnlyToFillTheGpu) {
  EXPECT_EQ(route(kH100, decode(1, 128)).cuts.pieces, kMaxPieces);
  EXPECT_EQ(route(kH100, decode(128, 64)).cuts.pieces, 1);
  EXPECT_EQ(route(kH100, decode(4092, 128)).cuts.pieces, 1);
  SparseAttentionCall short_context = decode(1, 128);
  short_context.sequences.max_context = kListTile;
  EXPECT_EQ(route(kH100, short_context).cuts.pieces, 1);
  short_context.sequences.max_context = 3 * kListTile;
  EXPECT_EQ(route(kH100, short_context).cuts.pieces, 3);
  Gpu invariant = kH100;
  invariant.batch_invariant = true;
  EXPECT_EQ(route(invariant, decode(1, 128)).cuts.pieces, 1);
}

TEST(SparseChoice, OnlyTheLastWaveIsCut) {
  const Cuts cuts = route(kH100, decode(4096, 64)).cuts;
  EXPECT_EQ(cuts.whole_rows, 31 * kH100.multiprocessors);
  EXPECT_EQ(cuts.pieces, kMaxPieces);
}

TEST(SparseChoice, ThePiecesFitTheWorkspace) {
  for (const Gpu& gpu : {kH100, kA100}) {
    for (const int heads : {1, 16, 20, 64, 128}) {
      for (int rows = 1; rows < 600; ++rows) {
        const SparseAttentionCall call = decode(rows, heads);
        const auto [whole_rows, pieces] = route(gpu, call).cuts;
        ASSERT_LE(pieces, kMaxPieces);
        ASSERT_EQ(pieces == 1, whole_rows == rows);
        ASSERT_LE(pieces * (rows - whole_rows) * heads, max_partial_heads(gpu, call));
      }
    }
  }
}

}  // namespace
}  // namespace attnkit::cuda::sparse
