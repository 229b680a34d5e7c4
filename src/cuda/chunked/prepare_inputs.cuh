// The first and last steps of the prepare kernel's work on q, k and v: reading them (with the
// convolution and the L2 norm), and writing the read factors. A thread owns one piece, eight
// channels, of eight consecutive tokens, so a warp owns one block of 16 tokens.
#pragma once

#include "cuda/chunked/factors.cuh"
#include "cuda/chunked/scalars.cuh"
#include "cuda/ptx/async_copy.cuh"

namespace attnkit::cuda::chunked {

constexpr int kPrepareThreads = 128;
constexpr int kHeadPieces = kKeyDim / kPieceSize;
constexpr int kThreadTokens = kChunk * kHeadPieces / kPrepareThreads;
constexpr int kHalo = kConvWidth - 1;
static_assert(kMaxSteppedLength >= kHalo, "a chunked sequence must fill its own history");

__device__ __forceinline__ int thread_piece() {
  return static_cast<int>(threadIdx.x % kHeadPieces);
}
__device__ __forceinline__ int thread_first_token() {
  return static_cast<int>(threadIdx.x / kHeadPieces) * kThreadTokens;
}

/// A [tokens, key channels] matrix.
using HeadTiles = Tile[kKeyTiles];

__device__ __forceinline__ uint4& piece_of(HeadTiles& tiles, int token, int piece) {
  return tiles[piece / kRowPieces].piece(token, piece % kRowPieces);
}

/// The tokens that one block prepares.
struct Chunk {
  Sequence sequence;
  int number = 0;  // its place in the workspace
  int begin = 0;   // first row
  int length = 0;  // none if not positive

  __device__ bool is_first() const { return begin == sequence.begin; }
};

/// One head of one of q, k and v.
struct HeadInput {
  const Rows& rows;
  int head;
  int dim;
};

/// Asks for the head's rows early, so that the loads that follow only wait for L2.
__device__ __forceinline__ void prefetch_head(const Chunk& chunk, const HeadInput& input) {
  constexpr int kLineBytes = 128;
  const int token = static_cast<int>(threadIdx.x / 2);
  if (token >= chunk.length) return;
  const int element_bytes = input.rows.dtype == DType::kF32 ? 4 : 2;
  const char* row = static_cast<const char*>(input.rows.data) +
                    input.rows.offset(chunk.begin + token, input.head) * element_bytes;
  for (int byte = static_cast<int>(threadIdx.x % 2) * kLineBytes; byte < input.dim * element_bytes;
       byte += 2 * kLineBytes) {
    ptx::prefetch_l2(row + byte);
  }
}

/// The thread's share of a head, as it lies in memory.
template <class T>
class RawTokens {
 public:
  __device__ RawTokens(const Chunk& chunk, const HeadInput& input)
      : stride_(input.rows.token_stride),
        first_(static_cast<const T*>(input.rows.data) +
               input.rows.offset(chunk.begin + thread_first_token(), input.head) +
               thread_piece() * kPieceSize),
        count_(thread_piece() * kPieceSize < input.dim ? chunk.length - thread_first_token() : 0) {
#pragma unroll
    for (int i = 0; i < kThreadTokens; ++i) own_[i] = tile::load_piece(address(i), has(i));
  }

  /// Tokens and channels past the end read as zero.
  __device__ bool has(int i) const { return i < count_; }
  __device__ Piece own(int i) const { return tile::unpack<T>(own_[i]); }
  /// Any row of the sequence, counted from the thread's first.
  __device__ Piece other(int i) const {
    return tile::unpack<T>(tile::load_piece(address(i), has(0)));
  }

 private:
  __device__ const T* address(int i) const { return first_ + i * stride_; }

  std::int64_t stride_;
  const T* first_;
  int count_;
  uint4 own_[kThreadTokens];
};

/// Reads the history of a sequence's first tokens, and replaces it with the sequence's last. No
/// other thread in the grid touches these channels of the slot.
template <class T>
__device__ __forceinline__ void exchange_history(const Sequence& sequence, const HistoryPool& pool,
                                                 int channel, const RawTokens<T>& raw,
                                                 Piece (&window)[kHalo]) {
  const auto exchange = [&]<class Stored>(Stored* data) {
    data += pool.offset(sequence.slot, 0, channel);
    Piece latest[kHalo];
#pragma unroll
    for (int row = 0; row < kHalo; ++row) {
      latest[row] = raw.other(sequence.length - kHalo + row);
      if (sequence.fresh) continue;
#pragma unroll
      for (int i = 0; i < kPieceSize; ++i) {
        window[row].at[i] = static_cast<float>(data[pool.offset(0, row, i)]);
      }
    }
#pragma unroll
    for (int row = 0; row < kHalo; ++row) {
#pragma unroll
      for (int i = 0; i < kPieceSize; ++i) {
        data[pool.offset(0, row, i)] = static_cast<Stored>(latest[row].at[i]);
      }
    }
  };
  if (pool.dtype == DType::kF32) {
    exchange(static_cast<float*>(pool.data));
  } else {
    exchange(static_cast<T*>(pool.data));
  }
}

/// Calls `emit(token, piece, present)` with the convolution of each of the thread's tokens.
template <class T, class Emit>
__device__ __forceinline__ void convolve(const Chunk& chunk, const HeadInput& input,
                                         const ConvPart& conv, Emit emit) {
  const RawTokens<T> raw(chunk, input);
  const int channel = input.head * input.dim + thread_piece() * kPieceSize;
  Piece window[kHalo] = {};
  if (chunk.is_first() && thread_first_token() == 0) {
    if (raw.has(0)) exchange_history(chunk.sequence, conv.history, channel, raw, window);
  } else {
#pragma unroll
    for (int row = 0; row < kHalo; ++row) window[row] = raw.other(row - kHalo);
  }
  float4 taps[kPieceSize] = {};
  Piece bias = {};
  if (raw.has(0)) {
#pragma unroll
    for (int i = 0; i < kPieceSize; ++i) {
      taps[i] = __ldg(reinterpret_cast<const float4*>(conv.weight) + channel + i);
    }
    if (conv.bias != nullptr) bias = tile::load_floats(conv.bias + channel);
  }
#pragma unroll
  for (int token = 0; token < kThreadTokens; ++token) {
    const Piece current = raw.own(token);
    Piece result;
#pragma unroll
    for (int i = 0; i < kPieceSize; ++i) {
      float sum = fmaf(taps[i].x, window[0].at[i], bias.at[i]);
      sum = fmaf(taps[i].y, window[1].at[i], sum);
      sum = fmaf(taps[i].z, window[2].at[i], sum);
      sum = fmaf(taps[i].w, current.at[i], sum);
      result.at[i] = conv.silu ? sum * sigmoid(sum) : sum;
    }
    window[0] = window[1];
    window[1] = window[2];
    window[2] = current;
    emit(thread_first_token() + token, result, raw.has(token));
  }
}

/// Leaves the normalised q and k of one key head in fp16, with zeros past the end.
template <class T>
__device__ __forceinline__ void read_queries_and_keys(const Plan& plan, const Chunk& chunk,
                                                      int head, HeadTiles& queries,
                                                      HeadTiles& keys) {
  const DeltaRuleCall& rule = plan.call.rule;
  const auto normalise = [](HeadTiles& tiles, int token, const Piece& x, bool present) {
    const float squares = tile::sum_lanes<kHeadPieces>(tile::dot(x, x));
    const float scale = ptx::reciprocal_sqrt(squares + static_cast<float>(kL2NormEpsilon));
    piece_of(tiles, token, thread_piece()) =
        tile::pack<__half>(x * tile::splat(present ? scale : 0));
  };
  if (plan.mixer) {
#pragma unroll 1
    for (int is_key = 0; is_key < 2; ++is_key) {
      HeadTiles& tiles = is_key != 0 ? keys : queries;
      convolve<T>(
          chunk, {is_key != 0 ? rule.k : rule.q, head, rule.key_dim},
          is_key != 0 ? plan.call.k_conv : plan.call.q_conv,
          [&](int token, const Piece& x, bool present) { normalise(tiles, token, x, present); });
    }
    return;
  }
  const RawTokens<T> raw_queries(chunk, {rule.q, head, rule.key_dim});
  const RawTokens<T> raw_keys(chunk, {rule.k, head, rule.key_dim});
#pragma unroll
  for (int i = 0; i < kThreadTokens; ++i) {
    normalise(queries, thread_first_token() + i, raw_queries.own(i), true);
    normalise(keys, thread_first_token() + i, raw_keys.own(i), true);
  }
}

/// Convolves one value head into the workspace.
template <class T>
__device__ __forceinline__ void convolve_values(const Plan& plan, const Chunk& chunk, int head) {
  const DeltaRuleCall& rule = plan.call.rule;
  T* output = static_cast<T*>(plan.values.data) + plan.values.offset(chunk.begin, head) +
              thread_piece() * kPieceSize;
  convolve<T>(chunk, {rule.v, head, rule.value_dim}, plan.call.v_conv,
              [&](int token, const Piece& x, bool present) {
                if (!present) return;
                *reinterpret_cast<uint4*>(output + token * plan.values.token_stride) =
                    tile::pack<T>(x);
              });
}

/// Writes the thread's share of the read factors, scaled per channel.
template <class T>
__device__ __forceinline__ void write_read_factors(HeadTiles& queries, HeadTiles& keys,
                                                   const Piece& decay, float query_scale,
                                                   ReadFactors& factors) {
  const Piece query_decay = decay * tile::splat(query_scale);
  const int piece = thread_piece();
#pragma unroll
  for (int i = 0; i < kThreadTokens; ++i) {
    const int token = thread_first_token() + i;
    piece_of(factors.keys, token, piece) =
        tile::pack<T>(tile::unpack<__half>(piece_of(keys, token, piece)) * decay);
    piece_of(factors.queries, token, piece) =
        tile::pack<T>(tile::unpack<__half>(piece_of(queries, token, piece)) * query_decay);
  }
}

}  // namespace attnkit::cuda::chunked
