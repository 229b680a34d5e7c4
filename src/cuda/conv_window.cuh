#pragma once

#include "core/calls.hpp"
#include "core/drafts.hpp"
#include "cuda/elements.cuh"
#include "cuda/gates.cuh"

namespace attnkit::cuda {

/// One channel's filter and latest inputs. A filter narrower than kWidth uses the
/// last entries.
template <int kWidth>
class alignas(16) ConvWindow {
 public:
  static constexpr int kPast = kWidth - 1;

  struct History {
    Bits rows[kPast] = {};
  };

  static __device__ void prefetch(const ConvPart& conv, int slot, int channel) {
    ptx::prefetch_l2(conv.weight + std::int64_t{channel} * conv.width);
    const HistoryPool& pool = conv.history;
#pragma unroll 1
    for (int row = 0; row + 1 < conv.width; ++row) {
      ptx::prefetch_l2(address_of(pool.data, pool.dtype, pool.offset(slot, row, channel)));
    }
  }

  __device__ void load_filter(const ConvPart& conv, int channel) {
    const float* weights = conv.weight + std::int64_t{channel} * conv.width;
    if (kWidth == 4 && conv.width == 4 &&
        reinterpret_cast<std::uintptr_t>(conv.weight) % sizeof(float4) == 0) {
      *reinterpret_cast<float4*>(taps_) = *reinterpret_cast<const float4*>(weights);
    } else {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) taps_[i] = i >= unused(conv) ? weights[i - unused(conv)] : 0;
    }
    bias_ = conv.bias != nullptr ? conv.bias[channel] : 0;
  }

  static __device__ History load_history(const ConvPart& conv, const Sequence& sequence,
                                         int channel) {
    const HistoryPool& pool = conv.history;
    const std::int64_t first =
        pool.offset(sequence.slot, sequence.resume_row - unused(conv), channel);
    History history;
#pragma unroll
    for (int i = 0; i < kPast; ++i) {
      if (sequence.fresh || i < unused(conv)) continue;
      history.rows[i] = load_bits(pool.data, pool.dtype, first + i * pool.row_stride);
    }
    return history;
  }

  __device__ void resume(const ConvPart& conv, const History& history) {
#pragma unroll
    for (int i = 0; i < kPast; ++i) past_[i] = widen(history.rows[i], conv.history.dtype);
  }

  /// Takes the next input, already rounded to the history's type, and returns its output.
  __device__ float convolve(const ConvPart& conv, float input) {
    float sum = bias_;
#pragma unroll
    for (int i = 0; i < kPast; ++i) {
      if (i >= unused(conv)) sum = fmaf(taps_[i], past_[i], sum);
    }
    sum = fmaf(taps_[kPast], input, sum);
#pragma unroll
    for (int i = 0; i < kPast; ++i) past_[i] = i + 1 < kPast ? past_[i + 1] : input;
    return silu_if(conv.silu, sum);
  }

  /// Stores the inputs up to the sequence's token `token`: from row 0, or for a speculative
  /// sequence from row `token`, where the next call finds them if that token is the last one kept.
  __device__ void store_history(const ConvPart& conv, const Sequence& sequence, int token,
                                int channel) const {
    const HistoryPool& pool = conv.history;
    const int row = sequence.speculative ? token : 0;
    const std::int64_t first = pool.offset(sequence.slot, row - unused(conv), channel);
#pragma unroll
    for (int i = 0; i < kPast; ++i) {
      if (row + i < unused(conv)) continue;
      store_float(pool.data, pool.dtype, first + i * pool.row_stride, past_[i]);
    }
  }

  /// Takes the ancestors of `token` as the latest inputs. `input_of` loads those within the call.
  template <class InputOf>
  __device__ void branch(const ConvPart& conv, const Sequence& sequence, const Lineage& lineage,
                         int token, int channel, const InputOf& input_of) {
    const HistoryPool& pool = conv.history;
#pragma unroll
    for (int i = kPast - 1; i >= 0; --i) {
      if (i < unused(conv)) continue;
      token = lineage.parent(token);
      if (token >= 0) {
        past_[i] = round_to(input_of(token), pool.dtype);
      } else {
        const std::int64_t at = pool.offset(sequence.slot, conv.width - 1 + token, channel);
        past_[i] = sequence.fresh ? 0 : load_float(pool.data, pool.dtype, at);
      }
    }
  }

  /// Stores the latest input where a commit finds it. A fresh sequence's history becomes zeros.
  __device__ void store_draft(const ConvPart& conv, const Sequence& sequence, int token,
                              int channel) const {
    const HistoryPool& pool = conv.history;
    const int own_row = conv.width - 1 + token;
#pragma unroll 1
    for (int row = sequence.fresh && token == 0 ? 0 : own_row; row <= own_row; ++row) {
      store_float(pool.data, pool.dtype, pool.offset(sequence.slot, row, channel),
                  row == own_row ? past_[kPast - 1] : 0);
    }
  }

 private:
  static __device__ int unused(const ConvPart& conv) { return kWidth - conv.width; }

  float taps_[kWidth];
  float past_[kPast];
  float bias_;
};

}  // namespace attnkit::cuda
