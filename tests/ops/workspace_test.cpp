// Size queries without data. That an answer suffices is tested by every scenario, which runs in
// exactly that many bytes between guards.
#include "attnkit/ops.hpp"
#include "core/fail.hpp"
#include "ops/scenario.hpp"
#include "support/targets.hpp"

namespace attnkit::test {
namespace {

std::size_t workspace_at_released_size(Context& context, const Config& config, std::int64_t tokens,
                                       std::int64_t sequences) {
  constexpr std::int64_t kHeads = 32;
  constexpr std::int64_t kDim = 128;
  const std::int64_t key_heads = config.per_channel ? kHeads : kHeads / 2;
  const auto shaped = [&](DType dtype, const Dims& shape) {
    return Tensor(nullptr, dtype, shape, context.device());
  };
  const Tensor keys = shaped(config.dtype, {tokens, key_heads, kDim});
  const Tensor values = shaped(config.dtype, {tokens, kHeads, kDim});
  const Tensor scalars = shaped(config.dtype, {tokens, kHeads});
  const Tensor key_history = shaped(config.dtype, {sequences, 3, key_heads * kDim});
  const ops::DeltaMixerArgs args{
      .rule = {.q = keys,
               .k = keys,
               .v = values,
               .head_decay = config.per_channel ? Tensor() : scalars,
               .channel_decay = config.per_channel ? values : Tensor(),
               .a_log = shaped(DType::kF32, {kHeads}),
               .dt_bias =
                   shaped(DType::kF32, config.per_channel ? Dims{kHeads, kDim} : Dims{kHeads}),
               .beta = scalars,
               .state = shaped(DType::kF32, {sequences, kHeads, kDim, kDim}),
               .output = values},
      .filter = {shaped(DType::kF32, {(2 * key_heads + kHeads) * kDim, 4})},
      .q_history = key_history,
      .k_history = key_history,
      .v_history = shaped(config.dtype, {sequences, 3, kHeads * kDim}),
      .norm = {values, shaped(DType::kF32, {kDim})}};
  const Batch batch{shaped(DType::kI32, {sequences + 1}), shaped(DType::kI32, {sequences})};
  return config.op == Op::kCore ? ops::workspace_bytes(context, batch, args.rule)
                                : ops::workspace_bytes(context, batch, args);
}

using Workspace = TargetTest;

TEST_P(Workspace, GrowsAtMostLinearlyWithTokens) {
  for (const Config& config : delta_configs()) {
    EXPECT_LE(workspace_at_released_size(context(), config, 81920, 1),
              10 * workspace_at_released_size(context(), config, 8192, 1))
        << name_of(config);
  }
}

// So that one query at an engine's limits covers every smaller call.
TEST_P(Workspace, NeverShrinksWhenTokensOrSequencesAreAdded) {
  for (const Config& config : delta_configs()) {
    for (std::int64_t tokens = 1; tokens < 40000; tokens = tokens * 3 / 2 + 1) {
      for (std::int64_t sequences = 1; sequences < 300; sequences = sequences * 2 + 1) {
        SCOPED_TRACE(concat(name_of(config), ", ", tokens, " tokens, ", sequences, " sequences"));
        const std::size_t bytes = workspace_at_released_size(context(), config, tokens, sequences);
        ASSERT_LE(bytes,
                  workspace_at_released_size(context(), config, tokens * 3 / 2 + 1, sequences));
        ASSERT_LE(bytes, workspace_at_released_size(context(), config, tokens, sequences * 2 + 1));
      }
    }
  }
}

ATTNKIT_ON_EVERY_TARGET(Workspace);

}  // namespace
}  // namespace attnkit::test
