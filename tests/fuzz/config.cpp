#include <cstdint>
#include <string>
#include <string_view>

#include "fuzz/fuzz.hpp"
#include "io/shard_index.hpp"
#include "layers/model_config.hpp"

namespace attnkit::fuzz {
namespace {

// Layers of one kind are read alike, and there may be thousands.
constexpr int kLayersAtEachEnd = 4;

void read_layer(const ModelConfig& model, int index) {
  const auto blueprint = model.blueprint(index);
  const LayerInfo info = blueprint->info(index);
  promise(
      info.hidden_size > 0 && info.cache_bytes_per_sequence >= 0 && info.cache_bytes_per_token >= 0,
      "a layer's sizes are not negative");
  const WeightTable table = blueprint->weight_table();
  for (const auto& layout : table.layouts) {
    for (const WeightSpec& spec : layout) {
      promise(Tensor(nullptr, DType::kF32, spec.shape()).numel() > 0, "no weight is empty");
    }
  }
}

void read_config(const Json& document) {
  const ModelConfig model(document);
  for (int index = 0; index < model.layer_count(); ++index) {
    if (index >= kLayersAtEachEnd && index < model.layer_count() - kLayersAtEachEnd) continue;
    may_refuse([&] { read_layer(model, index); });
  }
}

void read_index(const Json& document) {
  for (const auto& entry : read_shard_index(document)) {
    const std::string path = (std::filesystem::path("/model") / entry.second).lexically_normal();
    promise(path.starts_with("/model/"), "a shard lies inside the model's folder");
  }
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  may_refuse([&] {
    const Json document = Json::parse({reinterpret_cast<const char*>(data), size}, "the input");
    may_refuse([&] { read_config(document); });
    read_index(document);
  });
  return 0;
}

}  // namespace attnkit::fuzz
