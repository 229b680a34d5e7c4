// Decode, of one token or a few: bound by reading each key and value once.
//
// The key tiles of all sequences and KV heads form one line, which is cut into equal shares, one
// for each block. So the GPU is evenly loaded whatever the lengths are. A row tile that lies whole
// in a share is finished here; the pieces of the others are left for the finish kernel.
//
// The four warps divide the rows, 16 each, and as far as rows are lacking they divide the keys.
#include <climits>

#include "cuda/attention/instances.cuh"
#include "cuda/attention/kernels.hpp"
#include "cuda/attention/merge.cuh"
#include "cuda/attention/portable.cuh"
#include "cuda/attention/work.cuh"
#include "cuda/launch.hpp"

namespace attnkit::cuda::attention {
namespace {

constexpr int kWarps = kDecodeRows / kBlockSize;
constexpr int kThreads = kWarps * kWarpLanes;

// Attends to some key tiles and calls `finish(row, merged)` in one warp for each real row.
template <class T, int kDim, class Finish>
__device__ __forceinline__ void attend_tiles(const Plan& plan, const RowTile& rows, Range tiles,
                                             uint4* shared, const Finish& finish) {
  const int real_rows = plan.real_rows(rows, kDecodeRows);
  const int key_warps = real_rows <= kBlockSize ? 4 : (real_rows <= 2 * kBlockSize ? 2 : 1);
  const int warp_id = tile::warp_id();
  WarpAttention<T, kDim> warp(plan, rows, warp_id / key_warps * kBlockSize);
  stream_keys<T, kDim, kWarps>(plan, rows, tiles, reinterpret_cast<KeyTile<kDim>*>(shared),
                               [&](const KeyTile<kDim>& stage, int first_key) {
#pragma unroll 1
                                 for (int block = warp_id & (key_warps - 1); block < tile::kBlocks;
                                      block += key_warps) {
                                   warp.template attend<1>(stage, first_key, block);
                                 }
                               });

  constexpr int kRowFloats = partial_floats(kDim);
  using Partials = float[kWarps][kBlockSize][kRowFloats];
  static_assert(sizeof(Partials) <= kRingBytes);
  auto& partials = *reinterpret_cast<Partials*>(shared);
  float log_sums[2];
  warp.softmax.normalize(warp.output, plan.call.cache.v_scale, log_sums);
  for_each_value(warp.output, [&](float value, int half, int column) {
    partials[warp_id][tile::pair_row(half)][tile::pair_column(0) + column] = value;
  });
  if (tile::pair_column(0) == 0) {
    partials[warp_id][tile::pair_row(0)][kDim] = log_sums[0];
    partials[warp_id][tile::pair_row(1)][kDim] = log_sums[1];
  }
  __syncthreads();
  for (int row = warp_id; row < real_rows; row += kWarps) {
    finish(row, MergedRow::of<kWarps>(key_warps, kDim, [&](int piece) {
             return partials[row / kBlockSize * key_warps + piece][row % kBlockSize];
           }));
  }
  __syncthreads();
}

template <class T, int kDim>
__global__ void __launch_bounds__(kThreads, 2) decode(const __grid_constant__ Plan plan) {
  extern __shared__ __align__(1024) uint4 shared[];
  const PagedAttentionCall& call = plan.call;
  const int block = static_cast<int>(blockIdx.x);
  const auto amount = [&](const PagedSequence& sequence) { return plan.decode_work(sequence); };
  wait_for_earlier_kernels();
  if (threadIdx.x == 0) plan.merges[block].pieces = 0;
  const std::int64_t total =
      WorkCursor<std::int64_t>().find(call.sequences, LLONG_MAX, amount).offset;
  const auto share = ceil_div<std::int64_t>(total, gridDim.x);
  const std::int64_t end = min(total, (block + 1) * share);

  WorkCursor<std::int64_t> cursor;
  for (std::int64_t next = block * share; next < end;) {
    const auto place = cursor.find(call.sequences, next, amount);
    const PagedSequence sequence = call.sequences.at(place.index);
    const Range all = plan.keys(sequence).tiles(kPortableKeys);
    const int item = static_cast<int>(place.offset / all.size());
    const int skipped = static_cast<int>(place.offset - std::int64_t{item} * all.size());
    const int taken = static_cast<int>(min(std::int64_t{all.size() - skipped}, end - next));
    const RowTile rows{place.index, sequence, item % call.kv_heads,
                       item / call.kv_heads * kDecodeRows};
    const bool whole = taken == all.size();
    if (!whole && skipped == 0 && threadIdx.x == 0) {
      const auto later = ceil_div<std::int64_t>(all.size() - taken, share);
      plan.merges[block] = {rows, 1 + static_cast<int>(later)};
    }
    const int first = all.begin + skipped;
    attend_tiles<T, kDim>(
        plan, rows, {first, first + taken}, shared, [&](int row, const MergedRow& merged) {
          whole ? merged.store(call, plan.query(rows, row))
                : merged.store_partial(plan.partial(block, skipped == 0, row), kDim);
        });
    next += taken;
  }
}

}  // namespace

void load_decode() {
  for_each_instance(
      []<class T, int kDim>(Instance<T, kDim>) { load(decode<T, kDim>, kRingBytes); });
}

void launch_decode(const Step& step, const Gpu& gpu, const Plan& plan) {
  const Grid grid{.blocks = plan.decode_blocks, .threads = kThreads, .shared_bytes = kRingBytes};
  with_instance(plan.call.q.dtype, plan.call.dim, [&]<class T, int kDim>(Instance<T, kDim>) {
    launch(step, gpu, decode<T, kDim>, grid, plan);
  });
}

}  // namespace attnkit::cuda::attention
