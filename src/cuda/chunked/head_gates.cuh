// A chunk's gates under a head decay, and the decays between its tokens.
#pragma once

#include "cuda/chunked/prepare_solve.cuh"
#include "cuda/elements.cuh"

namespace attnkit::cuda::chunked {

struct HeadGates {
  float beta[kChunk];
  float log2_decay[kChunk];    // summed from the chunk's start through each token
  float to_block_end[kChunk];  // the decay from after each token to the end of its 16
};

/// One warp reads one head's gates, two tokens a lane.
class HeadGateReader {
 public:
  __device__ __forceinline__ HeadGateReader(const DeltaRuleCall& rule, int head)
      : rule_(rule),
        first_decay_(start_of(rule.decay, head)),
        first_beta_(start_of(rule.beta, head)),
        bias_(has_gate_weights(rule) ? rule.dt_bias[head] : 0),
        a_log_(load_a_log(rule, head)) {}

  /// Starts the loads.
  __device__ __forceinline__ void fetch(const Chunk& chunk) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = chunk.begin + min(2 * tile::lane_id() + i, chunk.length - 1);
      decay_[i] = load_bits(first_decay_, rule_.decay.dtype, row * rule_.decay.token_stride);
      beta_[i] = load_bits(first_beta_, rule_.beta.dtype, row * rule_.beta.token_stride);
    }
  }

  /// Returns the lane's share of `gates.log2_decay`.
  __device__ __forceinline__ float2 finish(const Chunk& chunk, HeadGates& gates) const {
    // Below this exp2 gives zero anyway, and a larger sum would cost later tokens their digits.
    constexpr float kUnderflow = -128;
    const int token = 2 * tile::lane_id();
    float decay[2] = {};
    with_decay_gate(rule_, decay_rate(a_log_), [&](auto gate) {
#pragma unroll
      for (int i = 0; i < 2; ++i) decay[i] = gate(widen(decay_[i], rule_.decay.dtype) + bias_);
    });
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool present = token + i < chunk.length;
      const float beta = write_strength(rule_, widen(beta_[i], rule_.beta.dtype));
      gates.beta[token + i] = present ? beta : 0;
      decay[i] = !present ? 0 : decay[i] < kUnderflow ? kUnderflow : decay[i];
    }
    float through = decay[0] + decay[1];
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const float earlier = __shfl_up_sync(tile::kWholeWarp, through, step);
      if (tile::lane_id() >= step) through += earlier;
    }
    const float before = __shfl_up_sync(tile::kWholeWarp, through, 1);
    const float2 sums = {decay[0] + (tile::lane_id() > 0 ? before : 0), through};
    *reinterpret_cast<float2*>(gates.log2_decay + token) = sums;
    const float end = __shfl_sync(tile::kWholeWarp, through, kBlockSize / 2 - 1, kBlockSize / 2);
    *reinterpret_cast<float2*>(gates.to_block_end + token) = {ptx::exp2(end - sums.x),
                                                              ptx::exp2(end - sums.y)};
    return sums;
  }

 private:
  __device__ static char* start_of(const Rows& rows, int head) {
    return address_of(rows.data, rows.dtype, rows.offset(0, head));
  }

  const DeltaRuleCall& rule_;
  char* first_decay_;
  char* first_beta_;
  float bias_;
  float a_log_;
  Bits decay_[2] = {};
  Bits beta_[2] = {};
};

/// The decays to a lane's two tokens. Those from an earlier block are split at its end, which saves
/// most of the exponentials.
class RowDecays {
 public:
  __device__ __forceinline__ RowDecays(const HeadGates& gates, int warp) {
    const float* own = gates.log2_decay + warp * kBlockSize;
    const float2 to = tile::load_rows(own);
    from_start_ = {ptx::exp2(to.x), ptx::exp2(to.y)};
    within_ = tile::elementwise([](float end, float start) { return ptx::exp2(end - start); },
                                tile::by_rows(to), tile::column_factors(own));
#pragma unroll
    for (int column = 0; column < kBlocks - 1; ++column) {
      const float from = gates.log2_decay[(column + 1) * kBlockSize - 1];
      from_block_[column] = {ptx::exp2(to.x - from), ptx::exp2(to.y - from)};
    }
  }

  __device__ float2 from_start() const { return from_start_; }

  /// From the end of block `column`, or from each token of the warp's own, times `rows`. Above the
  /// diagonal they can overflow.
  __device__ __forceinline__ Block from(int column, float2 rows = {1, 1}) const {
    if (column == kOnDiagonal) return within_ * tile::by_rows(rows);
    return tile::by_rows({from_block_[column].x * rows.x, from_block_[column].y * rows.y});
  }

  /// Decays a block of the warp's products, and zeroes what lies above the diagonal.
  __device__ __forceinline__ Block apply(const Block& products, int column, const HeadGates& gates,
                                         float2 rows = {1, 1}) const {
    const Block x = products * from(column, rows);
    if (column == kOnDiagonal) return lower_triangle(x);
    return x * tile::column_factors(gates.to_block_end + column * kBlockSize);
  }

 private:
  float2 from_start_;
  float2 from_block_[kBlocks - 1];
  Block within_;
};

}  // namespace attnkit::cuda::chunked
