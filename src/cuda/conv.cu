// The causal convolution, bound by reading its input and writing its output once.
//
// Only a sequence's first width - 1 tokens see its history. One kernel gives them, and the
// history's update, to a single thread per channel, so nothing can read a history that was already
// replaced. The other takes all remaining rows in tiles, reads nothing but the input, and zeroes
// padding. Drafts and checkpoints have kernels of their own.
#include <type_traits>

#include "cuda/conv_window.cuh"
#include "cuda/kernels.hpp"
#include "cuda/launch.hpp"
#include "cuda/tails.cuh"
#include "cuda/threads.cuh"

namespace attnkit::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kRowsInFlight = 4;

template <class Io>
constexpr int kWidthFor = std::is_same_v<Io, Scalar> ? kMaxConvWidth : kTunedConvWidth;

ATTNKIT_HOST_DEVICE int channel_blocks(const ConvCall& call, int channels_per_thread) {
  return ceil_div(call.heads * call.dim, kThreads * channels_per_thread);
}

// Tall tiles reload less, but a thread meets the sequences of its tile one after the other.
ATTNKIT_HOST_DEVICE int tile_rows(const Sequences& sequences) {
  return sequences.max_length <= kMaxSteppedLength ? 4 : 32;
}

// A thread's channels, from `first` on, and where they lie in row 0 of the input and output.
struct Channels {
  int first;
  std::int64_t input;
  std::int64_t output;

  __device__ Channels(const ConvCall& call, int per_thread)
      : first((blockIdx.x % channel_blocks(call, per_thread) * kThreads + threadIdx.x) *
              per_thread),
        input(call.input.offset(0, first / call.dim) + first % call.dim),
        output(call.output.offset(0, first / call.dim) + first % call.dim) {}

  __device__ float load(const ConvCall& call, std::int64_t row) const {
    return load_float(call.input.data, call.input.dtype, input + row * call.input.token_stride);
  }
};

template <int kWidth>
__global__ void __launch_bounds__(kThreads) conv_starts(const __grid_constant__ ConvCall call) {
  const Channels channel(call, 1);
  wait_for_earlier_kernels();
  if (channel.first >= call.heads * call.dim) return;
  const ConvPart& conv = call.conv;
  ConvWindow<kWidth> window;
  window.load_filter(conv, channel.first);
  const Sequence sequence = call.sequences.at(blockIdx.x / channel_blocks(call, 1));
  if (!sequence.live()) return;

  const auto load = [&](int token) {
    const std::int64_t row = sequence.begin + token;
    return load_bits(call.input.data, call.input.dtype,
                     channel.input + row * call.input.token_stride);
  };
  Bits raw = load(0);
  window.resume(conv, window.load_history(conv, sequence, channel.first));
  const int past = conv.width - 1;
  for (int token = 0; token < sequence.length;) {
    const float input = round_to(widen(raw, call.input.dtype), conv.history.dtype);
    const float output = window.convolve(conv, input);
    if (token < past) {
      const std::int64_t row = sequence.begin + token;
      store_float(call.output.data, call.output.dtype,
                  channel.output + row * call.output.token_stride, output);
    }
    if (sequence.speculative || token + 1 == sequence.length) {
      window.store_history(conv, sequence, token, channel.first);
    }
    // Of a plain sequence's later tokens, only those that stay in the history matter here.
    if (++token >= past && !sequence.speculative) token = max(token, sequence.length - past);
    if (token < sequence.length) raw = load(token);
  }
}

// It follows conv_tiles, which takes drafts for padding.
template <int kWidth>
__global__ void __launch_bounds__(kThreads) conv_drafts(const __grid_constant__ ConvCall call) {
  const Channels channel(call, 1);
  wait_for_earlier_kernels();
  if (channel.first >= call.heads * call.dim) return;
  const Sequence sequence =
      sequence_with_drafts(call.sequences, blockIdx.x / channel_blocks(call, 1));
  if (!sequence.live() || !sequence.speculative) return;
  const ConvPart& conv = call.conv;
  const Lineage lineage(call.sequences, sequence);
  const auto input_of = [&](int token) { return channel.load(call, sequence.begin + token); };
  ConvWindow<kWidth> window;
  window.load_filter(conv, channel.first);
  window.resume(conv, window.load_history(conv, sequence, channel.first));
  for (int token = 0; token < sequence.length; ++token) {
    if (lineage.parent(token) != token - 1) {
      window.branch(conv, sequence, lineage, token, channel.first, input_of);
    }
    const std::int64_t row = sequence.begin + token;
    store_float(call.output.data, call.output.dtype,
                channel.output + row * call.output.token_stride,
                window.convolve(conv, round_to(input_of(token), conv.history.dtype)));
    window.store_draft(conv, sequence, token, channel.first);
  }
}

struct HistoryParams {
  ConvCall call;
  bool before_tails;  // a chunked sequence's tails will convolve their own tokens
};

// It precedes whatever replaces the sequence's own history.
__global__ void __launch_bounds__(kThreads)
    save_histories(const __grid_constant__ HistoryParams params) {
  const ConvCall& call = params.call;
  const Channels channel(call, 1);
  const int index = blockIdx.x / channel_blocks(call, 1);
  wait_for_earlier_kernels();
  if (channel.first >= call.heads * call.dim) return;
  const Sequence sequence = call.sequences.at(index);
  const HistoryPool& pool = call.conv.history;
  const int past = call.conv.width - 1;
  for_each_save_point(call.sequences, index, sequence, [&](const SavePoint& point) {
    const bool has_tail = params.before_tails && is_chunked(sequence);
    const int length = has_tail ? scanned_length(sequence, point) : point.length;
#pragma unroll 1
    for (int row = 0; row < past; ++row) {
      float input = 0;
      if (length + row >= past) {
        input = channel.load(call, sequence.begin + length + row - past);
      } else if (!sequence.fresh) {
        input = load_float(pool.data, pool.dtype,
                           pool.offset(sequence.slot, length + row, channel.first));
      }
      store_float(pool.data, pool.dtype, pool.offset(point.slot, row, channel.first), input);
    }
  });
}

// The first sequence that ends after `row`, or `count` if there is none.
__device__ int find_sequence(const Sequences& sequences, int row) {
  return last_passing(sequences.count + 1, [&](int at) { return sequences.boundary(at) <= row; });
}

// Rows [begin, end), whose windows lie wholly within the input.
template <class Io>
__device__ void convolve_rows(const ConvCall& call, const Channels& channels, int begin, int end) {
  const ConvPart& conv = call.conv;
  const Rows& input = call.input;
  const Rows& output = call.output;
  const bool rounds = conv.history.dtype != input.dtype;
  const auto load = [&](std::int64_t row) {
    return Io::load(input.data, input.dtype, channels.input + row * input.token_stride);
  };
  ConvWindow<kWidthFor<Io>> windows[Io::kLength] = {};
#pragma unroll
  for (int i = 0; i < Io::kLength; ++i) windows[i].load_filter(conv, channels.first + i);

  // The rows before `begin` only fill the windows.
  const int first = begin - (conv.width - 1);
  typename Io::Raw raw[kRowsInFlight] = {};
#pragma unroll
  for (int j = 0; j < kRowsInFlight; ++j) {
    if (first + j < end) raw[j] = load(first + j);
  }
  for (int group = first; group < end; group += kRowsInFlight) {
#pragma unroll
    for (int j = 0; j < kRowsInFlight; ++j) {
      const std::int64_t row = group + j;
      float values[Io::kLength];
#pragma unroll
      for (int i = 0; i < Io::kLength; ++i) values[i] = Io::element(raw[j], input.dtype, i);
      if (row + kRowsInFlight < end) raw[j] = load(row + kRowsInFlight);
      if (rounds) {
#pragma unroll
        for (float& value : values) value = round_to(value, conv.history.dtype);
      }
#pragma unroll
      for (int i = 0; i < Io::kLength; ++i) values[i] = windows[i].convolve(conv, values[i]);
      if (row < begin || row >= end) continue;
      Io::store(output.data, output.dtype, channels.output + row * output.token_stride, values);
    }
  }
}

template <class Io>
__global__ void __launch_bounds__(kThreads, 4) conv_tiles(const __grid_constant__ ConvCall call) {
  const Sequences& sequences = call.sequences;
  const Channels channels(call, Io::kLength);
  int row = blockIdx.x / channel_blocks(call, Io::kLength) * tile_rows(sequences);
  const int tile_end = min(row + tile_rows(sequences), sequences.rows);
  wait_for_earlier_kernels();
  if (channels.first >= call.heads * call.dim) return;

  const auto zero_until = [&](int end) {
    const float zeros[Io::kLength] = {};
#pragma unroll 1
    for (; row < end; ++row) {
      Io::store(call.output.data, call.output.dtype,
                channels.output + row * call.output.token_stride, zeros);
    }
  };
  for (int index = find_sequence(sequences, row); index < sequences.count && row < tile_end;
       ++index) {
    const Sequence sequence = sequences.at(index);
    const int end = min(sequence.begin + sequence.length, tile_end);
    zero_until(sequence.padding ? end : min(sequence.begin, end));
    const int begin = max(row, sequence.begin + call.conv.width - 1);
    if (begin < end) convolve_rows<Io>(call, channels, begin, end);
    row = max(row, end);
  }
  zero_until(tile_end);
}

}  // namespace

void load_conv_kernels() {
  for_each_access([]<class Io>(Io) {
    load(conv_starts<kWidthFor<Io>>);
    load(conv_drafts<kWidthFor<Io>>);
    load(conv_tiles<Io>);
  });
  load(save_histories);
}

void run_save_histories(const Step& step, const Gpu& gpu, const ConvCall& call, bool before_tails) {
  if (call.sequences.checkpoint_columns == 0) return;
  launch(step, gpu, save_histories,
         {std::int64_t{call.sequences.count} * channel_blocks(call, 1), kThreads},
         HistoryParams{call, before_tails});
}

void run_conv(const Step& step, const Gpu& gpu, const ConvCall& call, Access access) {
  const auto run = [&]<class Io>(Io) {
    const std::int64_t tiles = ceil_div(call.sequences.rows, tile_rows(call.sequences));
    const std::int64_t sequences = call.sequences.count;
    launch(step, gpu, conv_tiles<Io>, {tiles * channel_blocks(call, Io::kLength), kThreads}, call);
    const Grid by_sequence{sequences * channel_blocks(call, 1), kThreads};
    launch(step, gpu, conv_starts<kWidthFor<Io>>, by_sequence, call);
    if (call.sequences.drafts) launch(step, gpu, conv_drafts<kWidthFor<Io>>, by_sequence, call);
  };
  run_save_histories(step, gpu, call, false);
  access == Access::kVector ? with_vector(call.input.dtype, run) : run(Scalar());
}

}  // namespace attnkit::cuda
