// The relative bias, as the value that the scores start from.
//
// Formed from coefficients it is a product 16 deep, whose second operand depends on the row: each
// position meets the profiles at its own offset. The sum's order is free, so a lane takes four
// neighbouring profiles, 8 bytes, of both operands.
#pragma once

#include <climits>
#include <cstdint>

#include "cuda/attention/scores.cuh"

namespace attnkit::cuda::attention {

/// Earlier keys have no bias for a query at `position` or later.
__device__ __forceinline__ int first_biased_key(const BiasPart& bias, int position) {
  return bias.kind == BiasPart::Kind::kNone ? INT_MAX : position - bias.extent + 1;
}

/// Whether a query at `position` or later has any bias for keys up to `last_key`.
__device__ __forceinline__ bool within_extent(const BiasPart& bias, int position, int last_key) {
  return last_key >= first_biased_key(bias, position);
}

/// A lane's share of a row of coefficients or profiles, or zeros for a null row.
__device__ __forceinline__ uint2 load_share(const BiasPart& bias, const void* row) {
  const int share = tile::lane_id() % 4;
  const bool wanted = row != nullptr && 4 * share < bias.profiles;
  return wanted ? static_cast<const uint2*>(row)[share] : uint2{};
}

/// What the bias needs to know of one of a lane's two rows: its share of the coefficients, or the
/// address of its row of the table.
union BiasRow {
  uint2 coefficients;
  const void* table;

  __device__ __forceinline__ static BiasRow of_table(const BiasPart& bias, const Query& query) {
    const bool wide = bias.rows.dtype == DType::kF32;
    return {.table = wide ? static_cast<void*>(query.row_in<float>(bias.rows))
                          : query.row_in<std::uint16_t>(bias.rows)};
  }
};

/// Starts copying a row of 8 or 16 coefficients or profiles as 16, or zeros if not `wanted`.
__device__ __forceinline__ void copy_profile_row(void* to, const BiasPart& bias, const void* from,
                                                 bool wanted) {
  ptx::copy_async(to, from, wanted);
  ptx::copy_async(static_cast<uint4*>(to) + 1, static_cast<const uint4*>(from) + 1,
                  wanted && bias.profiles > tile::kPieceSize);
}

/// The profiles that a row tile meets in one tile of keys, zero outside the extent. They travel
/// with the keys, since a load of their own would queue behind the next tile's copies.
template <int kRows, int kKeys>
class ProfileBand {
 public:
  /// Starts the copies, if the keys have such a bias. `kThreads` consecutive threads call it.
  template <int kThreads>
  __device__ __forceinline__ void fetch(const BiasPart& bias, Range positions, int first_key) {
    if (bias.kind != BiasPart::Kind::kCoefficients) return;
    if (!within_extent(bias, positions.begin, first_key + kKeys - 1)) return;
    const auto* profiles = static_cast<const std::uint16_t*>(bias.profile_rows);
#pragma unroll 1
    for (int lead = kKeys - 1 - static_cast<int>(threadIdx.x % kThreads); lead > -positions.size();
         lead -= kThreads) {
      const int distance = positions.begin - first_key - lead;
      const bool inside = distance >= 0 && distance < bias.extent;
      copy_profile_row(&shares_[4 * (kRows + lead)], bias,
                       profiles + (inside ? distance : 0) * bias.profiles, inside);
    }
  }

  /// A lane's share of the profiles for 8 keys from `key` on. Both count from their tile's first.
  __device__ __forceinline__ uint2 octet(int position, int key) const {
    return shares_[4 * (kRows + key - position) + tile::lane_id()];
  }

 private:
  alignas(16) uint2 shares_[4 * (kRows + kKeys)];  // by a key's lead over a position, from -kRows
};

template <class Element, int kCount>
__device__ __forceinline__ void seed_from_table(Block (&scores)[kCount], const BiasPart& bias,
                                                const BiasRow (&rows)[2], const int (&positions)[2],
                                                int first_key, float unit) {
  const int origin = first_key + tile::pair_column(0);
  for_each_value(scores, [&](float& score, int half, int column) {
    const auto* row = static_cast<const Element*>(rows[half].table);
    const unsigned extent = row == nullptr ? 0 : bias.extent;
    const int distance = positions[half] - origin;
    Element entry{};
    if (static_cast<unsigned>(distance - column) < extent) entry = __ldg(row + distance - column);
    score = static_cast<float>(entry) * unit;
  });
}

/// One product for each position among the warp's rows, with the other rows' coefficients zeroed.
/// `profiles(position, column)` gives the band's octet for that column of the scores.
template <class T, int kCount, class Profiles>
__device__ __forceinline__ void seed_from_profiles(Block (&scores)[kCount],
                                                   const Profiles& profiles,
                                                   const BiasRow (&rows)[2],
                                                   const int (&positions)[2], float unit) {
  const int last = __shfl_sync(tile::kWholeWarp, positions[1], kWarpLanes - 1);
  for_each_value(scores, [](float& score, int /*half*/, int /*column*/) { score = 0; });
#pragma unroll 1
  for (int position = __shfl_sync(tile::kWholeWarp, positions[0], 0); position <= last;
       ++position) {
    const uint2 upper = positions[0] == position ? rows[0].coefficients : uint2{};
    const uint2 lower = positions[1] == position ? rows[1].coefficients : uint2{};
#pragma unroll
    for (int block = 0; block < kCount; ++block) {
      const uint2 left = profiles(position, kBlockSize * block);
      const uint2 right = profiles(position, kBlockSize * block + 8);
      tile::multiply_add<T>(scores[block], {{upper.x, lower.x, upper.y, lower.y}},
                            {{left.x, right.x, left.y, right.y}});
    }
  }
  scale_rows(scores, {unit, unit});
}

/// Sets the scores to `unit` times the bias. The warp's rows must be consecutive ones of a RowTile.
template <class T, int kCount, class Profiles>
__device__ __forceinline__ void seed_bias(Block (&scores)[kCount], const BiasPart& bias,
                                          const Profiles& profiles, const BiasRow (&rows)[2],
                                          const int (&positions)[2], int first_key, float unit) {
  if (bias.kind == BiasPart::Kind::kCoefficients) {
    seed_from_profiles<T>(scores, profiles, rows, positions, unit);
  } else if (bias.rows.dtype == DType::kF32) {
    seed_from_table<float>(scores, bias, rows, positions, first_key, unit);
  } else {
    seed_from_table<T>(scores, bias, rows, positions, first_key, unit);
  }
}

/// The same as seed_from_profiles for rows in the order of `spread_row`, with half the products or
/// fewer. A lane's second row stands 8 positions after its first, so one product gives both, for
/// keys 8 apart. With `kPasses` 2, lanes from 16 on stand 16 positions later still.
template <class T, int kPasses, int kCount, class Band>
__device__ __forceinline__ void seed_spread_rows(Block (&scores)[kCount], const Band& band,
                                                 const BiasRow (&rows)[2], int warp, float unit) {
  std::uint32_t coefficients[kPasses][4];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const bool own = tile::lane_id() / (kWarpLanes / kPasses) == pass;
    coefficients[pass][0] = own ? rows[0].coefficients.x : 0;
    coefficients[pass][1] = own ? rows[1].coefficients.x : 0;
    coefficients[pass][2] = own ? rows[0].coefficients.y : 0;
    coefficients[pass][3] = own ? rows[1].coefficients.y : 0;
  }
  const auto pair = [&](int octet, int half) -> float2& {
    return scores[octet / 2].pairs[2 * (octet % 2) + half];
  };
#pragma unroll
  for (int octet = -1; octet < 2 * kCount; ++octet) {  // of keys
    float2 upper = {};
    float2 lower = {};
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint2 profile = band.octet(warp + 16 * pass, 8 * octet);
      ptx::mma_m16n8k16<T>(upper, lower, coefficients[pass], profile.x, profile.y);
    }
    if (octet >= 0) pair(octet, 0) = {upper.x * unit, upper.y * unit};
    if (octet + 1 < 2 * kCount) pair(octet + 1, 1) = {lower.x * unit, lower.y * unit};
  }
}

}  // namespace attnkit::cuda::attention
