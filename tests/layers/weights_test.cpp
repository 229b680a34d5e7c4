// Tensor names, layouts and each rank's share.
#include <cmath>
#include <deque>

#include "core/fail.hpp"
#include "layers/fixtures.hpp"
#include "support/errors.hpp"
#include "support/targets.hpp"

namespace attnkit::test {
namespace {

using testing::AllOf;

// A seeded layer whose tensors a test can rename, join and replace.
class EditedModel {
 public:
  explicit EditedModel(const std::string& config)
      : config(config), original_(seeded_checkpoint(config)) {
    const std::string first = original_.tensor_names().front();
    prefix = first.substr(0, first.find("attn.") + 5);
    for (const auto& [name, tensor] : tensors_of(original_)) {
      tensors[name.substr(prefix.size())] = tensor;
    }
  }

  Array take(const std::string& name) { return Array(tensors.extract(name).mapped()); }
  void put(const std::string& name, Array values) {
    tensors[name] = owned_.emplace_back(std::move(values)).tensor();
  }
  Checkpoint checkpoint() const {
    Tensors named;
    for (const auto& [name, tensor] : tensors) named[prefix + name] = tensor;
    return Checkpoint::from_memory(config, named);
  }

  Array output(const LayerOptions& options = {.dtype = DType::kF64}) const {
    return reference_output(checkpoint(), input_, options);
  }
  auto loading(const LayerOptions& options = {}) const {
    return [this, options] { output(options); };
  }
  /// The error of the ranks' summed outputs against the layer before any edit.
  double error(int ranks = 1) const {
    Array sum(input_.tensor().shape());
    for (int rank = 0; rank < ranks; ++rank) {
      const Array part = output({DType::kF64, rank, ranks, true});
      for (std::size_t i = 0; i < sum.values().size(); ++i) sum.values()[i] += part.values()[i];
    }
    return relative_error(sum.values(), reference_output(original_, input_).values());
  }

  std::string config;
  std::string prefix;
  Tensors tensors;

 private:
  Checkpoint original_;
  Array input_ = random_input(9, kOddSizes.hidden);
  std::deque<Array> owned_;
};

constexpr DeltaSizes kSizes{kOddSizes.hidden, 4, 12, 9, 5, 3};

void expect_unchanged_on_any_ranks(const EditedModel& model) {
  for (const int ranks : {1, 2, 4}) EXPECT_LT(model.error(ranks), 1e-12) << ranks << " ranks";
}

TEST(WeightsTest, RanksSumToTheWhole) {
  for (const std::string& config :
       {gdn_config(kSizes), gdn_config(kSizes, "qwen3_5"), kda_config(kSizes)}) {
    expect_unchanged_on_any_ranks(EditedModel(config));
  }
}

TEST(WeightsTest, ConcatenatedProjectionsEqualSeparateOnes) {
  EditedModel model(gdn_config(kSizes, "qwen3_5"));
  model.put("in_proj_ba.weight",
            stacked({model.take("in_proj_b.weight"), model.take("in_proj_a.weight")}));
  expect_unchanged_on_any_ranks(model);
  model.put("in_proj_qkvz.weight",
            stacked({model.take("in_proj_qkv.weight"), model.take("in_proj_z.weight")}));
  expect_unchanged_on_any_ranks(model);
  model.config = gdn_config(kSizes, "qwen3_next");
  EXPECT_GT(model.error(), 0.1) << "the same tensors mean something else to Qwen3-Next";
}

TEST(WeightsTest, InterleavedProjectionsEqualSeparateOnes) {
  EditedModel model(gdn_config(kSizes, "qwen3_5"));
  const Array qkv = model.take("in_proj_qkv.weight");
  const Array z = model.take("in_proj_z.weight");
  const Array b = model.take("in_proj_b.weight");
  const Array a = model.take("in_proj_a.weight");
  const std::int64_t heads = kSizes.value_heads / kSizes.key_heads;
  const std::int64_t keys = kSizes.key_dim;
  const std::int64_t values = heads * kSizes.value_dim;
  std::vector<Array> qkvz;
  std::vector<Array> ba;
  for (int group = 0; group < kSizes.key_heads; ++group) {
    qkvz.push_back(rows_of(qkv, group * keys, keys));
    qkvz.push_back(rows_of(qkv, kSizes.keys() + group * keys, keys));
    qkvz.push_back(rows_of(qkv, 2 * kSizes.keys() + group * values, values));
    qkvz.push_back(rows_of(z, group * values, values));
    ba.push_back(rows_of(b, group * heads, heads));
    ba.push_back(rows_of(a, group * heads, heads));
  }
  model.put("in_proj_qkvz.weight", stacked(qkvz));
  model.put("in_proj_ba.weight", stacked(ba));
  model.config = gdn_config(kSizes, "qwen3_next");
  expect_unchanged_on_any_ranks(model);
}

TEST(WeightsTest, KdaTakesTheNamesOfATransformersModule) {
  EditedModel model(kda_config(kSizes));
  model.put("conv1d.weight", stacked({model.take("q_conv1d.weight"), model.take("k_conv1d.weight"),
                                      model.take("v_conv1d.weight")}));
  for (const std::string name : {"f_a_proj.weight", "f_b_proj.weight", "dt_bias", "A_log"}) {
    model.put("forget_gate." + name, model.take(name));
  }
  expect_unchanged_on_any_ranks(model);
}

TEST(WeightsTest, TakesOtherPrefixesUnitAxesAndStrides) {
  EditedModel model(kda_config(kSizes));
  model.prefix = "model.language_model.layers.0.self_attn.";
  Tensors& tensors = model.tensors;
  tensors["A_log"] = tensors["A_log"].reshape({1, 1, kSizes.key_heads, 1});
  tensors["q_conv1d.weight"] = tensors["q_conv1d.weight"].select(1, 0);
  model.put("o_proj.weight", Array(tensors["o_proj.weight"].transpose(0, 1)));
  tensors["o_proj.weight"] = tensors["o_proj.weight"].transpose(0, 1);
  expect_unchanged_on_any_ranks(model);
}

TEST(WeightsTest, NamesAWrongTensor) {
  EditedModel model(kda_config(kSizes));
  const Array weight = model.take("o_proj.weight");
  EXPECT_THAT(model.loading(), fails_with("layer 0: the checkpoint has no tensor "
                                          "'model.layers.0.self_attn.o_proj.weight'; expected one "
                                          "of shape [37, 36]"));
  model.tensors["o_proj.weight"] = weight.tensor().transpose(0, 1);
  EXPECT_THAT(model.loading(), AllOf(fails_with("o_proj.weight' must have shape [37, 36]"),
                                     fails_with("got [36, 37]")));
  model.tensors["o_proj.weight"] = weight.tensor();
  model.put("o_proj.bias", Array({kSizes.hidden}));
  EXPECT_THAT(model.loading(),
              fails_with("unexpected tensor 'model.layers.0.self_attn.o_proj.bias"));
  model.prefix = "model.layers.1.self_attn.";
  EXPECT_THAT(model.loading(), fails_with("none of this layer's tensors"));
}

TEST(WeightsTest, RefusesQuantisedWeightsButNotAPlainLayerOfAQuantisedModel) {
  EditedModel model(gdn_config(kSizes));
  model.config = with_fields(model.config, R"("quantization_config": {"quant_method": "fp8"})");
  EXPECT_EQ(model.error(), 0);
  model.put("out_proj.weight_scale_inv", Array({1, 1}));
  EXPECT_THAT(model.loading(),
              fails_with("weight_scale_inv' shows that the weights are quantised"));
  model.take("out_proj.weight_scale_inv");
  std::int32_t packed = 0;
  model.tensors["out_proj.weight"] = Tensor(&packed, DType::kI32, {1});
  EXPECT_THAT(model.loading(), fails_with("got i32 (quantised"));
}

TEST(WeightsTest, NamesAWrongOption) {
  const EditedModel model(gdn_config(kSizes));
  constexpr DType kType = DType::kF32;
  EXPECT_THAT(model.loading({kType, 0, 3, true}),
              fails_with("must divide linear_num_key_heads=4, got 3"));
  EXPECT_THAT(model.loading({kType, 2, 2, true}), fails_with("rank must be from 0 to 1, got 2"));
  EXPECT_THAT(model.loading({kType, 0, 0, true}), fails_with("size must be at least 1"));
  EXPECT_THAT(model.loading({kType, 0, 2, false}), fails_with("set partial_output"));
  Context cpu({DeviceKind::kCpu});
  EXPECT_THAT([&] { Layer::load(cpu, model.checkpoint(), 0, {DType::kF64}); },
              fails_with("dtype must be bf16, f16 or f32 on cpu, got f64"));
  for (const int index : {-1, 1}) {
    EXPECT_THAT([&] { Layer::load(cpu, model.checkpoint(), index); },
                fails_with("layer " + std::to_string(index) + ": the index must be from 0 to 0"));
  }
}

TEST(WeightsTest, ARankReportsItsOwnPools) {
  const auto pools = [](const std::string& config) {
    const Layer layer =
        Layer::load(context_of({"cpu"}), seeded_checkpoint(config), 0, {DType::kF16, 1, 2, true});
    std::string text;
    for (const PoolSpec& pool : layer.cache_spec({.slots = 7, .draft_tokens = 3}).pools) {
      text += concat(pool.name, " ", pool.dtype, pool.shape, " ");
    }
    return text;
  };
  EXPECT_EQ(pools(gdn_config(kSizes)), "conv f16[7, 5, 66] recurrent f32[7, 6, 5, 9] ");
  EXPECT_EQ(pools(kda_config(kSizes)),
            "conv_q f16[7, 5, 18] conv_k f16[7, 5, 18] conv_v f16[7, 5, 18] "
            "recurrent f32[7, 2, 9, 9] ");
}

TEST(SeededTest, DependsOnTheSeedAloneAndKeepsActivationsAtUnitScale) {
  const auto weight = [](std::uint64_t seed) {
    const Checkpoint checkpoint = seeded_checkpoint(kda_config(kTunedSizes), 0, seed);
    return Array(checkpoint.tensor("model.layers.0.self_attn.q_proj.weight"));
  };
  EXPECT_TRUE(same_values(weight(1).values(), weight(1).values()));
  EXPECT_GT(relative_error(weight(2).values(), weight(1).values()), 1);
  EXPECT_NEAR(root_mean_square(weight(1).values()) * std::sqrt(kTunedSizes.hidden), 1, 0.03);
}

}  // namespace
}  // namespace attnkit::test
