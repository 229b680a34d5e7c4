// A static step's attention on mma.sync. The mask may have any pattern, so warps work alone: each
// takes 16 query rows of a KV head through its share of the key blocks, and skips the blocks that
// none of its rows sees. A second kernel merges the shares.
#include <algorithm>

#include "core/static_calls.hpp"
#include "cuda/attention/instances.cuh"
#include "cuda/attention/kernels.hpp"
#include "cuda/attention/key_tiles.cuh"
#include "cuda/elements.cuh"
#include "cuda/launch.hpp"
#include "cuda/threads.cuh"

namespace attnkit::cuda::attention {
namespace {

constexpr int kWarps = kPortableKeys / kBlockSize;  // each owns one block of a shared tile
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kMaxShares = kWarpLanes;
constexpr int kBusyWarps = 16;  // on a multiprocessor, to cover each other's loads

struct MaskedPlan {
  MaskedAttentionCall call;
  int group;
  int head_tiles;  // row tiles of each sequence and KV head
  int row_tiles;   // in all
  int shares;
  float* partials;  // [row_tiles, 16, shares, dim], normalised
  float* log_sums;  // [row_tiles, 16, shares], in base 2
};

// One of a row tile's queries. Rows past the end repeat the last.
struct StepQuery {
  bool real;
  int sequence, kv_head, token, head;

  __device__ StepQuery(const MaskedPlan& plan, int row_tile, int row) {
    const int rows = plan.call.length * plan.group;
    const int wanted = row_tile % plan.head_tiles * kBlockSize + row;
    real = wanted < rows;
    sequence = row_tile / plan.head_tiles / plan.call.kv_heads;
    kv_head = row_tile / plan.head_tiles % plan.call.kv_heads;
    token = min(wanted, rows - 1) / plan.group;
    head = kv_head * plan.group + min(wanted, rows - 1) % plan.group;
  }

  __device__ std::int64_t offset_in(const Rows& rows, int length) const {
    return rows.offset(std::int64_t{sequence} * length + token, head);
  }
};

// The mask's entries where a lane holds scores of one key block.
class Visibility {
 public:
  __device__ __forceinline__ Visibility(const MaskedAttentionCall& call,
                                        const std::int64_t (&mask_rows)[2], int first_key) {
    Bits entries[kEntries];
#pragma unroll
    for (int i = 0; i < kEntries; ++i) {
      const int column = min(first_key + column_of(i), call.columns() - 1);
      entries[i] = load_bits(call.mask.data, call.mask.dtype, mask_rows[i % 2] + column);
    }
#pragma unroll
    for (int i = 0; i < kEntries; ++i) {
      if (first_key + column_of(i) < call.columns() && widen(entries[i], call.mask.dtype) == 0) {
        seen_ |= 1U << (column_of(i) + i % 2 * kBlockSize);
      }
    }
  }

  /// `column` counts as in `for_each_value`.
  __device__ bool sees(int half, int column) const {
    return (seen_ >> (tile::pair_column(0) + column + half * kBlockSize) & 1) != 0;
  }
  /// A bit for each key that any row of the warp sees.
  __device__ unsigned seen_keys() const {
    return __reduce_or_sync(tile::kWholeWarp, (seen_ | seen_ >> kBlockSize) & 0xFFFF);
  }
  __device__ bool hides_any() const {
    return __any_sync(tile::kWholeWarp, __popc(seen_) < kEntries);
  }

 private:
  static constexpr int kEntries = 8;

  static __device__ int column_of(int i) { return tile::pair_column(0) + i / 2 % 2 + i / 4 * 8; }

  unsigned seen_ = 0;  // a bit for each key, in each half
};

// A weight of zero would not keep a NaN, such as a padding row's, from the rows that do not see it.
// So values that are not finite become zeros, and this returns a bit for each of their keys.
template <class T, int kDim>
__device__ unsigned clear_unsound_values(Matrix<kPortableKeys, kDim>& values, int first) {
  const int key = first + tile::lane_id() % kBlockSize;
  float probe = 0;
  for (int piece = 0; piece < values.kPieces; ++piece) {
    probe += tile::dot(tile::unpack<T>(values.piece(key, piece)), tile::splat(0));
  }
  const bool unsound = probe != 0 && tile::lane_id() < kBlockSize;
  const unsigned keys = __ballot_sync(tile::kWholeWarp, unsound);
  __syncwarp();
  for (int piece = 0; unsound && piece < values.kPieces; ++piece) values.piece(key, piece) = {};
  __syncwarp();
  return keys;
}

template <class T, int kDim>
__global__ void __launch_bounds__(kThreads) masked_shares(const __grid_constant__ MaskedPlan plan) {
  using KeyTile = WideTile<T, kDim>;
  __shared__ KeyTile cached;
  const MaskedAttentionCall& call = plan.call;
  const int warp = tile::warp_id();
  const int unit = static_cast<int>(blockIdx.x) * kWarps + warp;
  const int row_tile = unit % plan.row_tiles;
  const int share = unit / plan.row_tiles;
  wait_for_earlier_kernels();
  if (share >= plan.shares) return;

  const StepQuery upper(plan, row_tile, tile::pair_row(0));
  const StepQuery lower(plan, row_tile, tile::pair_row(1));
  const auto* q = static_cast<const T*>(call.q.data);
  typename KeyTile::Queries queries;
  queries.load(
      {q + upper.offset_in(call.q, call.length), q + lower.offset_in(call.q, call.length)});
  const std::int64_t mask_rows[] = {call.mask.offset(upper.token, 0),
                                    call.mask.offset(lower.token, 0)};

  RunningSoftmax softmax;
  Block output[KeyTile::kDimBlocks] = {};
  for (int first = share * kBlockSize; first < call.columns(); first += plan.shares * kBlockSize) {
    const Visibility visibility(call, mask_rows, first);
    const unsigned seen = visibility.seen_keys();
    if (seen == 0) continue;
    const int key = tile::lane_id() % kBlockSize;
    const MaskedAttentionCall::Segment& segment = call.segment_of(first + key);
    const PageSlot slot{(seen >> key & 1) != 0 ? upper.sequence : -1,
                        first + key - segment.first_column};
    __syncwarp();
    cached.template fetch<kBlockSize>({.keys = segment.keys, .values = segment.values},
                                      warp * kBlockSize, slot, upper.kv_head);
    ptx::wait_for_copies();
    __syncwarp();

    Block scores[1] = {};
    cached.add_scores(scores, queries, warp);
    if (visibility.hides_any()) {
      const unsigned unsound = clear_unsound_values<T>(cached.values, warp * kBlockSize);
      for_each_value(scores, [&](float& score, int half, int column) {
        if ((unsound >> (tile::pair_column(0) + column) & 1) != 0) score = NAN;
        if (!visibility.sees(half, column)) score = -INFINITY;
      });
    }
    const Rescale rescale = softmax.weigh(scores, call.scale * kLog2E);
    if (rescale.needed) scale_rows(output, rescale.factors);
    cached.add_output(output, scores[0], warp);
  }

  float log_sums[2];
  softmax.normalize(output, 1, log_sums);
  const auto place = [&](int half) {
    return (std::int64_t{row_tile} * kBlockSize + tile::pair_row(half)) * plan.shares + share;
  };
  for_each_value(output, [&](float value, int half, int column) {
    if ((half == 0 ? upper : lower).real) {
      plan.partials[place(half) * kDim + KeyTile::output_column(column)] = value;
    }
  });
  if (tile::pair_column(0) == 0) {
    for (int half = 0; half < 2; ++half) plan.log_sums[place(half)] = log_sums[half];
  }
}

// A warp takes one query, and each lane weighs one share.
__global__ void __launch_bounds__(kThreads) merge_shares(const __grid_constant__ MaskedPlan plan) {
  const MaskedAttentionCall& call = plan.call;
  const int row = static_cast<int>(blockIdx.x) * kWarps + tile::warp_id();
  const int lane = tile::lane_id();
  const StepQuery query(plan, row / kBlockSize, row % kBlockSize);
  wait_for_earlier_kernels();
  if (!query.real) return;

  const std::int64_t first = std::int64_t{row} * plan.shares;
  const float log_sum = lane < plan.shares ? plan.log_sums[first + lane] : -INFINITY;
  float top = fmaxf(log_sum, kLowestShift);
  for (int distance = 1; distance < kWarpLanes; distance *= 2) {
    top = fmaxf(top, __shfl_xor_sync(tile::kWholeWarp, top, distance));
  }
  const float weight = ptx::exp2(log_sum - top);
  const float sum = sum_lanes(weight, kWarpLanes);
  for (int channel = lane; channel < call.dim; channel += kWarpLanes) {
    float total = 0;
#pragma unroll 8
    for (int share = 0; share < plan.shares; ++share) {
      total = fmaf(__shfl_sync(tile::kWholeWarp, weight, share),
                   plan.partials[(first + share) * call.dim + channel], total);
    }
    store_float(call.output.data, call.output.dtype,
                query.offset_in(call.output, call.length) + channel, sum == 0 ? 0 : total / sum);
  }
}

int head_tiles(const MaskedAttentionCall& call) {
  return ceil_div(call.length * (call.heads / call.kv_heads), kBlockSize);
}

// Row tiles times shares stay within this, which never shrinks as a step grows.
std::int64_t most_units(const Gpu& gpu, const MaskedAttentionCall& call) {
  const std::int64_t row_tiles = std::int64_t{call.batch} * call.kv_heads * head_tiles(call);
  // In the batch-invariant mode, each sequence gets the shares that it would get alone.
  const std::int64_t gpus = gpu.batch_invariant ? call.batch : 1;
  return std::clamp(gpus * gpu.multiprocessors * kBusyWarps, row_tiles, row_tiles * kMaxShares);
}

}  // namespace

void load_masked_shares() {
  for_each_instance([]<class T, int kDim>(Instance<T, kDim>) { load(masked_shares<T, kDim>); });
  load(merge_shares);
}

std::size_t masked_share_floats(const Gpu& gpu, const MaskedAttentionCall& call) {
  return most_units(gpu, call) * kBlockSize * (call.dim + 1);
}

void launch_masked_shares(const Step& step, const Gpu& gpu, const MaskedAttentionCall& call,
                          float* workspace) {
  const int row_tiles = call.batch * call.kv_heads * head_tiles(call);
  if (row_tiles == 0) return;
  const auto shares = static_cast<int>(most_units(gpu, call) / row_tiles);
  const std::int64_t rows = std::int64_t{row_tiles} * kBlockSize;
  const MaskedPlan plan{
      call,      call.heads / call.kv_heads,          head_tiles(call), row_tiles, shares,
      workspace, workspace + rows * shares * call.dim};
  with_instance(call.q.dtype, call.dim, [&]<class T, int kDim>(Instance<T, kDim>) {
    launch(step, gpu, masked_shares<T, kDim>, {ceil_div(row_tiles * shares, kWarps), kThreads},
           plan);
  });
  launch(step, gpu, merge_shares, {rows / kWarps, kThreads}, plan);
}

}  // namespace attnkit::cuda::attention
