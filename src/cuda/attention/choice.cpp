#include "cuda/attention/choice.hpp"

#include <algorithm>
#include <climits>
#include <initializer_list>
#include <numeric>

#include "cuda/attention/cuts.hpp"
#include "cuda/refusals.hpp"

namespace attnkit::cuda::attention {
namespace {

const char* pools_decline(std::initializer_list<PagedPool> pools, int length) {
  for (const PagedPool& pool : pools) {
    if (!aligned(pool.data, pool.dtype, {pool.page_stride, pool.head_stride, pool.token_stride},
                 length)) {
      return "a pool's rows are not made of aligned vectors";
    }
  }
  return nullptr;
}

template <class Call>
const char* sizes_decline(const Call& call) {
  if (call.q.dtype == DType::kF32) return "fp32 activations are too precise for tensor cores";
  return call.dim != 64 && call.dim != 128 ? "the head size is neither 64 nor 128" : nullptr;
}

const char* bias_declines(const BiasPart& bias) {
  if (bias.kind != BiasPart::Kind::kCoefficients) return nullptr;
  if (bias.profiles != 8 && bias.profiles != kMaxFusedProfiles) {
    return "the bias has neither 8 nor 16 profiles";
  }
  if (!aligned(bias.profile_rows, bias.rows.dtype, {}, vector_length(bias.rows.dtype))) {
    return "the profiles are not aligned to 16 bytes";
  }
  return vectors_decline({bias.rows}, bias.profiles);
}

const char* tensor_cores_decline(const PagedAttentionCall& call) {
  const KvPools& cache = call.cache;
  // The bias joins q . k before the scale, so it is divided by the scale first.
  constexpr float kMinScale = 1e-18F;
  for (const char* refusal :
       {sizes_decline(call), vectors_decline({call.q, call.output}, call.dim),
        pools_decline({cache.keys, cache.values}, vector_length(cache.keys.dtype)),
        bias_declines(call.bias)}) {
    if (refusal != nullptr) return refusal;
  }
  if (call.scale * cache.k_scale < kMinScale) return "the scale is too small to divide by";
  const bool countable = std::int64_t{call.sequences.rows} * call.heads <= INT_MAX / 2;
  return countable ? nullptr : "there are over 2^30 queries";
}

const char* counts_decline(const MaskedAttentionCall& call) {
  constexpr std::int64_t kMaxQueries = 1 << 26;  // row tiles pad them 16-fold at most
  if (std::int64_t{call.batch} * call.length * call.heads > kMaxQueries) {
    return "there are over 2^26 queries";
  }
  return call.columns() > INT_MAX / 2 ? "there are over 2^30 keys" : nullptr;
}

const char* tensor_cores_decline(const MaskedAttentionCall& call) {
  for (const char* refusal :
       {sizes_decline(call), counts_decline(call), vectors_decline({call.q}, call.dim)}) {
    if (refusal != nullptr) return refusal;
  }
  if (call.masked_softmax) return "the masked softmax needs each row's lowest score first";
  for (const MaskedAttentionCall::Segment* segment : {&call.cached, &call.fresh}) {
    if (segment->size == 0) continue;
    if (segment->keys.dtype != call.q.dtype) return "the cache's type is not the activations'";
    if (segment->keys.channel_stride != 1) return "the keys are transposed";
    if (const char* refusal =
            pools_decline({segment->keys, segment->values}, vector_length(call.q.dtype))) {
      return refusal;
    }
  }
  return nullptr;
}

// The portable prefill gives a row tile to one SM however many keys it has. The decode divides the
// keys, but does about a quarter as much in the same time.
bool too_few_row_tiles(const Gpu& gpu, const PagedAttentionCall& call) {
  constexpr int kDecodeSlowdown = 4;
  constexpr int kKeysWorthDividing = 2048;
  const PagedSequences& sequences = call.sequences;
  const int tiles =
      ceil_div(sequences.live_rows * (call.heads / call.kv_heads), kPrefillRows) * call.kv_heads;
  return !gpu.hopper() && tiles * kDecodeSlowdown <= gpu.multiprocessors &&
         std::min(sequences.max_context, call.window) >= kKeysWorthDividing;
}

// Joining the pieces takes a launch, so a call that cannot gain from them has none.
bool may_cut(const Gpu& gpu, const PagedAttentionCall& call) {
  const PagedSequences& sequences = call.sequences;
  const int cached = sequences.max_context - (sequences.count == 1 ? sequences.max_length : 0);
  return gpu.hopper() && !gpu.batch_invariant &&
         std::min(cached, call.window - 1) >= kLeastCutTiles * kHopperKeys;
}

// A box is a run of keys that one page holds whole, wherever it lies in a tile.
int box_rows(const KvPools& cache) { return std::gcd(cache.pages.page_size, kHopperAlignment); }

const char* tma_declines(const KvPools& cache) {
  constexpr int kSwizzledRows = 8;
  constexpr std::int64_t kStrideLimit = std::int64_t{1} << 39;
  if (cache.keys.dtype == DType::kF8E4M3) return "an FP8 cache is widened on its way in";
  if (box_rows(cache) < kSwizzledRows) return "the page size is no multiple of 8";
  if (cache.pages.pool_pages == 0) return "the pool has no pages";
  for (const PagedPool& pool : {cache.keys, cache.values}) {
    if (std::max({pool.page_stride, pool.head_stride, pool.token_stride}) >= kStrideLimit) {
      return "a pool's stride is out of TMA's range";
    }
  }
  return nullptr;
}

// The decode takes longer for each further row of a lone sequence, and the prefill does not.
bool prefill_is_quicker(const Gpu& gpu, const PagedAttentionCall& call) {
  const PagedSequences& sequences = call.sequences;
  if (sequences.count != 1 || sequences.max_length < 2) return false;
  if (sequences.max_context <= kHopperKeys) return true;
  if (!gpu.hopper() || tma_declines(call.cache) != nullptr) return false;
  constexpr int kManyKvHeads = 8;
  const bool fills_gpu = call.kv_heads >= kManyKvHeads && may_cut(gpu, call);
  const std::int64_t rows = std::int64_t{sequences.max_length} * (call.heads / call.kv_heads);
  return fills_gpu ? rows >= kDecodeRows / 4 : rows > kDecodeRows / 2;
}

const char* vector_prepare_declines(const InklingPrepareCall& call) {
  constexpr int kLanes = 32;
  const int length = vector_length(call.q.dtype);
  if (call.width > kTunedConvWidth) return "the filter is wider than 4";
  if (call.dim > kLanes * length) return "a head is longer than 512 bytes";
  if (call.k_history.dtype != call.q.dtype ||
      (call.cache.keys.dtype != call.q.dtype && call.cache.keys.dtype != DType::kF8E4M3)) {
    return "a pool has 16 bits and the activations 32";
  }
  const char* refusal = vectors_decline({call.q, call.k, call.v, call.q_output}, call.dim);
  if (refusal != nullptr) return refusal;
  return pools_decline({call.k_history, call.v_history, call.cache.keys, call.cache.values},
                       length);
}

}  // namespace

bool suits_tensor_cores(const PagedAttentionCall& call) { return sizes_decline(call) == nullptr; }

bool suits_tensor_cores(const MaskedAttentionCall& call) {
  return sizes_decline(call) == nullptr && counts_decline(call) == nullptr;
}

bool choose_masked_shares(const MaskedAttentionCall& call, KernelLog& log) {
  if (accepts(log, "cuda_masked_attention_mma", tensor_cores_decline(call))) return true;
  log.ran("cuda_masked_attention_general");
  return false;
}

// Times are counted in dependent loads, for equally long sequences.
Teams choose_teams(const Gpu& gpu, const Plan& plan) {
  const PagedSequences& sequences = plan.call.sequences;
  // Teams add in another order. Their few blocks would be slow to zero a prefill's padding.
  if (gpu.batch_invariant || plan.decode_length != INT_MAX || sequences.count == 0 ||
      plan.decode_blocks > kTeamThreads) {
    return {};
  }
  const int rows = std::max(ceil_div(sequences.rows, sequences.count), 1) * plan.group;
  const std::int64_t tiles =
      std::int64_t{sequences.count} * plan.call.kv_heads * ceil_div(rows, kDecodeRows);
  if (2 * tiles > gpu.multiprocessors) return {};
  const int keys = std::max(std::min(sequences.max_context, plan.call.window), 1);
  const std::int64_t key_tiles = ceil_div(keys, kPortableKeys);
  const std::int64_t share = ceil_div<std::int64_t>(tiles * key_tiles, plan.decode_blocks);
  const auto alone = static_cast<int>(ceil_div(key_tiles, share * kMergeBatch));
  const int tile_rows = std::min(rows, kDecodeRows);
  // A multiprocessor holds one block, and for each tile one of them only zeroes.
  const int at_once = std::min(tile_rows, gpu.multiprocessors / static_cast<int>(tiles) - 1);
  const int together = 1 + ceil_div(tile_rows, at_once) * (ceil_div(alone, kMergeTeam) + 1);
  return together < alone ? Teams{static_cast<int>(tiles), at_once} : Teams{};
}

Route choose_route(const Gpu& gpu, const PagedAttentionCall& call, KernelLog& log) {
  if (const char* refusal = tensor_cores_decline(call)) {
    log.declined("cuda_attention_tensor_cores", refusal);
    log.ran("cuda_attention_general");
    return {};
  }
  const int short_length = std::max(kDecodeRows / (call.heads / call.kv_heads), 1);
  const bool is_short = call.sequences.max_length <= short_length;
  if (gpu.batch_invariant
          ? is_short
          : (is_short && !prefill_is_quicker(gpu, call)) || too_few_row_tiles(gpu, call)) {
    log.ran("cuda_attention_decode");
    return {.decode = true, .decode_length = INT_MAX};  // in case the hint is wrong
  }
  Route route{.prefill = true, .cuts = may_cut(gpu, call)};
  if (call.sequences.count > 1 || gpu.batch_invariant) {
    log.ran("cuda_attention_decode");
    route.decode = true;
    route.decode_length = short_length;
  }
  if (!gpu.hopper()) {
    log.ran("cuda_attention_prefill_portable");
  } else if (accepts(log, "cuda_attention_prefill_hopper_tma", tma_declines(call.cache))) {
    route.box_rows = box_rows(call.cache);
  } else {
    log.ran("cuda_attention_prefill_hopper_gather");
  }
  if (route.cuts) log.ran("cuda_attention_prefill_join");
  return route;
}

Access choose_prepare(const InklingPrepareCall& call, KernelLog& log) {
  if (accepts(log, "cuda_inkling_prepare_vector", vector_prepare_declines(call))) {
    return Access::kVector;
  }
  log.ran("cuda_inkling_prepare_general");
  return Access::kScalar;
}

}  // namespace attnkit::cuda::attention
