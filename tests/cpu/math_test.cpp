// The vector functions and conversions, against scalar ones.
#include <bit>
#include <cmath>
#include <limits>
#include <vector>

#include "cpu/dispatch.hpp"
#include "cpu/instruction_sets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/math_test.cpp"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "cpu/math-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {
namespace {

template <Vec (*kFunction)(Vec, Vec)>
float evaluate(float x) {
  std::array<float, kLanes> lanes{x};
  activate<kFunction>(lanes.data(), 1);
  return lanes[0];
}

float vector_exp(float x) { return hn::GetLane(exp(splat(x))); }
float vector_softplus(float x) { return evaluate<softplus>(x); }
float vector_sigmoid(float x) { return evaluate<sigmoid>(x); }
float vector_silu(float x) { return evaluate<silu>(x); }

std::vector<float> widen(std::vector<std::uint16_t> bits, DType dtype) {
  const auto count = static_cast<int>(bits.size());
  std::vector<float> values(round_up(count, kLanes));
  load_row({bits.data(), dtype}, count, values.data(), round_up(count, kLanes));
  values.resize(count);
  return values;
}

std::vector<std::uint16_t> narrow(std::vector<float> values, DType dtype) {
  std::vector<std::uint16_t> bits(values.size());
  values.resize(values.size() + kLanes);
  store_row(values.data(), static_cast<int>(bits.size()), {bits.data(), dtype});
  return bits;
}

}  // namespace
}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attnkit::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr double kLimit = 3 * std::numeric_limits<float>::epsilon();

// The largest relative error over magnitudes from 1e-20 to 87, of either sign.
double worst_error(float (*actual)(float), double (*exact)(double)) {
  constexpr std::uint32_t kStride = 12347;
  double worst = 0;
  for (auto bits = std::bit_cast<std::uint32_t>(1e-20F); bits < std::bit_cast<std::uint32_t>(87.0F);
       bits += kStride) {
    for (const float x : {std::bit_cast<float>(bits), -std::bit_cast<float>(bits)}) {
      const double error = std::abs(actual(x) / exact(x) - 1);
      worst = std::isnan(error) ? kInfinity : std::max(worst, error);
    }
  }
  return worst;
}

using CpuMath = test::InstructionSetTest;

TEST_P(CpuMath, Exp) {
  const auto function = ATTNKIT_FOR_TARGET(GetParam(), vector_exp);
  EXPECT_LE(worst_error(function, [](double x) { return std::exp(x); }), kLimit);
  EXPECT_EQ(function(0), 1);
  for (const float x : {-88.0F, -1e4F, -3e38F, -kInfinity}) EXPECT_EQ(function(x), 0) << x;
  EXPECT_TRUE(std::isnan(function(NAN)));
}

TEST_P(CpuMath, Softplus) {
  const auto function = ATTNKIT_FOR_TARGET(GetParam(), vector_softplus);
  EXPECT_LE(worst_error(function, [](double x) { return std::log1p(std::exp(x)); }), kLimit);
  for (const float x : {25.0F, 1e4F, kInfinity}) EXPECT_EQ(function(x), x);
  EXPECT_EQ(function(-kInfinity), 0);
  EXPECT_TRUE(std::isnan(function(NAN)));
}

TEST_P(CpuMath, SigmoidAndSilu) {
  const auto sigmoid = ATTNKIT_FOR_TARGET(GetParam(), vector_sigmoid);
  const auto silu = ATTNKIT_FOR_TARGET(GetParam(), vector_silu);
  EXPECT_LE(worst_error(sigmoid, [](double x) { return 1 / (1 + std::exp(-x)); }), kLimit);
  EXPECT_LE(worst_error(silu, [](double x) { return x / (1 + std::exp(-x)); }), kLimit);
  EXPECT_EQ(sigmoid(kInfinity), 1);
  EXPECT_EQ(sigmoid(-kInfinity), 0);
  EXPECT_EQ(silu(3e38F), 3e38F);
  EXPECT_EQ(silu(-3e38F), 0);
  EXPECT_TRUE(std::isnan(sigmoid(NAN)));
}

bool same(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

TEST_P(CpuMath, EverySixteenBitValueAndTheTiesBetweenThem) {
  std::vector<std::uint16_t> codes(1 << 16);
  for (std::size_t i = 0; i < codes.size(); ++i) codes[i] = i;
  for (const DType dtype : {DType::kBF16, DType::kF16}) {
    const std::vector<float> wide = ATTNKIT_FOR_TARGET(GetParam(), widen)(codes, dtype);
    // A NaN whose payload would carry into the sign, and an overflow.
    std::vector<float> probes = {std::bit_cast<float>(0x7FFFFFFF), 65520, 3.4e38F};
    for (const std::uint16_t code : codes) {
      ASSERT_TRUE(same(wide[code], load_element(&code, dtype, 0))) << dtype << " code " << code;
      const float tie = wide[code] + (wide[(code + 1) & 0xFFFF] - wide[code]) / 2;
      probes.insert(probes.end(), {wide[code], std::nextafter(tie, -kInfinity), tie,
                                   std::nextafter(tie, kInfinity)});
    }
    const std::vector<std::uint16_t> bits = ATTNKIT_FOR_TARGET(GetParam(), narrow)(probes, dtype);
    for (std::size_t i = 0; i < probes.size(); ++i) {
      std::uint16_t expected = 0;
      store_element(&expected, dtype, 0, probes[i]);
      ASSERT_TRUE(same(wide[bits[i]], wide[expected])) << dtype << " of " << probes[i];
    }
  }
}

ATTNKIT_ON_EVERY_INSTRUCTION_SET(CpuMath);

}  // namespace
}  // namespace attnkit::cpu
#endif
