// The scan on mma.sync and cp.async. It fits the 99 KB of shared memory of the
// smallest supported GPUs by holding each kind of factor once: the write factors arrive while the
// read factors are in use, and the other way round.
#include "cuda/chunked/launch.cuh"
#include "cuda/chunked/scan_rows.cuh"

namespace attnkit::cuda::chunked {
namespace {

constexpr int kThreads = kMaxSlabs * kBlocks * 32;

struct Buffers {
  ReadFactors read;
  Tile update[kKeyTiles];
  Tile attention;
  Tile values[2][kMaxSlabs];  // they become the output, so chunks alternate between two copies
  alignas(16) float decay[kKeyDim];
};

template <int kBytes>
__device__ __forceinline__ void fetch(void* to, const void* from) {
  constexpr int kPieces = kBytes / sizeof(uint4);
#pragma unroll
  for (int first = 0; first < kPieces; first += kThreads) {
    const int i = first + static_cast<int>(threadIdx.x);
    if (kPieces % kThreads != 0 && i >= kPieces) break;
    ptx::copy_async(static_cast<uint4*>(to) + i, static_cast<const uint4*>(from) + i);
  }
}

template <class T, bool kPerChannel>
__device__ __forceinline__ void scan(const Plan& plan, const ScanTask& task, Buffers& buffers) {
  RowMover<T, kMaxSlabs, kThreads> rows(plan, task);
  const auto fetch_first_half = [&](int chunk) {
    fetch<sizeof(ReadFactors)>(&buffers.read, &task.read_factors(plan, chunk));
    fetch<sizeof(float) * (kPerChannel ? kKeyDim : kChunk)>(buffers.decay,
                                                            task.write_factors(plan, chunk).decay);
    rows.fetch_values(chunk, buffers.values[chunk % 2]);
  };
  const auto finish_fetching = [] {
    ptx::wait_for_copies();
    __syncthreads();
  };

  fetch_first_half(task.begin);
  CarriedState<T, kPerChannel, tile::WarpEngine> state(plan, task, tile::warp_id());
  finish_fetching();
  state.carry(plan, task, [&](int chunk) {
    Tile& values = buffers.values[chunk % 2][tile::warp_id() / kBlocks];
    const WriteFactors& write = task.write_factors(plan, chunk);
    fetch<sizeof(write.update)>(buffers.update, write.update);
    fetch<sizeof(write.attention)>(&buffers.attention, &write.attention);
    state.read(buffers.read, buffers.decay, values);
    finish_fetching();
    if (chunk + 1 < task.end) fetch_first_half(chunk + 1);
    rows.fetch_gates(chunk);
    state.write(buffers.update, buffers.attention, values);
    finish_fetching();
    if (!plan.summarises) rows.store_output(chunk, buffers.values[chunk % 2]);
  });
}

template <class T, bool kPerChannel>
__global__ void __launch_bounds__(kThreads, 1) portable_scan(const __grid_constant__ Plan plan) {
  extern __shared__ uint4 shared[];
  const ScanTask first =
      plan.summarises ? ScanTask::summary(plan) : ScanTask::piece(plan, kMaxSlabs);
  for_each_piece<true>(plan, kMaxSlabs, first, [&](const ScanTask& task, int /*step*/) {
    scan<T, kPerChannel>(plan, task, *reinterpret_cast<Buffers*>(shared));
  });
}

struct Instance {
  template <class T, bool kPerChannel>
  Kernel operator()(T /*type*/, std::bool_constant<kPerChannel> /*decay*/) const {
    return portable_scan<T, kPerChannel>;
  }
};

static_assert(sizeof(Buffers) <= 99 * 1024);

}  // namespace

void load_portable_scan() { load_instances(sizeof(Buffers), Instance{}); }

void launch_portable_scan(const Step& step, const Gpu& gpu, const Plan& plan) {
  const std::int64_t blocks =
      plan.summarises ? ScanTask::summary_blocks(plan) : ScanTask::piece_blocks(plan, kMaxSlabs);
  launch_instance(step, gpu, plan, {blocks, kThreads, sizeof(Buffers)}, Instance{});
}

}  // namespace attnkit::cuda::chunked
