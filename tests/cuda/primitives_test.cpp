#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <numeric>
#include <random>
#include <tuple>
#include <vector>

#include "attnkit/context.hpp"
#include "cuda/primitives_kernels.hpp"
#include "cuda/status.hpp"

namespace attnkit::cuda::testing {
namespace {

constexpr int kSize = 64;

class Primitives : public ::testing::Test {
 protected:
  void SetUp() override {
    if (best_device().kind != DeviceKind::kCuda) {
      ASSERT_EQ(std::getenv("ATTNKIT_REQUIRE_GPU"), nullptr) << "no GPU";
      GTEST_SKIP() << "no GPU";
    }
    context_ = Context({DeviceKind::kCuda});
  }

  static bool on_hopper() {
    int major = 0;
    check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0), "query the GPU");
    return major == 9;
  }

  float* upload(std::vector<float> values) {
    const Dims shape = {static_cast<std::int64_t>(values.size())};
    const Tensor tensor = buffers_.emplace_back(context_.allocate(DType::kF32, shape)).tensor();
    context_.copy(tensor, Tensor(values.data(), DType::kF32, shape));
    return static_cast<float*>(tensor.data());
  }

  static std::vector<float> download(const float* data, std::size_t count) {
    std::vector<float> values(count);
    check(cudaMemcpy(values.data(), data, count * sizeof(float), cudaMemcpyDeviceToHost), "copy");
    return values;
  }

 private:
  Context context_{Device{}};
  std::vector<Buffer> buffers_;
};

class TileProduct : public Primitives,
                    public ::testing::WithParamInterface<std::tuple<bool, bool, bool>> {};

// Entries of -1, 0 and 1 keep every sum exact, even in bf16.
TEST_P(TileProduct, IsExactOnSmallIntegers) {
  const auto [warpgroup, f16, transposed_a] = GetParam();
  if (warpgroup && !on_hopper()) GTEST_SKIP() << "wgmma needs Hopper";
  std::mt19937 random(7);
  std::vector<float> a(std::size_t{kSize} * kSize);
  std::vector<float> b = a;
  std::vector<float> product = a;
  std::vector<float> transposed = a;
  for (float& x : a) x = static_cast<float>(random() % 3) - 1;
  for (float& x : b) x = static_cast<float>(random() % 3) - 1;
  const ProductArgs args{upload(a),          upload(b), upload(product),
                         upload(transposed), f16,       transposed_a};
  warpgroup ? multiply_with_warpgroup(args) : multiply_with_warps(args);

  for (int i = 0; i < kSize; ++i) {
    for (int j = 0; j < kSize; ++j) {
      for (int k = 0; k < kSize; ++k) {
        product[i * kSize + j] +=
            2 * a[transposed_a ? k * kSize + i : i * kSize + k] * b[j * kSize + k];
      }
      transposed[j * kSize + i] = product[i * kSize + j];
    }
  }
  EXPECT_EQ(download(args.product, product.size()), product);
  EXPECT_EQ(download(args.transposed, transposed.size()), transposed);
}

INSTANTIATE_TEST_SUITE_P(EnginesTypesAndLoads, TileProduct,
                         ::testing::Combine(::testing::Bool(), ::testing::Bool(),
                                            ::testing::Bool()));

TEST_F(Primitives, BarrierWaitsForBothKindsOfCopyInEveryPhase) {
  if (!on_hopper()) GTEST_SKIP() << "TMA needs Hopper";
  constexpr int kRounds = 5;
  constexpr std::size_t kRoundFloats = 1024;
  std::vector<float> values(kRounds * kRoundFloats);
  std::iota(values.begin(), values.end(), 1.0F);
  float* copy = upload(std::vector<float>(values.size(), -1));
  copy_through_barrier(upload(values), copy, kRounds);

  for (std::size_t i = 0; i < values.size(); ++i) {
    if (i % kRoundFloats >= kRoundFloats - 4) values[i] = 0;
  }
  EXPECT_EQ(download(copy, values.size()), values);
}

TEST_F(Primitives, BlocksOfAClusterReceiveWhatTheOtherSends) {
  if (!on_hopper()) GTEST_SKIP() << "clusters need Hopper";
  std::vector<float> values(256);
  std::iota(values.begin(), values.end(), 1.0F);
  float* on_gpu = upload(values);
  reverse_through_cluster(on_gpu);
  EXPECT_EQ(download(on_gpu, values.size()), std::vector(values.rbegin(), values.rend()));
}

}  // namespace
}  // namespace attnkit::cuda::testing
