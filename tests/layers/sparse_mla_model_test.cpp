// Sparse MLA's config and weights.
#include <algorithm>
#include <cmath>

#include "core/elements.hpp"
#include "core/fail.hpp"
#include "layers/model_config.hpp"
#include "layers/sparse_fixtures.hpp"
#include "layers/sparse_mla_plan.hpp"
#include "support/errors.hpp"
#include "support/targets.hpp"

namespace attnkit::test {
namespace {

const std::string kPrefix = "model.layers.0.self_attn.";

std::vector<LayerInfo> layers_with(const std::string& fields) {
  return describe_layers(Checkpoint::from_memory(with_fields(sparse_mla_config(), fields), {}));
}

SparseMlaConfig config_with(const std::string& fields) {
  const std::string text = with_fields(sparse_mla_config(), fields);
  return SparseMlaConfig::read(ModelConfig(Json::parse(text, "the config")), 0);
}

TEST(SparseMlaConfigTest, TheFirstRuleThatAppliesSaysWhoOwnsAnIndexer) {
  const std::string glm = R"("index_topk_freq": 4, "index_skip_topk_offset": 3)";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"("index_topk_pattern": null)", "FFFFFFFF"},
      {glm, "FFFSSSFS"},
      {R"("index_topk_freq": 3)", "FFSSFSSF"},
      {glm + R"(, "num_nextn_predict_layers": 1)", "FFFSSSFSF"},
      {glm + R"(, "index_topk_pattern": "FSF")", "FSFFFFFF"},
      {R"("index_topk_pattern": ["F", "S", "shared"])", "FSSFFFFF"},
      {R"("index_topk_pattern": "FFSSSSSSS", "indexer_types": ["full", "shared", "full"],
          "num_nextn_predict_layers": 1)",
       "FSFSSSSSF"}};
  for (const auto& [fields, expected] : cases) {
    std::string owners;
    for (const LayerInfo& layer : layers_with(R"("num_hidden_layers": 8, )" + fields)) {
      owners += layer.sparsity->owns_indexer ? 'F' : 'S';
      EXPECT_EQ(layer.cache_bytes_per_token, layer.sparsity->owns_indexer ? 1152 + 132 : 1152);
    }
    EXPECT_EQ(owners, expected) << fields;
  }
}

TEST(SparseMlaConfigTest, YarnSlowsLowFrequenciesAndScalesLogits) {
  const SparseMlaConfig released = config_with(R"("head_dim": 192)");
  EXPECT_NEAR(released.softmax_scale(), 0.135234, 1e-6);
  EXPECT_EQ(released.rope.amplitude, 1);
  ASSERT_EQ(released.rope.frequencies.size(), 32);
  for (int pair = 0; pair < 32; ++pair) {
    const double slowed = std::clamp((pair - 10) / 13.0, 0.0, 1.0);
    const double expected = std::pow(1e4, -pair / 32.0) * (1 - slowed + slowed / 40);
    EXPECT_NEAR(released.rope.frequencies[pair], expected, 1e-6 * expected) << pair;
  }

  const auto respelled = [](const std::string& more) {
    return config_with(R"("rope_scaling": null, "rope_theta": null, "rope_parameters": {
        "rope_type": "yarn", "factor": 40, "original_max_position_embeddings": 4096)" +
                       more + "}");
  };
  const double plain_scale = 1 / std::sqrt(192.0);
  const SparseMlaConfig unscaled =
      respelled(R"(, "mscale_all_dim": 1, "apply_yarn_scaling": false)");
  EXPECT_EQ(unscaled.rope.frequencies, released.rope.frequencies);
  EXPECT_EQ(unscaled.rope.amplitude, 1);
  EXPECT_FLOAT_EQ(unscaled.softmax_scale(), plain_scale);
  EXPECT_FLOAT_EQ(respelled("").rope.amplitude, 1 + 0.1 * std::log(40));
  EXPECT_FLOAT_EQ(respelled("").softmax_scale(), plain_scale);
}

TEST(SparseMlaConfigTest, NamesWhatItCannotServe) {
  using Case = std::pair<const char*, const char*>;
  for (const auto& [fields, cause] :
       {Case{R"("attention_bias": true)", "attention_bias is not supported"},
        Case{R"("q_lora_rank": null)", "q_lora_rank is null"},
        Case{R"("rope_scaling": {"type": "llama3"})", "expected default or yarn"},
        Case{R"("rope_scaling": {"type": "yarn", "attention_factor": 1})", "attention_factor"},
        Case{R"("layer_types": ["full_attention"])", "this one is full_attention"}}) {
    EXPECT_FALSE(layers_with(fields)[0].supported);
    EXPECT_THAT(layers_with(fields)[0].description, testing::HasSubstr(cause));
  }
  for (const Case& bad :
       {Case{R"("index_topk": 0)", "index_topk must be an integer from 1"},
        Case{R"("qk_rope_head_dim": 63)", "qk_rope_head_dim must be a multiple of 2"},
        Case{R"("index_head_dim": 32)", "index_head_dim must be an integer from 64 to 128"},
        Case{R"("index_topk_pattern": "FX")", "index_topk_pattern must be made of F and S"},
        Case{R"("indexer_types": ["half"])", "indexer_types[0] must be"},
        Case{R"("rope_theta": 1)", "rope_theta must be above 1"},
        Case{R"("rope_scaling": {"type": "yarn"})", "rope_scaling.factor is missing"},
        Case{R"("quantization_config": {"weight_block_size": [128]})", "[rows, columns]"}}) {
    EXPECT_THAT([&] { layers_with(bad.first); }, fails_with(bad.second));
  }
}

TEST(SparseMlaConfigTest, TheDensePathIsForPrefillsThatSelectEverything) {
  const auto dense = [](int rows, int sequences, int context) {
    return dense_pays(kDeepSeekV32, rows, sequences, context);
  };
  EXPECT_TRUE(dense(2048, 1, 2048));
  EXPECT_TRUE(dense(1024, 1, 2048));
  EXPECT_TRUE(dense(32 * 64, 32, 64));
  EXPECT_FALSE(dense(2049, 1, 2049));
  EXPECT_FALSE(dense(1000, 1, 2048));  // it would expand too many positions
  EXPECT_FALSE(dense(64, 1, 128));     // expanding the past costs more than it saves
  EXPECT_FALSE(dense(32, 32, 1));
}

// Blocks that divide no size, with scales that are not powers of two.
class BlockScaledTest : public testing::Test {
 protected:
  static constexpr int kRows = 5;
  static constexpr int kColumns = 7;

  BlockScaledTest() {
    Random random(3);
    for (const auto& [name, weights] : tensors_of(seeded)) {
      quantised[name] = widened[name] = weights;
      if (weights.rank() != 2 || name.ends_with("weights_proj.weight")) continue;
      const std::int64_t columns = weights.size(1);
      const Tensor codes = quantised[name] = keep(DType::kF8E4M3, weights.shape());
      const Tensor wide = widened[name] = keep(DType::kF32, weights.shape());
      const Tensor scales = quantised[name + "_scale_inv"] =
          keep(DType::kF32,
               {(weights.size(0) + kRows - 1) / kRows, (columns + kColumns - 1) / kColumns});
      auto* scale = static_cast<float*>(scales.data());
      std::generate_n(scale, scales.numel(), [&] { return random.uniform(0.005, 0.02); });
      for (std::int64_t i = 0; i < weights.numel(); ++i) {
        const float own = scale[i / columns / kRows * scales.size(1) + i % columns / kColumns];
        store_element(codes.data(), codes.dtype(), i,
                      load_element(weights.data(), weights.dtype(), i) / own);
        store_element(wide.data(), wide.dtype(), i,
                      load_element(codes.data(), codes.dtype(), i) * own);
      }
    }
  }

  Tensor keep(DType dtype, const Dims& shape) {
    return buffers.emplace_back(reference_context().allocate(dtype, shape)).tensor();
  }

  Array output_of(const Tensors& tensors, const LayerOptions& options = {DType::kF64}) const {
    return reference_output(Checkpoint::from_memory(config, tensors), input, options);
  }

  std::string config = with_fields(sparse_mla_config(kOddSparse),
                                   R"("quantization_config": {"weight_block_size": [5, 7]})");
  Checkpoint seeded = seeded_checkpoint(config);
  Array input = random_input(40, kOddSparse.hidden);
  std::vector<Buffer> buffers;
  Tensors quantised;
  Tensors widened;
};

TEST_F(BlockScaledTest, RanksSumToTheWholeWhereverTheirSharesCutTheBlocks) {
  const Array expected = output_of(widened);
  for (const Tensors* tensors : {&widened, &quantised}) {
    for (const int ranks : {1, 2, 6}) {
      Array sum(input.tensor().shape());
      for (int rank = 0; rank < ranks; ++rank) {
        const Array share =
            output_of(*tensors, {DType::kF64, rank, ranks, /*partial_output=*/true});
        std::ranges::transform(sum.values(), share.values(), sum.values().begin(), std::plus());
      }
      EXPECT_TRUE(close(sum, expected, 1e-12)) << ranks;
    }
  }
  const LayerOptions uneven{DType::kF64, 0, 4, /*partial_output=*/true};
  EXPECT_THAT([&] { output_of(widened, uneven); }, fails_with("must divide num_attention_heads=6"));
}

TEST_F(BlockScaledTest, NamesAScaleThatIsMissingMisshapenOrMisplaced) {
  const std::string name = kPrefix + "o_proj.weight_scale_inv";
  const Tensor scales = quantised.at(name);
  const auto loading = [&] { output_of(quantised); };
  static_cast<float*>(scales.data())[1] = INFINITY;
  EXPECT_THAT(loading, fails_with("holds the scale inf"));
  quantised[name] = scales.slice(0, 0, 7);
  EXPECT_THAT(loading, fails_with("must be f32 of shape [8, 22] for blocks of [5, 7]"));
  quantised.erase(name);
  EXPECT_THAT(loading, fails_with("is FP8, but the checkpoint has no '" + name));
  widened[name] = scales;
  EXPECT_THAT([&] { output_of(widened); }, fails_with("shows that the weights are quantised"));
}

}  // namespace
}  // namespace attnkit::test
