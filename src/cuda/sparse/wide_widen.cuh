// Makes 16-bit values of a row of FP8 in the wide kernel's ring, in place. Eight lanes share the
// row, and each touches only the pieces that it copied itself, and the scales.
#pragma once

#include "cuda/sparse/wide_ring.cuh"
#include "cuda/sparse/widen.cuh"

namespace attnkit::cuda::sparse {

/// A lane's piece of a row in each panel. Block b of its FP8 values waits in panel 2 b.
class OwnPieces {
 public:
  __device__ __forceinline__ explicit OwnPieces(uint4& first) : first_(&first) {}

  __device__ __forceinline__ uint4& operator[](int panel) const {
    return first_[panel * (sizeof(tile::Tile) / sizeof(uint4))];
  }

 private:
  uint4* first_;
};

/// The panel whose piece 0 of a row holds its scales.
constexpr int kScalesPanel = 1;

/// `upcoming` is the first block, and `multiplier(block)` is for `widen_bytes`.
template <class T, class MultiplierOf>
__device__ __forceinline__ void widen_latent(OwnPieces own, uint4 upcoming, NanWatch<T>& watch,
                                             const MultiplierOf& multiplier) {
#pragma unroll
  for (int block = 0; block < kScaleBlocks; ++block) {
    const uint4 raw = upcoming;
    if (block + 1 < kScaleBlocks) upcoming = ptx::load_here(own[2 * block + 2]);
    for (const std::uint32_t word : {raw.x, raw.y, raw.z, raw.w}) watch.see(word);
    ptx::store_here(own[2 * block], widen_words<T>(raw.x, raw.y, multiplier(block)));
    ptx::store_here(own[2 * block + 1], widen_words<T>(raw.z, raw.w, multiplier(block)));
  }
}

/// One NaN spoils a whole logit, wherever it stands.
template <class T>
__device__ __forceinline__ void restore_nan(OwnPieces own, const NanWatch<T>& watch) {
  if (watch.saw_nan()) own[0].x = tile::pack<T>(float2{NAN, NAN});
}

template <class T>
__device__ __forceinline__ void widen_plain_row(OwnPieces own, unsigned member) {
  NanWatch<T> watch;
  widen_latent(own, own[0], watch, [](int /*block*/) { return Multiplier(); });
  const uint2 raw = reinterpret_cast<const uint2*>(&own[kLatentPanels])[member % 2];
  for (const std::uint32_t word : {raw.x, raw.y}) watch.see(word);
  own[kLatentPanels] = widen_words<T>(raw.x, raw.y);
  restore_nan(own, watch);
}

/// The whole warp calls it, once all its copies have landed.
template <class T>
__device__ __forceinline__ void widen_scaled_row(OwnPieces own, const uint4& shared_scales) {
  uint4 scales = shared_scales;
  const uint4 first_block = ptx::load_here(own[0]);
  __syncwarp();  // they are about to be overwritten
  NanWatch<T> watch;
  if (ExactScales::hold(scales)) {
    widen_latent(own, first_block, watch, ExactScales(scales));
  } else {  // older writers leave any scale
#pragma unroll 1
    for (int panel = 0; panel < kLatentPanels; panel += 2) {
      const uint4 raw = own[panel];
      const auto scaled = [&](std::uint32_t first, std::uint32_t second) {
        for (const std::uint32_t word : {first, second}) watch.see(word);
        return tile::pack<T>(tile::unpack<T>(widen_words<T>(first, second)) *
                             tile::splat(__uint_as_float(scales.x)));
      };
      own[panel] = scaled(raw.x, raw.y);
      own[panel + 1] = scaled(raw.z, raw.w);
      scales = {scales.y, scales.z, scales.w};
    }
  }
  restore_nan(own, watch);
}

}  // namespace attnkit::cuda::sparse
