// The forms that a tile of keys and values takes in shared memory for the loop on mma.sync, and the
// two products with each. A warp fetches `kCount` rows from `first` on, lane i naming the slot of
// row `first + i`, and settles them once they have landed. A `block` is 16 keys.
#pragma once

#include <cstdint>

#include "cuda/attention/keys.cuh"
#include "cuda/attention/scores.cuh"

namespace attnkit::cuda::attention {

/// For a cache of type T.
template <class T, int kDim>
struct WideTile {
  static constexpr int kStages = 2;
  static constexpr int kDimBlocks = kDim / kBlockSize;

  struct Queries {
    Fragment fragments[kDimBlocks];

    /// The lane's two rows, or null for zeros.
    __device__ __forceinline__ void load(const T* const (&rows)[2]) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto* pairs = reinterpret_cast<const std::uint32_t*>(rows[half]);
#pragma unroll
        for (int octet = 0; octet < 2 * kDimBlocks; ++octet) {
          fragments[octet / 2].pairs[2 * (octet % 2) + half] =
              pairs != nullptr ? pairs[4 * octet + tile::lane_id() % 4] : 0;
        }
      }
    }
  };

  template <int kCount>
  __device__ __forceinline__ void fetch(const KvPools& cache, int first, PageSlot slot, int head) {
    gather_rows<kCount>(keys, first, cached_row(cache.keys, slot, head, sizeof(T)));
    gather_rows<kCount>(values, first, cached_row(cache.values, slot, head, sizeof(T)));
  }

  template <int kCount>
  __device__ __forceinline__ void settle(const KvPools& /*cache*/, int /*first*/) {}

  template <int kCount>
  __device__ __forceinline__ void add_scores(Block (&scores)[kCount], const Queries& queries,
                                             int first_block) const {
#pragma unroll
    for (int depth = 0; depth < kDimBlocks; ++depth) {
#pragma unroll
      for (int block = 0; block < kCount; ++block) {
        tile::multiply_add<T>(scores[block], queries.fragments[depth],
                              keys.load(first_block + block, depth));
      }
    }
  }

  __device__ __forceinline__ void add_output(Block (&output)[kDimBlocks], const Block& weights,
                                             int block) const {
    const Fragment packed = tile::pack<T>(weights);
#pragma unroll
    for (int column = 0; column < kDimBlocks; ++column) {
      tile::multiply_add<T>(output[column], packed, values.load_transposed(block, column));
    }
  }

  /// Where the value that `for_each_value` visits as `column` belongs in its row of the output.
  __device__ __forceinline__ static int output_column(int column) {
    return tile::pair_column(0) + column;
  }

  Matrix<kPortableKeys, kDim> keys;
  Matrix<kPortableKeys, kDim> values;
};

/// For a cache of type T or FP8, which is widened in place: once for all the warps that read it.
template <class T, int kDim>
struct WideningTile : WideTile<T, kDim> {
  template <int kCount>
  __device__ __forceinline__ void fetch(const KvPools& cache, int first, PageSlot slot, int head) {
    gather_cached<kCount>(this->keys, first, cache.keys, slot, head);
    gather_cached<kCount>(this->values, first, cache.values, slot, head);
  }

  template <int kCount>
  __device__ __forceinline__ void settle(const KvPools& cache, int first) {
    if (!is_fp8(cache.keys)) return;
    widen_fp8_rows<T, kCount>(this->keys, first);
    widen_fp8_rows<T, kCount>(this->values, first);
  }
};

/// For an FP8 cache that few warps read. It stays narrow, which leaves room for another stage, and
/// is widened in registers. The products are in fp16 whatever T is, since one instruction widens to
/// that. ldmatrix hands a lane four neighbouring channels of every 16, so the queries and the
/// output are held in that order too.
template <class T, int kDim>
class Fp8Tile {
 public:
  static constexpr int kStages = 3;
  static constexpr int kDimBlocks = kDim / kBlockSize;

  /// Each row is divided by a power of two, its `unit`, to fit fp16's range.
  struct Queries {
    Fragment fragments[kDimBlocks];
    float units[2];

    __device__ __forceinline__ void load(const T* const (&rows)[2]) {
      Block wide[kDimBlocks];
      float tops[2] = {};
#pragma unroll
      for (int depth = 0; depth < kDimBlocks; ++depth) {
        const auto quad = [&](const T* row) {
          const auto* quads = reinterpret_cast<const uint2*>(row);
          return row != nullptr ? quads[4 * depth + tile::lane_id() % 4] : uint2{};
        };
        const uint2 upper = quad(rows[0]);
        const uint2 lower = quad(rows[1]);
        wide[depth] = tile::unpack<T>(Fragment{{upper.x, lower.x, upper.y, lower.y}});
      }
      for_each_value(wide, [&](float value, int half, int /*column*/) {
        tops[half] = fmaxf(tops[half], fabsf(value));
      });
      units[0] = unit_of(tops[0]);
      units[1] = unit_of(tops[1]);
      scale_rows(wide, {ptx::reciprocal(units[0]), ptx::reciprocal(units[1])});
#pragma unroll
      for (int depth = 0; depth < kDimBlocks; ++depth) {
        fragments[depth] = tile::pack<__half>(wide[depth]);
      }
    }
  };

  template <int kCount>
  __device__ __forceinline__ void fetch(const KvPools& cache, int first, PageSlot slot, int head) {
    const auto gather = [&](const PagedPool& pool, int first_piece) {
      gather_pieces<kCount, kDimBlocks>(cached_row(pool, slot, head, 1), [&](int row, int piece) {
        return &bytes_.piece(first + row, first_piece + piece);
      });
    };
    gather(cache.keys, 0);
    gather(cache.values, kDimBlocks);
  }

  template <int kCount>
  __device__ __forceinline__ void settle(const KvPools& /*cache*/, int /*first*/) {}

  __device__ __forceinline__ void add_scores(Block (&scores)[1], const Queries& queries,
                                             int block) const {
    Block sums = {};
#pragma unroll
    for (int depth = 0; depth < kDimBlocks; depth += 2) {
      const Fragment raw = bytes_.load(block, depth / 2);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint4 wide = widen_fp8<__half>(raw.pairs[2 * i], raw.pairs[2 * i + 1]);
        tile::multiply_add<__half>(sums, queries.fragments[depth + i],
                                   {{wide.x, wide.z, wide.y, wide.w}});
      }
    }
    const float2 upper = {queries.units[0], queries.units[0]};
    const float2 lower = {queries.units[1], queries.units[1]};
    scores[0] = tile::elementwise([](float a, float b, float c) { return fmaf(a, b, c); }, sums,
                                  Block{{upper, lower, upper, lower}}, scores[0]);
  }

  __device__ __forceinline__ void add_output(Block (&output)[kDimBlocks], const Block& weights,
                                             int block) const {
    // A register comes with two channels of two keys, and the product wants a channel's together.
    const auto by_channel = [](std::uint32_t by_key) { return __byte_perm(by_key, 0, 0x3120); };
    const Fragment packed = tile::pack<__half>(weights);
#pragma unroll
    for (int column = 0; column < kDimBlocks; column += 2) {
      const Fragment raw = bytes_.load_transposed(block, (kDimBlocks + column) / 2);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint4 wide =
            widen_fp8<__half>(by_channel(raw.pairs[i]), by_channel(raw.pairs[2 + i]));
        tile::multiply_add<__half>(output[column + i], packed, {{wide.x, wide.y, wide.z, wide.w}});
      }
    }
  }

  __device__ __forceinline__ static int output_column(int column) {
    return column / kBlockSize * kBlockSize + 2 * (tile::pair_column(0) + column % 2) +
           column / 8 % 2;
  }

 private:
  // The power of two that brings a row's largest magnitude into [2^14, 2^15). `top` is the lane's.
  __device__ __forceinline__ static float unit_of(float top) {
    constexpr std::uint32_t kExponentBits = 0x7F800000;
    top = fmaxf(top, 0x1p-100F);  // so that even a row of zeros can be divided
    top = fmaxf(top, __shfl_xor_sync(tile::kWholeWarp, top, 1));
    top = fmaxf(top, __shfl_xor_sync(tile::kWholeWarp, top, 2));
    return __uint_as_float(__float_as_uint(top) & kExponentBits) * 0x1p-14F;
  }

  Matrix<kPortableKeys, kDim> bytes_;  // a row is a key and then its value
};

}  // namespace attnkit::cuda::attention
