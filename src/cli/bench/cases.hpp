#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "layers/delta_mixer.hpp"
#include "layers/inkling_config.hpp"
#include "layers/sparse_mla_config.hpp"
#include "layers/static_config.hpp"

namespace attnkit::cli {

enum class Scope : std::uint8_t {
  kCore,   // gates, q/k norm and recurrence; for Inkling, attention with its bias
  kMixer,  // with the convolution and the gated norm
  kLayer,  // with the projections too
};

enum class Phase : std::uint8_t { kPrefill, kDecode, kVerify };

constexpr std::int64_t kPageSize = 64;
constexpr std::size_t kSelectWorkspace = std::size_t{256} << 20;

/// One operation of sparse MLA, at the released sizes.
struct SparseOp {
  static constexpr std::int64_t kLatent = 512;
  static constexpr std::int64_t kRotary = 64;
  static constexpr std::int64_t kIndexDim = 128;
  static constexpr std::int64_t kTopK = 2048;

  bool selects = false;    // or else it attends
  std::int64_t heads = 0;  // the indexer's, if it selects
};

/// Activations are bf16 and the state is fp32. Every sequence continues from a state.
struct BenchCase {
  std::string name;
  bool is_kda = false;
  Scope scope = Scope::kCore;
  Phase phase = Phase::kPrefill;
  DeltaSizes sizes;
  std::vector<int> lengths;
  bool suits_cpu = false;
  /// In place of `is_kda` and `sizes`. Its sequences all have the same lengths.
  std::optional<InklingConfig> inkling;
  std::int64_t past = 0;  // cached tokens in each sequence
  DType kv_dtype = DType::kBF16;
  /// In place of those too: the step of a static layer, with a cache of `slots`.
  std::optional<StaticConfig> llama;
  std::int64_t slots = 0;
  /// Or in place of `inkling`. A `kv_dtype` of uint8 is a cache with scales.
  std::optional<SparseOp> sparse;
  /// Or a whole layer of that kind.
  std::optional<SparseMlaSizes> mla;
  /// The delta rule runs on a ring, and a verify step also commits all of its drafts.
  bool deferred = false;

  std::int64_t sequences() const { return std::ssize(lengths); }
  std::int64_t tokens() const;
  /// Without a ring, a verify step stores a state for each token.
  int slots_per_sequence() const {
    return phase == Phase::kVerify && !deferred ? lengths.front() : 1;
  }
  /// The calls on one slot from a fold to the next.
  int period() const;
  std::int64_t hidden() const {
    if (llama) return llama->hidden;
    if (mla) return mla->hidden;
    return inkling ? inkling->hidden : sizes.hidden;
  }
  std::int64_t pages_per_sequence() const;
  /// Of one slot of each sequence, or of the keys and values that the call sees.
  std::int64_t state_bytes() const;
};

/// A filter lists parts of names, with commas between. A `$` stands for the end of a name.
std::vector<std::string> filter_parts(std::string_view filter);
bool matches(const std::string& name, const std::string& part);

/// On the CPU, a part of `filter` that matches cases which suit it selects only those. Throws if a
/// part matches nothing.
std::vector<BenchCase> select_cases(std::string_view filter, DeviceKind device);

/// What one call cannot avoid.
struct Work {
  double bytes = 0;
  double flops = 0;
  bool in_fp8 = false;
};

/// `weights` counts the elements of a layer's projections.
Work compulsory_work(const BenchCase& bench_case, std::int64_t weights);

}  // namespace attnkit::cli
