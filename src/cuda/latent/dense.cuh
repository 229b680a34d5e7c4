// What dense attention's two tensor-core kernels share. A block attends with 128 tokens of one head
// at a time, 16 to a warp. A key is its head's own channels followed by the shared rotary ones.
#pragma once

#include "core/sparse_rules.hpp"
#include "cuda/attention/scores.cuh"
#include "cuda/attention/work.cuh"
#include "cuda/latent/kernels.hpp"

namespace attnkit::cuda::latent {

using attention::Matrix;
using tile::Block;
using tile::Fragment;
using tile::kBlockSize;
using tile::kTileSize;

constexpr int kDenseRows = 128;
constexpr int kDenseWarps = kDenseRows / kBlockSize;

template <class T, class Shape>
struct DenseInstance {};

template <class Body>
void with_dense_instance(const DenseAttentionCall& call, const Body& body) {
  const auto with_type = [&]<class T>(T /*type*/) {
    GlmHead::fits(call) ? body(DenseInstance<T, GlmHead>())
                        : body(DenseInstance<T, DeepSeekHead>());
  };
  call.q.dtype == DType::kF16 ? with_type(__half{}) : with_type(__nv_bfloat16{});
}

template <class Body>
void for_each_dense_instance(const Body& body) {
  body(DenseInstance<__nv_bfloat16, DeepSeekHead>());
  body(DenseInstance<__nv_bfloat16, GlmHead>());
  body(DenseInstance<__half, DeepSeekHead>());
  body(DenseInstance<__half, GlmHead>());
}

__device__ __forceinline__ int row_tiles(const PagedSequence& sequence) {
  return sequence.live() ? ceil_div(sequence.length, kDenseRows) : 0;
}

/// No batch has more row tiles in a head.
inline std::int64_t most_row_tiles(const PagedSequences& sequences) {
  return sequences.rows / kDenseRows + std::min(sequences.count, sequences.rows);
}

struct RowTile {
  int sequence = 0;
  int head = 0;
  int first_row = 0;
  int first_position = 0;
  int rows = 0;  // none if there is no such tile

  __device__ __forceinline__ static RowTile of(const PagedSequence& sequence, int index, int head,
                                               int number) {
    const int first = number * kDenseRows;
    return {index, head, sequence.begin + first, sequence.past + first,
            min(sequence.length - first, kDenseRows)};
  }

  __device__ __forceinline__ int end_key() const { return first_position + rows; }

  /// Rows past the end see no key, so that what they hold cannot sway their warp's softmax.
  __device__ __forceinline__ int position(int row) const {
    return row < rows ? first_position + row : -1;
  }

  /// Null past the end.
  template <class T>
  __device__ __forceinline__ T* row_in(const Rows& tensor, int row) const {
    if (row >= rows) return nullptr;
    return static_cast<T*>(tensor.data) + (first_row + row) * tensor.token_stride +
           head * tensor.group_stride;
  }
};

/// For a lane's two positions. Only the last tiles of a row tile need it.
template <int kCount>
__device__ __forceinline__ void hide_future(Block (&scores)[kCount], const int (&positions)[2],
                                            int first_key) {
  const int last_key = first_key + kCount * kBlockSize - 1;
  if (!__any_sync(tile::kWholeWarp, min(positions[0], positions[1]) < last_key)) return;
  const int origin = first_key + tile::pair_column(0);
  const int newest[] = {positions[0] - origin, positions[1] - origin};
  attention::for_each_value(scores, [&](float& score, int half, int column) {
    if (column > newest[half]) score = -INFINITY;
  });
}

/// Normalises and stores a warp's rows, 64 columns at a time through its own rows of `scratch`.
/// Lane i names the destination of row i % 16, or null.
template <class T, int kCount>
__device__ __forceinline__ void store_rows(const attention::RunningSoftmax& softmax,
                                           Block (&output)[kCount],
                                           Matrix<kDenseRows, kTileSize>& scratch, int first_row,
                                           T* to) {
  float log_sums[2];
  softmax.normalize(output, 1, log_sums);
#pragma unroll
  for (int first = 0; first < kCount; first += tile::kBlocks) {
    const Block panel[] = {output[first], output[first + 1], output[first + 2], output[first + 3]};
    attention::scatter_rows<T>(panel, scratch, first_row,
                               to == nullptr ? nullptr : to + first * kBlockSize);
    __syncwarp();
  }
}

/// The output of rows that belong to no live sequence. `warps` whole warps share the work.
template <class Shape>
__device__ __forceinline__ void zero_padding(const DenseAttentionCall& call, int warp, int warps) {
  constexpr int kPieces = Shape::kValueDim / tile::kPieceSize;
  const int lane = tile::lane_id();
  for (int first = warp; first < call.sequences.rows; first += warps * kWarpLanes) {
    const int own = first + lane * warps;
    const bool padding = own < call.sequences.rows && !place_of(call.sequences, own).live();
    for (unsigned left = __ballot_sync(tile::kWholeWarp, padding); left != 0; left &= left - 1) {
      auto* row = static_cast<std::uint16_t*>(call.output.data) +
                  (first + (__ffs(left) - 1) * warps) * call.output.token_stride;
#pragma unroll 1
      for (int i = lane; i < call.heads * kPieces; i += kWarpLanes) {
        reinterpret_cast<uint4*>(row + i / kPieces * call.output.group_stride)[i % kPieces] = {};
      }
    }
  }
}

}  // namespace attnkit::cuda::latent
