// Dense attention for sm_80 and later: a block for each row tile, with the queries in registers and
// two tiles of keys in shared memory. Every warp reads all of those, which bounds its speed.
#include "cuda/latent/dense.cuh"
#include "cuda/launch.hpp"

namespace attnkit::cuda::latent {
namespace {

constexpr int kThreads = kDenseWarps * kWarpLanes;
constexpr int kPaddingBlocks = 64;  // come first, and zero the padding rows

template <class Shape>
struct Stages {
  static constexpr int kKeys = Shape::kValueDim > 128 ? 32 : 64;  // what the registers can score

  Matrix<2 * kKeys, Shape::kKeyDim> keys;
  Matrix<2 * kKeys, Shape::kValueDim> values;

  // The first row of a step's keys.
  __device__ __forceinline__ static int origin(int first_key) { return first_key & kKeys; }

  __device__ __forceinline__ void fetch(const DenseAttentionCall& call, const RowTile& rows,
                                        int first_key) {
    constexpr int kPanelPieces = tile::kRowPieces;
    const int piece = static_cast<int>(threadIdx.x % kPanelPieces);
#pragma unroll
    for (int pass = 0; pass < kKeys; pass += kThreads / kPanelPieces) {
      const int row = pass + static_cast<int>(threadIdx.x / kPanelPieces);
      const bool seen = first_key + row < rows.end_key();
      const int key = rows.sequence * call.sequences.capacity + (seen ? first_key + row : 0);
      const auto copy = [&](auto& to, int begin, const Rows& from, int head, int dim) {
        const auto* source =
            reinterpret_cast<const uint4*>(static_cast<std::uint16_t*>(from.data) +
                                           key * from.token_stride + head * from.group_stride);
#pragma unroll
        for (int at = 0; at < dim / tile::kPieceSize; at += kPanelPieces) {
          ptx::copy_async(&to.piece(origin(first_key) + row, begin / tile::kPieceSize + at + piece),
                          source + at + piece, seen);
        }
      };
      copy(keys, 0, call.keys, rows.head, Shape::kDim);
      copy(keys, Shape::kDim, call.key_rotary, 0, Shape::kRotary);
      copy(values, 0, call.values, rows.head, Shape::kValueDim);
    }
  }
};

static_assert(sizeof(Stages<DeepSeekHead>) <= 99 * 1024, "all that sm_86 has");

template <class T, class Shape>
__device__ __forceinline__ void load_queries(Fragment (&queries)[Shape::kKeyDim / kBlockSize],
                                             const DenseAttentionCall& call, const RowTile& rows,
                                             int first_row) {
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    const T* plain = rows.row_in<T>(call.q, first_row + tile::pair_row(pair));
    const T* rotary = rows.row_in<T>(call.q_rotary, first_row + tile::pair_row(pair));
#pragma unroll
    for (int first = 0; first < Shape::kKeyDim; first += kBlockSize) {
      const T* from = first < Shape::kDim ? plain + first : rotary + (first - Shape::kDim);
      queries[first / kBlockSize].pairs[pair] =
          plain == nullptr
              ? 0
              : *reinterpret_cast<const std::uint32_t*>(from + tile::pair_column(pair));
    }
  }
}

template <class T, class Shape>
__global__ void __launch_bounds__(kThreads, 1)
    dense_portable(const __grid_constant__ DenseAttentionCall call) {
  constexpr int kKeys = Stages<Shape>::kKeys;
  constexpr int kKeyBlocks = kKeys / kBlockSize;
  constexpr int kDepthBlocks = Shape::kKeyDim / kBlockSize;
  constexpr int kValueBlocks = Shape::kValueDim / kBlockSize;
  extern __shared__ __align__(1024) uint4 shared[];
  auto& stages = *reinterpret_cast<Stages<Shape>*>(shared);
  const int warp = tile::warp_id();
  const int block = static_cast<int>(blockIdx.x);
  wait_for_earlier_kernels();
  if (block < kPaddingBlocks) {
    zero_padding<Shape>(call, block * kDenseWarps + warp, kPaddingBlocks * kDenseWarps);
    return;
  }
  const auto place = attention::WorkCursor<int>().find(
      call.sequences, block - kPaddingBlocks,
      [&](const PagedSequence& sequence) { return row_tiles(sequence) * call.heads; });
  if (place.index < 0) return;
  // Head by head, so that the keys stay in L2, and the longest first.
  const PagedSequence sequence = call.sequences.at(place.index);
  const int tiles = row_tiles(sequence);
  const RowTile rows =
      RowTile::of(sequence, place.index, place.offset / tiles, tiles - 1 - place.offset % tiles);
  stages.fetch(call, rows, 0);

  const int first_row = warp * kBlockSize;
  const int positions[] = {rows.position(first_row + tile::pair_row(0)),
                           rows.position(first_row + tile::pair_row(1))};
  const int own_end = first_row < rows.rows ? rows.first_position + first_row + kBlockSize : 0;
  Fragment queries[kDepthBlocks];
  load_queries<T, Shape>(queries, call, rows, first_row);
  attention::RunningSoftmax softmax;
  Block output[kValueBlocks] = {};
#pragma unroll 1
  for (int first_key = 0; first_key < rows.end_key(); first_key += kKeys) {
    ptx::wait_for_copies();
    __syncthreads();
    if (first_key + kKeys < rows.end_key()) stages.fetch(call, rows, first_key + kKeys);
    if (first_key >= own_end) continue;
    const int half = stages.origin(first_key) / kTileSize;
    const int first_block = stages.origin(first_key) % kTileSize / kBlockSize;

    Block scores[kKeyBlocks] = {};
#pragma unroll
    for (int depth = 0; depth < kDepthBlocks; ++depth) {
      const tile::Tile& keys = stages.keys.tiles[depth / tile::kBlocks][half];
#pragma unroll
      for (int i = 0; i < kKeyBlocks; ++i) {
        tile::multiply_add<T>(scores[i], queries[depth],
                              tile::load(keys, first_block + i, depth % tile::kBlocks));
      }
    }
    hide_future(scores, positions, first_key);
    const attention::Rescale rescale = softmax.weigh(scores, call.scale * kLog2E);
    if (rescale.needed) attention::scale_rows(output, rescale.factors);
#pragma unroll
    for (int i = 0; i < kKeyBlocks; ++i) {
      const Fragment weights = tile::pack<T>(scores[i]);
#pragma unroll
      for (int column = 0; column < kValueBlocks; ++column) {
        const tile::Tile& values = stages.values.tiles[column / tile::kBlocks][half];
        tile::multiply_add<T>(
            output[column], weights,
            tile::load_transposed(values, first_block + i, column % tile::kBlocks));
      }
    }
  }
  __syncthreads();
  store_rows(softmax, output, *reinterpret_cast<Matrix<kDenseRows, kTileSize>*>(shared), first_row,
             rows.row_in<T>(call.output, first_row + tile::lane_id() % kBlockSize));
}

}  // namespace

void load_dense_portable() {
  for_each_dense_instance([]<class T, class Shape>(DenseInstance<T, Shape>) {
    load(dense_portable<T, Shape>, sizeof(Stages<Shape>));
  });
}

void launch_dense_portable(const Step& step, const Gpu& gpu, const DenseAttentionCall& call) {
  with_dense_instance(call, [&]<class T, class Shape>(DenseInstance<T, Shape>) {
    const Grid grid{kPaddingBlocks + most_row_tiles(call.sequences) * call.heads, kThreads,
                    sizeof(Stages<Shape>)};
    launch(step, gpu, dense_portable<T, Shape>, grid, call);
  });
}

}  // namespace attnkit::cuda::latent
