// The attention loop on mma.sync and cp.async, for sm_80 and later.
#pragma once

#include "cuda/attention/bias.cuh"
#include "cuda/attention/keys.cuh"

namespace attnkit::cuda::attention {

template <int kDim>
struct KeyTile {
  Matrix<kPortableKeys, kDim> keys;
  Matrix<kPortableKeys, kDim> values;
};

/// Passes key tiles through a ring of kRingBytes and calls `consume(tile, first_key)` on each. The
/// whole block calls it, and may use the ring for something else afterwards.
template <class T, int kDim, int kWarps, class Consume>
__device__ __forceinline__ void stream_keys(const Plan& plan, const RowTile& rows, Range tiles,
                                            KeyTile<kDim>* ring, const Consume& consume) {
  constexpr int kStages = kRingBytes / sizeof(KeyTile<kDim>);
  constexpr int kWarpKeys = kPortableKeys / kWarps;
  const KvPools& cache = plan.call.cache;
  const PagedKeys source(plan, rows);
  const int first = tile::warp_id() * kWarpKeys;
  const auto locate = [&](int step) {
    return source.locate((tiles.begin + step) * kPortableKeys + first +
                         tile::lane_id() % kWarpKeys);
  };

  PageSlot slot = locate(0);
#pragma unroll 1
  for (int step = 1 - kStages; step < tiles.size(); ++step) {
    if (step >= 0) {
      ptx::wait_for_copy_groups<kStages - 2>();
      if (is_fp8(cache.keys)) {
        widen_fp8_rows<T, kWarpKeys>(ring[step % kStages].keys, first);
        widen_fp8_rows<T, kWarpKeys>(ring[step % kStages].values, first);
      }
      __syncthreads();
    }
    if (const int ahead = step + kStages - 1; ahead < tiles.size()) {
      KeyTile<kDim>& stage = ring[ahead % kStages];
      gather_cached<kWarpKeys>(stage.keys, first, cache.keys, slot, rows.kv_head);
      gather_cached<kWarpKeys>(stage.values, first, cache.values, slot, rows.kv_head);
      slot = locate(ahead + 1);
    }
    ptx::commit_copies();
    if (step >= 0) consume(ring[step % kStages], (tiles.begin + step) * kPortableKeys);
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
        first_position_(plan.query(rows, first_row).position) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Query query = plan.query(rows, first_row + tile::pair_row(half));
      positions_[half] = query.position;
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
  template <int kCount>
  __device__ __forceinline__ void attend(const KeyTile<kDim>& stage, int tile_key,
                                         int first_block) {
    using tile::kBlocks;
    const int first_key = tile_key + first_block * kBlockSize;
    Block scores[kCount] = {};
    if (within_extent(call_.bias, first_position_, first_key + kCount * kBlockSize - 1)) {
      seed_bias<T>(scores, call_.bias, bias_rows_, positions_, first_key, bias_unit_);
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
  int first_position_;
  int positions_[2];
  BiasRow bias_rows_[2];
  Fragment queries_[kDimBlocks];
};

}  // namespace attnkit::cuda::attention
