// Fills the wide kernel's ring. The summers do this between their products: eight lanes take a row.
#pragma once

#include "cuda/ptx/async_copy.cuh"
#include "cuda/sparse/wide_widen.cuh"
#include "cuda/threads.cuh"

namespace attnkit::cuda::sparse {

/// With kScaled, the cache is `fp8_ds_mla`.
template <class T, bool kFp8, bool kScaled>
class Loader {
 public:
  /// A 16-bit stage counts each thread's copies, and its task. An FP8 one counts threads.
  static constexpr int kArrivals = kSummerThreads + (kFp8 ? 0 : 1);

  __device__ __forceinline__ Loader(const Plan& plan, Ring& ring)
      : plan_(plan), ring_(ring), work_(static_cast<int>(blockIdx.x)) {}

  /// Starts the copies of whatever comes next. The stage must be free.
  __device__ __forceinline__ void fill(int stage) {
    earlier_is_fp8_ = is_fp8_;
    left_ > 0 ? fill_keys(ring_.stages[stage]) : fill_queries(stage);
    if constexpr (kFp8) ptx::commit_copies();
    if constexpr (!kFp8) {
      ring_.filled[stage].arrive_after_copies();
      if (threadIdx.x == 0) ring_.filled[stage].arrive();
    }
  }

  /// Makes 16-bit values of half the stage that was filled before the latest.
  __device__ __forceinline__ void widen(int stage) {
    if constexpr (kFp8) {
      ptx::wait_for_copy_groups<1>();
      __syncwarp();
      widen_pass(ring_.stages[stage], 0);
    }
  }

  /// Widens its other half, which the summers' products hide, and gives it to the scorer.
  __device__ __forceinline__ void publish(int stage) {
    if constexpr (kFp8) {
      widen_pass(ring_.stages[stage], 1);
      ring_.filled[stage].arrive();
    }
  }

 private:
  static constexpr int kRowLanes = tile::kRowPieces;
  static constexpr int kPassRows = kSummerThreads / kRowLanes;
  static constexpr int kPasses = kListTile / kPassRows;
  static_assert(kPasses == 2, "`widen` and `publish` take one each");
  static constexpr int kPanelBytes = kRowLanes * sizeof(uint4);

  __device__ __forceinline__ static unsigned member() { return tile::thread_id() % kRowLanes; }
  __device__ __forceinline__ static int row(int pass) {
    return pass * kPassRows + static_cast<int>(tile::thread_id() / kRowLanes);
  }

  // The passes' rows have the same swizzle.
  __device__ __forceinline__ static uint4& piece(Stage& stage, int panel, int pass, int column) {
    return (&stage.panels[panel].piece(row(0), column))[pass * kPassRows * kRowLanes];
  }

  __device__ __forceinline__ void copy_wide_row(Stage& stage, int row, const void* latent,
                                                const void* rotary, bool wanted = true) {
#pragma unroll
    for (int panel = 0; panel < kLatentPanels; ++panel) {
      ptx::copy_async(&latent_piece<kFp8>(stage.panels, row, panel, member()),
                      static_cast<const uint4*>(latent) + member() + panel * kRowLanes, wanted);
    }
    ptx::copy_async(&stage.panels[kLatentPanels].piece(row, member()),
                    static_cast<const uint4*>(rotary) + member(), wanted);
  }

  __device__ __forceinline__ void copy_fp8_row(Stage& stage, int pass, const char* latent,
                                               const char* rotary) {
    const OwnPieces own(piece(stage, 0, pass, member()));
    const char* first = latent + member() * sizeof(uint4);
#pragma unroll
    for (int block = 0; block < kScaleBlocks; ++block) {
      ptx::copy_async(&own[2 * block], first + block * kPanelBytes);
    }
    if constexpr (kScaled) {
      ptx::copy_async(&own[kLatentPanels], first + BlockScaledRow::kRotaryAt);
      if (member() == 0) ptx::copy_async(&own[kScalesPanel], first + BlockScaledRow::kScalesAt);
    } else {
      ptx::copy_async(&own[kLatentPanels], rotary + member() / 2 * sizeof(uint4));
    }
  }

  __device__ __forceinline__ void load_offsets() {
    if (left_ <= 0) return;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) offsets_[pass] = list_[row(pass)];
  }

  __device__ __forceinline__ void fill_keys(Stage& stage) {
    is_fp8_ = kFp8;
    const char* keys[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) keys[pass] = plan_.cached_row(offsets_[pass]);
    left_ -= kListTile;
    list_ += kListTile;
    load_offsets();  // after the copies, it would return only once they had landed
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const char* key = keys[pass];
      if constexpr (kFp8) {
        copy_fp8_row(stage, pass, key, key + kLatent);
      } else {
        copy_wide_row(stage, row(pass), key, key + kLatent * sizeof(T));
      }
    }
  }

  __device__ __forceinline__ void fill_queries(int stage) {
    const SparseAttentionCall& call = plan_.call;
    is_fp8_ = false;
    left_ = 0;
    if (work_ < plan_.work_count) {
      const Work work = plan_.work(work_);
      is_fp8_ = kFp8 && !kScaled && call.q_latent.dtype == DType::kF8E4M3;
#pragma unroll 1
      for (int pass = 0; pass < kPasses; ++pass) {
        const int head = min(work.first_head + row(pass), call.heads - 1);
        if (!is_fp8_) {
          // Many copies of the last head would queue up on its few lines.
          copy_wide_row(ring_.stages[stage], row(pass), row_of<T>(call.q_latent, work.row, head),
                        row_of<T>(call.q_rotary, work.row, head),
                        head == work.first_head + row(pass));
        } else {
          copy_fp8_row(ring_.stages[stage], pass, row_of<char>(call.q_latent, work.row, head),
                       row_of<char>(call.q_rotary, work.row, head));
        }
      }
      wait_for_earlier_kernels();
      const KeyRange keys = plan_.keys(work);
      list_ = keys.offsets;
      left_ = __shfl_sync(tile::kWholeWarp, keys.count, 0);  // so that it is seen to be uniform
      load_offsets();
    }
    if (threadIdx.x == 0) ring_.tasks[stage] = {work_, left_};
    work_ += static_cast<int>(gridDim.x);
  }

  __device__ __forceinline__ void widen_pass(Stage& stage, int pass) {
    if (!earlier_is_fp8_) return;
    const OwnPieces own(piece(stage, 0, pass, member()));
    if constexpr (kScaled) {
      widen_scaled_row<T>(own, piece(stage, kScalesPanel, pass, 0));
    } else {
      widen_plain_row<T>(own, member());
    }
  }

  const Plan& plan_;
  Ring& ring_;
  const std::uint32_t* list_ = nullptr;
  int left_ = 0;
  int work_;
  std::uint32_t offsets_[kPasses] = {};  // of the next keys
  bool is_fp8_ = false;                  // the stage that was filled last
  bool earlier_is_fp8_ = false;
};

}  // namespace attnkit::cuda::sparse
