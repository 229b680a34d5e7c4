// Moves a scan block's rows: values into shared memory, and outputs out of the same tiles, through
// the gated norm in a mixer. A thread keeps the same pieces for both, so it can refill them as soon
// as it has drained them.
#pragma once

#include "cuda/chunked/scan_state.cuh"
#include "cuda/ptx/async_copy.cuh"

namespace attnkit::cuda::chunked {

template <class T, int kSlabs, int kThreads>
class RowMover {
 public:
  using Slabs = Tile[kSlabs];

  __device__ __forceinline__ RowMover(const Plan& plan, const ScanTask& task, int thread)
      : plan_(plan), piece_(thread % kPieces), first_row_(thread / kPieces) {
    const int channel = task.first_value + piece_ * kPieceSize;
    const bool present = channel < plan.call.rule.value_dim;
    length_ = present ? task.sequence.length : 0;
    const auto start = [&](const Rows& rows) {
      return static_cast<T*>(rows.data) + rows.offset(task.sequence.begin, task.head) +
             (present ? channel : 0);
    };
    values_ = start(plan.values);
    output_ = start(plan.call.rule.output);
    gate_ = start(plan.call.norm.gate);
    weight_ = normed() && present ? tile::load_floats(plan.call.norm.weight + channel) : Piece{};
  }

  /// Starts copying the chunk's values, with zeros past the end.
  __device__ __forceinline__ void fetch_values(int chunk, Slabs& slabs) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const bool wanted = token(chunk, i) < length_;
      ptx::copy_async(&piece(slabs, i),
                      values_ + (wanted ? token(chunk, i) : 0) * plan_.values.token_stride, wanted);
    }
  }

  /// Starts loading what `store_output` needs, so that it can be called ahead of a wait.
  __device__ __forceinline__ void fetch_gates(int chunk) {
    if (!normed()) return;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      gates_[i] = tile::load_piece(gate_ + token(chunk, i) * plan_.call.norm.gate.token_stride,
                                   token(chunk, i) < length_);
    }
  }

  __device__ __forceinline__ void store_output(int chunk, Slabs& slabs) const {
    const auto store_all = [&](auto finish) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const uint4 result = finish(piece(slabs, i), gates_[i]);
        if (token(chunk, i) >= length_) continue;
        *reinterpret_cast<uint4*>(output_ + token(chunk, i) * plan_.call.rule.output.token_stride) =
            result;
      }
    };
    if (normed()) {
      store_all([&](const uint4& x, const uint4& gate) { return gated_norm(x, gate); });
    } else {
      store_all([](const uint4& x, const uint4& /*gate*/) { return x; });
    }
  }

 private:
  static constexpr int kPieces = kSlabs * kRowPieces;  // in a row
  static constexpr int kRowStep = kThreads / kPieces;
  static constexpr int kRows = kChunk / kRowStep;  // of each thread

  // The plan gives a mixer's blocks whole heads.
  __device__ bool normed() const { return kSlabs == kMaxSlabs && plan_.mixer; }
  __device__ int token(int chunk, int i) const {
    return chunk * kChunk + first_row_ + i * kRowStep;
  }
  __device__ uint4& piece(Slabs& slabs, int i) const {
    return slabs[piece_ / kRowPieces].piece(first_row_ + i * kRowStep, piece_ % kRowPieces);
  }

  __device__ __forceinline__ uint4 gated_norm(const uint4& bits, const uint4& gate_bits) const {
    const NormPart& norm = plan_.call.norm;
    Piece x = tile::unpack<T>(bits);
    const Piece gate = tile::unpack<T>(gate_bits);
    const float mean_square = tile::sum_lanes<kPieces>(tile::dot(x, x)) *
                              ptx::reciprocal(static_cast<float>(plan_.call.rule.value_dim));
    x = x * weight_ * tile::splat(ptx::reciprocal_sqrt(mean_square + norm.epsilon));
#pragma unroll
    for (int i = 0; i < kPieceSize; ++i) {
      float opening = sigmoid(gate.at[i]);
      if (norm.activation == ops::GateActivation::kSilu) opening *= gate.at[i];
      if (x.at[i] != 0) x.at[i] *= opening;
    }
    return tile::pack<T>(x);
  }

  const Plan& plan_;
  int piece_;
  int first_row_;
  int length_;
  const T* values_;
  const T* gate_;
  T* output_;
  Piece weight_;
  uint4 gates_[kRows];
};

}  // namespace attnkit::cuda::chunked
