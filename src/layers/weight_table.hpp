// A layer's checkpoint tensors as data: names, shapes, joins and how ranks share them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "attnkit/tensor.hpp"

namespace attnkit {

/// What each tensor-parallel rank takes an equal run of. Rows are split within each part.
enum class Split : std::uint8_t {
  kReplicated,
  kRows,
  kColumns,
  kKvRows,     // as kRows, but ranks share a KV head if they outnumber those
  kFirstRank,  // whole, and absent from the other ranks
};

/// What a tensor is for, which tells `seeded_checkpoint` what values are realistic.
enum class Role : std::uint8_t {
  kProjection,
  kFilter,
  kLogRate,
  kStepBias,
  kNormScale,
  kBias,
  kProfile
};

/// Rows of a tensor that the layer asks for by name, whichever tensor holds them.
struct Part {
  std::string name;
  std::int64_t rows = 0;
};

struct WeightSpec {
  std::string name;  // after the layer's prefix
  std::vector<Part> parts;
  /// What follows the axis of rows. Files may add or drop axes of size 1.
  Dims row_shape;
  Role role = Role::kProjection;
  Split split = Split::kRows;
  /// The rows come in this many groups, each with its share of every part in turn.
  std::int64_t groups = 1;

  Dims shape() const {
    Dims shape = {0};
    for (const Part& part : parts) shape[0] += part.rows;
    for (const std::int64_t size : row_shape) shape.push_back(size);
    return shape;
  }
};

struct WeightTable {
  std::string module;  // as in "model.layers.3.<module>.A_log"
  /// Each way that checkpoints arrange the same parts; that of the released files first.
  std::vector<std::vector<WeightSpec>> layouts;
  /// The heads that ranks share out, and the config's name for their number.
  std::int64_t heads = 1;
  std::string heads_name;
  std::int64_t kv_heads = 1;  // for Split::kKvRows
  /// Where the released files keep the layer, if not under a usual prefix.
  std::string own_prefix;
  /// Tensors that some files have, and that follow from the config.
  std::vector<std::string> ignored;
  /// If FP8 projections are read: the rows and columns that share a scale.
  std::optional<Dims> fp8_block;
};

}  // namespace attnkit
