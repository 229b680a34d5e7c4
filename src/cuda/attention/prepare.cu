// Everything between Inkling's projections and its attention, in one launch. It is bound by
// reading q, k and v once and writing q, the cache and the history.
//
// A block takes a run of rows and some heads of one of q, k and v; neighbouring lanes share a head.
// Taps within the call read k and v themselves, so blocks never wait for each other.
#include <bit>

#include "cuda/attention/kernels.hpp"
#include "cuda/attention/prepare_share.cuh"
#include "cuda/fp8.cuh"
#include "cuda/gates.cuh"
#include "cuda/launch.hpp"
#include "cuda/threads.cuh"

namespace attnkit::cuda::attention {
namespace {

constexpr int kThreads = 128;

struct PrepareParams {
  InklingPrepareCall call;
  int lanes;     // per head; a power of two
  int run;       // rows per block
  int q_blocks;  // along y; then come those of k, and as many of v
  int kv_blocks;
};

// A lane holds one vector of a head. Filters have up to four taps, and the history has the
// activations' type.
template <DType kType>
struct Vectorized {
  using Io = Vector<kType>;
  static constexpr int kLength = Io::kLength;
  static constexpr int kBack = kTunedConvWidth - 1;
  using Raw = typename Io::Raw;

  __device__ __forceinline__ static void load_weights(float (&weights)[kLength], const float* all,
                                                      const Share& share) {
    const int channel = share.lane * kLength;
#pragma unroll
    for (int i = 0; i < kLength; ++i) weights[i] = channel < share.dim ? all[channel + i] : 0;
  }

  __device__ __forceinline__ static void apply_norm(const InklingPrepareCall& call,
                                                    float (&values)[kLength],
                                                    const float (&weights)[kLength], float factor,
                                                    int lanes) {
    float squares = 0;
#pragma unroll
    for (const float value : values) squares = fmaf(value, value, squares);
    const float scale = factor * inverse_rms(sum_lanes(squares, lanes), call.dim, call.epsilon);
#pragma unroll
    for (int i = 0; i < kLength; ++i) values[i] = normalize(values[i], scale * weights[i]);
  }

  __device__ __forceinline__ static void queries(const InklingPrepareCall& call, const Share& share,
                                                 const RowFacts* facts) {
    const int channel = share.lane * kLength;
    Raw raw[kMaxRun] = {};
#pragma unroll
    for (int row = 0; row < kMaxRun; ++row) {
      if (row >= share.rows || channel >= share.dim) continue;
      raw[row] =
          Io::load(call.q.data, kType, call.q.offset(share.first_row + row, share.head) + channel);
    }
    Coefficients coefficients;
    coefficients.load(call, kType, share, share.lane);
    float weights[kLength];
    load_weights(weights, call.q_norm, share);
    __syncthreads();
    coefficients.scale_all(call, kType, share, facts);
#pragma unroll
    for (int row = 0; row < kMaxRun; ++row) {
      if (row >= share.rows) break;
      float values[kLength];
#pragma unroll
      for (int i = 0; i < kLength; ++i) {
        values[i] = facts[row].live ? Io::element(raw[row], kType, i) : 0;
      }
      apply_norm(call, values, weights, facts[row].factor, share.lanes);
      if (channel >= share.dim) continue;
      Io::store(call.q_output.data, kType,
                call.q_output.offset(share.first_row + row, share.head) + channel, values);
    }
  }

  __device__ __forceinline__ static void store_cached(const Stream& stream, std::int64_t offset,
                                                      const float (&values)[kLength]) {
    if (stream.cache.dtype != DType::kF8E4M3) {
      Io::store(stream.cache.data, stream.cache.dtype, offset, values);
      return;
    }
    struct alignas(kLength) Pairs {
      std::uint16_t at[kLength / 2];
    } pairs;
    const float inverse = 1 / stream.cache_scale;
#pragma unroll
    for (int i = 0; i < kLength / 2; ++i) {
      pairs.at[i] = narrow_fp8_pair(values[2 * i] * inverse, values[2 * i + 1] * inverse);
    }
    *reinterpret_cast<Pairs*>(static_cast<char*>(stream.cache.data) + offset) = pairs;
  }

  __device__ __forceinline__ static void convolve(const InklingPrepareCall& call,
                                                  const Stream& stream, const Share& share,
                                                  const RowFacts* facts) {
    const int channel = share.lane * kLength;
    const bool active = channel < share.dim;
    Raw raw[kBack + kMaxRun] = {};
#pragma unroll
    for (int row = -kBack; row < kMaxRun; ++row) {
      if (!active || row >= share.rows || share.first_row + row < 0) continue;
      raw[kBack + row] = Io::load(stream.input.data, kType,
                                  stream.input.offset(share.first_row + row, share.head) + channel);
    }
    float taps[kLength][kTunedConvWidth];  // by how far back they reach
    load_taps(taps, stream.filter + (share.head * call.dim + channel) * call.width,
              active ? call.width : 0);
    float weights[kLength];
    load_weights(weights, call.k_norm, share);
    __syncthreads();
#pragma unroll
    for (int row = 0; row < kMaxRun; ++row) {
      if (row >= share.rows) break;
      const RowFacts& own = facts[row];
      Raw sources[kTunedConvWidth] = {raw[kBack + row]};
#pragma unroll
      for (int back = 1; back <= kBack; ++back) {
        if (!active || back >= call.width) continue;
        if (back <= own.earlier) {
          sources[back] = raw[kBack + row - back];
        } else if (own.history[back].valid()) {
          sources[back] = Io::load(stream.history.data, kType,
                                   stream.history.offset(own.history[back], share.head) + channel);
        }
      }
      float values[kLength];
#pragma unroll
      for (int i = 0; i < kLength; ++i) {
        values[i] = Io::element(sources[0], kType, i);
#pragma unroll
        for (int back = 0; back <= kBack; ++back) {
          values[i] = fmaf(taps[i][back], Io::element(sources[back], kType, i), values[i]);
        }
      }
      if (stream.normalized) apply_norm(call, values, weights, 1, share.lanes);
      if (active && own.history[0].valid()) {
        const std::int64_t offset = stream.history.offset(own.history[0], share.head) + channel;
        *reinterpret_cast<Raw*>(address_of(stream.history.data, kType, offset)) = sources[0];
      }
      if (active && own.cache.valid()) {
        store_cached(stream, stream.cache.offset(own.cache, share.head) + channel, values);
      }
    }
  }

  __device__ __forceinline__ static void load_taps(float (&taps)[kLength][kTunedConvWidth],
                                                   const float* filter, int width) {
    if (width == kTunedConvWidth && reinterpret_cast<std::uintptr_t>(filter) % 16 == 0) {
#pragma unroll
      for (int i = 0; i < kLength; ++i) {
        const float4 four = reinterpret_cast<const float4*>(filter)[i];
        taps[i][0] = four.w;
        taps[i][1] = four.z;
        taps[i][2] = four.y;
        taps[i][3] = four.x;
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
#pragma unroll
      for (int back = 0; back <= kBack; ++back) {
        taps[i][back] = back < width ? filter[(i + 1) * width - 1 - back] : 0;
      }
    }
  }
};

// A warp walks over a head of one row twice: for the sum of squares, and to store.
struct General {
  template <class Value>
  __device__ static float norm_scale(const InklingPrepareCall& call, const Share& share,
                                     const Value& value) {
    float squares = 0;
    for (int i = share.lane; i < share.dim; i += kWarpLanes) {
      const float x = value(i);
      squares = fmaf(x, x, squares);
    }
    return inverse_rms(sum_lanes(squares, kWarpLanes), call.dim, call.epsilon);
  }

  __device__ static void queries(const InklingPrepareCall& call, const Share& share,
                                 const RowFacts* facts) {
    Coefficients coefficients;
    coefficients.load(call, call.q.dtype, share, share.lane);
    __syncthreads();
    coefficients.scale_all(call, call.q.dtype, share, facts);
    const auto value = [&](int i) {
      const std::int64_t offset = call.q.offset(share.first_row, share.head) + i;
      return facts->live ? load_float(call.q.data, call.q.dtype, offset) : 0;
    };
    const float scale = facts->factor * norm_scale(call, share, value);
    for (int i = share.lane; i < share.dim; i += kWarpLanes) {
      store_float(call.q_output.data, call.q.dtype,
                  call.q_output.offset(share.first_row, share.head) + i,
                  normalize(value(i), scale * call.q_norm[i]));
    }
  }

  __device__ static void convolve(const InklingPrepareCall& call, const Stream& stream,
                                  const Share& share, const RowFacts* facts) {
    __syncthreads();
    const PagedPool& history = stream.history;
    const auto source = [&](int i, int back) {
      if (back <= facts->earlier) {
        const std::int64_t offset = stream.input.offset(share.first_row - back, share.head) + i;
        return round_to(load_float(stream.input.data, stream.input.dtype, offset), history.dtype);
      }
      const PageSlot slot = facts->history[back];
      if (!slot.valid()) return 0.0F;
      return load_float(history.data, history.dtype, history.offset(slot, share.head) + i);
    };
    const auto value = [&](int i) {
      const float* last_tap = stream.filter + (share.head * call.dim + i + 1) * call.width - 1;
      float sum = source(i, 0);
#pragma unroll 1
      for (int back = 0; back < call.width; ++back) {
        sum = fmaf(last_tap[-back], source(i, back), sum);
      }
      return sum;
    };
    const float scale = stream.normalized ? norm_scale(call, share, value) : 1;
    for (int i = share.lane; i < share.dim; i += kWarpLanes) {
      if (facts->history[0].valid()) {
        store_float(history.data, history.dtype, history.offset(facts->history[0], share.head) + i,
                    source(i, 0));
      }
      if (!facts->cache.valid()) continue;
      const float result =
          stream.normalized ? normalize(value(i), scale * call.k_norm[i]) : value(i);
      const std::int64_t offset = stream.cache.offset(facts->cache, share.head) + i;
      if (stream.cache.dtype == DType::kF8E4M3) {
        static_cast<std::uint8_t*>(stream.cache.data)[offset] =
            narrow_fp8_pair(result / stream.cache_scale, 0);
      } else {
        store_float(stream.cache.data, stream.cache.dtype, offset, result);
      }
    }
  }
};

// `Steps` starts its own loads before the barrier after which it may read the rows' facts.
// Five blocks on an SM hide more latency than their few spills cost.
template <class Steps>
__global__ void __launch_bounds__(kThreads, 5)
    inkling_prepare(const __grid_constant__ PrepareParams params) {
  // Shared variables may not have initialisers, which a PageSlot does.
  __shared__ int words[kMaxRun * sizeof(RowFacts) / sizeof(int)];
  auto* facts = reinterpret_cast<RowFacts*>(words);
  const InklingPrepareCall& call = params.call;
  const int thread = static_cast<int>(threadIdx.x);
  const int kv_block = static_cast<int>(blockIdx.y) - params.q_blocks;
  const bool queries = kv_block < 0;
  const bool keys = kv_block < params.kv_blocks;
  const int block = queries ? static_cast<int>(blockIdx.y) : kv_block % params.kv_blocks;
  const int head = (block * kThreads + thread) >> (__ffs(params.lanes) - 1);
  const int first_row = static_cast<int>(blockIdx.x) * params.run;
  const Share share{.first_row = first_row,
                    .rows = min(params.run, call.sequences.rows - first_row),
                    .head = head,
                    .lane = thread & (params.lanes - 1),
                    .lanes = params.lanes,
                    .dim = head < (queries ? call.heads : call.kv_heads) ? call.dim : 0};
  wait_for_earlier_kernels();
  if (const int row = thread / kMaxConvWidth; row < share.rows) {
    describe(call, first_row + row, thread % kMaxConvWidth, facts[row]);
  }
  if (queries) {
    Steps::queries(call, share, facts);
    return;
  }
  const KvPools& cache = call.cache;
  const Stream stream{keys ? call.k : call.v,
                      keys ? call.k_filter : call.v_filter,
                      keys ? call.k_history : call.v_history,
                      keys ? cache.keys : cache.values,
                      keys ? cache.k_scale : cache.v_scale,
                      keys};
  Steps::convolve(call, stream, share, facts);
}

}  // namespace

void load_prepare() {
  load(inkling_prepare<General>);
  for (const DType dtype : {DType::kF32, DType::kBF16, DType::kF16}) {
    with_vector(dtype,
                []<DType kType>(Vector<kType>) { load(inkling_prepare<Vectorized<kType>>); });
  }
}

void launch_prepare(const Step& step, const Gpu& gpu, const InklingPrepareCall& call,
                    Access access) {
  const auto run = [&](void (*kernel)(PrepareParams), int lanes, int rows) {
    const PrepareParams params{call, lanes, rows, ceil_div(call.heads * lanes, kThreads),
                               ceil_div(call.kv_heads * lanes, kThreads)};
    const Grid grid{.blocks = ceil_div(call.sequences.rows, rows),
                    .threads = kThreads,
                    .blocks_y = params.q_blocks + 2 * params.kv_blocks};
    launch(step, gpu, kernel, grid, params);
  };
  if (access == Access::kScalar) return run(inkling_prepare<General>, kWarpLanes, 1);
  // The rows of a run read their histories one after another, which would slow a decode.
  const int rows = call.sequences.rows >= 2 * kMaxRun * call.sequences.count ? kMaxRun : 1;
  with_vector(call.q.dtype, [&]<DType kType>(Vector<kType>) {
    const auto lanes = static_cast<int>(std::bit_ceil<unsigned>(call.dim / Vector<kType>::kLength));
    run(inkling_prepare<Vectorized<kType>>, lanes, rows);
  });
}

}  // namespace attnkit::cuda::attention
