// Moves a scan block's rows: values into shared memory, and outputs out of the same tiles, through
// the gated norm in a mixer. A thread keeps the same pieces for both, so it can refill them as soon
// as it has drained them.
#pragma once

#include "cuda/chunked/scan_state.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/threads.cuh"

namespace attnkit::cuda::chunked {

template <class T, int kSlabs, int kThreads>
class RowMover {
  static constexpr int kPieces = kSlabs * kRowPieces;  // in a row
  static constexpr int kRowStep = kThreads / kPieces;
  static constexpr int kRows = kChunk / kRowStep;  // of each thread

 public:
  using Slabs = Tile[kSlabs];

  /// The thread's outputs before they are normed, and their rows' sums of squares in this block.
  struct Gated {
    Piece rows[kRows];
    float squares[kRows];
  };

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

  /// For a block that holds all channels of its head, or without a norm.
  __device__ __forceinline__ void store_output(int chunk, Slabs& slabs) const {
    if (plan_.mixer) return store_normed(chunk, gate(slabs), [](int /*row*/) { return 0.0F; });
    for_each_row(output_, plan_.call.rule.output, chunk, [&](int i, T* row, bool present) {
      ptx::store_if(present, row, piece(slabs, i));
    });
  }

  /// The norm's first half, after which the slabs and the gates are free.
  __device__ __forceinline__ Gated gate(Slabs& slabs) const {
    Gated gated;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const Piece x = tile::unpack<T>(piece(slabs, i));
      const Piece gate = tile::unpack<T>(gates_[i]);
      gated.squares[i] = sum_lanes(tile::dot(x, x), kPieces);
#pragma unroll
      for (int j = 0; j < kPieceSize; ++j) {
        gated.rows[i].at[j] =
            x.at[j] * weight_.at[j] * activate(gate.at[j], plan_.call.norm.activation);
      }
    }
    return gated;
  }

  /// One thread of each row calls `send(row, squares)`.
  template <class Send>
  __device__ __forceinline__ void share_squares(const Gated& gated, const Send& send) const {
    if (piece_ != 0) return;
#pragma unroll
    for (int i = 0; i < kRows; ++i) send(row_in_chunk(i), gated.squares[i]);
  }

  /// `others(row)` is the sum of squares over the head's channels in another block.
  template <class Others>
  __device__ __forceinline__ void store_normed(int chunk, const Gated& gated,
                                               const Others& others) const {
    const float fraction = ptx::reciprocal(static_cast<float>(plan_.call.rule.value_dim));
    for_each_row(output_, plan_.call.rule.output, chunk, [&](int i, T* row, bool present) {
      const float mean_square = (gated.squares[i] + others(row_in_chunk(i))) * fraction;
      const float scale = ptx::reciprocal_sqrt(mean_square + plan_.call.norm.epsilon);
      ptx::store_if(present, row, tile::pack<T>(gated.rows[i] * tile::splat(scale)));
    });
  }

 private:
  __device__ int row_in_chunk(int i) const { return static_cast<int>(first_row_) + i * kRowStep; }

  template <class Pointer, class Visit>
  __device__ __forceinline__ void for_each_row(Pointer start, const Rows& rows, int chunk,
                                               Visit visit) const {
    // Unsigned and in bytes, an address takes two instructions.
    const unsigned token = chunk * kChunk + first_row_;
    const std::uint64_t stride = rows.token_stride * sizeof(T);
    const std::uint64_t row = reinterpret_cast<std::uintptr_t>(start) + token * stride;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      visit(i, reinterpret_cast<Pointer>(row + i * kRowStep * stride),
            i * kRowStep < length_ - static_cast<int>(token));
    }
  }

  __device__ uint4& piece(Slabs& slabs, int i) const {
    return slabs[piece_ / kRowPieces].piece(row_in_chunk(i), piece_ % kRowPieces);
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
