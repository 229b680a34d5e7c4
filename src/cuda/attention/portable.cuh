// The attention loop on mma.sync and cp.async, for sm_80 and later.
#pragma once

#include "cuda/attention/bias.cuh"
#include "cuda/attention/key_tiles.cuh"

namespace attnkit::cuda::attention {

/// What a block of `kRows` rows needs of one tile of keys.
template <class KeyTile, int kRows>
struct Stage {
  KeyTile cached;
  ProfileBand<kRows, kPortableKeys> band;
};

/// One is attended to while the others fill.
template <class KeyTile, int kRows>
using Ring = Stage<KeyTile, kRows>[KeyTile::kStages];

/// Calls `consume(stage, first_key)` on each key tile. The whole block calls it, and may use `ring`
/// for something else afterwards.
template <class KeyTile, int kRows, class Consume>
__device__ __forceinline__ void stream_keys(const Plan& plan, const RowTile& rows, Range tiles,
                                            Ring<KeyTile, kRows>& ring, const Consume& consume) {
  constexpr int kLead = KeyTile::kStages - 1;
  constexpr int kWarps = kRows / kBlockSize;
  constexpr int kWarpKeys = kPortableKeys / kWarps;
  const KvPools& cache = plan.call.cache;
  const PagedKeys source(plan, rows);
  const Range positions = plan.positions(rows, kRows);
  const int first = tile::warp_id() * kWarpKeys;
  const auto look_up = [&](int step) {
    return source.look_up(step * kPortableKeys + first + tile::lane_id() % kWarpKeys);
  };
  const auto stage = [&](unsigned step) -> auto& { return ring[step % KeyTile::kStages]; };

  PageSlot upcoming = look_up(tiles.begin);
#pragma unroll 1
  for (int step = tiles.begin - kLead; step < tiles.end; ++step) {
    if (step >= tiles.begin) {
      ptx::wait_for_copy_groups<kLead - 1>();
      stage(step).cached.template settle<kWarpKeys>(cache, first);
      __syncthreads();
    }
    if (const int ahead = step + kLead; ahead < tiles.end) {
      const PageSlot slot = source.checked(upcoming);
      upcoming = look_up(ahead + 1);  // first, or it would queue behind the copies
      stage(ahead).cached.template fetch<kWarpKeys>(cache, first, slot, rows.kv_head);
      stage(ahead).band.template fetch<kWarps * kWarpLanes>(plan.call.bias, positions,
                                                            ahead * kPortableKeys);
    }
    ptx::commit_copies();
    if (step >= tiles.begin) consume(stage(step), step * kPortableKeys);
  }
  __syncthreads();
}

/// A warp's 16 queries and their running result, all in registers.
template <class T, class KeyTile>
class WarpAttention {
 public:
  __device__ __forceinline__ WarpAttention(const Plan& plan, const RowTile& rows, int first_row)
      : call_(plan.call),
        to_log2_(plan.score_scale() * kLog2E),
        bias_unit_(1 / plan.score_scale()),
        first_position_(plan.query(rows, 0).position) {
    const T* query_rows[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Query query = plan.query(rows, first_row + tile::pair_row(half));
      // Rows past the end would cost the bias further passes.
      positions_[half] = min(query.position, rows.sequence.context() - 1);
      query_rows[half] = query.row_in<T>(call_.q);
      const BiasPart& bias = call_.bias;
      bias_rows_[half] = bias.kind == BiasPart::Kind::kTable
                             ? BiasRow::of_table(bias, query)
                             : BiasRow{load_share(bias, query.row_in<T>(bias.rows))};
    }
    queries_.load(query_rows);
  }

  /// Attends to `kCount` blocks of 16 keys of a tile, from `first_block` on.
  template <int kCount, int kRows>
  __device__ __forceinline__ void attend(const Stage<KeyTile, kRows>& stage, int tile_key,
                                         int first_block) {
    const int first_key = tile_key + first_block * kBlockSize;
    Block scores[kCount] = {};
    if (within_extent(call_.bias, first_position_, first_key + kCount * kBlockSize - 1)) {
      const auto profiles = [&](int position, int column) {
        return stage.band.octet(position - first_position_, first_block * kBlockSize + column);
      };
      seed_bias<T>(scores, call_.bias, profiles, bias_rows_, positions_, first_key, bias_unit_);
    }
    stage.cached.add_scores(scores, queries_, first_block);
    mask(scores, positions_, first_key, call_.window);
    const Rescale rescale = softmax.weigh(scores, to_log2_);
    if (rescale.needed) scale_rows(output, rescale.factors);
#pragma unroll
    for (int block = 0; block < kCount; ++block) {
      stage.cached.add_output(output, scores[block], first_block + block);
    }
  }

  RunningSoftmax softmax;
  Block output[KeyTile::kDimBlocks] = {};  // in the order of `KeyTile::output_column`

 private:
  const PagedAttentionCall& call_;
  float to_log2_;
  float bias_unit_;
  int first_position_;  // of the whole block
  int positions_[2];
  BiasRow bias_rows_[2];
  typename KeyTile::Queries queries_;
};

}  // namespace attnkit::cuda::attention
