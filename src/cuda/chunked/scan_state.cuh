// The recurrence over chunks, as factors.cuh states it. A warp keeps 16 value channels of the state
// in fp32 accumulators for the whole sequence; a rounded copy is the operand of the first products.
#pragma once

#include "cuda/chunked/factors.cuh"
#include "cuda/chunked/scalars.cuh"
#include "cuda/tails.cuh"

namespace attnkit::cuda::chunked {

/// What one block of a scan kernel carries: some slabs of one head of one sequence.
struct ScanTask {
  Sequence sequence;
  int index = 0;
  int head = 0;
  int first_value = 0;
  int chunks = 0;  // 0 if the block has nothing to do
  const ReadFactors* read = nullptr;
  const WriteFactors* write = nullptr;

  __device__ ScanTask(const Plan& plan, int slabs) {
    const DeltaRuleCall& rule = plan.call.rule;
    const int parts = parts_of_head(plan, slabs);
    const int pair = static_cast<int>(blockIdx.x) / parts;
    index = pair / rule.value_heads;
    sequence = rule.sequences.at(index);
    head = pair % rule.value_heads;
    first_value = static_cast<int>(blockIdx.x) % parts * slabs * kSlab;
    chunks = is_chunked(sequence) ? ceil_div(sequence.length, kChunk) : 0;
    const std::int64_t first_chunk = plan.first_chunk(index);
    read =
        plan.read + first_chunk * plan.read_heads + (rule.per_channel ? head : head / plan.group);
    write = plan.write + first_chunk * rule.value_heads + head;
  }

  __device__ const ReadFactors& read_factors(const Plan& plan, int chunk) const {
    return read[std::int64_t{chunk} * plan.read_heads];
  }
  __device__ const WriteFactors& write_factors(const Plan& plan, int chunk) const {
    return write[std::int64_t{chunk} * plan.call.rule.value_heads];
  }

  /// The chunks that the scan covers of a checkpoint; 0 if there is none.
  __device__ int chunks_before(const SavePoint& point) const {
    return ceil_div(scanned_length(sequence, point), kChunk);
  }

  __host__ __device__ static int parts_of_head(const Plan& plan, int slabs) {
    return ceil_div(plan.call.rule.value_dim, slabs * kSlab);
  }
  static std::int64_t blocks(const Plan& plan, int slabs) {
    return std::int64_t{plan.call.rule.sequences.count} * plan.call.rule.value_heads *
           parts_of_head(plan, slabs);
  }
};

template <class T, bool kPerChannel, class Engine>
class CarriedState {
 public:
  /// `warp` counts the warps of the block that carry state.
  __device__ __forceinline__ CarriedState(const DeltaRuleCall& rule, const ScanTask& task, int warp)
      : warp_(warp), state_{} {
    if (!task.sequence.fresh) {
      visit_pool(rule, task, task.sequence.slot,
                 [](float2& pair, const auto* first, const auto* second) {
                   pair = {static_cast<float>(*first), static_cast<float>(*second)};
                 });
    }
    round_state();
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
    decay_state(decay);
    Strip<Block> predicted;
    Engine::fence(rounded_[0], rounded_[1], state_[0], state_[1]);
    Engine::template multiply<T>(predicted, rounded_[0], factors.keys[0], false);
    Engine::template multiply<T>(predicted, rounded_[1], factors.keys[1], true);
    Engine::commit();
    Engine::template multiply<T>(output_, rounded_[0], factors.queries[0], false);
    Engine::template multiply<T>(output_, rounded_[1], factors.queries[1], true);
    Engine::commit();
    Engine::template wait<1>(predicted);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      residual_.blocks[block] =
          tile::pack<T>(tile::elementwise([](float value, float guess) { return value - guess; },
                                          tile::unpack<T>(own_values.blocks[block]),
                                          decayed_to_tokens(predicted.blocks[block], block)));
    }
  }

  /// Updates the state, and replaces the warp's channels of `values` by the chunk's output.
  __device__ __forceinline__ void write(const Tile (&update)[kKeyTiles], const Tile& attention,
                                        Tile& values) {
    Engine::fence(residual_, state_[0], state_[1]);
    Engine::template multiply<T>(state_[0], residual_, update[0], true);
    Engine::template multiply<T>(state_[1], residual_, update[1], true);
    Engine::commit();
    if constexpr (!kPerChannel) {
      Engine::template wait<1>(output_);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        output_.blocks[block] = decayed_to_tokens(output_.blocks[block], block);
      }
      Engine::fence(output_);
    }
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

  /// Calls `advance(chunk)` for each chunk, and stores the state at the end and for checkpoints.
  template <class Advance>
  __device__ __forceinline__ void carry(const DeltaRuleCall& rule, const ScanTask& task,
                                        const Advance& advance) {
    const Sequences& sequences = rule.sequences;
    for (int chunk = 0; chunk < task.chunks;) {
      int stop = task.chunks;
      for_each_save_point(sequences, task.index, task.sequence, [&](const SavePoint& point) {
        if (task.chunks_before(point) > chunk) stop = min(stop, task.chunks_before(point));
      });
      do {
        advance(chunk);
      } while (++chunk < stop);
      // The store is long, so the sequence's own slot shares it, as column -1.
#pragma unroll 1
      for (int column = -1; column < sequences.checkpoint_columns; ++column) {
        const SavePoint point = column < 0
                                    ? SavePoint{task.sequence.length, task.sequence.slot}
                                    : save_point(sequences, task.index, task.sequence, column);
        if (task.chunks_before(point) == chunk) store(rule, task, point.slot);
      }
    }
  }

 private:
  __device__ __forceinline__ void store(const DeltaRuleCall& rule, const ScanTask& task, int slot) {
    visit_pool(rule, task, slot,
               []<class Stored>(const float2& pair, Stored* first, Stored* second) {
                 *first = static_cast<Stored>(pair.x);
                 *second = static_cast<Stored>(pair.y);
               });
  }

  /// Calls `visit(pair, address, next address)` for each pair that exists in the pool.
  template <class Visit>
  __device__ __forceinline__ void visit_pool(const DeltaRuleCall& rule, const ScanTask& task,
                                             int slot, Visit visit) {
    const StatePool& pool = rule.state;
    const int first_value = task.first_value + warp_ * kBlockSize;
    const auto visit_all = [&]<class Stored>(Stored* data, auto key_stride) {
      data += pool.offset(slot, task.head, first_value + tile::pair_row(0), tile::pair_column(0));
#pragma unroll
      for (int block = 0; block < kKeyTiles * kBlocks; ++block) {
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
          const int value = 8 * (pair % 2);
          const int key = block * kBlockSize + 8 * (pair / 2);
          if (first_value + value >= rule.value_dim || key >= rule.key_dim) continue;
          Stored* first = data + value * pool.value_stride + key * key_stride;
          if constexpr (std::is_same_v<decltype(key_stride), UnitStride>) {
            first = static_cast<Stored*>(__builtin_assume_aligned(first, sizeof(float2)));
          }
          visit(state_[block / kBlocks].blocks[block % kBlocks].pairs[pair], first,
                first + key_stride);
        }
      }
    };
    const auto odd_bits = reinterpret_cast<std::uintptr_t>(pool.data) / sizeof(float) |
                          pool.slot_stride | pool.head_stride | pool.value_stride;
    if (pool.dtype == DType::kF32 && pool.key_stride == 1 && odd_bits % 2 == 0) {
      visit_all(static_cast<float*>(pool.data), UnitStride{});
    } else {
      with_type(pool.dtype, [&]<class Stored>(Stored) {
        visit_all(static_cast<Stored*>(pool.data), pool.key_stride);
      });
    }
  }

  /// The usual pool, whose pairs move as one aligned access.
  struct UnitStride {
    __device__ constexpr operator int() const { return 1; }  // NOLINT(google-explicit-constructor)
  };

  __device__ __forceinline__ void round_state() {
    rounded_[0] = tile::pack<T>(state_[0]);
    rounded_[1] = tile::pack<T>(state_[1]);
  }

  __device__ __forceinline__ void decay_state(const float* decay) {
    const float whole_chunk = decay[kChunk - 1];
#pragma unroll
    for (int block = 0; block < kKeyTiles * kBlocks; ++block) {
      Block& x = state_[block / kBlocks].blocks[block % kBlocks];
      x = kPerChannel ? x * tile::column_factors(decay + block * kBlockSize)
                      : tile::elementwise([&](float value) { return value * whole_chunk; }, x);
    }
  }

  __device__ __forceinline__ Block decayed_to_tokens(const Block& x, int block) const {
    return kPerChannel ? x : x * token_decay_.blocks[block];
  }

  int warp_;
  Strip<Block> state_[kKeyTiles];
  Strip<Fragment> rounded_[kKeyTiles];
  Strip<Fragment> residual_;
  Strip<Block> output_;
  Strip<Block> token_decay_;  // only for a head decay
};

}  // namespace attnkit::cuda::chunked
