// The scan on Hopper. A warpgroup carries the state of each slab through wgmma. Other threads
// feed a ring of three stages (factors by TMA, values by cp.async) and write the outputs, so the
// carriers never touch global memory inside the loop.
#pragma once

#include "cuda/chunked/scan_rows.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/tile/warpgroup.cuh"

namespace attnkit::cuda::chunked {

constexpr int kStages = 3;
constexpr int kWarpgroup = 128;

/// The sums of squares that the other block of a pair has over its channels of the head. A
/// block sends a chunk's only once it has the other's of the chunk before, and ends only once it
/// has the last. So no mailbox is overwritten in use, and no mail goes to a block that has ended.
struct Mailbox {
  float squares[kChunk];
  ptx::Barrier delivered;
};

/// `first_step`, below, counts the chunks that have been through the ring before the task's.
template <class T, bool kPerChannel, int kSlabs, int kMovers, bool kOutputs = true>
class Ring {
 public:
  static constexpr int kThreads = kMovers + kSlabs * kWarpgroup;

  /// The whole block calls it, and then meets at a barrier.
  __device__ __forceinline__ void init() {
    if (threadIdx.x >= kStages) return;
    filled_[threadIdx.x].init(kMovers + 1);
    consumed_[threadIdx.x].init(kSlabs * kWarpgroup);
    mailboxes_[threadIdx.x].delivered.init(1);
  }

  /// The movers' part. `await(chunk)` returns once the chunk's factors and values exist. Without
  /// `kFactors`, another thread must call `feed_factors`.
  template <bool kFactors = true, class Await>
  __device__ __forceinline__ void feed(const Plan& plan, const ScanTask& task, int first_step,
                                       Await await) {
    RowMover<T, kSlabs, kMovers> rows(plan, task);
    const int shift = first_step - task.begin;
    const auto start_factors = [&](int chunk, int slot) {
      if (!kFactors || chunk >= task.end) return;
      await(chunk);
      if (threadIdx.x == 0) fetch_factors(plan, task, chunk, slot);
    };
    const auto start_values = [&](int chunk, int slot) {
      if (chunk >= task.end) return;
      rows.fetch_values(chunk, stages_[slot].values);
      filled_[slot].arrive_after_copies();
    };

#pragma unroll 1
    for (int chunk = task.begin; chunk < task.begin + kStages; ++chunk) {
      start_factors(chunk, (chunk + shift) % kStages);
      start_values(chunk, (chunk + shift) % kStages);
    }
    if constexpr (kOutputs) rows.fetch_gates(task.begin);
    // `drain(slabs)` must leave the slabs and the gates free.
    const auto next_stage = [&](int chunk, [[maybe_unused]] const auto& drain) {
      const int slot = (chunk + shift) % kStages;
      consumed_[slot].wait((chunk + shift) / kStages);
      start_factors(chunk + kStages, slot);
      if constexpr (kOutputs) {
        drain(stages_[slot].values);
        rows.fetch_gates(chunk + 1);
      }
      start_values(chunk + kStages, slot);
    };
    if (kSlabs > 1 || !plan.mixer || plan.call.rule.value_dim <= kSlab) {
      for (int chunk = task.begin; chunk < task.end; ++chunk) {
        next_stage(chunk, [&](auto& slabs) { rows.store_output(chunk, slabs); });
      }
      return;
    }

    // The head spans a pair of blocks. Each stores a chunk late, when the other's mail has come.
    typename decltype(rows)::Gated earlier = {};
#pragma unroll 2
    for (int chunk = task.begin; chunk <= task.end; ++chunk) {
      auto latest = earlier;
      if (chunk < task.end) next_stage(chunk, [&](auto& slabs) { latest = rows.gate(slabs); });
      if (chunk > task.begin) {
        Mailbox& mailbox = mailboxes_[(chunk - 1 + shift) % kStages];
        mailbox.delivered.wait((chunk - 1 + shift) / kStages);
        rows.store_normed(chunk - 1, earlier, [&](int row) { return mailbox.squares[row]; });
      }
      if (chunk == task.end) return;
      Mailbox& mailbox = mailboxes_[(chunk + shift) % kStages];
      if (threadIdx.x == 0) mailbox.delivered.arrive_expecting(sizeof(mailbox.squares));
      __syncwarp();  // a row's sender speaks for the lanes that read its mail
      rows.share_squares(latest, [&](int row, float squares) {
        ptx::send(&mailbox.squares[row], squares, mailbox.delivered, (blockIdx.x + 1) % 2);
      });
      earlier = latest;
    }
  }

  __device__ __forceinline__ void feed_factors(const Plan& plan, const ScanTask& task,
                                               int first_step) {
#pragma unroll 1
    for (int chunk = task.begin, step = first_step; chunk < task.end; ++chunk, ++step) {
      if (step >= kStages) consumed_[step % kStages].wait(step / kStages - 1);
      fetch_factors(plan, task, chunk, step % kStages);
    }
  }

  /// The carriers' part. `warp` counts them.
  __device__ __forceinline__ void carry(const Plan& plan, const ScanTask& task, int first_step,
                                        int warp) {
    CarriedState<T, kPerChannel, tile::WarpgroupEngine> state(plan, task, warp);
    const int shift = first_step - task.begin;
    state.carry(plan, task, [&](int chunk) {
      const int slot = (chunk + shift) % kStages;
      Stage& stage = stages_[slot];
      const WriteFactors& write = stage.write;
      Tile& values = stage.values[kSlabs == 1 ? 0 : warp / kBlocks];
      filled_[slot].wait((chunk + shift) / kStages);
      if constexpr (kSlabs == 1) {
        state.read(stage.read, write.decay, values);
        state.write(write.update, write.attention, values);
      } else {
        state.template advance<kOutputs>(stage.read, write.update, write.attention,
                                         state.decays_in(write.decay), values);
      }
      consumed_[slot].arrive();
    });
  }

 private:
  struct alignas(1024) Stage {
    ReadFactors read;
    Tile values[kSlabs];
    WriteFactors write;
  };

  __device__ __forceinline__ void fetch_factors(const Plan& plan, const ScanTask& task, int chunk,
                                                int slot) {
    constexpr int kDecayBytes = sizeof(float) * (kPerChannel ? kKeyDim : kChunk);
    const ReadFactors& read = task.read_factors(plan, chunk);
    const WriteFactors& write = task.write_factors(plan, chunk);
    ptx::Barrier& filled = filled_[slot];
    Stage& stage = stages_[slot];
    if constexpr (kOutputs) {
      constexpr int kWriteBytes = offsetof(WriteFactors, decay) + kDecayBytes;
      filled.arrive_expecting(sizeof(read) + kWriteBytes);
      ptx::copy_bulk(&stage.read, &read, sizeof(read), filled);
      ptx::copy_bulk(&stage.write, &write, kWriteBytes, filled);
    } else {
      filled.arrive_expecting(sizeof(read.keys) + sizeof(write.update) + kDecayBytes);
      ptx::copy_bulk(stage.read.keys, read.keys, sizeof(read.keys), filled);
      ptx::copy_bulk(stage.write.update, write.update, sizeof(write.update), filled);
      ptx::copy_bulk(stage.write.decay, write.decay, kDecayBytes, filled);
    }
  }

  Stage stages_[kStages];
  ptx::Barrier filled_[kStages];
  ptx::Barrier consumed_[kStages];
  Mailbox mailboxes_[kStages];
};

}  // namespace attnkit::cuda::chunked
