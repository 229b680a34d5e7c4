#include "runtime/static_cache.hpp"

#include <algorithm>
#include <cstring>

#include "core/fail.hpp"

namespace attnkit {

std::int64_t KvLayout::bytes(std::int64_t slots) const {
  const auto element = static_cast<std::int64_t>(size_of(dtype));
  return checked_product(Tensor(nullptr, dtype, {batch, heads, slots, dim}).numel(), element);
}

Tensor KvLayout::view(void* data, std::int64_t slots) const {
  Tensor tensor(data, dtype,
                {split ? heads : batch, split ? batch : heads, transposed ? dim : slots,
                 transposed ? slots : dim});
  if (split) tensor = tensor.transpose(0, 1);
  return transposed ? tensor.transpose(2, 3) : tensor;
}

Tensor KvLayout::part(const Tensor& view, std::int64_t index) const {
  const Tensor stored = transposed ? view.transpose(2, 3) : view;
  return split ? stored.select(1, index) : stored;
}

std::int64_t StaticCache::bytes(const KvLayout& layout, std::int64_t slots, CacheStyle style) {
  // One head more lets the tensor slide by all its slots before it must move back.
  const std::int64_t heads = checked_product(layout.batch, layout.heads);
  const std::int64_t spare = style == CacheStyle::kShiftPointer ? 1 : 0;
  return KvLayout{1, heads + spare, layout.dim, layout.dtype}.bytes(slots);
}

StaticCache::StaticCache(const KvLayout& layout, std::int64_t slots, CacheStyle style, void* memory)
    : layout_(layout),
      slots_(slots),
      style_(style),
      memory_(static_cast<std::byte*>(memory)),
      view_(layout.view(memory, slots)) {}

void StaticCache::clear() {
  std::fill_n(memory_, bytes(layout_, slots_, style_), std::byte{});
  view_ = layout_.view(memory_, slots_);
}

void StaticCache::append(const Tensor& rows, std::int64_t position) {
  const std::int64_t count = std::min(rows.size(2), slots_);
  if (count == 0) return;
  const std::int64_t dropped = rows.size(2) - count;
  const Tensor kept = rows.slice(2, dropped, count);
  if (style_ == CacheStyle::kShiftPointer) {
    slide(count);
    write(slots_ - count, kept);
    return;
  }
  const std::int64_t slot = (position + dropped) % slots_;
  const std::int64_t before_wrap = std::min(count, slots_ - slot);
  write(slot, kept.slice(2, 0, before_wrap));
  if (before_wrap < count) write(0, kept.slice(2, before_wrap, count - before_wrap));
}

void StaticCache::slide(std::int64_t count) {
  const std::int64_t size = layout_.bytes(slots_);
  const std::int64_t distance =
      count * view_.stride(2) * static_cast<std::int64_t>(size_of(layout_.dtype));
  std::byte* start = static_cast<std::byte*>(view_.data()) + distance;
  if (start - memory_ + size > bytes(layout_, slots_, style_)) {
    std::memmove(memory_, start, size - distance);
    start = memory_;
  }
  view_ = layout_.view(start, slots_);
}

void StaticCache::write(std::int64_t first_slot, const Tensor& rows) const {
  const auto element = static_cast<std::int64_t>(size_of(layout_.dtype));
  const Tensor slots = view_.slice(2, first_slot, rows.size(2));
  // Both tensors are the same number of evenly spaced runs.
  const std::int64_t runs = layout_.batch * layout_.heads * (layout_.transposed ? layout_.dim : 1);
  const std::int64_t run_bytes = rows.numel() / runs * element;
  const int axis = layout_.transposed ? 3 : (layout_.split ? 0 : 1);
  auto* to = static_cast<std::byte*>(slots.data());
  const auto* from = static_cast<const std::byte*>(rows.data());
  const std::int64_t to_step = slots.stride(axis) * element;
  const std::int64_t from_step = rows.stride(axis) * element;
  for (std::int64_t run = 0; run < runs; ++run) {
    std::memcpy(to + run * to_step, from + run * from_step, run_bytes);
  }
}

}  // namespace attnkit
