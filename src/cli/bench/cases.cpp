#include "cli/bench/cases.hpp"

#include <algorithm>
#include <numeric>
#include <set>
#include <sstream>

#include "core/fail.hpp"
#include "core/ring.hpp"
#include "core/sparse_calls.hpp"
#include "layers/model_config.hpp"
#include "layers/seeded.hpp"

namespace attnkit::cli {
namespace {

constexpr int kActivationBytes = 2;
constexpr int kStateBytes = 4;
constexpr int kChunkTokens = 64;
constexpr int kTensorParallelRanks = 8;

void add_cases(bool is_kda, std::vector<BenchCase>& cases) {
  const auto add = [&](const std::string& name, Scope scope, Phase phase,
                       const std::vector<int>& lengths) -> BenchCase& {
    return cases.emplace_back(BenchCase{(is_kda ? "kda-" : "gdn-") + name, is_kda, scope, phase,
                                        is_kda ? kKimiLinear48B : kQwen3Next80B, lengths});
  };
  const auto prefill = [&](const std::string& name, Scope scope,
                           const std::vector<int>& lengths) -> BenchCase& {
    return add(name, scope, Phase::kPrefill, lengths);
  };
  const auto decode = [&](const std::string& name, Scope scope, int sequences) -> BenchCase& {
    return add(name, scope, Phase::kDecode, std::vector(sequences, 1));
  };

  prefill("core-512", Scope::kCore, {512}).suits_cpu = true;
  prefill("core-8k", Scope::kCore, {8192});
  prefill("core-80k", Scope::kCore, {81920});
  prefill("core-ragged", Scope::kCore, {1300, 547, 2048, 963, 271, 3063});
  if (!is_kda) prefill("core-16x2k", Scope::kCore, std::vector(16, 2048));
  DeltaSizes& shard = prefill("core-32k-tp8", Scope::kCore, {32768}).sizes;
  shard.key_heads /= kTensorParallelRanks;
  shard.value_heads = is_kda ? 4 : 8;  // GDN as in Qwen3.5-397B, which has 64
  std::vector<int> mixed(128, 1);
  mixed.push_back(2048);
  prefill("core-mixed", Scope::kCore, mixed);
  prefill("mixer-8k", Scope::kMixer, {8192});
  if (!is_kda) prefill("mixer-16x2k", Scope::kMixer, std::vector(16, 2048));

  // A small batch gains nothing from a ring. The suffix marks the larger ones that do without.
  decode("decode-b1", Scope::kCore, 1);
  decode("decode-b32", Scope::kCore, 32).deferred = true;
  decode("decode-b256", Scope::kCore, 256).deferred = true;
  if (is_kda)
    add("verify-b256x4", Scope::kCore, Phase::kVerify, std::vector(256, 4)).deferred = true;
  decode("decode-b32-inplace", Scope::kCore, 32);
  decode("decode-b256-inplace", Scope::kCore, 256);
  if (is_kda) add("verify-b256x4-inplace", Scope::kCore, Phase::kVerify, std::vector(256, 4));
  decode("mixer-decode-b1", Scope::kMixer, 1);
  decode("mixer-decode-b32", Scope::kMixer, 32);
  decode("mixer-decode-b256", Scope::kMixer, 256).deferred = true;

  prefill("layer-512", Scope::kLayer, {512}).suits_cpu = true;
  prefill("layer-8k", Scope::kLayer, {8192});
  decode("layer-decode-b1", Scope::kLayer, 1).suits_cpu = true;
  decode("layer-decode-b32", Scope::kLayer, 32);
}

void add_inkling_cases(std::vector<BenchCase>& cases) {
  // `context` counts the new tokens too.
  const auto add = [&](const std::string& name, Scope scope, int sequences, int length,
                       int context) -> BenchCase& {
    const bool local = name.starts_with("local");
    const Phase short_phase = length == 1 ? Phase::kDecode : Phase::kVerify;
    return cases.emplace_back(BenchCase{.name = "inkling-" + name,
                                        .scope = scope,
                                        .phase = length == context ? Phase::kPrefill : short_phase,
                                        .lengths = std::vector(sequences, length),
                                        .inkling = local ? kInklingLocalLayer : kInklingGlobalLayer,
                                        .past = context - length});
  };
  add("global-8k", Scope::kCore, 1, 8192, 8192);
  add("local-8k", Scope::kCore, 1, 8192, 8192);
  add("fp8-global-8k", Scope::kCore, 1, 8192, 8192).kv_dtype = DType::kF8E4M3;
  add("decode-b32-8k", Scope::kCore, 32, 1, 8192);
  add("decode-b1-128k", Scope::kCore, 1, 1, 131072);
  add("local-decode-b32", Scope::kCore, 32, 1, 1000);
  add("verify-b32x4-8k", Scope::kCore, 32, 4, 8192);
  add("fp8-decode-b32-8k", Scope::kCore, 32, 1, 8192).kv_dtype = DType::kF8E4M3;

  add("layer-512", Scope::kLayer, 1, 512, 512).suits_cpu = true;
  add("layer-8k", Scope::kLayer, 1, 8192, 8192);
  add("local-layer-8k", Scope::kLayer, 1, 8192, 8192);
  add("layer-decode-b1", Scope::kLayer, 1, 1, 4097).suits_cpu = true;
  add("layer-decode-b32", Scope::kLayer, 32, 1, 4097);
}

void add_static_cases(std::vector<BenchCase>& cases) {
  const StaticConfig llama =
      StaticConfig::read(ModelConfig(Json::parse(kLlama1BConfig, "the config")), 0);
  for (const int length : {128, 1}) {
    cases.push_back({.name = length == 1 ? "static-layer-decode-b1" : "static-layer-128",
                     .scope = Scope::kLayer,
                     .phase = length == 1 ? Phase::kDecode : Phase::kPrefill,
                     .lengths = {length},
                     .suits_cpu = true,
                     .past = 2048,
                     .llama = llama,
                     .slots = 4096});
  }
}

void add_sparse_cases(std::vector<BenchCase>& cases) {
  constexpr int kPrefill = 4096;
  constexpr int k32K = 32768;
  // `context` counts the new tokens too.
  const auto add = [&](const std::string& name, int heads, int sequences, int length,
                       int context) -> BenchCase& {
    const bool selects = name.starts_with("select");
    const Phase short_phase = length == 1 ? Phase::kDecode : Phase::kVerify;
    return cases.emplace_back(
        BenchCase{.name = name,
                  .phase = length == kPrefill ? Phase::kPrefill : short_phase,
                  .lengths = std::vector(sequences, length),
                  .past = context - length,
                  .kv_dtype = selects || length != kPrefill ? DType::kU8 : DType::kBF16,
                  .sparse = SparseOp{selects, heads}});
  };
  add("select-prefill-32k", 64, 1, kPrefill, k32K);
  add("select-prefill-128k", 64, 1, kPrefill, 4 * k32K);
  add("select-decode-b128-32k", 64, 128, 1, k32K);
  add("select-decode-b32-32k", 64, 32, 1, k32K);
  add("select-decode-b1-128k", 64, 1, 1, 4 * k32K).suits_cpu = true;
  for (const int heads : {128, 64, 16}) {
    add(concat("mla-prefill-h", heads), heads, 1, kPrefill, k32K);
  }
  add("mla-decode-b128x2-h128", 128, 128, 2, k32K);
  for (const int heads : {64, 32, 16}) {
    add(concat("mla-decode-b128-h", heads), heads, 128, 1, k32K);
  }
  add("mla-decode-b128-h64-bf16", 64, 128, 1, k32K).kv_dtype = DType::kBF16;
  add("mla-decode-b1-h128", 128, 1, 1, k32K).suits_cpu = true;
}

void add_sparse_layer_cases(std::vector<BenchCase>& cases) {
  const auto add = [&](const std::string& name, int sequences, int length) -> BenchCase& {
    return cases.emplace_back(BenchCase{.name = "mla-layer-" + name,
                                        .scope = Scope::kLayer,
                                        .phase = length == 1 ? Phase::kDecode : Phase::kPrefill,
                                        .lengths = std::vector(sequences, length),
                                        .past = length == 1 ? 4096 : 0,
                                        .mla = kDeepSeekV32});
  };
  add("512", 1, 512).suits_cpu = true;
  add("2k", 1, 2048);  // the longest that attends densely
  add("8k", 1, 8192);
  add("decode-b1", 1, 1).suits_cpu = true;
  add("decode-b32", 32, 1);
}

// A row that selects every key counts as dense attention, and any other as absorbed.
Work sparse_layer_work(const BenchCase& c, std::int64_t weights) {
  const SparseMlaSizes& s = *c.mla;
  std::int64_t products = 0;
  for (std::int64_t keys = c.past + 1; keys <= c.past + c.lengths.front(); ++keys) {
    const std::int64_t scoring = keys * s.index_heads * s.index_dim / 2;  // FP8 is twice as fast
    products += keys <= s.top_k ? keys * s.heads * (s.plain + s.rotary + s.value_dim)
                                : s.top_k * s.heads * (2 * s.latent + s.rotary) + scoring;
  }
  return {static_cast<double>((2 * c.tokens() * s.hidden + weights) * kActivationBytes +
                              c.state_bytes()),
          static_cast<double>(2 * (c.sequences() * products + weights * c.tokens()))};
}

std::int64_t sparse_layer_cache_bytes(const BenchCase& c) {
  const SparseMlaSizes& s = *c.mla;
  const std::int64_t context = c.past + c.lengths.front();
  const std::int64_t attended = std::min(context, c.lengths.front() * s.top_k);
  return c.sequences() *
         (context * (s.index_dim + 4) + attended * (s.latent + s.rotary) * kActivationBytes);
}

Work sparse_work(const BenchCase& c) {
  constexpr std::int64_t kRow = SparseOp::kLatent + SparseOp::kRotary;
  const auto [selects, heads] = *c.sparse;
  const std::int64_t list_bytes = SparseOp::kTopK * 4;
  if (selects) {
    const std::int64_t pairs = c.tokens() * (2 * c.past + c.lengths.front() + 1) / 2;
    const std::int64_t per_token = heads * (SparseOp::kIndexDim + 4) + list_bytes;
    return {static_cast<double>(c.tokens() * per_token + c.state_bytes()),
            static_cast<double>(2 * SparseOp::kIndexDim * heads * pairs), true};
  }
  const std::int64_t channels = heads * (kRow + SparseOp::kLatent);
  const std::int64_t keys = std::min(SparseOp::kTopK, c.past + c.lengths.front());
  return {static_cast<double>(c.tokens() * (channels * kActivationBytes + list_bytes) +
                              c.state_bytes()),
          static_cast<double>(2 * channels * keys * c.tokens())};
}

std::int64_t sparse_cache_bytes(const BenchCase& c) {
  const std::int64_t context = c.past + c.lengths.front();
  if (c.sparse->selects) return c.sequences() * context * (SparseOp::kIndexDim + 4);
  const std::int64_t key_bytes = c.kv_dtype == DType::kU8
                                     ? BlockScaledRow::kBytes
                                     : (SparseOp::kLatent + SparseOp::kRotary) * kActivationBytes;
  return c.sequences() * std::min(context, c.lengths.front() * SparseOp::kTopK) * key_bytes;
}

Work static_work(const BenchCase& c, std::int64_t weights) {
  const StaticConfig& s = *c.llama;
  const std::int64_t pairs = c.tokens() * (2 * c.past + c.tokens() + 1) / 2;
  return {static_cast<double>((2 * c.tokens() * s.hidden + weights) * kActivationBytes +
                              c.state_bytes()),
          static_cast<double>(4 * s.dim * s.heads * pairs + 2 * weights * c.tokens())};
}

// The bias's own products are left out, so that the floor is that of plain attention.
Work attention_work(const BenchCase& c, std::int64_t weights) {
  const InklingConfig& s = *c.inkling;
  std::int64_t pairs = 0;
  for (std::int64_t keys = c.past + 1; keys <= c.past + c.lengths.front(); ++keys) {
    pairs += c.sequences() * std::min(keys, s.window().value_or(keys));
  }
  const std::int64_t per_token =
      c.scope == Scope::kLayer ? 2 * s.hidden : s.heads * (2 * s.dim + s.profiles);
  return {
      static_cast<double>((c.tokens() * per_token + weights) * kActivationBytes + c.state_bytes()),
      static_cast<double>(4 * s.dim * s.heads * pairs + 2 * weights * c.tokens())};
}

std::set<std::string> names_matching(const std::vector<BenchCase>& cases, const std::string& part,
                                     bool only_for_cpu) {
  std::set<std::string> names;
  for (const BenchCase& c : cases) {
    if (matches(c.name, part) && (c.suits_cpu || !only_for_cpu)) names.insert(c.name);
  }
  return names;
}

}  // namespace

std::int64_t BenchCase::tokens() const { return std::reduce(lengths.begin(), lengths.end()); }

int BenchCase::period() const {
  if (!deferred) return 1;
  return phase == Phase::kVerify ? kFoldPeriod / std::gcd(kFoldPeriod, lengths.front())
                                 : kFoldPeriod;
}

std::int64_t BenchCase::pages_per_sequence() const {
  return ceil_div(past + lengths.front(), kPageSize);
}

std::int64_t BenchCase::state_bytes() const {
  if (sparse) return sparse_cache_bytes(*this);
  if (mla) return sparse_layer_cache_bytes(*this);
  if (llama) return (past + tokens()) * llama->kv_heads * 2 * llama->dim * kActivationBytes;
  if (inkling) {
    const std::int64_t seen = std::min(past, inkling->window().value_or(past + 1) - 1);
    return sequences() * (seen + lengths.front()) * inkling->kv_heads * 2 * inkling->dim *
           static_cast<std::int64_t>(size_of(kv_dtype));
  }
  return sequences() * sizes.values() * sizes.key_dim * kStateBytes;
}

std::vector<std::string> filter_parts(std::string_view filter) {
  std::vector<std::string> parts;
  std::istringstream text(std::string(filter) + (filter.ends_with(',') ? "" : ","));
  for (std::string part; std::getline(text, part, ',');) parts.push_back(part);
  return parts;
}

bool matches(const std::string& name, const std::string& part) {
  return (name + "$").find(part) != std::string::npos;
}

std::vector<BenchCase> select_cases(std::string_view filter, DeviceKind device) {
  std::vector<BenchCase> cases;
  add_cases(false, cases);
  add_cases(true, cases);
  add_inkling_cases(cases);
  add_static_cases(cases);
  add_sparse_cases(cases);
  add_sparse_layer_cases(cases);
  std::set<std::string> selected;
  for (const std::string& part : filter_parts(filter)) {
    std::set<std::string> names = names_matching(cases, part, device == DeviceKind::kCpu);
    if (names.empty()) names = names_matching(cases, part, false);
    if (names.empty()) {
      std::string known;
      for (const BenchCase& c : cases) known += " " + c.name;
      fail(ErrorKind::kInvalidArgument, "no case's name contains '", part, "'; the cases are",
           known);
    }
    selected.merge(names);
  }
  std::erase_if(cases, [&](const BenchCase& c) { return !selected.contains(c.name); });
  return cases;
}

Work compulsory_work(const BenchCase& bench_case, std::int64_t weights) {
  const BenchCase& c = bench_case;
  if (c.inkling) return attention_work(c, weights);
  if (c.sparse) return sparse_work(c);
  if (c.mla) return sparse_layer_work(c, weights);
  if (c.llama) return static_work(c, weights);
  const DeltaSizes& s = c.sizes;
  const std::int64_t values = s.values();
  const std::int64_t channels = s.channels();
  const std::int64_t gates = s.value_heads * (1 + (c.is_kda ? s.key_dim : 1));

  std::int64_t per_token = channels + gates + values;
  if (c.scope == Scope::kMixer) per_token += values;
  if (c.scope == Scope::kLayer) per_token = 2 * s.hidden;
  const std::int64_t history = c.scope == Scope::kCore ? 0 : 2 * (s.conv_width - 1) * channels;
  const std::int64_t elements = c.tokens() * per_token + c.sequences() * history + weights;

  // Three products with the state, and in a prefill four within each chunk.
  const std::int64_t in_chunk = c.phase == Phase::kPrefill ? 8 * kChunkTokens : 0;
  const std::int64_t flops_per_token = values * (6 * s.key_dim + in_chunk) + 2 * weights;
  const std::int64_t written =
      c.deferred ? c.state_bytes() / kFoldPeriod : c.slots_per_sequence() * c.state_bytes();
  return {static_cast<double>(elements * kActivationBytes + c.state_bytes() + written),
          static_cast<double>(c.tokens() * flops_per_token)};
}

}  // namespace attnkit::cli
