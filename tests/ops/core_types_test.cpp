// Tensor, Context and the conversions between floating types.
#include <algorithm>
#include <cmath>
#include <vector>

#include "core/elements.hpp"
#include "support/errors.hpp"
#include "support/host_tensors.hpp"
#include "support/targets.hpp"

namespace attnkit::test {
namespace {

using testing::ElementsAre;

// Every finite value survives a round trip, and every gap between two is split at its middle.
void expect_nearest_even(std::uint16_t infinity, float (*widen)(std::uint16_t),
                         std::uint16_t (*narrow)(float)) {
  for (const int sign : {0, 0x8000}) {
    for (int magnitude = 0; magnitude + 1 < infinity; ++magnitude) {
      const auto low = static_cast<std::uint16_t>(sign | magnitude);
      const auto high = static_cast<std::uint16_t>(low + 1);
      const float middle = widen(low) + (widen(high) - widen(low)) / 2;
      ASSERT_EQ(narrow(widen(low)), low);
      ASSERT_EQ(narrow(std::nextafter(middle, widen(low))), low);
      ASSERT_EQ(narrow(middle), low % 2 == 0 ? low : high);
      ASSERT_EQ(narrow(std::nextafter(middle, widen(high))), high);
    }
  }
  EXPECT_EQ(narrow(INFINITY), infinity);
  EXPECT_EQ(widen(infinity | 0x8000), -INFINITY);
  // A NaN whose payload lies in the bits that are dropped.
  EXPECT_TRUE(std::isnan(widen(narrow(std::bit_cast<float>(0x7F800001)))));
}

TEST(Elements, F16) {
  EXPECT_EQ(f16_to_float(0x3C00), 1);
  EXPECT_EQ(f16_to_float(0xC100), -2.5);
  EXPECT_EQ(f16_to_float(0x0001), 0x1p-24F);
  EXPECT_EQ(f16_to_float(0x7BFF), 65504);
  EXPECT_EQ(float_to_f16(65519), 0x7BFF);
  EXPECT_EQ(float_to_f16(65520), 0x7C00);
  expect_nearest_even(0x7C00, f16_to_float, float_to_f16);
}

TEST(Elements, Bf16) {
  EXPECT_EQ(bf16_to_float(0x3F80), 1);
  EXPECT_EQ(bf16_to_float(0xC020), -2.5);
  expect_nearest_even(0x7F80, bf16_to_float, float_to_bf16);
}

TEST(TensorViews, ShareMemoryAndFollowStrides) {
  std::vector<float> data = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
  const Tensor tensor(data.data(), DType::kF32, {3, 4});
  const auto values = [](const Tensor& view) {
    const Array array(view);
    return std::vector(array.values().begin(), array.values().end());
  };
  EXPECT_TRUE(tensor.is_contiguous());
  EXPECT_FALSE(tensor.slice(1, 1, 2).is_contiguous());
  EXPECT_THAT(values(tensor.slice(1, 1, 2)), ElementsAre(1, 2, 5, 6, 9, 10));
  EXPECT_THAT(values(tensor.select(1, 3)), ElementsAre(3, 7, 11));
  EXPECT_THAT(values(tensor.slice(0, 1, 2).transpose(0, 1)), ElementsAre(4, 8, 5, 9, 6, 10, 7, 11));
  EXPECT_THAT(values(tensor.unflatten(1, {2, 2}).select(2, 1)), ElementsAre(1, 3, 5, 7, 9, 11));
  EXPECT_THAT(values(tensor.reshape({2, 6}).select(1, 0)), ElementsAre(0, 6));
}

TEST(TensorViews, RefuseImpossibleShapes) {
  const Tensor tensor(nullptr, DType::kF32, {3, 4});
  EXPECT_THAT([&] { tensor.size(2); }, fails_with("no axis 2 in shape [3, 4]"));
  EXPECT_THAT([&] { tensor.slice(1, 3, 2); }, fails_with("cannot take 2 entries from 3"));
  EXPECT_THAT([&] { tensor.unflatten(1, {3, 2}); }, fails_with("cannot split axis 1"));
  EXPECT_THAT([&] { tensor.transpose(0, 1).reshape({12}); }, fails_with("cannot view"));
  const auto make = [](const Dims& shape) { return Tensor(nullptr, DType::kF32, shape); };
  EXPECT_THAT([&] { make({-1}); }, fails_with("must not be negative"));
  EXPECT_THAT([&] { make({1LL << 40, 1LL << 40}); }, fails_with("overflows"));
  EXPECT_THAT([&] { make({1, 1, 1, 1, 1, 1, 1}); }, fails_with("at most 6 axes"));
}

TEST(Names, ParseAndPrint) {
  EXPECT_EQ(parse_dtype("bfloat16"), DType::kBF16);
  EXPECT_EQ(to_string(parse_dtype("float16")), "f16");
  EXPECT_THAT([] { parse_dtype("fp8"); }, fails_with("unknown dtype 'fp8'"));
  EXPECT_EQ(to_string(parse_device("cuda:3")), "cuda:3");
  for (const std::string name : {"gpu", "cuda:", "cuda:-1", "cuda:1x"}) {
    EXPECT_THAT([&] { parse_device(name); }, fails_with("unknown device '" + name + "'"));
  }
}

using Contexts = TargetTest;

TEST_P(Contexts, AllocateZerosAndCopyWithConversion) {
  const Buffer buffer = context().allocate(DType::kBF16, {3, 2});
  const Array fetched(Dims{3, 2}, NAN);
  context().copy(fetched.tensor(), buffer.tensor());
  EXPECT_EQ(root_mean_square(fetched.values()), 0);

  std::vector<float> source = {1, 2, 3, 4, 5, 257};
  context().copy(buffer.tensor(), Tensor(source.data(), DType::kF32, {2, 3}).transpose(0, 1));
  context().copy(fetched.tensor(), buffer.tensor());
  EXPECT_TRUE(same_values(fetched.values(), std::vector<double>{1, 4, 2, 5, 3, 256}));
}

TEST_P(Contexts, RefuseBadRequests) {
  const Buffer buffer = context().allocate(DType::kF32, {4});
  const Tensor& floats = buffer.tensor();
  const Tensor ints(floats.data(), DType::kI32, {4}, floats.device());
  EXPECT_THAT([&] { context().copy(floats, floats.slice(0, 0, 3)); }, fails_with("shapes differ"));
  EXPECT_THAT([&] { context().copy(floats, ints); }, fails_with("cannot convert i32 to f32"));
  EXPECT_THAT([&] { context().use_workspace(floats.slice(0, 1, 1).data(), 4); },
              fails_with("aligned to 256 bytes"));
  EXPECT_THAT([] { context().allocate(DType::kF32, {1LL << 55}); }, testing::Throws<Error>());
}

TEST_P(Contexts, WorkspaceOnlyGrows) {
  context().use_workspace(nullptr, 0);
  context().reserve_workspace(1000);
  context().reserve_workspace(10);
  EXPECT_EQ(context().workspace_bytes(), 1000);
}

ATTNKIT_ON_EVERY_TARGET(Contexts);

}  // namespace
}  // namespace attnkit::test
