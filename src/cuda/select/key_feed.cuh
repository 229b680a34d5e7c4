// Brings FP8 keys from the paged cache into the registers of Hopper's scorer. Each warp has a stage
// of its own, so it waits for no other, and refills it while it works on what is in its registers.
// A second stage made decode slower.
#pragma once

#include <cstdint>

#include "cuda/ptx/async_gather.cuh"
#include "cuda/select/work.cuh"

namespace attnkit::cuda::selection {

constexpr int kKeyPieces = kMaxIndexDim / 16;
constexpr int kKeyDepth = kMaxIndexDim / 32;  // wgmma to a product

/// The keys of one ldmatrix lie four apart, so the swizzle goes by key / 4.
struct alignas(128) KeyStage {
  uint4 pieces[kWarpLanes * kKeyPieces];
  float scales[kWarpLanes];

  __device__ uint4& piece(int key, int piece) {
    return pieces[key * kKeyPieces + (piece ^ key / 4)];
  }
};

/// A warp's 32 keys as operands of wgmma. Rows r and r + 8 of half h are keys 4r + 2h and the next.
struct HeldKeys {
  std::uint32_t halves[2][kKeyDepth][4];
  float scale;  // of the lane's own key
};

/// Thread t of a block of `kThreads` looks after keys t, t + kThreads and so on of a task. A key
/// past the task's end, or without a page, arrives as anything.
template <int kThreads>
class KeyFeed {
 public:
  /// It starts the first look-ups, and touches no shared memory.
  __device__ __forceinline__ KeyFeed(const ScorePlan& plan, const Task& task, KeyStage& stage)
      : plan_(plan),
        stage_(stage),
        pages_(plan.indexer.pages.table + task.sequence * plan.indexer.pages.row_stride),
        end_(plan.whole_runs ? ceil_div(task.key_end, kWarpLanes) * kWarpLanes : task.key_end),
        // A short group is a decode as a rule, whose keys should not push its scores out of L2.
        policy_(ptx::l2_policy(task.rows < plan.group_rows)),
        ahead_(task.key_begin + static_cast<int>(threadIdx.x)),
        first_(look_up()),
        next_(look_up()) {}

  /// Commits one group of copies.
  __device__ __forceinline__ void start() { fetch(first_); }

  __device__ __forceinline__ HeldKeys take() {
    ptx::wait_for_copy_groups<0>();
    __syncwarp();
    HeldKeys keys;
    const int matrix = lane_id() / 8;
#pragma unroll
    for (int i = 0; i < 2 * kKeyDepth; ++i) {
      const int half = i / kKeyDepth;
      const int depth = i % kKeyDepth;
      ptx::ldmatrix(keys.halves[half][depth],
                    &stage_.piece(lane_id() % 8 * 4 + matrix % 2, 2 * depth + matrix / 2) +
                        2 * half * kKeyPieces);
    }
    keys.scale = stage_.scales[lane_id()];
    __syncwarp();
    fetch(next_);
    next_ = look_up();
    return keys;
  }

 private:
  // The page is checked only in `fetch`, a round later, so that nothing waits for the load.
  __device__ __forceinline__ PageSlot look_up() {
    const int column = plan_.page_divider.divide(ahead_);
    PageSlot slot{.token = ahead_ - column * plan_.indexer.pages.page_size};
    if (ahead_ < end_) slot.page = pages_[column];
    ahead_ += kThreads;
    return slot;
  }

  // Each lane brings the slot of one key, and the warp copies them together.
  __device__ __forceinline__ void fetch(PageSlot slot) const {
    const IndexPool& cache = plan_.indexer.cache;
    const bool found = slot.valid() && slot.page < plan_.indexer.pages.pool_pages;
    const char* own = cache.key(slot);
    const int lane = lane_id();
    const std::uint32_t base = ptx::opaque_address(&stage_.pieces[lane]);
    const auto copy_four_keys = [&](int first, const char* from, bool wanted) {
      ptx::copy_async_with(policy_, (base ^ first / 4 * 16) + first * kMaxIndexDim, from, wanted);
    };
    if (plan_.whole_runs) {
      const char* from = own + lane * (16 - kMaxIndexDim);
#pragma unroll
      for (int first = 0; first < kWarpLanes; first += 4) {
        copy_four_keys(first, from + first * kMaxIndexDim, found);
      }
      if (lane < kWarpLanes / 4) {
        ptx::copy_async_with(policy_, base + sizeof(stage_.pieces), cache.scale(slot) + 3 * lane,
                             found);
      }
    } else {
      const unsigned all_found = __ballot_sync(kWholeWarp, found);
      if (plan_.aligned_keys) {
#pragma unroll 2
        for (int first = 0; first < kWarpLanes; first += 4) {
          const int key = first + lane / kKeyPieces;
          copy_four_keys(first, pointer_of_lane(own, key) + lane % kKeyPieces * 16,
                         (all_found >> key & 1) != 0);
        }
      } else {
#pragma unroll 1
        for (int key = 0; key < kWarpLanes; ++key) {
          ptx::copy_word_async(&stage_.piece(key, lane / 4).x + lane % 4,
                               pointer_of_lane(own, key) + 4 * lane, (all_found >> key & 1) != 0);
        }
      }
      ptx::copy_word_async(&stage_.scales[lane], cache.scale(slot), found);
    }
    ptx::commit_copies();
  }

  const ScorePlan& plan_;
  KeyStage& stage_;
  const std::int32_t* pages_;
  const int end_;
  const std::uint64_t policy_;
  int ahead_;  // the key to look up next
  const PageSlot first_;
  PageSlot next_;
};

}  // namespace attnkit::cuda::selection
