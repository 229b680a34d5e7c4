// The delta rule, token by token, for any head size, alignment, pool order and type.
//
// A block keeps 16 value channels of the state S in shared memory, where loops of any length can
// reach it. Half a warp owns each channel. Several blocks share a head's ring, so its header and
// any fold ahead of drafts are left to the kernels of pools.cu.
#include "core/ring.hpp"
#include "cuda/gates.cuh"
#include "cuda/kernels.hpp"
#include "cuda/launch.hpp"
#include "cuda/recurrent/share.cuh"
#include "cuda/threads.cuh"

namespace attnkit::cuda {
namespace {

constexpr int kValues = 16;
constexpr int kLanes = 16;  // per value channel
constexpr int kThreads = kValues * kLanes;

struct GeneralParams {
  DeltaRuleCall call;
  Division division;
};

struct Shared {
  float state[kValues][kMaxHeadDim + kLanes];  // a warp's two rows fall in different banks
  float q[kMaxHeadDim];
  float k[kMaxHeadDim];
  float decay[kMaxHeadDim];
};

__device__ float load_entry(const Rows& rows, int row, int head, int channel) {
  return load_float(rows.data, rows.dtype, rows.offset(row, head) + channel);
}

__device__ void stage_token(const DeltaRuleCall& call, int row, int head, Shared& shared) {
#pragma unroll 1
  for (int key = threadIdx.x; key < call.key_dim; key += kThreads) {
    ChannelGate gate;
    gate.load(call, head, key);
    shared.q[key] = load_entry(call.q, row, key_head(), key);
    shared.k[key] = load_entry(call.k, row, key_head(), key);
    shared.decay[key] =
        gate.decay(call, load_entry(call.decay, row, head, call.per_channel ? key : 0));
  }
}

// One token's effect on one row of S. Returns that row's output, and in `write` its u.
__device__ float step_row(const Shared& shared, float* state, int key_dim, float v, float beta,
                          float& write) {
  const int lane = threadIdx.x % kLanes;
  float recalled = 0;
  float k_squares = 0;
  for (int key = lane; key < key_dim; key += kLanes) {
    state[key] *= shared.decay[key];
    recalled = fmaf(state[key], shared.k[key], recalled);
    k_squares = fmaf(shared.k[key], shared.k[key], k_squares);
  }
  const float k_scale = inverse_length(sum_lanes(k_squares, kLanes));
  write = beta * k_scale * fmaf(-k_scale, sum_lanes(recalled, kLanes), v);
  float o = 0;
  float q_squares = 0;
  for (int key = lane; key < key_dim; key += kLanes) {
    state[key] = fmaf(write, shared.k[key], state[key]);
    o = fmaf(state[key], shared.q[key], o);
    q_squares = fmaf(shared.q[key], shared.q[key], q_squares);
  }
  return sum_lanes(o, kLanes) * inverse_length(sum_lanes(q_squares, kLanes)) * rsqrtf(key_dim);
}

// One value channel of one head: a row of S in shared memory, with its places in the pools.
class StateRow {
 public:
  // A spare row only joins barriers and shuffles.
  __device__ StateRow(const DeltaRuleCall& call, float* entries, int head, int value, bool spare)
      : call_(call), entries_(entries), head_(head), value_(value), spare_(spare) {}

  // Starts from a slot, with its first `pending` updates and then the drafts in `path`.
  __device__ void resume(int slot, bool fresh, int pending, DraftSet path) const {
    const StatePool& pool = call_.state;
    for_keys([&](int key) {
      entries_[key] = fresh || spare_ ? 0
                                      : load_float(pool.data, pool.dtype,
                                                   pool.offset(slot, head_, value_, key));
    });
    for (int index = 0; !spare_ && (index < pending || path != 0); ++index) {
      if (index < pending || contains(path, 0)) replay(RingEntry(call_, slot, head_, index));
      if (index >= pending) path >>= 1;
    }
  }

  __device__ void save(int slot) const {
    if (spare_ || slot < 0) return;
    const StatePool& pool = call_.state;
    for_keys([&](int key) {
      store_float(pool.data, pool.dtype, pool.offset(slot, head_, value_, key), entries_[key]);
    });
  }

  // All blocks of a head write the same k and decay, so that each can read them back.
  __device__ void append(const RingEntry& entry, const Shared& shared, float u) const {
    if (!spare_ && threadIdx.x % kLanes == 0) ring()[entry.u + value_] = u;
    for (int key = threadIdx.x; key < call_.key_dim; key += kThreads) {
      ring()[entry.k + key] = shared.k[key];
      if (key < entry.decays) ring()[entry.decay + key] = shared.decay[key];
    }
  }

 private:
  __device__ float* ring() const { return static_cast<float*>(call_.ring.data); }

  template <class Body>
  __device__ void for_keys(const Body& body) const {
    for (int key = threadIdx.x % kLanes; key < call_.key_dim; key += kLanes) body(key);
  }

  __device__ void replay(const RingEntry& entry) const {
    const float u = ring()[entry.u + value_];
    for_keys([&](int key) {
      entries_[key] = fmaf(u, ring()[entry.k + key],
                           entries_[key] * ring()[entry.decay + key * entry.decay_stride]);
    });
  }

  const DeltaRuleCall& call_;
  float* entries_;
  int head_;
  int value_;
  bool spare_;
};

__device__ void step_through(const GeneralParams& params, const Share& share,
                             const Sequence& sequence) {
  __shared__ Shared shared;
  const DeltaRuleCall& call = params.call;
  const Division& division = params.division;
  const int head = division.head(share.member);
  const bool spare = threadIdx.x / kLanes >= share.values;
  const int value = share.first_value + threadIdx.x / kLanes;
  float* entries = shared.state[threadIdx.x / kLanes];
  const StateRow state(call, entries, head, value, spare);
  const RingStep plan = RingStep::of(call, division.sequence(), sequence, head);
  const Lineage lineage(call.sequences, sequence);
  state.resume(sequence.resume_slot, sequence.fresh, plan.pending, 0);
  if (plan.folds_first) state.save(sequence.slot);

  for (int t = 0; t < sequence.length; ++t) {
    if (const int parent = lineage.parent(t); parent != t - 1) {
      state.resume(sequence.slot, false, plan.first_entry, lineage.path(parent));
    }
    const int row = sequence.begin + t;
    const float v = spare ? 0 : load_entry(call.v, row, head, value);
    const float beta = write_strength(call, load_entry(call.beta, row, head, 0));
    stage_token(call, row, head, shared);
    __syncthreads();
    float u = 0;
    const float o = step_row(shared, entries, call.key_dim, v, beta, u);
    if (plan.appends) {
      state.append(RingEntry(call, sequence.slot, head, plan.first_entry + t), shared, u);
    } else {
      state.save(slot_after(call.sequences, division, sequence, t));
      save_checkpoints(call.sequences, division, sequence, t, [&](int slot) { state.save(slot); });
    }
    __syncthreads();
    if (!spare && !division.tails && threadIdx.x % kLanes == 0) {
      division.output.store(row, share.member, value, o);
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    recurrent_general(const __grid_constant__ GeneralParams params) {
  const int value_dim = params.call.value_dim;
  const int blocks_per_head = ceil_div(value_dim, kValues);
  const int member = blockIdx.x / blocks_per_head;
  const int first_value = blockIdx.x % blocks_per_head * kValues;
  const Share share{member, first_value, min(kValues, value_dim - first_value)};
  wait_for_earlier_kernels();
  serve_sequence<false>(params.call.sequences, params.division, share,
                        [&](const Sequence& sequence) { step_through(params, share, sequence); });
}

}  // namespace

void load_general_recurrent_kernel() { load(recurrent_general); }

void run_general_recurrent(const Step& step, const Gpu& gpu, const DeltaRuleCall& call,
                           RuleRoute route) {
  const Division division(call, route.chunked, route.tails);
  const int blocks = division.heads_per_key * ceil_div(call.value_dim, kValues);
  GeneralParams params{call, division};
  if (route.tails) params.call.ring = {};
  launch_divided(step, gpu, recurrent_general, {blocks, kThreads}, call, params);
}

}  // namespace attnkit::cuda
