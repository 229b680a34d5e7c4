// Fills the wide kernel's ring. The summers do this between their products: eight lanes take a row.
#pragma once

#include "cuda/ptx/async_copy.cuh"
#include "cuda/sparse/wide_ring.cuh"
#include "cuda/sparse/widen.cuh"
#include "cuda/threads.cuh"

namespace attnkit::cuda::sparse {

template <class T, bool kFp8>
class Loader {
 public:
  /// A 16-bit stage counts each thread's copies, and its task. An FP8 one counts threads.
  static constexpr int kArrivals = kSummerThreads + (kFp8 ? 0 : 1);

  __device__ __forceinline__ Loader(const Plan& plan, Ring& ring)
      : plan_(plan), ring_(ring), work_(static_cast<int>(blockIdx.x)) {}

  /// Starts the copies of whatever comes next. The stage must be free.
  __device__ __forceinline__ void fill(int stage) {
    earlier_format_ = format_;
    left_ > 0 ? fill_keys(ring_.stages[stage]) : fill_queries(stage);
    if constexpr (kFp8) ptx::commit_copies();
    if constexpr (!kFp8) {
      ring_.filled[stage].arrive_after_copies();
      if (threadIdx.x == 0) ring_.filled[stage].arrive();
    }
  }

  /// Makes 16-bit values of the stage that was filled before the latest.
  __device__ __forceinline__ void widen(int stage) {
    if constexpr (kFp8) {
      ptx::wait_for_copy_groups<1>();
      __syncwarp();
      if (earlier_format_ != Format::kWide) {
#pragma unroll 1
        for (int pass = 0; pass < kPasses; ++pass) widen_row(ring_.stages[stage], row(pass));
      }
    }
  }

  /// Gives a widened stage to the scorer.
  __device__ __forceinline__ void publish(int stage) {
    if (kFp8) ring_.filled[stage].arrive();
  }

 private:
  enum class Format : std::uint8_t { kWide, kPlainFp8, kBlockScaled };

  static constexpr int kRowLanes = tile::kRowPieces;
  static constexpr int kPassRows = kSummerThreads / kRowLanes;
  static constexpr int kPasses = kListTile / kPassRows;
  static constexpr int kPanelPieces = sizeof(tile::Tile) / sizeof(uint4);
  static constexpr int kPanelBytes = kRowLanes * sizeof(uint4);

  __device__ __forceinline__ static unsigned member() { return threadIdx.x % kRowLanes; }
  __device__ __forceinline__ static int row(int pass) {
    return pass * kPassRows + static_cast<int>(threadIdx.x / kRowLanes);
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

  // Each thread copies into pieces that it will itself overwrite. Only the scales are shared.
  __device__ __forceinline__ void copy_fp8_row(Stage& stage, int row, const char* latent,
                                               const char* rotary) {
#pragma unroll
    for (int block = 0; block < kScaleBlocks; ++block) {
      ptx::copy_async(&stage.panels[2 * block].piece(row, member()),
                      latent + member() * sizeof(uint4) + block * kPanelBytes);
    }
    const bool scaled = format_ == Format::kBlockScaled;
    ptx::copy_async(&stage.panels[kLatentPanels].piece(row, member()),
                    rotary + (scaled ? member() : member() / 2) * sizeof(uint4));
    if (scaled && member() == 0) {
      ptx::copy_async(&stage.panels[1].piece(row, 0), latent + BlockScaledRow::kScalesAt);
    }
  }

  __device__ __forceinline__ void load_offsets() {
    if (left_ <= 0) return;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) offsets_[pass] = list_[row(pass)];
  }

  __device__ __forceinline__ void fill_keys(Stage& stage) {
    const bool scaled = kIsBf16<T> && plan_.call.cache.dtype == DType::kU8;
    format_ = scaled ? Format::kBlockScaled : Format::kPlainFp8;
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
        copy_fp8_row(stage, row(pass), key, key + (scaled ? BlockScaledRow::kRotaryAt : kLatent));
      } else {
        copy_wide_row(stage, row(pass), key, key + kLatent * sizeof(T));
      }
    }
  }

  __device__ __forceinline__ void fill_queries(int stage) {
    const SparseAttentionCall& call = plan_.call;
    format_ = Format::kWide;
    left_ = 0;
    if (work_ < plan_.work_count) {
      const Work work = plan_.work(work_);
      if (kFp8 && call.q_latent.dtype == DType::kF8E4M3) format_ = Format::kPlainFp8;
#pragma unroll 1
      for (int pass = 0; pass < kPasses; ++pass) {
        const int head = min(work.first_head + row(pass), call.heads - 1);
        if (format_ == Format::kWide) {
          // Many copies of the last head would queue up on its few lines.
          copy_wide_row(ring_.stages[stage], row(pass), row_of<T>(call.q_latent, work.row, head),
                        row_of<T>(call.q_rotary, work.row, head),
                        head == work.first_head + row(pass));
        } else {
          copy_fp8_row(ring_.stages[stage], row(pass), row_of<char>(call.q_latent, work.row, head),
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

  __device__ __forceinline__ void widen_row(Stage& stage, int row) {
    const bool scaled = kIsBf16<T> && earlier_format_ == Format::kBlockScaled;
    uint4* own = &stage.panels[0].piece(row, member());
    const auto piece = [&](int panel) -> uint4& { return own[panel * kPanelPieces]; };
    float4 scales = {1, 1, 1, 1};
    if (scaled) scales = tile::same_bits<float4>(uint4(stage.panels[1].piece(row, 0)));
    const auto take_scale = [&] {
      scales = {scales.y, scales.z, scales.w, scales.x};
      return scales.w;
    };
    NanWatch<T> watch;
    bool exact = true;
    uint4 upcoming = piece(0);
    __syncwarp();  // the scales are about to be overwritten
#pragma unroll
    for (int block = 0; block < kScaleBlocks; ++block) {
      const uint4 raw = upcoming;
      if (block + 1 < kScaleBlocks) upcoming = piece(2 * block + 2);
      const float scale = take_scale();
      exact &= Multiplier::holds(scale);
      const auto multiplier = Multiplier::of(Multiplier::holds(scale) ? scale : 1);
      for (const std::uint32_t word : {raw.x, raw.y, raw.z, raw.w}) watch.see(word);
      piece(2 * block) = widen_words<T>(raw.x, raw.y, multiplier);
      piece(2 * block + 1) = widen_words<T>(raw.z, raw.w, multiplier);
    }
    if (!scaled) {
      const uint2 raw = reinterpret_cast<const uint2*>(&piece(kLatentPanels))[member() % 2];
      for (const std::uint32_t word : {raw.x, raw.y}) watch.see(word);
      piece(kLatentPanels) = widen_words<T>(raw.x, raw.y);
    }
    if (exact && !watch.saw_nan()) return;
    // Older writers leave any scale. One NaN spoils a whole logit, wherever it stands.
#pragma unroll 1
    for (int block = 0; block < kScaleBlocks; ++block) {
      const float scale = watch.saw_nan() ? NAN : take_scale();
      if (Multiplier::holds(scale)) continue;
#pragma unroll 1
      for (int panel = 2 * block; panel < 2 * block + 2; ++panel) {
        piece(panel) = tile::pack<T>(tile::unpack<T>(piece(panel)) * tile::splat(scale));
      }
    }
  }

  const Plan& plan_;
  Ring& ring_;
  const std::uint32_t* list_ = nullptr;
  int left_ = 0;
  int work_;
  std::uint32_t offsets_[kPasses] = {};  // of the next keys
  Format format_ = Format::kWide;
  Format earlier_format_ = Format::kWide;
};

}  // namespace attnkit::cuda::sparse
