// Inputs for the operations of sparse MLA. They are normally distributed and never repeat within a
// sequence, since equal keys would tie in a selection.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "attnkit/context.hpp"

namespace attnkit::cli {

/// Draws gigabytes a second. Its buffers are on the CPU.
class SparseData {
 public:
  Buffer normal(DType dtype, const Dims& shape, float deviation);
  /// The quantised caches, with values of deviation 1.
  Buffer index_cache(std::int64_t pages, std::int64_t dim);
  Buffer block_scaled_cache(std::int64_t pages);

  /// Fills `list` with distinct positions below `context`, a multiple of its size, in no order.
  /// None comes again until all have come.
  void draw_list(std::span<std::int32_t> list, std::int64_t context);

 private:
  std::uint64_t next();
  std::vector<std::uint8_t> normal_table(DType dtype, float deviation);
  template <class Element>
  void draw(void* to, std::int64_t count, const std::vector<std::uint8_t>& table);
  void draw_quantised(void* values, std::int64_t count, void* scale);

  std::uint64_t state_ = 1;
  std::vector<std::uint8_t> fine_ = normal_table(DType::kF8E4M3, 128);
  std::vector<std::uint8_t> coarse_ = normal_table(DType::kF8E4M3, 64);
  std::vector<std::int32_t> positions_;
  std::size_t drawn_ = 0;
};

}  // namespace attnkit::cli
