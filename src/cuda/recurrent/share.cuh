// What the recurrent kernels have in common: how a grid divides a call, and padding.
//
// The grid's z axis is the sequence and its y axis the key head. Along x lie that key head's value
// heads, its members, and within them the value channels, which never interact. Finding a block's
// data so takes no division, which a small batch would have to wait for.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/calls.hpp"
#include "cuda/elements.cuh"
#include "cuda/gpu.hpp"
#include "cuda/launch.hpp"
#include "cuda/tails.cuh"
#include "cuda/threads.cuh"

namespace attnkit::cuda {

__device__ __forceinline__ unsigned key_head() { return blockIdx.y; }

/// Rows as [tokens, key_heads, members, channels], with strides in bytes.
class HeadRows {
 public:
  HeadRows() = default;
  /// With one member, all value heads of a key head see the same data; likewise for channels.
  HeadRows(const Rows& rows, int members, bool has_channels)
      : data_(static_cast<char*>(rows.data)),
        token_stride_(rows.token_stride * size_of(rows.dtype)),
        key_head_stride_(rows.offset(0, members) * size_of(rows.dtype)),
        member_stride_(members > 1 ? rows.offset(0, 1) * size_of(rows.dtype) : 0),
        channel_stride_(has_channels ? size_of(rows.dtype) : 0),
        dtype_(rows.dtype) {}

  __device__ DType dtype() const { return dtype_; }
  __device__ std::uint64_t token_stride() const { return token_stride_; }

  __device__ char* address(unsigned row, unsigned member, unsigned channel) const {
    return data_ + row * token_stride_ + key_head() * key_head_stride_ + member * member_stride_ +
           channel * channel_stride_;
  }

  __device__ void store(unsigned row, unsigned member, unsigned channel, float value) const {
    store_float(address(row, member, channel), dtype_, 0, value);
  }

 private:
  char* data_ = nullptr;
  std::uint64_t token_stride_ = 0;
  std::uint64_t key_head_stride_ = 0;
  std::uint64_t member_stride_ = 0;
  std::uint32_t channel_stride_ = 0;
  DType dtype_ = DType::kF32;
};

/// One element of a HeadRows, which moves from row to row.
class Cursor {
 public:
  __device__ Cursor(const HeadRows& rows, unsigned member, unsigned channel)
      : rows_(rows), address_(rows.address(0, member, channel)) {}

  __device__ std::uintptr_t address() const { return reinterpret_cast<std::uintptr_t>(address_); }
  __device__ DType dtype() const { return rows_.dtype(); }

  __device__ void advance(unsigned rows) {
    address_ += rows * rows_.token_stride();
    __builtin_assume(__isGlobal(address_));
  }
  __device__ Bits load() const { return load_bits(address_, dtype(), 0); }
  /// Counting from the current row.
  __device__ char* in_row(int row) const {
    return address_ + row * static_cast<std::int64_t>(rows_.token_stride());
  }
  __device__ void store(float value) const { store_float(address_, dtype(), 0, value); }

 private:
  const HeadRows& rows_;
  char* address_;
};

struct Division {
  int heads_per_key;
  HeadRows output;
  bool skip_chunked;
  bool tails;  // it takes those of cuda/tails.cuh in place of the sequences, and has no output
  int first_sequence = 0;  // of this launch

  Division(const DeltaRuleCall& call, bool chunked, bool tails = false)
      : heads_per_key(call.value_heads / call.key_heads),
        output(call.output, heads_per_key, true),
        skip_chunked(chunked && !tails),
        tails(tails) {}

  __device__ int head(int member) const { return key_head() * heads_per_key + member; }
  __device__ int sequence() const { return first_sequence + blockIdx.z; }
};

/// A block's part of its sequence and key head.
struct Share {
  int member;
  int first_value;
  int values;
};

/// Runs `grid` for each sequence and key head. `params` has a Division named `division`.
template <class Params>
void launch_divided(const Step& step, const Gpu& gpu, void (*kernel)(Params), Grid grid,
                    const DeltaRuleCall& call, Params params) {
  constexpr int kMaxBlocksZ = 65535;
  const Sequences& sequences = call.sequences;
  const int count = params.division.tails
                        ? sequences.count * sequences.checkpoint_columns
                        : std::max(sequences.count, 1);  // without sequences, rows are still zeroed
  grid.blocks_y = call.key_heads;
  for (int& first = params.division.first_sequence; first < count; first += kMaxBlocksZ) {
    grid.blocks_z = std::min(count - first, kMaxBlocksZ);
    launch(step, gpu, kernel, grid, params);
  }
}

/// Zeroes the share's part of every `stride`-th row of [begin, end).
__device__ __forceinline__ void zero_rows(const HeadRows& output, const Share& share, int begin,
                                          int end, int stride) {
  const int warps = blockDim.x / kWarpLanes;
#pragma unroll 1
  for (int row = begin + threadIdx.x / kWarpLanes * stride; row < end; row += warps * stride) {
#pragma unroll 1
    for (int value = threadIdx.x % kWarpLanes; value < share.values; value += kWarpLanes) {
      output.store(row, share.member, share.first_value + value, 0);
    }
  }
}

/// Calls `step_through(sequence)` if the block's sequence has work for it, and zeroes the block's
/// part of the padding rows. kPlain is for kernels that are given neither drafts nor tails.
template <bool kPlain, class Body>
__device__ __forceinline__ void serve_sequence(const Sequences& sequences, const Division& division,
                                               const Share& share, const Body& step_through) {
  const bool tails = !kPlain && division.tails;
  if (sequences.count > 0) {
    const int index = division.sequence();
    const Sequence sequence = kPlain  ? sequences.at(index)
                              : tails ? tail_of(sequences, index)
                                      : sequence_with_drafts(sequences, index);
    if (sequence.padding) {
      zero_rows(division.output, share, sequence.begin, sequence.begin + sequence.length, 1);
    } else if (sequence.length > 0 && !(division.skip_chunked && is_chunked(sequence))) {
      step_through(sequence);
    }
  }
  if (tails) return;
  // Rows of no sequence are dealt out to the blocks of all sequences.
  const int first_row = sequences.boundary(0);
  const int end_row = sequences.boundary(sequences.count);
  if (first_row == 0 && end_row == sequences.rows) return;
  const int stride = max(sequences.count, 1);
  zero_rows(division.output, share, division.sequence(), first_row, stride);
  zero_rows(division.output, share, end_row + division.sequence(), sequences.rows, stride);
}

/// The first slot of a sequence, or -1, as a hint that may be out of date. The read bypasses L1, so
/// it can precede the wait for earlier kernels and leave no stale line for the real read.
__device__ __forceinline__ int peek_slot(const Sequences& sequences, int index) {
  const int slot = __ldcg(sequences.slots + index * sequences.slot_row_stride);
  return slot >= sequences.first_slot && slot < sequences.pool_slots ? slot : -1;
}

/// The slot that receives the state after the sequence's token `token`, or -1 if none does.
__device__ __forceinline__ int slot_after(const Sequences& sequences, const Division& division,
                                          const Sequence& sequence, int token) {
  if (sequence.speculative) return sequences.slot_at(division.sequence(), token);
  return token + 1 == sequence.length ? sequence.slot : -1;
}

/// Calls `save(slot)` for each checkpoint that follows the sequence's token `token`.
template <class Save>
__device__ __forceinline__ void save_checkpoints(const Sequences& sequences,
                                                 const Division& division, const Sequence& sequence,
                                                 int token, const Save& save) {
  if (sequences.checkpoint_columns == 0 || division.tails) return;
  for_each_save_point(sequences, division.sequence(), sequence, [&](const SavePoint& point) {
    if (point.length == token + 1) save(point.slot);
  });
}

}  // namespace attnkit::cuda
