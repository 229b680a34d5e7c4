// Garbage in the cache, offsets past 2^31, replayed graphs and the size of the workspace.
#include <algorithm>
#include <cstring>

#include "attention/attention_rig.hpp"
#include "attention/prepare_rig.hpp"
#include "core/context_state.hpp"

namespace attnkit::test {
namespace {

using HardCases = TargetTest;

TEST_P(HardCases, UnwrittenSlotsChangeNoBit) {
  for (const Tokens tokens : {Tokens{13, 0}, Tokens{1, 12}, Tokens{70, 100}, Tokens{1, 170}}) {
    for (const std::int64_t window : {40, 1000}) {
      const AttentionCase c{.batch = {{tokens}}, .window = window};
      AttentionRig rig(context());
      rig.stage(c, true);
      rig.run();
      const Array with_zeros(rig.args.output);
      rig.stage(c);
      rig.run();
      EXPECT_EQ(relative_error(Array(rig.args.output).values(), with_zeros.values()), 0)
          << tokens.length << " tokens, window " << window << ", " << describe_kernels(context());
    }
  }
}

// Runs the staged call as it is, and again with each token and page 2^24 elements from the next.
template <class Rig>
void expect_same_bits_far_apart(Context& context, Rig& rig) {
  constexpr std::int64_t kStride = 1 << 24;
  constexpr std::int64_t kSlotElements = 1024;  // room for one tensor's token or page
  constexpr std::size_t kElementBytes = 2;
  const std::vector<Tensor*> tensors = tensors_of(rig.args);
  const auto is_spread = [](const Tensor& t) { return t.rank() > 2; };
  std::int64_t rows = 0;
  for (const Tensor* t : tensors) rows = std::max(rows, is_spread(*t) ? t->size(0) : 0);
  const std::size_t row_bytes = tensors.size() * kSlotElements * kElementBytes;
  const auto joined_rows = [&] {
    std::vector<std::byte> joined(rows * row_bytes);
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      for (int row = 0; is_spread(*tensors[i]) && row < tensors[i]->size(0); ++row) {
        const Tensor part = tensors[i]->select(0, row);
        std::memcpy(&joined[row * row_bytes + i * kSlotElements * kElementBytes], part.data(),
                    part.numel() * kElementBytes);
      }
    }
    return joined;
  };
  std::vector<std::byte> spread = joined_rows();
  rig.run();
  rig.check();

  const Buffer far = context.allocate(DType::kBF16, {rows, kStride});
  const auto host_row = [&](int row) {
    return Tensor(&spread[row * row_bytes], DType::kBF16, {std::ssize(tensors) * kSlotElements});
  };
  const auto far_row = [&](int row) {
    return far.tensor().select(0, row).slice(0, 0, host_row(row).numel());
  };
  for (int row = 0; row < rows; ++row) context.copy(far_row(row), host_row(row));
  std::int64_t column = 0;
  for (Tensor* t : tensors_of(rig.device_args)) {
    if (is_spread(*t)) {
      Dims strides = t->strides();
      strides[0] = kStride;
      *t = Tensor(far.tensor().select(1, column).data(), t->dtype(), t->shape(), strides,
                  t->device());
    }
    column += kSlotElements;
  }
  rig.launch();
  for (int row = 0; row < rows; ++row) context.copy(host_row(row), far_row(row));
  EXPECT_TRUE(spread == joined_rows()) << describe_kernels(context);
}

TEST_P(HardCases, AttentionPast2To31) {
  for (const Tokens tokens : {Tokens{130, 950}, Tokens{1, 1079}}) {
    AttentionRig rig(context());
    rig.stage({.batch = {{tokens}},
               .kv_heads = 1,
               .page_size = 8,
               .layout = PoolLayout::kSeparate,
               .row_step = 43});
    expect_same_bits_far_apart(context(), rig);
  }
}

TEST_P(HardCases, PreparePast2To31) {
  PrepareRig rig(context());
  rig.stage({.batch = {{{130, 5}}},
             .page_size = 1,
             .history_page_size = 1,
             .layout = PoolLayout::kSeparate,
             .in_place = false});
  expect_same_bits_far_apart(context(), rig);
}

// Records the first batch, and replays it with the contents of each. On a GPU it is a CUDA graph.
template <class Rig, class Case>
void expect_replays(Context& context, Case c, const std::vector<BatchShape>& batches) {
  Rig rig(context);
  std::unique_ptr<Recording> recording;
  for (const BatchShape& batch : batches) {
    c.batch = batch;
    c.batch.capacity = 2200;
    rig.stage(c);
    rig.upload();
    if (!recording) {
      recording = backend_of(context).record([&](void* stream) {
        context.set_stream(stream);
        rig.launch();
        context.set_stream(nullptr);
      });
      rig.upload();
    }
    recording->replay();
    rig.download();
    rig.check();
  }
}

const std::vector<std::vector<BatchShape>>& replayed_batches() {
  static const std::vector<std::vector<BatchShape>> batches = {
      {{{{1, 5}, {1, 6}, {1, 7}}},
       {{{1, 2100}, {1, 0, Flaw::kPadding}, {1, 64}}},
       {{{1, 0}, {1, 700}, {0, 0}}, 1}},
      {{{{90, 0}, {5, 6}, {5, 7}}}, {{{1, 900}, {0, 0}, {70, 130}}, 29}}};
  return batches;
}

TEST_P(HardCases, AttentionReplaysWithOtherLengths) {
  for (const auto& batches : replayed_batches()) {
    expect_replays<AttentionRig>(context(), AttentionCase{.kv_heads = 1}, batches);
    expect_replays<AttentionRig>(context(), AttentionCase{.window = 48}, batches);
  }
}

TEST_P(HardCases, OnlyALongCacheLeavesPiecesInTheWorkspace) {
  if (!runs_hopper_kernels(context())) GTEST_SKIP() << "only Hopper's prefill cuts";
  for (const int past : {700, 800}) {
    const AttentionCase c{.batch = {.sequences = {{40, past}}, .hints = Hints::kNone}};
    AttentionRig rig(context());
    rig.stage(c);
    rig.run();
    EXPECT_EQ(rig.floats_in_workspace() > 2 * 40 * c.heads * c.dim, past == 800);
  }
}

// On Hopper each replay cuts other row tiles, or none.
TEST_P(HardCases, AttentionReplaysWithOtherCuts) {
  expect_replays<AttentionRig>(context(), AttentionCase{.kv_heads = 1, .row_step = 5},
                               {{{{40, 2100}, {1, 30}}},
                                {{{20, 0}, {21, 100}}},
                                {{{20, 10}, {21, 900}}},
                                {{{1, 2000}, {40, 1500}}}});
}

TEST_P(HardCases, PrepareReplaysWithOtherLengths) {
  for (const auto& batches : replayed_batches()) {
    expect_replays<PrepareRig>(context(), PrepareCase{.kv_heads = 1}, batches);
  }
}

struct Query {
  std::int64_t tokens = 8192;
  std::int64_t sequences = 1;
  std::int64_t extent = 1024;
  std::int64_t page_size = 64;
  std::int64_t context = 8192;
  std::optional<std::int64_t> max_length;
  DType cache_dtype = DType::kBF16;
};

std::size_t workspace_at_released_size(Context& context, const Query& query) {
  const auto shaped = [&](const Dims& shape, DType dtype = DType::kBF16) {
    return Tensor(nullptr, dtype, shape, context.device());
  };
  const Tensor q = shaped({query.tokens, 64, 128});
  const Tensor pool = shaped({100, 8, query.page_size, 128}, query.cache_dtype);
  const Batch batch{
      .offsets = shaped({query.sequences + 1}, DType::kI32),
      .max_length = query.max_length,
      .context_lengths = shaped({query.sequences}, DType::kI32),
      .kv_pages = {shaped({query.sequences, query.context / query.page_size}, DType::kI32)}};
  return ops::workspace_bytes(
      context, batch,
      ops::PagedAttentionArgs{.q = q,
                              .cache = {pool, pool},
                              .scale = 1,
                              .bias = {shaped({query.tokens, 64, 16}), shaped({query.extent, 16})},
                              .output = q});
}

TEST_P(HardCases, WorkspaceIgnoresExtentContextPagesAndHints) {
  const auto bytes = [](const Query& query) {
    return workspace_at_released_size(context(), query);
  };
  for (const std::int64_t tokens : {1, 32, 8192}) {
    const std::size_t usual = bytes({tokens});
    EXPECT_EQ(bytes({.tokens = tokens, .extent = 65536}), usual);
    EXPECT_EQ(bytes({.tokens = tokens, .context = 1 << 20}), usual);
    EXPECT_EQ(bytes({.tokens = tokens, .page_size = 7}), usual);
    EXPECT_EQ(bytes({.tokens = tokens, .max_length = 1}), usual);
    EXPECT_EQ(bytes({.tokens = tokens, .cache_dtype = DType::kF8E4M3}), usual);
  }
  const std::size_t table_bytes = std::size_t{8192} * 64 * 1024 * 2;
  EXPECT_LE(bytes({}), table_bytes / 8);
}

TEST_P(HardCases, WorkspaceNeverShrinksWhenTokensOrSequencesAreAdded) {
  const auto bytes = [](const Query& query) {
    return workspace_at_released_size(context(), query);
  };
  for (std::int64_t tokens = 1; tokens < 40000; tokens = tokens * 3 / 2 + 1) {
    for (std::int64_t sequences = 1; sequences < 300; sequences = sequences * 2 + 1) {
      SCOPED_TRACE(concat(tokens, " tokens, ", sequences, " sequences"));
      ASSERT_LE(bytes({tokens, sequences}), bytes({tokens * 3 / 2 + 1, sequences}));
      ASSERT_LE(bytes({tokens, sequences}), bytes({tokens, sequences * 2 + 1}));
    }
  }
}

ATTNKIT_ON_EVERY_TARGET(HardCases);

}  // namespace
}  // namespace attnkit::test
