// Moves a scan block's rows: values into shared memory, and outputs out of the same tiles, through
// the gated norm in a mixer. A thread keeps the same pieces for both, so it can refill them as soon
// as it has drained them.
#pragma once

#include "cuda/chunked/scan_state.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/threads.cuh"

namespace attnkit::cuda::chunked {

/// The norm's sums of squares, for a block that holds all channels of its head.
struct WholeHead {
  __device__ void share(int /*row*/, float /*squares*/) const {}
  __device__ float others(int /*row*/) const { return 0; }
};

template <class T, int kSlabs, int kThreads>
class RowMover {
 public:
  using Slabs = Tile[kSlabs];

  __device__ __forceinline__ RowMover(const Plan& plan, const ScanTask& task)
      : plan_(plan), piece_(threadIdx.x % kPieces), first_row_(threadIdx.x % kThreads / kPieces) {
    const int channel = task.first_value + piece_ * kPieceSize;
    const bool present = channel < plan.call.rule.value_dim;
    length_ = present && !task.is_map ? task.sequence.length : 0;
    const auto start = [&](const Rows& rows) {
      return static_cast<T*>(rows.data) + rows.offset(task.sequence.begin, task.head) +
             (present ? channel : 0);
    };
    values_ = start(plan.values);
    output_ = start(plan.call.rule.output);
    gate_ = start(plan.call.norm.gate);
    weight_ = plan.mixer && present ? tile::load_floats(plan.call.norm.weight + channel) : Piece{};
  }

  /// Starts copying the chunk's values, with zeros past the end.
  __device__ __forceinline__ void fetch_values(int chunk, Slabs& slabs) const {
    for_each_row(values_, plan_.values, chunk, [&](int i, const T* row, bool present) {
      ptx::copy_async(&piece(slabs, i), row, present);
    });
    if (!plan_.mixer) return;
    for_each_row(gate_, plan_.call.norm.gate, chunk, [](int /*i*/, const T* row, bool present) {
      if (present) ptx::prefetch_l2(row);
    });
  }

  /// Starts loading what `store_output` needs, so that it can be called ahead of a wait.
  __device__ __forceinline__ void fetch_gates(int chunk) {
    if (!plan_.mixer) return;
    for_each_row(gate_, plan_.call.norm.gate, chunk, [&](int i, const T* row, bool present) {
      gates_[i] = tile::load_piece(row, present);
    });
  }

  template <class Head>
  __device__ __forceinline__ void store_output(int chunk, Slabs& slabs, const Head& head) const {
    const Rows& output = plan_.call.rule.output;
    if (!plan_.mixer) {
      for_each_row(output_, output, chunk, [&](int i, T* row, bool present) {
        ptx::store_if(present, row, piece(slabs, i));
      });
      return;
    }
    float squares[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const Piece x = tile::unpack<T>(piece(slabs, i));
      squares[i] = sum_lanes(tile::dot(x, x), kPieces);
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (piece_ == 0) head.share(row_in_chunk(i), squares[i]);
    }
    const float fraction = ptx::reciprocal(static_cast<float>(plan_.call.rule.value_dim));
    for_each_row(output_, output, chunk, [&](int i, T* row, bool present) {
      const Piece x = gated(tile::unpack<T>(piece(slabs, i)), tile::unpack<T>(gates_[i]));
      const float mean_square = (squares[i] + head.others(row_in_chunk(i))) * fraction;
      const float scale = ptx::reciprocal_sqrt(mean_square + plan_.call.norm.epsilon);
      ptx::store_if(present, row, tile::pack<T>(x * tile::splat(scale)));
    });
  }

 private:
  static constexpr int kPieces = kSlabs * kRowPieces;  // in a row
  static constexpr int kRowStep = kThreads / kPieces;
  static constexpr int kRows = kChunk / kRowStep;  // of each thread

  __device__ int row_in_chunk(int i) const { return static_cast<int>(first_row_) + i * kRowStep; }

  template <class Pointer, class Visit>
  __device__ __forceinline__ void for_each_row(Pointer start, const Rows& rows, int chunk,
                                               Visit visit) const {
    const int token = chunk * kChunk + static_cast<int>(first_row_);
    Pointer row = start + token * rows.token_stride;
#pragma unroll
    for (int i = 0; i < kRows; ++i, row += kRowStep * rows.token_stride) {
      visit(i, row, i * kRowStep < length_ - token);
    }
  }

  __device__ uint4& piece(Slabs& slabs, int i) const {
    return slabs[piece_ / kRowPieces].piece(row_in_chunk(i), piece_ % kRowPieces);
  }

  __device__ __forceinline__ Piece gated(Piece x, const Piece& gate) const {
#pragma unroll
    for (int i = 0; i < kPieceSize; ++i) {
      x.at[i] =
          normalize(x.at[i], weight_.at[i] * activate(gate.at[i], plan_.call.norm.activation));
    }
    return x;
  }

  const Plan& plan_;
  unsigned piece_;
  unsigned first_row_;
  int length_;
  const T* values_;
  const T* gate_;
  T* output_;
  Piece weight_;
  uint4 gates_[kRows];
};

}  // namespace attnkit::cuda::chunked
