// Element offsets past 2^31 must give the bits that compact tensors give. The buffers span
// gigabytes, but on the CPU only the pages in use are touched.
#include <algorithm>
#include <cstddef>

#include "core/context_state.hpp"
#include "ops/rig.hpp"
#include "support/targets.hpp"

namespace attnkit::test {
namespace {

// A copy of a staged tensor's first axis in a large zeroed buffer: entry i lies at
// (first + i) * stride.
class FarCopy {
 public:
  FarCopy(Context& context, const Tensor& near, std::int64_t first, std::int64_t stride)
      : context_(context),
        near_(near.data(), near.dtype(), {near.size(0), near.stride(0)}, near.device()),
        far_(context.allocate(near.dtype(), {first + near.size(0) + 1, stride})),
        first_(first) {
    for (std::int64_t i = 0; i < near_.size(0); ++i)
      write(far_entry(first + i), read(near_.select(0, i)));
  }

  /// Moves a view of the staged tensor over to the copy.
  void redirect(Tensor& view) const {
    if (!view.defined()) return;
    const auto offset =
        static_cast<std::byte*>(view.data()) - static_cast<std::byte*>(near_.data());
    Dims shape = view.shape();
    Dims strides = view.strides();
    shape[0] += first_;
    strides[0] = far_.tensor().stride(0);
    view = {static_cast<std::byte*>(far_.tensor().data()) + offset, view.dtype(), shape, strides,
            view.device()};
  }

  void copy_back() const {
    for (std::int64_t i = 0; i < near_.size(0); ++i)
      write(near_.select(0, i), read(far_entry(first_ + i)));
  }

  bool entry_is_zero(std::int64_t index) const {
    const std::vector<char> bytes = read(far_entry(index));
    return std::ranges::count(bytes, 0) == std::ssize(bytes);
  }

 private:
  Tensor far_entry(std::int64_t index) const {
    return far_.tensor().select(0, index).slice(0, 0, near_.size(1));
  }

  std::vector<char> read(const Tensor& entry) const {
    std::vector<char> bytes(entry.numel() * size_of(entry.dtype()));
    context_.copy(Tensor(bytes.data(), entry.dtype(), entry.shape()), entry);
    return bytes;
  }

  void write(const Tensor& entry, std::vector<char> bytes) const {
    context_.copy(entry, Tensor(bytes.data(), entry.dtype(), entry.shape()));
  }

  Context& context_;
  Tensor near_;
  Buffer far_;
  std::int64_t first_;
};

// The last mixer's size is not fused on a GPU, so it reaches the convolution's and norm's kernels.
std::vector<Config> configs() {
  std::vector<Config> all = delta_configs();
  all.push_back({.op = Op::kMixer, .key_dim = 64});
  return all;
}

class LargeOffsets : public TargetTest {
 protected:
  // `launch_far` runs each staged call on far copies, and copies the results back.
  template <class Launch>
  void expect_same_bits(const Config& config, const std::vector<Call>& calls,
                        const Launch& launch_far) {
    SCOPED_TRACE(name_of(config));
    Rig compact(context(), config);
    Rig far(context(), config);
    for (const Call& call : calls) {
      const Array expected = compact.run(call).actual;
      far.stage(call, far.random_inputs(call.rows()));
      try {
        launch_far(far.device());
      } catch (const Error& error) {
        const bool no_room =
            std::string_view(error.what()).find("cannot allocate") != std::string_view::npos;
        if (no_room) GTEST_SKIP() << error.what();
        throw;
      }
      EXPECT_TRUE(same_values(far.verify().actual.values(), expected.values()));
      EXPECT_TRUE(same_values(far.device().state(0).values(), compact.device().state(0).values()));
    }
  }
};

TEST_P(LargeOffsets, TokenStride) {
  constexpr int kTokens = 130;
  for (Config config : configs()) {
    config.layout = Layout::kPacked;
    config.slots = 2;
    // The last sequence is short, so the token-by-token kernels get far rows too.
    expect_same_bits(config, {{{resumed(kTokens, 0), resumed(1, 1)}}}, [](Runner& runner) {
      ops::DeltaRuleArgs& rule = runner.args.rule;
      const FarCopy rows(context(), rule.q, 0, 1 << 24);
      for (Tensor* view : {&rule.q, &rule.k, &rule.v, &rule.head_decay, &rule.channel_decay,
                           &rule.beta, &rule.output, &runner.args.norm.gate}) {
        rows.redirect(*view);
      }
      runner.launch();
      rows.copy_back();
      EXPECT_TRUE(rows.entry_is_zero(kTokens + 1));
    });
  }
}

TEST_P(LargeOffsets, Slot) {
  constexpr std::int64_t kSlotStride = 32 * 128 * 128;
  for (Config config : configs()) {
    config.slots = 1;
    expect_same_bits(config, {{{resumed(20, 0)}}, decode({0})}, [](Runner& runner) {
      std::int32_t slot = 4097;
      ops::DeltaMixerArgs& args = runner.args;
      const FarCopy state(context(), args.rule.state, slot, kSlotStride);
      const FarCopy history(context(), args.q_history, slot, kSlotStride);
      state.redirect(args.rule.state);
      for (Tensor* view : {&args.q_history, &args.k_history, &args.v_history})
        history.redirect(*view);
      const Buffer slots = context().allocate(DType::kI32, {1});
      context().copy(slots.tensor(), Tensor(&slot, DType::kI32, {1}));
      runner.batch.slots = slots.tensor();
      runner.launch();
      for (const FarCopy* pool : {&state, &history}) {
        pool->copy_back();
        // Slot 1 is where an offset that wraps at 2^31 lands.
        for (const int other : {0, 1, slot - 1, slot + 1}) EXPECT_TRUE(pool->entry_is_zero(other));
      }
    });
  }
}

ATTNKIT_ON_EVERY_TARGET(LargeOffsets);

}  // namespace
}  // namespace attnkit::test
