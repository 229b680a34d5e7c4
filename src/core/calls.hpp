// Checked arguments as plain data: what a back end receives, and can hand to a GPU kernel as is.
// attnkit/ops.hpp gives their meaning. Strides count elements. Pointers are aligned to one element
// and no further. While planning they may be null, so no choice may depend on a null test.
#pragma once

#include <cstdint>

#include "attnkit/ops.hpp"
#include "core/sequences.hpp"

namespace attnkit {

/// Activations as [tokens, groups, heads_per_group, dim], with dim contiguous.
struct Rows {
  void* data = nullptr;
  std::int64_t token_stride = 0;
  std::int64_t group_stride = 0;
  std::int64_t head_stride = 0;
  int heads_per_group = 1;
  DType dtype = DType::kF32;

  static Rows contiguous(void* data, DType dtype, int heads, int dim) {
    return {data, std::int64_t{heads} * dim, dim, 0, 1, dtype};
  }

  ATTNKIT_HOST_DEVICE std::int64_t offset(std::int64_t token, int head) const {
    if (heads_per_group == 1) return token * token_stride + head * group_stride;
    return token * token_stride + (head / heads_per_group) * group_stride +
           (head % heads_per_group) * head_stride;
  }
};

/// [slots, rows, channels].
struct HistoryPool {
  void* data = nullptr;
  std::int64_t slot_stride = 0;
  std::int64_t row_stride = 0;
  std::int64_t channel_stride = 0;
  DType dtype = DType::kF32;

  ATTNKIT_HOST_DEVICE std::int64_t offset(int slot, int row, int channel) const {
    return slot * slot_stride + row * row_stride + channel * channel_stride;
  }
};

/// [slots, value_heads, value_dim, key_dim]; value_stride or key_stride is 1.
struct StatePool {
  void* data = nullptr;
  std::int64_t slot_stride = 0;
  std::int64_t head_stride = 0;
  std::int64_t value_stride = 0;
  std::int64_t key_stride = 0;
  DType dtype = DType::kF32;

  ATTNKIT_HOST_DEVICE std::int64_t offset(int slot, int head, int value, int key) const {
    return slot * slot_stride + head * head_stride + value * value_stride + key * key_stride;
  }
};

/// [slots, value_heads, rows, width], contiguous within a slot. core/ring.hpp says what it holds.
struct RingPool {
  void* data = nullptr;
  std::int64_t slot_stride = 0;
  int rows = 0;  // 0 if the call has no ring
  int width = 0;
  DType dtype = DType::kF32;  // or fp64, on the reference

  ATTNKIT_HOST_DEVICE bool exists() const { return rows > 0; }
  ATTNKIT_HOST_DEVICE std::int64_t offset(int slot, int head, int row) const {
    return slot * slot_stride + (std::int64_t{head} * rows + row) * width;
  }
};

constexpr int kMaxConvWidth = 16;
constexpr int kMaxHeadDim = 512;

/// One convolution's weights and pool. Channel head * dim + i is entry i of that head.
struct ConvPart {
  const float* weight = nullptr;  // [channels, width]
  const float* bias = nullptr;    // [channels], or null for none
  HistoryPool history;
  int width = 0;
  bool silu = true;
};

struct ConvCall {
  Sequences sequences;
  int heads = 0;
  int dim = 0;
  Rows input;
  Rows output;  // of the input's type
  ConvPart conv;
};

struct DeltaRuleCall {
  Sequences sequences;
  int key_heads = 0;
  int value_heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  Rows q, k, v, output;  // of one type
  Rows decay, beta;      // each of that type or fp32; dim is 1, or key_dim for a channel decay
  const float* a_log = nullptr;
  const float* dt_bias = nullptr;
  float lower_bound = 0;
  ops::DecayGate decay_gate = ops::DecayGate::kSoftplus;
  bool per_channel = false;
  bool beta_sigmoid = true;
  StatePool state;
  RingPool ring;
};

/// Added to the sum of squares of q and of k.
constexpr double kL2NormEpsilon = 1e-6;

struct NormPart {
  Rows gate;  // of the activations' type
  const float* weight = nullptr;
  float epsilon = 0;
  ops::GateActivation activation = ops::GateActivation::kSilu;
};

struct NormCall {
  int rows = 0;
  int heads = 0;
  int dim = 0;
  Rows input, output;  // of one type, and possibly the same
  NormPart norm;
};

struct MixerCall {
  DeltaRuleCall rule;
  ConvPart q_conv, k_conv, v_conv;  // of one width and activation
  NormPart norm;
};

}  // namespace attnkit
