// Small rules of sparse MLA on which the fast back ends must agree to the bit.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/paged_sequences.hpp"

namespace attnkit {

template <class To, class From>
ATTNKIT_HOST_DEVICE To same_bits(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &value, sizeof(result));
  return result;
}

/// The least power of two that brings `largest`, or `floor` if that is more, within FP8's range.
ATTNKIT_HOST_DEVICE float fp8_scale(float largest, float floor) {
  // FP8 ends at 1.75 * 2^8, so a mantissa above 1.75 must carry into the exponent.
  constexpr std::uint32_t kCarry = 0x1FFFFF;
  const auto bits = same_bits<std::uint32_t>(largest > floor ? largest : floor);
  return same_bits<float>((((bits + kCarry) >> 23) - 8) << 23);
}

/// The scale of an indexer's key or query head, given its largest magnitude.
ATTNKIT_HOST_DEVICE float index_scale(float largest) { return fp8_scale(largest, 1e-4F); }

/// The scale of a block of an fp8_ds_mla row, given its largest magnitude.
ATTNKIT_HOST_DEVICE float latent_block_scale(float largest) {
  return fp8_scale(largest, 448 * 1e-4F);
}

/// The least that `score_key` gives.
constexpr std::uint32_t kLowestScoreKey = 0x00800000;

/// Orders as the scores do, with -0 equal to +0 and NaN equal to -inf.
ATTNKIT_HOST_DEVICE std::uint32_t score_key(float score) {
  constexpr std::uint32_t kSign = 0x80000000;
  const auto bits = same_bits<std::uint32_t>(score);
  const std::uint32_t magnitude = bits & ~kSign;
  if (magnitude > 0x7F800000) return kLowestScoreKey;
  return (bits & kSign) != 0 ? kSign - magnitude : kSign + magnitude;
}

/// Where a row stands. Both are -1 if it belongs to no live sequence.
struct RowPlace {
  int sequence = -1;
  int position = -1;

  ATTNKIT_HOST_DEVICE bool live() const { return sequence >= 0; }
  /// The keys that it sees.
  ATTNKIT_HOST_DEVICE int visible() const { return position + 1; }
};

ATTNKIT_HOST_DEVICE RowPlace place_of(const PagedSequences& sequences, int row) {
  const int index = sequences.owner_of(row);
  if (index < 0) return {};
  const PagedSequence sequence = sequences.at(index);
  if (!sequence.live()) return {};
  return {index, sequence.past + row - sequence.begin};
}

}  // namespace attnkit
