// One block of the narrow kernel. Each of its four warps takes a quarter of every key's values for
// all heads, so a key is read once for each product, and one of its scales serves a whole warp.
#pragma once

#include "cuda/ptx/async_copy.cuh"
#include "cuda/sparse/softmax.cuh"
#include "cuda/sparse/widen.cuh"
#include "cuda/threads.cuh"
#include "cuda/tile/tile.cuh"

namespace attnkit::cuda::sparse {

constexpr int kNarrowWarps = kScaleBlocks;
constexpr int kNarrowThreads = kNarrowWarps * kWarpLanes;

/// `kGroups` counts groups of 16 heads.
template <class T, bool kFp8, int kGroups>
class NarrowBlock {
  static constexpr int kKeys = kWarpLanes;  // of a tile
  static constexpr int kOctets = kKeys / 8;
  static constexpr int kStages = kFp8 ? 5 - kGroups : 2;
  static constexpr int kOwnValues = kLatent / kNarrowWarps;
  static constexpr int kOwnSteps = kOwnValues / tile::kBlockSize;
  static constexpr int kLatentPieces = kLatent * (kFp8 ? 1 : 2) / sizeof(uint4);
  static constexpr int kOwnPieces = kLatentPieces / kNarrowWarps;
  // With an odd count the rows of a matrix fall in different banks.
  static constexpr int kRowPieces = kLatentPieces + kRotary / tile::kPieceSize + 1;

  /// A lane's share of 16 heads by 8 keys, or by 8 values.
  struct alignas(16) Quad {
    float2 top, bottom;
  };

  using Row = uint4[kRowPieces];

 public:
  struct Shared {
    Row keys[kStages][kKeys];
    Quad products[kGroups][kNarrowWarps][kOctets][kWarpLanes];
    Quad weights[kGroups][kOctets][kWarpLanes];
    float2 factors[kGroups][8];
  };

  __device__ __forceinline__ NarrowBlock(const Plan& plan, Shared& shared)
      : plan_(plan), shared_(shared), work_(plan.work(blockIdx.x)) {}

  __device__ __forceinline__ void run() {
    if (kFp8 && plan_.call.q_latent.dtype == DType::kF8E4M3) {
      load_queries<std::uint8_t>();
    } else {
      load_queries<T>();
    }
    wait_for_earlier_kernels();
    keys_ = plan_.keys(work_);
    uint2 upcoming[kStages];
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) upcoming[stage] = offsets(stage * kKeys);
#pragma unroll
    for (int stage = 0; stage < kStages - 1; ++stage) fetch(stage, stage * kKeys, upcoming[stage]);
    uint2 next = upcoming[kStages - 1];
    for (int first = 0, stage = 0; first < keys_.count; first += kKeys) {
      ptx::wait_for_copy_groups<kStages - 2>();
      __syncthreads();
      fetch(stage == 0 ? kStages - 1 : stage - 1, first + (kStages - 1) * kKeys, next);
      next = offsets(first + kStages * kKeys);
      score(shared_.keys[stage]);
      __syncthreads();
      weigh(keys_.count - first);
      __syncthreads();
      add(shared_.keys[stage]);
      stage = stage == kStages - 1 ? 0 : stage + 1;
    }
    finish();
  }

 private:
  __device__ __forceinline__ static int warp() {
    return static_cast<int>(threadIdx.x / kWarpLanes);
  }
  __device__ __forceinline__ bool scaled() const {
    return kFp8 && kIsBf16<T> && plan_.call.cache.dtype == DType::kU8;
  }
  __device__ __forceinline__ int head(int group, int half) const {
    return work_.first_head + group * kNarrowHeads + tile::pair_row(half);
  }

  // ldmatrix deals a lane four neighbouring bytes of FP8, where it deals two pairs of 16 bits.
  __device__ __forceinline__ static int column(int pair, bool bytes) {
    return bytes ? tile::lane_id() % 4 * 4 + pair / 2 * 2 : tile::pair_column(pair);
  }

  template <class Element>
  __device__ __forceinline__ static std::uint32_t load_pair(const Element* from) {
    if constexpr (sizeof(Element) == 1) {
      const auto bytes = *reinterpret_cast<const std::uint16_t*>(from);
      return tile::pack<T>(__half22float2(widen_fp8_pair(bytes)));
    } else {
      return *reinterpret_cast<const std::uint32_t*>(from);
    }
  }

  template <class Element>
  __device__ __forceinline__ void load_queries() {
    const SparseAttentionCall& call = plan_.call;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const int own = min(head(group, pair % 2), call.heads - 1);
        const Element* latent = row_of<Element>(call.q_latent, work_.row, own) +
                                warp() * kOwnValues + column(pair, kFp8);
#pragma unroll
        for (int step = 0; step < kOwnSteps; ++step) {
          latent_queries_[group][step].pairs[pair] = load_pair(latent + step * tile::kBlockSize);
        }
        rotary_queries_[group].pairs[pair] =
            load_pair(row_of<Element>(call.q_rotary, work_.row, own) + warp() * tile::kBlockSize +
                      column(pair, kFp8 && !scaled()));
      }
    }
  }

  // Eight lanes fetch two keys.
  __device__ __forceinline__ uint2 offsets(int first) const {
    if (first >= keys_.count) return {};
    return reinterpret_cast<const uint2*>(keys_.offsets + first)[threadIdx.x / 8];
  }

  __device__ __forceinline__ void fetch(int stage, int first, uint2 offsets) {
    if (first < keys_.count) {
      const int own_bytes = plan_.row_bytes - static_cast<int>(threadIdx.x % 8 * sizeof(uint4));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        uint4* to = shared_.keys[stage][threadIdx.x / 8 * 2 + i] + threadIdx.x % 8;
        const uint4* from =
            reinterpret_cast<const uint4*>(plan_.cached_row(i == 0 ? offsets.x : offsets.y)) +
            threadIdx.x % 8;
#pragma unroll
        for (int piece = 0; piece < kRowPieces - (kFp8 ? 0 : 1); piece += 8) {
          if (!kFp8 || piece < kLatentPieces || piece * int{sizeof(uint4)} < own_bytes) {
            ptx::copy_async(to + piece, from + piece);
          }
        }
      }
    }
    ptx::commit_copies();
  }

  // Adds the products of 16 values of each key, which begin at `piece`.
  template <bool kBytes, class Queries>
  __device__ __forceinline__ static void multiply(Quad (&products)[kGroups][kOctets],
                                                  const Queries& queries, const uint4* piece,
                                                  NanWatch<T>& watch) {
    std::uint32_t low[kOctets];
    std::uint32_t high[kOctets];
    ptx::ldmatrix(low, piece);
    if constexpr (!kBytes) ptx::ldmatrix(high, piece + 1);
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      if constexpr (kBytes) {
        watch.see(low[octet]);
        high[octet] = widen_bytes<T, 2, 3>(low[octet]);
        low[octet] = widen_bytes<T, 0, 1>(low[octet]);
      }
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        Quad& quad = products[group][octet];
        ptx::mma_m16n8k16<T>(quad.top, quad.bottom, queries(group).pairs, low[octet], high[octet]);
      }
    }
  }

  __device__ __forceinline__ static Quad times(const Quad& quad, float2 top, float2 bottom) {
    return {{quad.top.x * top.x, quad.top.y * top.y},
            {quad.bottom.x * bottom.x, quad.bottom.y * bottom.y}};
  }

  __device__ __forceinline__ void score(const Row* keys) {
    const uint4* own = keys[tile::lane_id()];
    Quad products[kGroups][kOctets] = {};
    NanWatch<T> watch;
#pragma unroll
    for (int step = 0; step < kOwnSteps; ++step) {
      multiply<kFp8>(
          products, [&](int group) { return latent_queries_[group][step]; },
          own + warp() * kOwnPieces + step * (kOwnPieces / kOwnSteps), watch);
    }
    const auto rotary = [&](int group) { return rotary_queries_[group]; };
    if (scaled()) {
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        const auto scale = [&](int key) {
          const Row& row = keys[8 * octet + tile::pair_column(0) + key];
          return reinterpret_cast<const float*>(row + kLatentPieces)[warp()];
        };
        scales_[octet] = {scale(0), scale(1)};
#pragma unroll
        for (auto& group : products) {
          group[octet] = times(group[octet], scales_[octet], scales_[octet]);
        }
      }
      multiply<false>(products, rotary, own + kLatentPieces + 1 + 2 * warp(), watch);
    } else {
      multiply<kFp8>(products, rotary, own + kLatentPieces + (kFp8 ? 1 : 2) * warp(), watch);
    }
    const bool spoilt = kFp8 && __any_sync(tile::kWholeWarp, watch.saw_nan());
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (spoilt) products[group][0].top.x = products[group][0].bottom.x = NAN;
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        shared_.products[group][warp()][octet][tile::lane_id()] = products[group][octet];
      }
    }
  }

  // For the softmax a thread takes one quad, and 16 lanes share its two heads.
  __device__ __forceinline__ static int weighed_octet() { return tile::lane_id() / 8; }
  __device__ __forceinline__ static int weighed_lane() { return 8 * warp() + tile::lane_id() % 8; }
  __device__ __forceinline__ static bool leads_heads() { return (tile::lane_id() & ~4) == 0; }

  __device__ __forceinline__ float weigh_pair(RunningSoftmax& softmax, float2& pair, int keys) {
    const int key = 8 * weighed_octet() + tile::pair_column(0);
    pair = {key < keys ? pair.x : -INFINITY, key + 1 < keys ? pair.y : -INFINITY};
    float largest = max_lanes(fmaxf(pair.x, pair.y), 4);
#pragma unroll
    for (int distance = 8; distance < kWarpLanes; distance *= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(tile::kWholeWarp, largest, distance));
    }
    const float fade = softmax.advance(largest, plan_.logit_scale);
    pair = {softmax.weigh(pair.x, plan_.logit_scale), softmax.weigh(pair.y, plan_.logit_scale)};
    return fade;
  }

  __device__ __forceinline__ void weigh(int keys) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      Quad quad = shared_.products[group][0][weighed_octet()][weighed_lane()];
#pragma unroll
      for (int other = 1; other < kNarrowWarps; ++other) {
        const Quad part = shared_.products[group][other][weighed_octet()][weighed_lane()];
        quad = {{quad.top.x + part.top.x, quad.top.y + part.top.y},
                {quad.bottom.x + part.bottom.x, quad.bottom.y + part.bottom.y}};
      }
      const float2 fades = {weigh_pair(softmax_[group][0], quad.top, keys),
                            weigh_pair(softmax_[group][1], quad.bottom, keys)};
      shared_.weights[group][weighed_octet()][weighed_lane()] = quad;
      if (leads_heads()) shared_.factors[group][weighed_lane() / 4] = fades;
    }
  }

  __device__ __forceinline__ void apply_factors(int group) {
    const float2 factors = shared_.factors[group][tile::lane_id() / 4];
    if (__all_sync(tile::kWholeWarp, factors.x == 1 && factors.y == 1)) return;
#pragma unroll
    for (Quad& quad : sums_[group]) {
      quad = times(quad, {factors.x, factors.x}, {factors.y, factors.y});
    }
  }

  __device__ __forceinline__ void add(const Row* keys) {
    tile::Fragment weights[kGroups][kOctets / 2];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        Quad quad = shared_.weights[group][octet][tile::lane_id()];
        if (scaled()) quad = times(quad, scales_[octet], scales_[octet]);
        weights[group][octet / 2].pairs[octet % 2 * 2] = tile::pack<T>(quad.top);
        weights[group][octet / 2].pairs[octet % 2 * 2 + 1] = tile::pack<T>(quad.bottom);
      }
      apply_factors(group);
    }
#pragma unroll
    for (int piece = 0; piece < kOwnPieces; ++piece) {
      std::uint32_t words[kOctets];
      ptx::ldmatrix_trans(words, keys[tile::lane_id()] + warp() * kOwnPieces + piece);
#pragma unroll
      for (int step = 0; step < kOctets / 2; ++step) {
        const auto add_to = [&](int index, std::uint32_t low, std::uint32_t high) {
#pragma unroll
          for (int group = 0; group < kGroups; ++group) {
            Quad& quad = sums_[group][index];
            ptx::mma_m16n8k16<T>(quad.top, quad.bottom, weights[group][step].pairs, low, high);
          }
        };
        const std::uint32_t low = words[2 * step];
        const std::uint32_t high = words[2 * step + 1];
        if constexpr (kFp8) {  // a word has two neighbouring values of two keys
          add_to(2 * piece, widen_bytes<T, 0, 2>(low), widen_bytes<T, 0, 2>(high));
          add_to(2 * piece + 1, widen_bytes<T, 1, 3>(low), widen_bytes<T, 1, 3>(high));
        } else {
          add_to(piece, low, high);
        }
      }
    }
  }

  template <class Element>
  __device__ __forceinline__ void store(const Rows& rows, int row, int group, int half) const {
    Element* to = row_of<Element>(rows, row, head(group, half)) + warp() * kOwnValues;
#pragma unroll
    for (int index = 0; index < 2 * kOwnSteps; ++index) {
      const auto sums = [&](int at) {
        return half == 0 ? sums_[group][at].top : sums_[group][at].bottom;
      };
      const float2 even = sums(index & ~1);
      const float2 odd = sums(index | 1);
      const float2 joined = index % 2 == 0 ? float2{even.x, odd.x} : float2{even.y, odd.y};
      const float2 pair = kFp8 ? joined : sums(index);
      Element* at = to + index / 2 * tile::kBlockSize + column(index % 2 * 2, kFp8);
      if constexpr (sizeof(Element) == sizeof(float)) {
        *reinterpret_cast<float2*>(at) = pair;
      } else {
        *reinterpret_cast<std::uint32_t*>(at) = tile::pack<T>(pair);
      }
    }
  }

  __device__ __forceinline__ void finish() {
    __syncthreads();
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const auto inverse_sum = [&](int half) {
        const RunningSoftmax& softmax = softmax_[group][half];
        return softmax.finish(plan_, work_, group * kNarrowHeads + 8 * half + weighed_lane() / 4,
                              sum_lanes(sum_lanes(softmax.sum(), 4), 4, 8), leads_heads());
      };
      const float2 factors = {inverse_sum(0), inverse_sum(1)};
      if (leads_heads()) shared_.factors[group][weighed_lane() / 4] = factors;
    }
    __syncthreads();
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      apply_factors(group);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (head(group, half) >= plan_.call.heads) continue;
        plan_.is_whole(work_) ? store<T>(plan_.call.output, work_.row, group, half)
                              : store<float>(plan_.partials, plan_.partial_row(work_), group, half);
      }
    }
  }

  const Plan& plan_;
  Shared& shared_;
  Work work_;
  KeyRange keys_;
  tile::Fragment latent_queries_[kGroups][kOwnSteps];
  tile::Fragment rotary_queries_[kGroups];
  float2 scales_[kOctets];  // of this lane's keys
  RunningSoftmax softmax_[kGroups][2];
  Quad sums_[kGroups][2 * kOwnSteps] = {};
};

}  // namespace attnkit::cuda::sparse
