// Small sparse MLA models, and a layer on pools as an engine keeps them.
#pragma once

#include <optional>
#include <vector>

#include "layers/fixtures.hpp"

namespace attnkit::test {

// hidden, heads, low_rank, latent, plain, rotary, value_dim, index_heads, index_dim, top_k
constexpr SparseMlaSizes kTunedSparse{72, 4, 32, 512, 128, 64, 128, 32, 128, 48};
constexpr SparseMlaSizes kOddSparse{37, 6, 19, 22, 9, 6, 25, 5, 12, 20};

/// [tokens, top_k], one row after another.
using Lists = std::vector<int>;

/// The share of the expected positions that the same rows of `actual` hold.
double share_kept(const Lists& actual, const Lists& expected, std::int64_t top_k);

struct SparseResult {
  Array output;
  Lists lists;

  SparseResult rows(std::int64_t first, std::int64_t count) const;
};

struct SparseCall {
  std::vector<int> lengths;
  std::vector<int> contexts;  // 0 for padding
  Lists given;                // or else the buffer starts with nonsense
  bool reuse = false;
  bool force_sparse = false;
};

/// Layer 0 on pools full of NaN. Sequence i has pages i, i + sequences and so on.
class SparseEngine {
 public:
  SparseEngine(Context& context, const Checkpoint& checkpoint, const LayerOptions& options,
               int sequences, int positions, CacheOptions format = {});

  Batch batch(const std::vector<int>& lengths, const std::vector<int>& contexts);
  /// Runs with exactly the workspace that the layer asks for.
  SparseResult forward(const SparseCall& call, const Array& input);
  SparseResult forward(const Batch& batch, const SparseCall& call, const Array& input);
  /// Feeds the only sequence from its start, in calls of these lengths, repeating the list. Lists
  /// that are given are reused.
  SparseResult feed(const Array& input, const std::vector<int>& cuts, const Lists& given = {});
  std::vector<std::uint8_t> bytes_of(const char* pool);

  LoadedLayer loaded;
  std::int64_t top_k;
  /// In place of what the layer asks for.
  std::optional<std::size_t> workspace;

 private:
  int positions_;
  Tensor table_;
};

/// One sequence on the reference back end, on the sparse path.
SparseResult sparse_reference(const Checkpoint& checkpoint, const Array& input,
                              const CacheOptions& format = {}, const Lists& given = {});

/// The lists as an int32 tensor.
Tensor tensor_of(const Lists& lists, std::int64_t top_k);

}  // namespace attnkit::test
