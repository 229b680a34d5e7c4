#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "io/json.hpp"
#include "layers/layer_body.hpp"

namespace attnkit {

/// What config.json says about a model's attention layers.
class ModelConfig {
 public:
  static constexpr std::int64_t kMaxLayers = 10'000;
  static constexpr std::int64_t kMaxHiddenSize = 1 << 20;

  explicit ModelConfig(const Json& config);

  const std::string& model_type() const { return model_type_; }
  int layer_count() const { return static_cast<int>(layer_types_.size()); }
  /// Those that follow are multi-token-prediction layers.
  int main_layer_count() const { return main_layer_count_; }
  /// The config's word for a layer, such as "linear_attention".
  const std::string& layer_type(int index) const { return layer_types_[index]; }
  /// The language model's fields: those under "text_config", if there is one.
  const Json& fields() const { return fields_; }
  std::int64_t hidden_size() const { return fields_["hidden_size"].integer(1, kMaxHiddenSize); }
  float norm_epsilon(float fallback) const;

  /// Throws kUnsupported, with the reason, for a layer that is not implemented.
  std::unique_ptr<Blueprint> blueprint(int index) const;

 private:
  Json fields_;
  std::string model_type_;
  std::vector<std::string> layer_types_;
  int main_layer_count_;
};

// One for each family of models, defined with its kind of layer.
std::unique_ptr<Blueprint> read_kimi_linear(const ModelConfig& model, int index);
std::unique_ptr<Blueprint> read_glm5_next(const ModelConfig& model, int index);
std::unique_ptr<Blueprint> read_qwen3_next(const ModelConfig& model, int index);
std::unique_ptr<Blueprint> read_qwen3_5(const ModelConfig& model, int index);
std::unique_ptr<Blueprint> read_inkling(const ModelConfig& model, int index);
std::unique_ptr<Blueprint> read_sparse_mla(const ModelConfig& model, int index);
std::unique_ptr<Blueprint> read_static(const ModelConfig& model, int index);

}  // namespace attnkit
