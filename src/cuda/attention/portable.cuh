// The attention loop on mma.sync and cp.async, for sm_80 and later.
#pragma once

#include "cuda/attention/bias.cuh"
#include "cuda/attention/keys.cuh"

namespace attnkit::cuda::attention {

/// What a block of `kRows` rows needs of one tile of keys.
template <int kRows, int kDim>
struct KeyTile {
  Matrix<kPortableKeys, kDim> keys;
  Matrix<kPortableKeys, kDim> values;
  ProfileBand<kRows, kPortableKeys> band;
};

/// One is attended to while the other fills.
template <int kRows, int kDim>
using KeyTilePair = KeyTile<kRows, kDim>[2];

/// Calls `consume(stage, first_key)` on each key tile. The whole block calls it, and may use
/// `stages` for something else afterwards.
template <class T, int kRows, int kDim, class Consume>
__device__ __forceinline__ void stream_keys(const Plan& plan, const RowTile& rows, Range tiles,
                                            KeyTilePair<kRows, kDim>& stages,
                                            const Consume& consume) {
  constexpr int kWarps = kRows / kBlockSize;
  constexpr int kWarpKeys = kPortableKeys / kWarps;
  const KvPools& cache = plan.call.cache;
  const PagedKeys source(plan, rows);
  const Range positions = plan.positions(rows, kRows);
  const int first = tile::warp_id() * kWarpKeys;
  const auto look_up = [&](int step) {
    return source.look_up(step * kPortableKeys + first + tile::lane_id() % kWarpKeys);
  };

  PageSlot upcoming = look_up(tiles.begin);
#pragma unroll 1
  for (int step = tiles.begin - 1; step < tiles.end; ++step) {
    KeyTile<kRows, kDim>& stage = stages[step & 1];
    if (step >= tiles.begin) {
      ptx::wait_for_copies();
      if (is_fp8(cache.keys)) {
        widen_fp8_rows<T, kWarpKeys>(stage.keys, first);
        widen_fp8_rows<T, kWarpKeys>(stage.values, first);
      }
      __syncthreads();
    }
    if (const int ahead = step + 1; ahead < tiles.end) {
      KeyTile<kRows, kDim>& next = stages[ahead & 1];
      const PageSlot slot = source.checked(upcoming);
      gather_cached<kWarpKeys>(next.keys, first, cache.keys, slot, rows.kv_head);
      gather_cached<kWarpKeys>(next.values, first, cache.values, slot, rows.kv_head);
      next.band.template fetch<kWarps * kWarpLanes>(plan.call.bias, positions,
                                                    ahead * kPortableKeys);
      upcoming = look_up(ahead + 1);
    }
    if (step >= tiles.begin) consume(stage, step * kPortableKeys);
  }
  __syncthreads();
}

/// A warp's 16 queries and their running result, all in registers.
template <class T, int kDim>
class WarpAttention {
 public:
  static constexpr int kDimBlocks = kDim / kBlockSize;

  __device__ __forceinline__ WarpAttention(const Plan& plan, const RowTile& rows, int first_row)
      : call_(plan.call),
        to_log2_(plan.score_scale() * kLog2E),
        bias_unit_(1 / plan.score_scale()),
        first_position_(plan.query(rows, 0).position) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Query query = plan.query(rows, first_row + tile::pair_row(half));
      // Rows past the end would cost the bias further passes.
      positions_[half] = min(query.position, rows.sequence.context() - 1);
      const T* row = query.row_in<T>(call_.q);
#pragma unroll
      for (int octet = 0; octet < 2 * kDimBlocks; ++octet) {
        const auto* pairs = reinterpret_cast<const std::uint32_t*>(row);
        queries_[octet / 2].pairs[2 * (octet % 2) + half] =
            query.real ? pairs[4 * octet + tile::lane_id() % 4] : 0;
      }
      const BiasPart& bias = call_.bias;
      bias_rows_[half] = bias.kind == BiasPart::Kind::kTable
                             ? BiasRow::of_table(bias, query)
                             : BiasRow{load_share(bias, query.row_in<T>(bias.rows))};
    }
  }

  /// Attends to `kCount` blocks of 16 keys of a tile, from `first_block` on.
  template <int kCount, int kRows>
  __device__ __forceinline__ void attend(const KeyTile<kRows, kDim>& stage, int tile_key,
                                         int first_block) {
    using tile::kBlocks;
    const int first_key = tile_key + first_block * kBlockSize;
    Block scores[kCount] = {};
    if (within_extent(call_.bias, first_position_, first_key + kCount * kBlockSize - 1)) {
      const auto profiles = [&](int position, int column) {
        return stage.band.octet(position - first_position_, first_block * kBlockSize + column);
      };
      seed_bias<T>(scores, call_.bias, profiles, bias_rows_, positions_, first_key, bias_unit_);
    }
#pragma unroll
    for (int depth = 0; depth < kDimBlocks; ++depth) {
#pragma unroll
      for (int block = 0; block < kCount; ++block) {
        tile::multiply_add<T>(
            scores[block], queries_[depth],
            tile::load(stage.keys.tiles[depth / kBlocks][0], first_block + block, depth % kBlocks));
      }
    }
    mask(scores, positions_, first_key, call_.window);
    const Rescale rescale = softmax.weigh(scores, to_log2_);
    if (rescale.needed) scale_rows(output, rescale.factors);
#pragma unroll
    for (int block = 0; block < kCount; ++block) {
      const Fragment weights = tile::pack<T>(scores[block]);
#pragma unroll
      for (int column = 0; column < kDimBlocks; ++column) {
        tile::multiply_add<T>(output[column], weights,
                              tile::load_transposed(stage.values.tiles[column / kBlocks][0],
                                                    first_block + block, column % kBlocks));
      }
    }
  }

  RunningSoftmax softmax;
  Block output[kDimBlocks] = {};

 private:
  const PagedAttentionCall& call_;
  float to_log2_;
  float bias_unit_;
  int first_position_;  // of the whole block
  int positions_[2];
  BiasRow bias_rows_[2];
  Fragment queries_[kDimBlocks];
};

}  // namespace attnkit::cuda::attention
