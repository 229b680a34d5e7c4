// Results that can be worked out by hand, so that the reference is tested too.
#include <cmath>

#include "attention/attention_rig.hpp"
#include "core/elements.hpp"

namespace attnkit::test {
namespace {

using Formula = TargetTest;

// With q = 0 the weights are the softmax of the bias alone. It is log 4 at distance 0, log 2 at
// distance 1 and zero past that extent, and the window ends after distance 3.
TEST_P(Formula, BiasEndsAtItsExtentAndKeysAtTheWindow) {
  AttentionRig rig(context());
  rig.stage({.batch = {{{1, 6}}},
             .dtype = DType::kF32,
             .heads = 1,
             .kv_heads = 1,
             .dim = 1,
             .window = 4,
             .extent = 2,
             .profiles = 1});
  const auto set = [](const Tensor& tensor, std::int64_t index, double value) {
    store_element(tensor.data(), tensor.dtype(), index, value);
  };
  set(rig.args.q, 0, 0);
  set(rig.args.bias.coefficients, 0, std::log(2.0));
  set(rig.args.bias.profiles, 0, 2);
  set(rig.args.bias.profiles, 1, 1);
  const int page = *static_cast<const std::int32_t*>(rig.batch.kv_pages.pages.data());
  for (int position = 0; position <= 6; ++position) {
    set(rig.args.cache.keys.select(0, page).select(1, position), 0, 1);
    set(rig.args.cache.values.select(0, page).select(1, position), 0, position);
  }
  rig.run();
  EXPECT_NEAR(Array(rig.args.output).values()[0], (4 * 6 + 2 * 5 + 4 + 3) / 8.0, 1e-5);
  EXPECT_NEAR(Array(rig.args.log_sum_exp).values()[0], std::log(8.0), 1e-5);
}

ATTNKIT_ON_EVERY_TARGET(Formula);

TEST(Fp8, EveryCodeSurvivesARoundTrip) {
  for (int code = 0; code < 256; ++code) {
    const auto bits = static_cast<std::uint8_t>(code);
    EXPECT_EQ(std::isnan(f8_to_float(bits)), (code & 0x7F) == 0x7F) << code;
    EXPECT_EQ(float_to_f8(f8_to_float(bits)), code == 0xFF ? 0x7F : code);
  }
  EXPECT_EQ(f8_to_float(0x01), 0x1p-9F);
  EXPECT_EQ(f8_to_float(0x38), 1);
  EXPECT_EQ(f8_to_float(0xFE), -448);
}

TEST(Fp8, RoundsTiesToEvenAndSaturates) {
  for (std::uint8_t code = 0; code < 0x7E; ++code) {
    const float tie = (f8_to_float(code) + f8_to_float(code + 1)) / 2;
    EXPECT_EQ(float_to_f8(tie), code + code % 2);
    EXPECT_EQ(float_to_f8(std::nextafter(tie, 0.0F)), code);
    EXPECT_EQ(float_to_f8(std::nextafter(tie, INFINITY)), code + 1);
  }
  EXPECT_EQ(float_to_f8(1e9F), 0x7E);
  EXPECT_EQ(float_to_f8(-INFINITY), 0xFE);
}

}  // namespace
}  // namespace attnkit::test
