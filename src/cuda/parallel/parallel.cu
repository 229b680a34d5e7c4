// The small kernels between the exchanges of context parallelism.
#include <algorithm>

#include "cuda/device.hpp"
#include "cuda/elements.cuh"
#include "cuda/launch.hpp"
#include "cuda/parallel/parallel.hpp"
#include "cuda/threads.cuh"

namespace attnkit::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpLanes;
constexpr std::int64_t kSegmentBytes = 4096;  // of a run, for one warp
constexpr int kChainRows = 16;                // of a state, for one block
constexpr int kChainThreads = 128;

template <class Unit>
__device__ __forceinline__ Unit pattern_at(std::uint64_t pattern, std::int64_t offset) {
  if constexpr (sizeof(Unit) > sizeof(pattern)) {
    return {pattern, pattern};
  } else {
    return static_cast<Unit>(pattern >> 8 * (offset % sizeof(pattern)));
  }
}

template <class Unit>
__global__ void __launch_bounds__(kThreads) copy_runs(const __grid_constant__ CopyCall call) {
  const std::int64_t segments = ceil_div(call.run_bytes, kSegmentBytes);
  const std::int64_t task = std::int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpLanes;
  wait_for_earlier_kernels();
  if (task >= call.runs() * segments) return;
  const CopyCall::Run run = call.run(task / segments);
  if (run.to == nullptr) return;
  const std::int64_t begin = task % segments * kSegmentBytes;
  const std::int64_t end = std::min(begin + kSegmentBytes, call.run_bytes);
  constexpr std::int64_t kUnit = sizeof(Unit);
  for (std::int64_t at = begin + threadIdx.x % kWarpLanes * kUnit; at < end;
       at += kWarpLanes * kUnit) {
    *reinterpret_cast<Unit*>(run.to + at) = call.fills
                                                ? pattern_at<Unit>(call.pattern, at)
                                                : *reinterpret_cast<const Unit*>(run.from + at);
  }
}

struct DeviceElements {
  __device__ float load(void* data, DType dtype, std::int64_t offset) const {
    return load_float(data, dtype, offset);
  }
  __device__ void store(void* data, DType dtype, std::int64_t offset, float value) const {
    store_float(data, dtype, offset, value);
  }
};

template <class Work>
struct JobParams {
  Work job;
  std::int64_t count;
};

template <class Work>
__global__ void __launch_bounds__(kThreads)
    for_each_index(const __grid_constant__ JobParams<Work> params) {
  const std::int64_t index = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  wait_for_earlier_kernels();
  if (index < params.count) run_job_at<DeviceElements>(params.job, index);
}

template <class... Works>
void load_jobs(const std::variant<Works...>* /*job*/) {
  (load(for_each_index<Works>), ...);
}

// The rows of a transposed state never mix, so a block takes a few through all the pieces. A thread
// has one key of each, and the old rows lie in shared memory.
__global__ void __launch_bounds__(kChainThreads)
    chain_rows(const __grid_constant__ ChainCall call) {
  constexpr int kThreadKeys = kMaxHeadDim / kChainThreads;
  __shared__ __align__(16) float old_rows[kMaxHeadDim][kChainRows];
  const int groups = ceil_div(call.value_dim, kChainRows);
  const std::int64_t flat_head = blockIdx.x / groups;
  const auto sequence = static_cast<int>(flat_head / call.heads);
  const auto head = static_cast<int>(flat_head % call.heads);
  const int first_value = static_cast<int>(blockIdx.x % groups) * kChainRows;
  const int rows = std::min(+kChainRows, call.value_dim - first_value);
  const int keys = call.key_dim;
  const StatePool& pool = call.pool;
  wait_for_earlier_kernels();
  const int slot = call.slots.in_pool[sequence];
  if (slot < 0) return;
  const bool fresh = call.slots.fresh[sequence] != 0;

  float own[kThreadKeys][kChainRows];
  const auto for_own_keys = [&](const auto& visit) {
#pragma unroll
    for (int i = 0; i < kThreadKeys; ++i) {
      const int key = i * kChainThreads + static_cast<int>(threadIdx.x);
      if (key < keys) visit(own[i], key);
    }
  };
  const auto for_own_values = [&](const auto& visit) {
    for_own_keys([&](float (&values)[kChainRows], int key) {
#pragma unroll
      for (int row = 0; row < kChainRows; ++row) {
        if (row < rows) visit(values[row], first_value + row, key);
      }
    });
  };
  for_own_keys([](float (&values)[kChainRows], int /*key*/) {
    for (float& value : values) value = 0;
  });
  for_own_values([&](float& it, int value, int key) {
    if (!fresh) it = load_float(pool.data, pool.dtype, pool.offset(slot, head, value, key));
  });
  for (int piece = 0; piece < call.ranks; ++piece) {
    const float* map = static_cast<const float*>(call.maps) + call.map_at(piece, flat_head);
    __syncthreads();
    for_own_values([&](float& it, int value, int key) {
      old_rows[key][value - first_value] = it;
      if (piece == call.rank) {
        static_cast<float*>(call.entering)[(flat_head * call.value_dim + value) * keys + key] = it;
      }
      it = map[value * keys + key];
    });
    __syncthreads();
    for_own_keys([&](float (&values)[kChainRows], int key) {
#pragma unroll 8
      for (int from = 0; from < keys; ++from) {
        const float factor = map[(call.value_dim + from) * keys + key];
#pragma unroll
        for (int row = 0; row < kChainRows; ++row) values[row] += old_rows[from][row] * factor;
      }
    });
  }
  for_own_values([&](float& it, int value, int key) {
    store_float(pool.data, pool.dtype, pool.offset(slot, head, value, key), it);
  });
}

}  // namespace

CudaParallelBackend::CudaParallelBackend(int index, const Gpu& gpu)
    : device_index_(index), launch_gpu_(gpu) {
  load(copy_runs<ulonglong2>);
  load(copy_runs<std::uint32_t>);
  load(copy_runs<std::uint8_t>);
  load_jobs(static_cast<const Job*>(nullptr));
  load(chain_rows);
}

void CudaParallelBackend::copy(Step& step, const CopyCall& call) {
  std::uintptr_t bits = reinterpret_cast<std::uintptr_t>(call.to) |
                        reinterpret_cast<std::uintptr_t>(call.from) | call.run_bytes;
  for (int axis = 0; axis < 3; ++axis) bits |= call.to_strides[axis] | call.from_strides[axis];
  const auto kernel = bits % sizeof(ulonglong2) == 0      ? copy_runs<ulonglong2>
                      : bits % sizeof(std::uint32_t) == 0 ? copy_runs<std::uint32_t>
                                                          : copy_runs<std::uint8_t>;
  const std::int64_t tasks = call.runs() * ceil_div(call.run_bytes, kSegmentBytes);
  const DeviceGuard guard(device_index_);
  launch(step, launch_gpu_, kernel, {ceil_div<std::int64_t>(tasks, kWarps), kThreads}, call);
}

void CudaParallelBackend::run_job(Step& step, std::int64_t count, const Job& job) {
  const DeviceGuard guard(device_index_);
  const auto run = [&]<class Work>(const Work& work) {
    launch(step, launch_gpu_, for_each_index<Work>,
           {ceil_div<std::int64_t>(count, kThreads), kThreads}, JobParams<Work>{work, count});
  };
  std::visit(run, job);
}

void CudaParallelBackend::chain_states(Step& step, const ChainCall& call) {
  const DeviceGuard guard(device_index_);
  step.log.ran("cuda.chain_states");
  const std::int64_t heads = std::int64_t{call.sequences} * call.heads;
  launch(step, launch_gpu_, chain_rows,
         {heads * ceil_div(call.value_dim, kChainRows), kChainThreads}, call);
}

}  // namespace attnkit::cuda
