#include "runtime/static_mask.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "core/elements.hpp"
#include "core/fail.hpp"

namespace attnkit {
namespace {

static_assert(std::endian::native == std::endian::little, "an element is the low end of its bits");

std::uint64_t bits_of(const char* name, double value, DType dtype) {
  require(!std::isnan(value), name, " must not be NaN");
  if (is_convertible(dtype)) {
    std::uint64_t bits = 0;
    store_element(&bits, dtype, 0, value);
    return bits;
  }
  const bool is_unsigned = dtype == DType::kU8 || dtype == DType::kU16 || dtype == DType::kBool;
  const int width = dtype == DType::kBool ? 1 : 8 * static_cast<int>(size_of(dtype));
  const double end = std::ldexp(1, is_unsigned ? width : width - 1);
  require(value == std::floor(value) && value >= (is_unsigned ? 0 : -end) && value < end, name,
          " must be a value of mask_dtype ", dtype, ", got ", value);
  return static_cast<std::uint64_t>(static_cast<std::int64_t>(value));
}

}  // namespace

MaskWriter::MaskWriter(const StaticOptions& options)
    : style_(options.style),
      visible_(bits_of("mask_visible", options.mask_visible, options.mask_dtype)),
      hidden_(bits_of("mask_hidden", options.mask_hidden, options.mask_dtype)) {
  require(visible_ != hidden_ && options.mask_visible != options.mask_hidden,
          "mask_visible and mask_hidden must differ in ", options.mask_dtype, ", got ",
          options.mask_visible, " and ", options.mask_hidden);
}

template <class Element>
void MaskWriter::write_as(const Tensor& mask, MaskKind kind, std::int64_t position,
                          const StepRows& rows) const {
  const auto visible = static_cast<Element>(visible_);
  const auto hidden = static_cast<Element>(hidden_);
  const std::int64_t length = mask.size(0);
  const std::int64_t slots = kind.slots;
  // The slot after the newest token's.
  const std::int64_t end = style_ == CacheStyle::kSmartMask && slots > 0 ? position % slots : slots;
  std::int64_t seen_above = -1;
  for (std::int64_t row = 0; row < length; ++row) {
    Element* const entries = static_cast<Element*>(mask.data()) + row * (slots + length);
    const std::int64_t offset = rows.offset(row);
    const std::int64_t seen =
        std::clamp<std::int64_t>(kind.window - 1 - offset, 0, std::min(position, slots));
    if (std::exchange(seen_above, seen) == seen) {
      // The C library's copy has wider stores than a loop built for any processor.
      std::copy_n(entries - (slots + length), slots, entries);
    } else {
      const std::int64_t wrapped = std::max<std::int64_t>(seen - end, 0);
      Element* next = std::fill_n(entries, end - (seen - wrapped), hidden);
      next = std::fill_n(next, seen - wrapped, visible);
      next = std::fill_n(next, slots - end - wrapped, hidden);
      std::fill_n(next, wrapped, visible);
    }
    for (std::int64_t other = 0; other < length; ++other) {
      const bool in_window = offset - rows.offset(other) < kind.window;
      entries[slots + other] = rows.sees(row, other) && in_window ? visible : hidden;
    }
  }
}

void MaskWriter::write(const Tensor& mask, MaskKind kind, std::int64_t position,
                       const StepRows& rows) const {
  switch (size_of(mask.dtype())) {
    case 1:
      return write_as<std::uint8_t>(mask, kind, position, rows);
    case 2:
      return write_as<std::uint16_t>(mask, kind, position, rows);
    case 4:
      return write_as<std::uint32_t>(mask, kind, position, rows);
    default:
      return write_as<std::uint64_t>(mask, kind, position, rows);
  }
}

}  // namespace attnkit
