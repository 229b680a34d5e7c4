// One decay per key channel (KDA). The decay from token j to token i sits inside the sum over
// channels, so it has to be split at a point between them:
//
//   decay(j, i] = decay(j, m] * decay(m, i]
//
// Any two tokens lie in the two halves of exactly one aligned span of 2, 4, ..., 64 tokens, and m
// is its middle. Both factors are products of per-token decays, so they never exceed 1 and nothing
// cancels: every gate, however strong, takes the same path at the same cost.
#pragma once

#include "cuda/chunked/prepare_solve.cuh"
#include "cuda/elements.cuh"
#include "cuda/threads.cuh"

namespace attnkit::cuda::chunked {

struct ChannelGates {
  float beta[kChunk];
  float dt_bias[kBlocks][kKeyDim];      // a copy for each warp, which saves a barrier
  float block_decay[kBlocks][kKeyDim];  // over each block of 16 tokens
};

/// One piece of one token, relative to the aligned span that holds the token.
struct SpanFactors {
  Piece key_from_start;    // k, decayed from the span's start through the token
  Piece query_from_start;  // q, likewise
  Piece key_to_end;        // k, decayed from after the token to the span's end
  Piece span_decay;
};

/// Rows are 8 tokens and columns 8 tokens; a lane holds one pair of each product.
struct SpanProducts {
  float2 keys;
  float2 queries;

  /// Both operands hold the same channels in the same lanes, so their order does not matter.
  __device__ void add(const SpanFactors& later, const SpanFactors& earlier) {
    const uint4 k = tile::pack<__half>(later.key_from_start);
    const uint4 q = tile::pack<__half>(later.query_from_start);
    const uint4 columns = tile::pack<__half>(earlier.key_to_end);
    ptx::mma_m16n8k16<__half>(keys, queries, {k.x, q.x, k.y, q.y}, columns.x, columns.y);
    ptx::mma_m16n8k16<__half>(keys, queries, {k.z, q.z, k.w, q.w}, columns.z, columns.w);
  }
};

/// Doubles the span, given the decay over its other half.
__device__ __forceinline__ void double_span(SpanFactors& x, const Piece& other_half,
                                            bool is_later_half) {
#pragma unroll
  for (int i = 0; i < kPieceSize; ++i) {
    if (is_later_half) {
      x.key_from_start.at[i] *= other_half.at[i];
      x.query_from_start.at[i] *= other_half.at[i];
    } else {
      x.key_to_end.at[i] *= other_half.at[i];
    }
  }
  x.span_decay = x.span_decay * other_half;
}

/// The decay of one piece of one token; 1 past the end.
template <class T>
__device__ __forceinline__ Piece read_channel_decay(const DeltaRuleCall& rule, const Chunk& chunk,
                                                    int head, float rate, const Piece& bias,
                                                    PrepareTiles& tiles, int token, int piece) {
  const int channel = piece * kPieceSize;
  if (token >= chunk.length || channel >= rule.key_dim) return tile::splat(1);
  Piece x = rule.decay.dtype == DType::kF32
                ? tile::load_floats(static_cast<const float*>(rule.decay.data) +
                                    rule.decay.offset(chunk.begin + token, head) + channel)
                : tile::unpack<T>(piece_of(tiles.spare, token, piece));
  with_decay_gate(rule, rate, [&](auto gate) {
#pragma unroll
    for (int i = 0; i < kPieceSize; ++i) x.at[i] = ptx::exp2(gate(x.at[i] + bias.at[i]));
  });
  return x;
}

/// Forms the warp's diagonal blocks of A and B. It leaves each token's factors relative to its
/// block of 16: the query in `queries`, the key from the start in `spare`, the key to the end in
/// `keys`.
template <class T>
__device__ __forceinline__ void multiply_within_block(const DeltaRuleCall& rule, const Chunk& chunk,
                                                      int head, float rate, PrepareTiles& tiles,
                                                      ChannelGates& gates, Block& key_products,
                                                      Block& query_products) {
  constexpr int kLaneLevels = 3;  // spans of 2, 4 and 8 tokens, which lie across lanes
  const int warp = prepare_warp();
  const int row = tile::pair_row(0);
  SpanProducts within_half[2][kLaneLevels] = {};
  SpanProducts across_halves = {};
  float self[2] = {};
#pragma unroll 1
  for (int step = 0; step < kHeadPieces / 4; ++step) {
    // Neighbouring lanes take every other piece, which avoids bank conflicts under the swizzle.
    const int piece = step / 2 * kRowPieces + tile::pair_column(0) + step % 2;
    const Piece bias = tile::load_floats(gates.dt_bias[warp] + piece * kPieceSize);
    SpanFactors halves[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = warp * kBlockSize + tile::pair_row(half);
      halves[half].span_decay =
          read_channel_decay<T>(rule, chunk, head, rate, bias, tiles, token, piece);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = warp * kBlockSize + tile::pair_row(half);
      const Piece key = tile::unpack<__half>(piece_of(tiles.keys, token, piece));
      const Piece query = tile::unpack<__half>(piece_of(tiles.queries, token, piece));
      self[half] += tile::dot(query, key);
      SpanFactors& x = halves[half];
      x = {key * x.span_decay, query * x.span_decay, key, x.span_decay};
#pragma unroll
      for (int level = 0; level < kLaneLevels; ++level) {
        within_half[half][level].add(x, x);
        Piece other_half;
#pragma unroll
        for (int i = 0; i < kPieceSize; ++i) {
          other_half.at[i] = __shfl_xor_sync(tile::kWholeWarp, x.span_decay.at[i], 4 << level);
        }
        double_span(x, other_half, ((row >> level) & 1) != 0);
      }
    }
    across_halves.add(halves[1], halves[0]);
    const Piece first_half_decay = halves[0].span_decay;
    double_span(halves[0], halves[1].span_decay, false);
    double_span(halves[1], first_half_decay, true);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = warp * kBlockSize + tile::pair_row(half);
      piece_of(tiles.spare, token, piece) = tile::pack<__half>(halves[half].key_from_start);
      piece_of(tiles.queries, token, piece) = tile::pack<__half>(halves[half].query_from_start);
      piece_of(tiles.keys, token, piece) = tile::pack<__half>(halves[half].key_to_end);
    }
    if (row == 0) {
      tile::store_floats(gates.block_decay[warp] + piece * kPieceSize, halves[0].span_decay);
    }
  }

  // The highest bit in which row and column differ names the level that holds their product.
  const auto pick = [&](int column, float on_diagonal, float level0, float level1, float level2) {
    const int bits = row ^ column;
    return column > row ? 0
           : bits >= 4  ? level2
           : bits >= 2  ? level1
           : bits == 1  ? level0
                        : on_diagonal;
  };
  const auto pick_pair = [&](float on_diagonal, float2 level0, float2 level1, float2 level2) {
    const int column = tile::pair_column(0);
    return float2{pick(column, on_diagonal, level0.x, level1.x, level2.x),
                  pick(column + 1, on_diagonal, level0.y, level1.y, level2.y)};
  };
  key_products = {{{}, across_halves.keys, {}, {}}};
  query_products = {{{}, across_halves.queries, {}, {}}};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const SpanProducts(&levels)[kLaneLevels] = within_half[half];
    key_products.pairs[3 * half] = pick_pair(0, levels[0].keys, levels[1].keys, levels[2].keys);
    query_products.pairs[3 * half] = pick_pair(sum_lanes(self[half], 4), levels[0].queries,
                                               levels[1].queries, levels[2].queries);
  }
}

/// Adds the warp's blocks of A and B left of the diagonal. Whole blocks between row and column
/// contribute their decay to the column operand.
__device__ __forceinline__ void multiply_across_blocks(const PrepareTiles& tiles,
                                                       const ChannelGates& gates,
                                                       Strip<Block>& key_products,
                                                       Strip<Block>& query_products) {
  const int warp = prepare_warp();
  if (warp == 0) return;
#pragma unroll 2
  for (int depth = 0; depth < kKeyDim / kBlockSize; ++depth) {
    const int key_tile = depth / kBlocks;
    const Fragment keys = tile::load(tiles.spare[key_tile], warp, depth % kBlocks);
    const Fragment queries = tile::load(tiles.queries[key_tile], warp, depth % kBlocks);
    Block between = {{{1, 1}, {1, 1}, {1, 1}, {1, 1}}};
#pragma unroll
    for (int column = kBlocks - 2; column >= 0; --column) {
      if (column >= warp) continue;
      Fragment earlier = tile::load_right(tiles.keys[key_tile], column, depth % kBlocks);
      if (column + 1 < warp) {
        between =
            between * tile::column_factors(gates.block_decay[column + 1] + depth * kBlockSize);
        earlier = tile::pack<__half>(tile::unpack<__half>(earlier) * between);
      }
      tile::multiply_add<__half>(key_products.blocks[column], keys, earlier);
      tile::multiply_add<__half>(query_products.blocks[column], queries, earlier);
    }
  }
}

/// A warp extends one block's decays back to the chunk's start, and stores its read factors.
template <class T>
__device__ __forceinline__ void write_read_factors(PrepareTiles& tiles, const ChannelGates& gates,
                                                   int block, ReadFactors& factors) {
  const int piece = thread_piece();
  Piece before_block = tile::splat(1);
#pragma unroll 1
  for (int earlier = 0; earlier < block; ++earlier) {
    before_block =
        before_block * tile::load_floats(gates.block_decay[earlier] + piece * kPieceSize);
  }
  const int first = block * kBlockSize + thread_first_token() % kBlockSize;
#pragma unroll 2
  for (int i = 0; i < kThreadTokens; ++i) {
    const Piece key = tile::unpack<__half>(piece_of(tiles.spare, first + i, piece));
    const Piece query = tile::unpack<__half>(piece_of(tiles.queries, first + i, piece));
    piece_of(factors.keys, first + i, piece) = tile::pack<T>(key * before_block);
    piece_of(factors.queries, first + i, piece) = tile::pack<T>(query * before_block);
  }
}

template <class T>
__device__ __forceinline__ void prepare_channel_decay(const Plan& plan, const Chunk& chunk,
                                                      int head, PrepareTiles& tiles,
                                                      ChannelGates& gates) {
  static_assert(kPrepareThreads == kKeyDim, "each thread writes one channel's decay");
  const DeltaRuleCall& rule = plan.call.rule;
  const int thread = prepare_thread();
  const int warp = prepare_warp();
  const std::int64_t index = std::int64_t{chunk.number} * rule.value_heads + head;
  const InputReader<T, true> inputs(plan, chunk, head, tiles);
  const int channel = 4 * tile::lane_id();
  ptx::copy_async(gates.dt_bias[warp] + channel, rule.dt_bias + head * rule.key_dim + channel,
                  has_gate_weights(rule) && channel < rule.key_dim);
  const float a_log = load_a_log(rule, head);
  const Bits beta = load_bits(rule.beta.data, rule.beta.dtype,
                              rule.beta.offset(chunk.begin + min(thread, chunk.length - 1), head));
  inputs.finish();
  const float rate = decay_rate(a_log);
  if (thread < kChunk) {
    gates.beta[thread] =
        thread < chunk.length ? write_strength(rule, widen(beta, rule.beta.dtype)) : 0;
  }
  __syncwarp();
  Block key_diagonal;
  Block query_diagonal;
  multiply_within_block<T>(rule, chunk, head, rate, tiles, gates, key_diagonal, query_diagonal);
  sync_preparers();

  // The first warp has no products across blocks, so it takes over for the last, which has most.
  constexpr int kLast = kBlocks - 1;
#pragma unroll 1
  for (int block = warp; block < kBlocks && warp != kLast; block += kLast) {
    write_read_factors<T>(tiles, gates, block, plan.read[index]);
  }
  WriteFactors& factors = plan.write[index];
  factors.decay[thread] = gates.block_decay[0][thread] * gates.block_decay[1][thread] *
                          gates.block_decay[2][thread] * gates.block_decay[3][thread];

  Strip<Block> key_products = {};
  Strip<Block> query_products = {};
  multiply_across_blocks(tiles, gates, key_products, query_products);
  sync_preparers();  // the system replaces keys that the first warp reads
  build_system(tiles.system(), gates.beta, [&](int column) {
    return column == kOnDiagonal ? key_diagonal : key_products.blocks[column];
  });
  sync_preparers();
  write_write_factors<T>(
      tiles, gates.beta,
      [&](int column) { return column == warp ? query_diagonal : query_products.blocks[column]; },
      [&](int channels, int column) {
        Block after_block = {{{1, 1}, {1, 1}, {1, 1}, {1, 1}}};
#pragma unroll
        for (int block = kBlocks - 1; block > column; --block) {
          after_block =
              after_block * tile::row_factors(gates.block_decay[block] + channels * kBlockSize);
        }
        return after_block;
      },
      factors);
}

}  // namespace attnkit::cuda::chunked
