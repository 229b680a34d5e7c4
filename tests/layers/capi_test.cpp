#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <vector>

#include "attnkit/attnkit.h"
#include "io/safetensors.hpp"
#include "layers/fixtures.hpp"
#include "support/targets.hpp"

namespace attnkit::test {
namespace {

using testing::HasSubstr;

constexpr std::int64_t kTokenLimit = 12;

// Layer 0 of a seeded model in fp32, with a cache of two sequences.
class CApiTest : public TargetTest {
 protected:
  void load(const std::string& config, const Checkpoint& checkpoint) {
    folder.write("config.json", config);
    write_safetensors(folder / "model.safetensors", tensors_of(checkpoint));
    ASSERT_EQ(attnkit_context_create(to_string(context().device()).c_str(), &on), ATTNKIT_OK);
    ASSERT_EQ(attnkit_layer_load(on, folder.path().c_str(), 0, ATTNKIT_F32, &layer), ATTNKIT_OK);
    ASSERT_EQ(attnkit_cache_create(on, layer, 2, kTokenLimit, &cache), ATTNKIT_OK);
  }

  void TearDown() override {
    attnkit_context_destroy(on);
    attnkit_layer_destroy(layer);
    attnkit_cache_destroy(cache);
  }

  Array forward(std::array<std::int64_t, 2> lengths, Array rows) {
    std::vector<float> values(rows.values().begin(), rows.values().end());
    const auto count = std::ssize(values);
    attnkit_buffer* buffer = nullptr;
    EXPECT_EQ(attnkit_buffer_create(on, 2 * count * sizeof(float), &buffer), ATTNKIT_OK);
    auto* x = static_cast<float*>(attnkit_buffer_data(buffer));
    EXPECT_EQ(attnkit_upload(on, x, ATTNKIT_F32, values.data(), count), ATTNKIT_OK);
    EXPECT_EQ(attnkit_forward(on, cache, lengths.data(), 2, x, x + count, nullptr), ATTNKIT_OK)
        << attnkit_last_error();
    EXPECT_EQ(attnkit_download(on, values.data(), x + count, ATTNKIT_F32, count), ATTNKIT_OK);
    attnkit_buffer_destroy(buffer);
    std::ranges::copy(values, rows.values().begin());
    return rows;
  }

  std::int64_t length(std::int64_t sequence) const {
    std::int64_t result = -1;
    EXPECT_EQ(attnkit_cache_length(cache, sequence, &result), ATTNKIT_OK);
    return result;
  }

  TemporaryFolder folder;
  attnkit_context* on = nullptr;
  attnkit_layer* layer = nullptr;
  attnkit_cache* cache = nullptr;
};
ATTNKIT_ON_EVERY_TARGET(CApiTest);

TEST_P(CApiTest, ContinuesAndResetsSequences) {
  const std::string config = inkling_config(kOddLocal);
  const Example example(config, {9, 4});
  ASSERT_NO_FATAL_FAILURE(load(config, example.checkpoint));
  EXPECT_STREQ(attnkit_layer_kind(layer), "inkling");
  EXPECT_EQ(attnkit_layer_hidden_size(layer), example.hidden);
  EXPECT_EQ(attnkit_layer_top_k(layer), 0);
  EXPECT_EQ(attnkit_context_device(on), to_string(context().device()));

  EXPECT_TRUE(close(forward({1, 0}, example.input(0, 0, 1)), example.output(0, 0, 1), 1e-5));
  EXPECT_TRUE(close(forward({8, 4}, stacked({example.input(0, 1, 8), example.input(1, 0, 4)})),
                    stacked({example.output(0, 1, 8), example.output(1, 0, 4)}), 1e-5));
  EXPECT_EQ(attnkit_cache_reset(on, cache, 1), ATTNKIT_OK);
  EXPECT_TRUE(close(forward({0, 2}, example.input(0, 0, 2)), example.output(0, 0, 2), 1e-5));
  EXPECT_EQ(length(0), 9);
  EXPECT_EQ(length(1), 2);
}

TEST_P(CApiTest, NamesWhatItRefuses) {
  const std::string config = gdn_config(kOddSizes);
  ASSERT_NO_FATAL_FAILURE(load(config, seeded_checkpoint(config)));
  const auto refused = [](attnkit_status status, const char* cause,
                          attnkit_status expected = ATTNKIT_INVALID_ARGUMENT) {
    EXPECT_EQ(status, expected) << cause;
    EXPECT_THAT(attnkit_last_error(), HasSubstr(cause));
  };
  attnkit_context* other = on;
  refused(attnkit_context_create("tpu", &other), "attnkit_context_create: unknown device 'tpu'");
  EXPECT_EQ(other, nullptr);
  refused(attnkit_context_create("cpu", nullptr), "the result is NULL");
  refused(attnkit_context_synchronize(nullptr), "context is NULL");
  attnkit_layer* none = nullptr;
  refused(attnkit_layer_load(on, (folder / "nowhere").c_str(), 0, ATTNKIT_F32, &none), "nowhere",
          ATTNKIT_BAD_FILE);
  refused(attnkit_layer_load(on, nullptr, 0, ATTNKIT_F32, &none), "folder is NULL");
  refused(attnkit_layer_load(on, folder.path().c_str(), 0, 3, &none), "dtype must be");

  const auto call = [&](std::array<std::int64_t, 2> lengths, std::int64_t sequences) {
    return attnkit_forward(on, cache, lengths.data(), sequences, nullptr, nullptr, nullptr);
  };
  refused(call({1, 1}, 3), "the cache has 2 sequences, got 3");
  refused(call({1, -1}, 2), "lengths[1] must be from 0");
  refused(call({1, INT64_MAX}, 2), "lengths[1] must be from 0");
  refused(call({1, 1}, 2), "null");
  std::int64_t unused = 0;
  refused(attnkit_cache_length(cache, 2, &unused), "sequence must be from 0 to 1");
  EXPECT_EQ(length(0), 0);
}

}  // namespace
}  // namespace attnkit::test
