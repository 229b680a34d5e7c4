#pragma once

#include <cstddef>
#include <cstdint>

#include "attnkit/static_manager.hpp"

namespace attnkit {

/// How keys or values lie in memory.
struct KvLayout {
  std::int64_t batch = 1;
  std::int64_t heads = 1;
  std::int64_t dim = 0;
  DType dtype = DType::kF32;
  bool split = false;       // the heads are outermost, so that each is contiguous
  bool transposed = false;  // the slots are innermost

  std::int64_t bytes(std::int64_t slots) const;
  /// [batch, heads, slots, dim].
  Tensor view(void* data, std::int64_t slots) const;
  /// The contiguous tensors of a graph: one for each head if split, or else one.
  std::int64_t parts() const { return split ? heads : 1; }
  Tensor part(const Tensor& view, std::int64_t index) const;
};

/// The keys or the values of one layer, in memory that someone else owns.
///
/// Shifting copies nothing: the tensor slides through a longer buffer, so each head's oldest slots
/// become the newest of the head before. At the buffer's end it moves back once.
class StaticCache {
 public:
  static std::int64_t bytes(const KvLayout& layout, std::int64_t slots, CacheStyle style);

  /// `memory` is zero-filled.
  StaticCache(const KvLayout& layout, std::int64_t slots, CacheStyle style, void* memory);

  const KvLayout& layout() const { return layout_; }
  const Tensor& view() const { return view_; }

  void clear();
  /// Stores `rows`, [batch, heads, count, dim] in the same layout, from `position` on.
  void append(const Tensor& rows, std::int64_t position);

 private:
  void slide(std::int64_t count);
  void write(std::int64_t first_slot, const Tensor& rows) const;

  KvLayout layout_;
  std::int64_t slots_;
  CacheStyle style_;
  std::byte* memory_;
  Tensor view_;
};

}  // namespace attnkit
