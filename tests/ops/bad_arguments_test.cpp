// A bad call names its fault and changes nothing.
#include <functional>

#include "ops/rig.hpp"
#include "support/errors.hpp"
#include "support/targets.hpp"

namespace attnkit::test {
namespace {

struct Fault {
  std::string message;
  std::function<void(Runner&)> make;
};

Tensor retyped(const Tensor& t, DType dtype) {
  return {t.data(), dtype, t.shape(), t.strides(), t.device()};
}

Tensor with_stride(const Tensor& t, int axis, std::int64_t stride) {
  Dims strides = t.strides();
  strides[axis] = stride;
  return {t.data(), t.dtype(), t.shape(), strides, t.device()};
}

Tensor at_address(const Tensor& t, void* data) {
  return {data, t.dtype(), t.shape(), t.strides(), t.device()};
}

Tensor on_another_device(const Tensor& t) {
  const Device other{t.device().kind == DeviceKind::kCuda ? DeviceKind::kCpu : DeviceKind::kCuda};
  return {t.data(), t.dtype(), t.shape(), t.strides(), other};
}

void shorten(Tensor& t, int axis) { t = t.slice(axis, 0, t.size(axis) - 1); }

void expect_refused(Context& context, const Config& config, const Call& call, const Fault& fault) {
  SCOPED_TRACE(fault.message);
  Rig rig(context, config);
  rig.stage(call, rig.random_inputs(call.rows()));
  fault.make(rig.device());
  EXPECT_THAT([&] { rig.device().launch(); }, fails_with(fault.message));
  rig.device().expect_untouched();
}

constexpr int kDim = 16;
const Config kMixer{.op = Op::kMixer,
                    .key_heads = 2,
                    .value_heads = 4,
                    .key_dim = kDim,
                    .value_dim = kDim,
                    .drafts = 1};
const Call kCall{{fresh(10, 0), drafted(2, {1, 2}, 1)}};

using BadArguments = TargetTest;

TEST_P(BadArguments, Mixer) {
  const std::vector<Fault> faults = {
      {"delta_mixer: beta must be [tokens=12, value_heads=4], got [12, 3]",
       [](Runner& r) { shorten(r.args.rule.beta, 1); }},
      {"k must be [tokens=12, key_heads=2, key_dim=16], got [11, 2, 16]",
       [](Runner& r) { shorten(r.args.rule.k, 0); }},
      {"v has 3 heads, which must be a multiple of q's 2",
       [](Runner& r) { shorten(r.args.rule.v, 1); }},
      {"state must be [slots, value_heads=4, value_dim=16, key_dim=16]",
       [](Runner& r) { shorten(r.args.rule.state, 3); }},
      {"output is missing", [](Runner& r) { r.args.rule.output = {}; }},
      {"exactly one of head_decay and channel_decay",
       [](Runner& r) { r.args.rule.head_decay = {}; }},
      {"dt_bias must be [value_heads=4]", [](Runner& r) { shorten(r.args.rule.dt_bias, 0); }},
      {"filter.weight must be [channels=128, width]",
       [](Runner& r) { shorten(r.args.filter.weight, 0); }},
      {"v_history needs 4 rows for width 4 and 1 drafts",
       [](Runner& r) { shorten(r.args.v_history, 1); }},
      {"k_history must be [slots=4,", [](Runner& r) { shorten(r.args.k_history, 0); }},
      {"norm.weight must be [value_dim=16]", [](Runner& r) { shorten(r.args.norm.weight, 0); }},
      {"batch.has_state must be [sequences=2]", [](Runner& r) { shorten(r.batch.has_state, 0); }},
      {"batch.slots must be [sequences=2, 1 + drafts]",
       [](Runner& r) { r.batch.slots = r.batch.slots.select(1, 0); }},

      {"v must have q's type (bf16), got f16",
       [](Runner& r) { r.args.rule.v = retyped(r.args.rule.v, DType::kF16); }},
      {"head_decay must have q's type (bf16) or f32, got f16",
       [](Runner& r) { r.args.rule.head_decay = retyped(r.args.rule.head_decay, DType::kF16); }},
      {"state must have type bf16, f16 or f32, got i32",
       [](Runner& r) { r.args.rule.state = retyped(r.args.rule.state, DType::kI32); }},
      {"a_log must have type f32, got bf16",
       [](Runner& r) { r.args.rule.a_log = retyped(r.args.rule.a_log, DType::kBF16); }},
      {"batch.offsets must have type i32, got f32",
       [](Runner& r) { r.batch.offsets = retyped(r.batch.offsets, DType::kF32); }},

      {"q must have stride 1 on its last axis",
       [](Runner& r) { r.args.rule.q = with_stride(r.args.rule.q, 2, 2); }},
      {"state must have stride 1 on its last axis",
       [](Runner& r) { r.args.rule.state = r.args.rule.state.transpose(2, 3); }},
      {"output is written, so its elements must not overlap",
       [](Runner& r) { r.args.rule.output = with_stride(r.args.rule.output, 0, 0); }},
      {"q_history is written",
       [](Runner& r) { r.args.q_history = with_stride(r.args.q_history, 0, 8); }},
      {"filter.weight must be contiguous",
       [](Runner& r) { r.args.filter.weight = with_stride(r.args.filter.weight, 0, 0); }},

      {"norm.gate must be on ",
       [](Runner& r) { r.args.norm.gate = on_another_device(r.args.norm.gate); }},
      {"batch.slots must be on ",
       [](Runner& r) { r.batch.slots = on_another_device(r.batch.slots); }},
      {"k has a null data pointer",
       [](Runner& r) { r.args.rule.k = at_address(r.args.rule.k, nullptr); }},
      {"k must be aligned to its 2-byte elements",
       [](Runner& r) {
         r.args.rule.k = at_address(r.args.rule.k, static_cast<char*>(r.args.rule.k.data()) + 1);
       }},
      {"output must not share memory with v",
       [](Runner& r) { r.args.rule.output = r.args.rule.v; }},

      {"needs a negative lower_bound",
       [](Runner& r) { r.args.rule.decay_gate = ops::DecayGate::kBounded; }},
      {"takes neither a_log nor dt_bias",
       [](Runner& r) { r.args.rule.decay_gate = ops::DecayGate::kIdentity; }},
      {"norm.epsilon must be positive", [](Runner& r) { r.args.norm.epsilon = 0; }},
      {"batch.live_tokens must be from 0 to 12, got 13",
       [](Runner& r) { r.batch.live_tokens = 13; }},
      {"batch.speculative needs batch.accepted", [](Runner& r) { r.batch.accepted = {}; }},
  };
  for (const Fault& fault : faults) expect_refused(context(), kMixer, kCall, fault);
}

TEST_P(BadArguments, Convolution) {
  Config config = kMixer;
  config.op = Op::kConv;
  const std::vector<Fault> faults = {
      {"causal_conv: output must be [tokens=12, channels=128]",
       [](Runner& r) { shorten(r.conv_args.output, 0); }},
      {"history must be [slots, width - 1 + drafts, channels=128]",
       [](Runner& r) { r.conv_args.history = r.conv_args.history.transpose(1, 2); }},
      {"output must not share memory with input",
       [](Runner& r) { r.conv_args.output = r.conv_args.input; }},
  };
  for (const Fault& fault : faults) expect_refused(context(), config, kCall, fault);
}

TEST_P(BadArguments, GatedNorm) {
  Rig rig(context(), kMixer);
  rig.stage(kCall, rig.random_inputs(kCall.rows()));
  const ops::DeltaMixerArgs& mixer = rig.device().args;
  ops::GatedNormArgs args{mixer.rule.v, mixer.norm, mixer.rule.output};
  shorten(args.norm.gate, 2);
  EXPECT_THAT([&] { ops::gated_norm(context(), args); },
              fails_with("gated_norm: norm.gate must be [tokens=12, heads=4, dim=16]"));
  rig.device().expect_untouched();
}

TEST_P(BadArguments, TooLittleWorkspace) {
  Rig rig(context(), kMixer);
  rig.stage(kCall, rig.random_inputs(kCall.rows()));
  if (context().workspace_bytes() == 0) GTEST_SKIP() << "this mixer needs no workspace";
  context().use_workspace(nullptr, 0);
  EXPECT_THAT([&] { rig.device().launch(); }, fails_with("delta_mixer: needs a workspace of"));
  rig.device().expect_untouched();
}

ATTNKIT_ON_EVERY_TARGET(BadArguments);

// Only where the host can read the batch. The scenarios cover what a GPU does with these.
TEST(BadBatchContents, AreRefusedOnTheCpu) {
  Context context(Device{DeviceKind::kCpu});
  const auto expect = [&](const std::string& message, const Call& call) {
    expect_refused(context, kMixer, call, {message, [](Runner& /*runner*/) {}});
  };
  expect("sequence 1 slot 4, but the pool has 4 slots", decode({0, 4}));
  expect("uses slot 2 twice", decode({2, 1, 2}));
  expect("uses slot 1 twice", {{resumed(1, 1), drafted(2, {0, 1}, 1)}});
  expect("has 3 tokens, but batch.slots has 2 columns", {{drafted(3, {0, 1}, 1)}});
  expect("batch.accepted[0] must be from 0 to 2, got 3", {{drafted(1, {0, 1}, 3)}});
  expect("resumes from column 1 of batch.slots, which is padding", {{drafted(1, {0, -1}, 2)}});
  const auto expect_offsets = [&](const std::string& message, std::vector<std::int32_t> offsets) {
    const auto make = [&](Runner& r) {
      r.batch.offsets = Tensor(offsets.data(), DType::kI32, {3});
    };
    expect_refused(context, kMixer, kCall, {message, make});
  };
  expect_offsets("batch.offsets must start at 0, got 1", {1, 10, 12});
  expect_offsets("batch.offsets[2] must be from 10 to tokens=12, got 9", {0, 10, 9});
  expect_offsets("batch.offsets[2] must be from 10 to tokens=12, got 13", {0, 10, 13});
}

}  // namespace
}  // namespace attnkit::test
