// Checkpoints of made-up weights, for benchmarks, the demo and tests.
#pragma once

#include <cstdint>
#include <string>

#include "attnkit/checkpoint.hpp"
#include "layers/delta_mixer.hpp"
#include "layers/inkling_config.hpp"
#include "layers/sparse_mla_config.hpp"

namespace attnkit {

// hidden, key_heads, value_heads, key_dim, value_dim, conv_width
constexpr DeltaSizes kQwen3Next80B{2048, 16, 32, 128, 128, 4};
constexpr DeltaSizes kKimiLinear48B{2304, 32, 32, 128, 128, 4};
// hidden, heads, kv_heads, dim, profiles, extent, conv_width, local, scaling_floor
constexpr InklingConfig kInklingGlobalLayer{6144, 64, 8, 128, 16, 1024, 4, false, 128000};
constexpr InklingConfig kInklingLocalLayer{6144, 64, 16, 128, 16, 512, 4, true};
// hidden, heads, low_rank, latent, plain, rotary, value_dim, index_heads, index_dim, top_k
constexpr SparseMlaSizes kDeepSeekV32{7168, 128, 1536, 512, 128, 64, 128, 64, 128, 2048};
constexpr SparseMlaSizes kGlm5{6144, 64, 2048, 512, 192, 64, 256, 32, 128, 2048};

/// The config.json of a model whose only layer is GDN.
std::string gdn_config(const DeltaSizes& sizes = kQwen3Next80B,
                       const std::string& model_type = "qwen3_next");
/// The same for KDA, which takes the key heads' number and size. With "glm5_next" the decay gate is
/// the bounded one.
std::string kda_config(const DeltaSizes& sizes = kKimiLinear48B,
                       const std::string& model_type = "kimi_linear");
/// The same for Inkling, with the default scaling_alpha and epsilon.
std::string inkling_config(const InklingConfig& layer = kInklingGlobalLayer);
/// The same for sparse MLA, with the RoPE of DeepSeek-V3.2, or with "glm_moe_dsa" that of GLM-5.
std::string sparse_mla_config(const SparseMlaSizes& sizes = kDeepSeekV32,
                              const std::string& model_type = "deepseek_v32");

/// The config.json of Llama 3.2 1B, cut to one layer.
constexpr const char* kLlama1BConfig = R"({
  "model_type": "llama", "num_hidden_layers": 1, "hidden_size": 2048, "num_attention_heads": 32,
  "num_key_value_heads": 8, "max_position_embeddings": 131072, "rope_theta": 5e5,
  "rope_scaling": {"rope_type": "llama3", "factor": 32, "low_freq_factor": 1,
                   "high_freq_factor": 4, "original_max_position_embeddings": 8192}})";

/// Owns bf16 tensors for one layer of the config, named and laid out as in released files. They
/// depend only on the arguments, and are scaled for inputs of unit variance.
Checkpoint seeded_checkpoint(const std::string& config_json, int layer = 0, std::uint64_t seed = 0);

}  // namespace attnkit
