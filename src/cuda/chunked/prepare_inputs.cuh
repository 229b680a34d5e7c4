// How the prepare kernel reads q, k and v, with the convolution and the L2 norm. A thread owns one
// piece, eight channels, of eight consecutive tokens, so a warp owns one block of 16 tokens. Raw
// rows are copied into the tiles that their results replace, which keeps them all in flight at
// once.
#pragma once

#include "cuda/chunked/chunks.cuh"
#include "cuda/chunked/factors.cuh"
#include "cuda/chunked/scalars.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/threads.cuh"

namespace attnkit::cuda::chunked {

constexpr int kPrepareThreads = 128;
constexpr int kHeadPieces = kKeyDim / kPieceSize;
constexpr int kThreadTokens = kChunk * kHeadPieces / kPrepareThreads;
constexpr int kHalo = kConvWidth - 1;
static_assert(kMaxSteppedLength >= kHalo, "a chunked sequence must fill its own history");

/// A block may hold several teams of `kPrepareThreads`. These count within the thread's own.
__device__ __forceinline__ int prepare_thread() {
  return static_cast<int>(tile::thread_id() % kPrepareThreads);
}
__device__ __forceinline__ int prepare_warp() { return tile::warp_id() % kBlocks; }
__device__ __forceinline__ void sync_preparers() {
  ptx::sync_threads(1 + static_cast<int>(threadIdx.x / kPrepareThreads), kPrepareThreads);
}

__device__ __forceinline__ int thread_piece() { return prepare_thread() % kHeadPieces; }
__device__ __forceinline__ int thread_first_token() {
  return prepare_thread() / kHeadPieces * kThreadTokens;
}

/// A [tokens, key channels] matrix.
using HeadTiles = Tile[kKeyTiles];

__device__ __forceinline__ uint4& piece_of(HeadTiles& tiles, int token, unsigned piece) {
  return tiles[piece / kRowPieces].piece(token, static_cast<int>(piece % kRowPieces));
}

/// The thread's piece of its token number `i`.
__device__ __forceinline__ uint4& own_piece(HeadTiles& tiles, int i) {
  return piece_of(tiles, thread_first_token() + i, thread_piece());
}

/// Warp w owns tokens 16w to 16w + 15: block row w of each tile.
struct PrepareTiles {
  HeadTiles queries;  // later Z on its way out
  HeadTiles keys;     // for a channel decay, later decayed to the end of their block
  HeadTiles spare;    // raw values and decays; later the system, and P on its way out

  __device__ Tile& system() { return spare[0]; }
  __device__ Tile& attention() { return spare[1]; }
};

/// Where the thread's share of one head lies in global memory.
template <class T>
class OwnRows {
 public:
  __device__ OwnRows(const Chunk& chunk, const Rows& rows, int head, int dim)
      : stride_(rows.token_stride),
        first_(static_cast<T*>(rows.data) + rows.offset(chunk.begin + thread_first_token(), head) +
               thread_piece() * kPieceSize),
        count_(thread_piece() * kPieceSize < dim ? chunk.length - thread_first_token() : 0) {}

  __device__ int count() const { return count_; }
  __device__ bool has(int i) const { return i < count_; }
  /// Any row of the sequence, counted from the thread's first.
  __device__ uint4* address(int i) const { return reinterpret_cast<uint4*>(first_ + i * stride_); }

  /// Starts the copy. Tokens and channels past the end become zero.
  __device__ void fetch(HeadTiles& tiles) const {
    const T* row = first_;
#pragma unroll
    for (int i = 0; i < kThreadTokens; ++i, row += stride_) {
      ptx::copy_async(&own_piece(tiles, i), row, has(i));
    }
  }

 private:
  std::int64_t stride_;
  T* first_;
  int count_;
};

/// Reads the history of a sequence's first tokens, and replaces it with the sequence's last. No
/// other thread in the grid touches these channels of the slot.
template <class T>
__device__ __forceinline__ void exchange_history(const Sequence& sequence, const HistoryPool& pool,
                                                 int channel, const OwnRows<T>& rows,
                                                 Piece (&window)[kHalo]) {
  const auto exchange = [&]<class Stored>(Stored* data) {
    data += pool.offset(sequence.slot, 0, channel);
    uint4 latest[kHalo];
#pragma unroll
    for (int row = 0; row < kHalo; ++row)
      latest[row] = *rows.address(sequence.length - kHalo + row);
    if (!sequence.fresh) {
#pragma unroll
      for (int i = 0; i < kHalo * kPieceSize; ++i) {
        window[i / kPieceSize].at[i % kPieceSize] =
            static_cast<float>(data[pool.offset(0, i / kPieceSize, i % kPieceSize)]);
      }
    }
#pragma unroll
    for (int i = 0; i < kHalo * kPieceSize; ++i) {
      data[pool.offset(0, i / kPieceSize, i % kPieceSize)] =
          static_cast<Stored>(tile::unpack<T>(latest[i / kPieceSize]).at[i % kPieceSize]);
    }
  };
  if (pool.dtype == DType::kF32) {
    exchange(static_cast<float*>(pool.data));
  } else {
    exchange(static_cast<T*>(pool.data));
  }
}

/// The convolution of one head, over the thread's tokens in order.
template <class T>
class Convolution {
 public:
  /// With `await_rows`, it also waits for the thread's copies, once its own loads are on their way.
  __device__ __forceinline__ Convolution(const Chunk& chunk, const OwnRows<T>& rows,
                                         const ConvPart& conv, int first_channel, bool await_rows)
      : silu_(conv.silu) {
    const int channel = first_channel + (rows.has(0) ? thread_piece() * kPieceSize : 0);
    const bool starts_sequence = chunk.begin + thread_first_token() == chunk.sequence.begin;
    uint4 halo[kHalo];
#pragma unroll
    for (int row = 0; row < kHalo; ++row) {
      halo[row] = tile::load_piece(rows.address(row - kHalo), rows.has(0) && !starts_sequence);
    }
#pragma unroll
    for (int i = 0; i < kPieceSize; ++i) {
      taps_[i] = __ldg(reinterpret_cast<const float4*>(conv.weight) + channel + i);
    }
    bias_ = conv.bias != nullptr ? tile::load_floats(conv.bias + channel) : Piece{};
#pragma unroll
    for (int row = 0; row < kHalo; ++row) window_[row] = tile::unpack<T>(halo[row]);
    if (starts_sequence && rows.has(0)) {
      exchange_history(chunk.sequence, conv.history, channel, rows, window_);
    }
    if (await_rows) ptx::wait_for_copies();  // after the branch, or the loads start only after it
  }

  __device__ __forceinline__ Piece next(const Piece& current) {
    Piece result;
#pragma unroll
    for (int i = 0; i < kPieceSize; ++i) {
      float sum = fmaf(taps_[i].x, window_[0].at[i], bias_.at[i]);
      sum = fmaf(taps_[i].y, window_[1].at[i], sum);
      sum = fmaf(taps_[i].z, window_[2].at[i], sum);
      sum = fmaf(taps_[i].w, current.at[i], sum);
      result.at[i] = silu_ ? sum * sigmoid(sum) : sum;
    }
    window_[0] = window_[1];
    window_[1] = window_[2];
    window_[2] = current;
    return result;
  }

 private:
  float4 taps_[kPieceSize];
  Piece bias_;
  Piece window_[kHalo];
  bool silu_;
};

/// Transforms the thread's tokens and calls `emit(first, results)`, four at a time: they cover each
/// other's latency, and turn a convolution's window full circle.
template <class T, class Transform, class Emit>
__device__ __forceinline__ void for_each_token(HeadTiles& raw, Transform transform, Emit emit) {
#pragma unroll 1
  for (int first = 0; first < kThreadTokens; first += kConvWidth) {
    Piece results[kConvWidth];
#pragma unroll
    for (int i = 0; i < kConvWidth; ++i) {
      results[i] = transform(tile::unpack<T>(own_piece(raw, first + i)));
    }
    emit(first, results);
  }
}

/// Convolves one head of a mixer's values, whose copy to `raw` has started, into the workspace.
template <class T>
__device__ __forceinline__ void convolve_values(const Plan& plan, const Chunk& chunk, int head,
                                                HeadTiles& raw) {
  const DeltaRuleCall& rule = plan.call.rule;
  const OwnRows<T> input(chunk, rule.v, head, rule.value_dim);
  const OwnRows<T> output(chunk, plan.values, head, rule.value_dim);
  Convolution<T> conv(chunk, input, plan.call.v_conv, head * rule.value_dim, true);
  for_each_token<T>(
      raw, [&](const Piece& x) { return conv.next(x); },
      [&](int first, const Piece(&results)[kConvWidth]) {
#pragma unroll
        for (int i = 0; i < kConvWidth; ++i) {
          ptx::store_if(output.has(first + i), output.address(first + i),
                        tile::pack<T>(results[i]));
        }
      });
}

/// Reads the inputs of one task.
template <class T, bool kPerChannel>
class InputReader {
 public:
  /// Starts the copies. `head` counts read heads. Of the tasks that share one, only one `stores`.
  __device__ __forceinline__ InputReader(const Plan& plan, const Chunk& chunk, int head,
                                         PrepareTiles& tiles, bool stores = true)
      : plan_(plan),
        chunk_(chunk),
        tiles_(tiles),
        head_(head),
        key_head_(kPerChannel ? head / plan.group : head),
        stores_(stores) {
    const DeltaRuleCall& rule = plan.call.rule;
    if (kPerChannel && plan.mixer) {
      OwnRows<T>(chunk, rule.v, head, rule.value_dim).fetch(tiles.spare);
    } else {
      fetch_decay();
    }
    OwnRows<T>(chunk, rule.q, key_head_, rule.key_dim).fetch(tiles.queries);
    OwnRows<T>(chunk, rule.k, key_head_, rule.key_dim).fetch(tiles.keys);
  }

  /// Leaves q and k normalised in fp16, with zeros past the end, and a 16-bit channel decay raw in
  /// `spare`. The workspace gets a head decay's read factors, or a channel decay's convolved
  /// values.
  __device__ __forceinline__ void finish() const {
    if (plan_.mixer) {
      if constexpr (kPerChannel) convolve_values<T>(plan_, chunk_, head_, tiles_.spare);
      fetch_decay();
      convolve_queries_and_keys();
      ptx::wait_for_copies();
      return;
    }
    ptx::wait_for_copies();
#pragma unroll 1
    for (int is_key = 0; is_key < 2; ++is_key) {
      normalise(is_key != 0, kThreadTokens, [](const Piece& x) { return x; });
    }
  }

 private:
  __device__ __forceinline__ void fetch_decay() const {
    const DeltaRuleCall& rule = plan_.call.rule;
    if (!kPerChannel || rule.decay.dtype == DType::kF32) return;
    OwnRows<T>(chunk_, rule.decay, head_, rule.key_dim).fetch(tiles_.spare);
  }

  __device__ __forceinline__ void convolve_queries_and_keys() const {
    const DeltaRuleCall& rule = plan_.call.rule;
#pragma unroll 1
    for (int is_key = 0; is_key < 2; ++is_key) {
      const OwnRows<T> rows(chunk_, is_key != 0 ? rule.k : rule.q, key_head_, rule.key_dim);
      Convolution<T> conv(chunk_, rows, is_key != 0 ? plan_.call.k_conv : plan_.call.q_conv,
                          key_head_ * rule.key_dim, !kPerChannel);
      normalise(is_key != 0, rows.count(), [&](const Piece& x) { return conv.next(x); });
    }
  }

  template <class Transform>
  __device__ __forceinline__ void normalise(bool is_key, int count, Transform transform) const {
    HeadTiles& tiles = is_key ? tiles_.keys : tiles_.queries;
    ReadFactors& factors = plan_.read[std::int64_t{chunk_.number} * plan_.read_heads + head_];
    HeadTiles& stored = is_key ? factors.keys : factors.queries;
    const float length = is_key ? 1 : plan_.query_scale;
    for_each_token<T>(tiles, transform, [&](int first, Piece(&results)[kConvWidth]) {
      float squares[kConvWidth];
#pragma unroll
      for (int i = 0; i < kConvWidth; ++i) {
        squares[i] = first + i < count ? tile::dot(results[i], results[i]) : 0;
      }
#pragma unroll
      for (float& sum : squares) sum = sum_lanes(sum, kHeadPieces);
#pragma unroll
      for (int i = 0; i < kConvWidth; ++i) {
        const float scale = length * inverse_length(squares[i]);
        const Piece unit = results[i] * tile::splat(first + i < count ? scale : 0);
        own_piece(tiles, first + i) = tile::pack<__half>(unit);
        if (!kPerChannel && stores_) own_piece(stored, first + i) = tile::pack<T>(unit);
      }
    });
  }

  const Plan& plan_;
  const Chunk& chunk_;
  PrepareTiles& tiles_;
  int head_;
  int key_head_;
  bool stores_;
};

}  // namespace attnkit::cuda::chunked
