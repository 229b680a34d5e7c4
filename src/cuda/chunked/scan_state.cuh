// The recurrence over chunks, as factors.cuh states it. A warp keeps 16 value channels of the state
// in fp32 accumulators for the whole sequence; a rounded copy is the operand of the first products.
#pragma once

#include "cuda/chunked/scalars.cuh"
#include "cuda/chunked/scan_task.cuh"
#include "cuda/tile/warpgroup.cuh"

namespace attnkit::cuda::chunked {

/// What scales the entering state and its products.
struct Decays {
  const float* state;    // one number, or one for each channel
  const float* keys;     // only for a head decay: one for each token, on S K^T
  const float* queries;  // and on S Q^T
};

template <class T, bool kPerChannel, class Engine>
class CarriedState {
 public:
  /// `warp` counts the warps of the block that carry state.
  __device__ __forceinline__ CarriedState(const Plan& plan, const ScanTask& task, int warp)
      : warp_(warp), state_{} {
    if (task.is_map) {
      start_from_identity();
    } else if (task.source.slot >= 0) {
      visit_pool(plan, task, task.source, [](float2& pair, const auto* first, const auto* second) {
        pair = {static_cast<float>(*first), static_cast<float>(*second)};
      });
    }
    round_state();
  }

  /// Given WriteFactors::decay.
  __device__ static Decays decays_in(const float* decay) {
    return {kPerChannel ? decay : decay + kChunk - 1, decay, decay};
  }

  /// Forms R, and starts S Q^T.
  __device__ __forceinline__ void read(const ReadFactors& factors, const float* decay,
                                       const Tile& values) {
    // Shared memory is slow to answer while the products read it, so these loads go first.
    Strip<Fragment> own_values;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      own_values.blocks[block] = tile::load_transposed(values, block, warp_ % kBlocks);
      if constexpr (!kPerChannel)
        token_decay_.blocks[block] = tile::column_factors(decay + block * kBlockSize);
    }
    decay_state(decays_in(decay).state);
    Strip<Block> predicted;
    Engine::fence(rounded_[0], rounded_[1], state_[0], state_[1]);
    start_prediction(factors, predicted);
    start_output(factors);
    Engine::template wait<1>(predicted);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const Block& guess = predicted.blocks[block];
      residual_.blocks[block] = subtract(own_values.blocks[block],
                                         kPerChannel ? guess : guess * token_decay_.blocks[block]);
    }
  }

  /// Updates the state, and replaces the warp's channels of `values` by the chunk's output.
  __device__ __forceinline__ void write(const Tile (&update)[kKeyTiles], const Tile& attention,
                                        Tile& values) {
    Engine::fence(residual_, state_[0], state_[1]);
    Engine::template multiply<T>(state_[0], residual_, update[0], true);
    Engine::template multiply<T>(state_[1], residual_, update[1], true);
    Engine::commit();
    finish_output(attention, values, [&](int block) { return token_decay_.blocks[block]; });
  }

  /// `read` and `write` in one. It has less in flight and needs fewer registers, which suits two
  /// warpgroups that fill each other's pauses.
  template <bool kOutputs>
  __device__ __forceinline__ void advance(const ReadFactors& factors,
                                          const Tile (&update)[kKeyTiles], const Tile& attention,
                                          const Decays& decays, Tile& values) {
    Strip<Block> predicted;
    Engine::fence(rounded_[0], rounded_[1]);
    start_prediction(factors, predicted);
    decay_state(decays.state);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      residual_.blocks[block] = tile::load_transposed(values, block, warp_ % kBlocks);
    }
    Engine::template wait<0>(predicted);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      Block guess = predicted.blocks[block];
      if constexpr (!kPerChannel) guess = guess * of_tokens(decays.keys, block);
      residual_.blocks[block] = subtract(residual_.blocks[block], guess);
    }
    Engine::fence(residual_, rounded_[0], rounded_[1], state_[0], state_[1]);
    if constexpr (kOutputs) start_output(factors);
    Engine::template multiply<T>(state_[0], residual_, update[0], true);
    Engine::template multiply<T>(state_[1], residual_, update[1], true);
    Engine::commit();
    if constexpr (kOutputs) {
      finish_output(attention, values, [&](int block) { return of_tokens(decays.queries, block); });
    } else {
      Engine::template wait<0>(state_[0], state_[1]);
      round_state();
    }
  }

  /// The same from the factors of fused_factors.cuh. Until `await_factors` returns, it reads only
  /// `rows` and the state's decay.
  template <class Await>
  __device__ __forceinline__ void solve_and_advance(const ReadFactors& rows,
                                                    const Tile (&inverse)[2], const Tile& attention,
                                                    const Decays& decays, const float* to_end,
                                                    Tile& values, const Await& await_factors) {
    Strip<Block> predicted;
    Engine::fence(rounded_[0], rounded_[1]);
    start_prediction(rows, predicted);
    start_output(rows);
    decay_state(decays.state);
    tile::pin(state_[0].blocks);  // or the decay sinks below the wait
    tile::pin(state_[1].blocks);
    await_factors();
    // Only once both have freed the rounded state are there registers for more.
    Engine::template wait<0>(predicted, output_);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      residual_.blocks[block] = subtract(tile::load_transposed(values, block, warp_ % kBlocks),
                                         predicted.blocks[block] * of_tokens(decays.keys, block));
    }
    Strip<Block> writes;
    Engine::fence(residual_);
    Engine::template multiply<T>(writes, residual_, inverse[0], false);
    Engine::template multiply<T>(writes, residual_, inverse[1], true);
    Engine::commit();
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      output_.blocks[block] = output_.blocks[block] * of_tokens(decays.queries, block);
    }
    Engine::template wait<0>(writes);
    Strip<Fragment> lasting;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      residual_.blocks[block] = tile::pack<T>(writes.blocks[block]);
      lasting.blocks[block] = tile::pack<T>(writes.blocks[block] * of_tokens(to_end, block));
    }
    Engine::fence(lasting, residual_, output_, state_[0], state_[1]);
    Engine::template add_product_by_rows<T>(state_[0], lasting, rows.keys[0]);
    Engine::template add_product_by_rows<T>(state_[1], lasting, rows.keys[1]);
    Engine::commit();
    add_attention(attention, values);
  }

  /// Calls `step(chunk)` for each chunk, and stores the state at the end and for checkpoints.
  template <class Advance>
  __device__ __forceinline__ void carry(const Plan& plan, const ScanTask& task,
                                        const Advance& step) {
    const Sequences& sequences = plan.call.rule.sequences;
    const int columns = task.is_summary() ? 0 : sequences.checkpoint_columns;
    for (int chunk = task.begin; chunk < task.end;) {
      int stop = task.end;
#pragma unroll 1
      for (int column = 0; column < columns; ++column) {
        const int before =
            task.chunks_before(save_point(sequences, task.index, task.sequence, column));
        if (before > chunk) stop = min(stop, before);
      }
      do {
        step(chunk);
      } while (++chunk < stop);
      // The store is long, so the sequence's own slot shares it, as column -1.
#pragma unroll 1
      for (int column = -1; column < columns; ++column) {
        const SavePoint point = column < 0
                                    ? SavePoint{task.sequence.length, task.sequence.slot}
                                    : save_point(sequences, task.index, task.sequence, column);
        if (!task.is_summary() && task.chunks_before(point) != chunk) continue;
        store(plan, task, {task.is_summary() ? task.summary_slot : point.slot, task.is_summary()});
      }
    }
  }

 private:
  __device__ __forceinline__ static Fragment subtract(const Fragment& values,
                                                      const Block& guesses) {
    return tile::pack<T>(tile::elementwise([](float value, float guess) { return value - guess; },
                                           tile::unpack<T>(values), guesses));
  }

  __device__ __forceinline__ static Block of_tokens(const float* factors, int block) {
    return tile::column_factors(factors + block * kBlockSize);
  }

  __device__ __forceinline__ void start_prediction(const ReadFactors& factors,
                                                   Strip<Block>& predicted) {
    Engine::template multiply<T>(predicted, rounded_[0], factors.keys[0], false);
    Engine::template multiply<T>(predicted, rounded_[1], factors.keys[1], true);
    Engine::commit();
  }

  __device__ __forceinline__ void start_output(const ReadFactors& factors) {
    Engine::template multiply<T>(output_, rounded_[0], factors.queries[0], false);
    Engine::template multiply<T>(output_, rounded_[1], factors.queries[1], true);
    Engine::commit();
  }

  /// Follows the products of S Q^T and of the update. `token_decay(block)` scales the former.
  template <class TokenDecay>
  __device__ __forceinline__ void finish_output(const Tile& attention, Tile& values,
                                                const TokenDecay& token_decay) {
    if constexpr (!kPerChannel) {
      Engine::template wait<1>(output_);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        output_.blocks[block] = output_.blocks[block] * token_decay(block);
      }
      Engine::fence(output_);
    }
    add_attention(attention, values);
  }

  __device__ __forceinline__ void add_attention(const Tile& attention, Tile& values) {
    Engine::template multiply<T>(output_, residual_, attention, true);
    Engine::commit();
    Engine::template wait<1>(state_[0], state_[1]);
    round_state();
    Engine::template wait<0>(output_);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      Engine::store_transposed(values, block, warp_ % kBlocks,
                               tile::pack<T>(output_.blocks[block]));
    }
  }

  __device__ __forceinline__ void start_from_identity() {
#pragma unroll
    for (int block = 0; block < kKeyTiles * kBlocks; ++block) {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const int distance =
            (warp_ - block) * kBlockSize + tile::pair_row(pair) - tile::pair_column(pair);
        state_[block / kBlocks].blocks[block % kBlocks].pairs[pair] = {distance == 0 ? 1.0F : 0,
                                                                       distance == 1 ? 1.0F : 0};
      }
    }
  }

  __device__ __forceinline__ void store(const Plan& plan, const ScanTask& task, StateSlot slot) {
    visit_pool(plan, task, slot,
               []<class Stored>(const float2& pair, Stored* first, Stored* second) {
                 *first = static_cast<Stored>(pair.x);
                 *second = static_cast<Stored>(pair.y);
               });
  }

  /// Calls `visit(pair, address, next address)` for each pair that exists in the pool.
  template <class Visit>
  __device__ __forceinline__ void visit_pool(const Plan& plan, const ScanTask& task, StateSlot slot,
                                             Visit visit) {
    const DeltaRuleCall& rule = plan.call.rule;
    const StatePool& pool = slot.of_cuts ? plan.cuts.pool : rule.state;
    const int value_dim = slot.of_cuts ? Cuts::kValues : rule.value_dim;
    const int key_dim = slot.of_cuts ? kKeyDim : rule.key_dim;
    const int first_value = task.first_value + warp_ * kBlockSize;
    const std::int64_t first =
        pool.offset(slot.slot, task.head, first_value + tile::pair_row(0), tile::pair_column(0));
    const auto for_each_pair = [&](const auto& at) {
#pragma unroll
      for (int block = 0; block < kKeyTiles * kBlocks; ++block) {
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
          at(state_[block / kBlocks].blocks[block % kBlocks].pairs[pair], 8 * (pair % 2),
             block * kBlockSize + 8 * (pair / 2));
        }
      }
    };
    // This code runs once, from a cold cache, so the usual pool has a short version.
    const auto odd_bits = reinterpret_cast<std::uintptr_t>(pool.data) / sizeof(float) |
                          pool.slot_stride | pool.head_stride;
    if (pool.dtype == DType::kF32 && pool.key_stride == 1 && pool.value_stride == kKeyDim &&
        key_dim == kKeyDim && first_value + kBlockSize <= value_dim && odd_bits % 2 == 0) {
      auto* data = static_cast<float*>(
          __builtin_assume_aligned(static_cast<float*>(pool.data) + first, sizeof(float2)));
      for_each_pair([&](float2& pair, int value, int key) {
        visit(pair, data + value * kKeyDim + key, data + value * kKeyDim + key + 1);
      });
      return;
    }
    with_type(pool.dtype, [&]<class Stored>(Stored) {
      for_each_pair([&](float2& pair, int value, int key) {
        if (first_value + value >= value_dim || key >= key_dim) return;
        Stored* at = static_cast<Stored*>(pool.data) + first + pool.offset(0, 0, value, key);
        visit(pair, at, at + pool.key_stride);
      });
    });
  }

  __device__ __forceinline__ void round_state() {
    rounded_[0] = tile::pack<T>(state_[0]);
    rounded_[1] = tile::pack<T>(state_[1]);
  }

  __device__ __forceinline__ void decay_state(const float* decay) {
    const float whole_chunk = *decay;
#pragma unroll
    for (int block = 0; block < kKeyTiles * kBlocks; ++block) {
      Block& x = state_[block / kBlocks].blocks[block % kBlocks];
      x = kPerChannel ? x * tile::column_factors(decay + block * kBlockSize)
                      : tile::elementwise([&](float value) { return value * whole_chunk; }, x);
    }
  }

  int warp_;
  Strip<Block> state_[kKeyTiles];
  Strip<Fragment> rounded_[kKeyTiles];
  Strip<Fragment> residual_;
  Strip<Block> output_;
  Strip<Block> token_decay_;  // only for a head decay
};

}  // namespace attnkit::cuda::chunked
