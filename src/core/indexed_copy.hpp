// Copies pages or rows whose numbers are on the device, so that a captured graph serves any.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/sequences.hpp"

namespace attnkit {

/// Some entries of a tensor's first axis.
struct IndexedEntries {
  std::byte* data = nullptr;
  std::int64_t stride = 0;  // in bytes
  std::int64_t size = 0;
  const std::int32_t* numbers = nullptr;  // without it, entry i is number i

  /// Null if its number lies outside the tensor.
  ATTNKIT_HOST_DEVICE std::byte* entry(int index) const {
    const int number = numbers != nullptr ? numbers[index] : index;
    return number >= 0 && number < size ? data + number * stride : nullptr;
  }
};

/// Copies `count` entries, skipping those that either side lacks. No entry that it writes is
/// written twice, or read.
struct IndexedCopyCall {
  IndexedEntries to;
  IndexedEntries from;
  int count = 0;
  std::int64_t bytes = 0;  // of each
};

}  // namespace attnkit
