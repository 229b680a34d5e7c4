// Decode, of one token or a few: bound by reading each key and value once.
//
// The key tiles of all sequences and KV heads form one line, which is cut into equal shares, one
// for each block. So the GPU is evenly loaded whatever the lengths are. A row tile that lies whole
// in a share is finished here; the pieces of the others are left for the finish kernel.
//
// In the batch-invariant mode a block takes one piece instead, cut by its own sequence's length.
//
// The four warps divide the rows, 16 each, and as far as rows are lacking they divide the keys.
#include <climits>
#include <type_traits>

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

// Some key tiles of one row tile.
struct Piece {
  RowTile rows;
  Range tiles;  // empty once the block's share is done
  bool begins = false;
  bool whole = false;
};

// A block's share of the line. A whole warp walks through it.
class Share {
 public:
  __device__ __forceinline__ explicit Share(const Plan& plan) {
    if (plan.max_pieces > 0) return;
    const std::int64_t total = find(plan, LLONG_MAX).offset;
    cursor_ = {};
    size_ = ceil_div<std::int64_t>(total, gridDim.x);
    next_ = blockIdx.x * size_;
    end_ = min(total, next_ + size_);
    if (threadIdx.x == 0) plan.merges[blockIdx.x].pieces = 0;
  }

  __device__ __forceinline__ Piece take(const Plan& plan) {
    if (plan.max_pieces > 0) return take_own_piece(plan);
    if (next_ >= end_) return {};
    const auto place = find(plan, next_);
    const PagedSequence sequence = plan.call.sequences.at(place.index);
    const Range all = plan.keys(sequence).tiles(kPortableKeys);
    const int item = static_cast<int>(place.offset / all.size());
    const int skipped = static_cast<int>(place.offset - std::int64_t{item} * all.size());
    const int taken = static_cast<int>(min(std::int64_t{all.size() - skipped}, end_ - next_));
    next_ += taken;
    const int kv_heads = plan.call.kv_heads;
    const Piece piece{
        .rows = {place.index, sequence, item % kv_heads, item / kv_heads * kDecodeRows},
        .tiles = {all.begin + skipped, all.begin + skipped + taken},
        .begins = skipped == 0,
        .whole = taken == all.size()};
    if (piece.begins && !piece.whole && threadIdx.x == 0) {
      const auto later = ceil_div<std::int64_t>(all.size() - taken, size_);
      plan.merges[blockIdx.x] = {piece.rows, 1 + static_cast<int>(later)};
    }
    return piece;
  }

 private:
  using Cursor = WorkCursor<std::int64_t>;

  // `next_` counts the sequence's row tiles. One with several has a single piece.
  __device__ __forceinline__ Piece take_own_piece(const Plan& plan) {
    const int piece = static_cast<int>(blockIdx.x) % plan.max_pieces;
    const int item = static_cast<int>(blockIdx.x) / plan.max_pieces;
    const int index = plan.first_sequence + item / plan.call.kv_heads;
    const RowTile rows{index, plan.call.sequences.at(index), item % plan.call.kv_heads,
                       static_cast<int>(next_++) * kDecodeRows};
    const int pieces = plan.own_pieces(rows.sequence);
    if (rows.first_row == 0 && threadIdx.x == 0) {
      plan.merges[blockIdx.x] = {rows, piece == 0 && pieces > 1 ? pieces : 0};
    }
    if (piece >= pieces || plan.real_rows(rows, kDecodeRows) <= 0) return {};
    const Range all = plan.keys(rows.sequence).tiles(kPortableKeys);
    const auto cut = [&](int number) {
      return all.begin + static_cast<int>(std::int64_t{all.size()} * number / pieces);
    };
    return {rows, {cut(piece), cut(piece + 1)}, piece == 0, pieces == 1};
  }

  __device__ __forceinline__ Cursor::Place find(const Plan& plan, std::int64_t number) {
    return cursor_.find(plan.call.sequences, number,
                        [&](const PagedSequence& sequence) { return plan.decode_work(sequence); });
  }

  Cursor cursor_;
  std::int64_t size_ = 0;
  std::int64_t next_ = 0;
  std::int64_t end_ = 0;
};

template <class KeyTile>
struct Shared {
  static constexpr int kDim = KeyTile::kDimBlocks * kBlockSize;

  union {
    Ring<KeyTile, kDecodeRows> ring;
    float partials[kWarps][kBlockSize][partial_floats(kDim)];
  };
  // These wait here, since the loop over keys needs every register.
  Share share;
  Piece piece;
};

template <class T, class KeyTile>
__device__ __forceinline__ void attend_piece(const Plan& plan, Shared<KeyTile>& shared) {
  constexpr int kDim = Shared<KeyTile>::kDim;
  const Piece& piece = shared.piece;
  const RowTile& rows = piece.rows;
  const int real_rows = plan.real_rows(rows, kDecodeRows);
  const int key_warps = real_rows <= kBlockSize ? 4 : (real_rows <= 2 * kBlockSize ? 2 : 1);
  const int warp_id = tile::warp_id();
  WarpAttention<T, KeyTile> warp(plan, rows, warp_id / key_warps * kBlockSize);
  stream_keys(plan, rows, piece.tiles, shared.ring, [&](const auto& stage, int first_key) {
#pragma unroll 1
    for (int block = warp_id & (key_warps - 1); block < tile::kBlocks; block += key_warps) {
      warp.template attend<1>(stage, first_key, block);
    }
  });

  auto& partials = shared.partials;
  float log_sums[2];
  warp.softmax.normalize(warp.output, plan.call.cache.v_scale, log_sums);
  for_each_value(warp.output, [&](float value, int half, int column) {
    partials[warp_id][tile::pair_row(half)][KeyTile::output_column(column)] = value;
  });
  if (tile::pair_column(0) == 0) {
    partials[warp_id][tile::pair_row(0)][kDim] = log_sums[0];
    partials[warp_id][tile::pair_row(1)][kDim] = log_sums[1];
  }
  __syncthreads();
  for (int row = warp_id; row < real_rows; row += kWarps) {
    const MergedRow merged = MergedRow::of<kWarps>(key_warps, kDim, [&](int part) {
      return partials[row / kBlockSize * key_warps + part][row % kBlockSize];
    });
    const int block = static_cast<int>(blockIdx.x);
    piece.whole ? merged.store(plan.call, plan.query(rows, row))
                : merged.store_partial(plan.partial(block, piece.begins, row), kDim);
  }
}

template <class T, class KeyTile>
__global__ void __launch_bounds__(kThreads, kDecodeBlocksPerSm)
    decode(const __grid_constant__ Plan plan) {
  extern __shared__ __align__(1024) uint4 memory[];
  static_assert(sizeof(Shared<KeyTile>) <= kDecodeSharedBytes);
  auto& shared = *reinterpret_cast<Shared<KeyTile>*>(memory);
  wait_for_earlier_kernels();
  for (bool first = true;; first = false) {
    if (tile::warp_id() == 0) {
      Share share = first ? Share(plan) : shared.share;
      const Piece piece = share.take(plan);
      __syncwarp();
      if (threadIdx.x == 0) {
        shared.share = share;
        shared.piece = piece;
      }
    }
    __syncthreads();
    if (shared.piece.tiles.size() == 0) return;
    attend_piece<T>(plan, shared);
    __syncthreads();
  }
}

// Calls `body(kernel, shared_bytes)`.
template <class T, int kDim, class Body>
void with_kernel(Instance<T, kDim> /*instance*/, bool fp8, const Body& body) {
  const auto with_tile = [&]<class KeyTile>(std::type_identity<KeyTile>) {
    body(decode<T, KeyTile>, static_cast<int>(sizeof(Shared<KeyTile>)));
  };
  fp8 ? with_tile(std::type_identity<Fp8Tile<T, kDim>>())
      : with_tile(std::type_identity<WideTile<T, kDim>>());
}

}  // namespace

void load_decode() {
  for_each_instance([](auto instance) {
    for (const bool fp8 : {false, true}) with_kernel(instance, fp8, load<Plan>);
  });
}

void launch_decode(const Step& step, const Gpu& gpu, const Plan& plan) {
  const bool fp8 = plan.call.cache.keys.dtype == DType::kF8E4M3;
  with_instance(plan.call.q.dtype, plan.call.dim, [&](auto instance) {
    with_kernel(instance, fp8, [&](void (*kernel)(Plan), int shared_bytes) {
      launch(step, gpu, kernel, {plan.decode_blocks, kThreads, shared_bytes}, plan);
    });
  });
}

}  // namespace attnkit::cuda::attention
