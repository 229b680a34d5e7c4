// Dense attention on Hopper, bound by the tensor cores. One block on each SM works through row
// tiles: a warp fetches by TMA, and two warpgroups attend on the schedule of
// attention/hopper_consumer.cuh.
#include <algorithm>

#include "cuda/attention/tensor_map.hpp"
#include "cuda/latent/dense_pipeline.cuh"
#include "cuda/launch.hpp"
#include "cuda/tile/warpgroup.cuh"

namespace attnkit::cuda::latent {
namespace {

constexpr int kThreads = (kConsumers + 1) * kWarpgroup;
constexpr int kSpareWarps = kWarpgroup / kWarpLanes - 1;  // beside the producer
constexpr int kFirstTurnBarrier = 1;  // after the hardware barrier of __syncthreads
constexpr int kConsumerRegisters = 232;
constexpr int kProducerRegisters = 40;
static_assert((kConsumers * kConsumerRegisters + kProducerRegisters) * kWarpgroup <= 65536);
static_assert(sizeof(DensePipeline<DeepSeekHead>) <= 227 * 1024);
static_assert(sizeof(DensePipeline<GlmHead>) <= 227 * 1024);

template <class T, class Shape>
class DenseConsumer {
 public:
  __device__ __forceinline__ DenseConsumer(const DenseAttentionCall& call,
                                           DensePipeline<Shape>& pipeline, int warp)
      : call_(call), pipeline_(pipeline), warp_(warp), warpgroup_(warp / tile::kBlocks) {}

  __device__ __forceinline__ void run() {
    if (!begin_task()) return;
    if (warpgroup_ == 1) pass_turn();
    pipeline_.key_buffers.wait(0);
    start_scores(0);
    weigh_scores<0>(0, false);
    pack_weights();

    bool output_begun = false;
    unsigned step = 1;
    T* finished_to = nullptr;
    for (;; ++step) {
      first_key_ += kKeys;
      const bool new_task = first_key_ >= end_key_;
      finished_to = destination_;
      if (new_task && !begin_task()) break;
      pipeline_.key_buffers.wait(step);
      await_turn();
      start_scores(step);
      start_output(step - 1, output_begun);
      pass_turn();
      const attention::RunningSoftmax finished = softmax_;
      const attention::Rescale rescale = weigh_scores<1>(step, new_task);
      await_output(step - 1);
      pack_weights();
      if (new_task) {
        finish_task(finished, finished_to);
      } else if (rescale.needed) {
        attention::scale_rows(output_, rescale.factors);
      }
      output_begun = !new_task;
    }
    if (warpgroup_ == 0) await_turn();  // takes up the other's last pass
    start_output(step - 1, output_begun);
    await_output(step - 1);
    finish_task(softmax_, finished_to);
  }

 private:
  static constexpr int kKeys = DensePipeline<Shape>::kKeys;
  static constexpr int kKeyBlocks = kKeys / kBlockSize;
  static constexpr int kKeyPanelPieces = kKeys * tile::kRowPieces;
  static constexpr int kQueryPanelPieces = kTileSize * tile::kRowPieces;

  // The warpgroups take turns at the tensor cores, so that one's softmax meets the other's
  // products.
  __device__ __forceinline__ void await_turn() const {
    ptx::sync_threads(kFirstTurnBarrier + warpgroup_, kConsumers * kWarpgroup);
  }
  __device__ __forceinline__ void pass_turn() const {
    ptx::arrive_threads(kFirstTurnBarrier + 1 - warpgroup_, kConsumers * kWarpgroup);
  }

  // Says whether there is another.
  __device__ __forceinline__ bool begin_task() {
    pipeline_.queries_filled[warpgroup_].wait(tasks_++);
    const RowTile rows = pipeline_.tasks[warpgroup_];
    const int first_row = warp_ * kBlockSize;
    positions_[0] = rows.position(first_row + tile::pair_row(0));
    positions_[1] = rows.position(first_row + tile::pair_row(1));
    destination_ = rows.row_in<T>(call_.output, first_row + tile::lane_id() % kBlockSize);
    first_key_ = 0;
    // The shuffle tells the compiler that branches on it do not diverge.
    end_key_ = __shfl_sync(tile::kWholeWarp, rows.end_key(), 0);
    return end_key_ > 0;
  }

  __device__ __forceinline__ void finish_task(const attention::RunningSoftmax& softmax, T* to) {
    // Unpinned, the addresses would be worked out before the loop and crowd its registers.
    std::uint32_t warp = warp_;
    ptx::pin(warp);
    store_rows(softmax, output_, pipeline_.outputs, warp % kDenseWarps * kBlockSize, to);
  }

  __device__ __forceinline__ void start_scores(unsigned step) {
    const std::uint64_t queries = ptx::wgmma_descriptor(&pipeline_.queries[warpgroup_]);
    const std::uint64_t keys = ptx::wgmma_descriptor(&pipeline_.keys[step % 2]);
    tile::pin(scores_);
    ptx::wgmma_fence();
#pragma unroll
    for (int piece = 0; piece < Shape::kKeyDim / tile::kPieceSize; piece += 2) {
      const int panel = piece / tile::kRowPieces;
      const int within = piece % tile::kRowPieces;
      ptx::wgmma_from_shared<T>(scores_, queries + panel * kQueryPanelPieces + within,
                                keys + panel * kKeyPanelPieces + within, piece > 0);
    }
    ptx::wgmma_commit();
  }

  // `kPending` groups of products were started after the scores.
  template <int kPending>
  __device__ __forceinline__ attention::Rescale weigh_scores(unsigned step, bool new_task) {
    ptx::wgmma_wait<kPending>();
    tile::pin(scores_);
    pipeline_.key_buffers.release(step);
    if (first_key_ + kKeys >= end_key_) pipeline_.queries_emptied[warpgroup_].arrive();
    if (new_task) softmax_ = {};
    hide_future(scores_, positions_, first_key_);
    const attention::Rescale rescale = softmax_.weigh(scores_, call_.scale * kLog2E);
    tile::pin(scores_);
    return rescale;
  }

  __device__ __forceinline__ void pack_weights() {
#pragma unroll
    for (int i = 0; i < kKeyBlocks; ++i) weights_[i] = tile::pack<T>(scores_[i]);
  }

  __device__ __forceinline__ void start_output(unsigned step, bool accumulate) {
    pipeline_.value_buffers.wait(step);
    const std::uint64_t values =
        ptx::wgmma_descriptor(&pipeline_.values[step % 2], kKeyPanelPieces * sizeof(uint4));
    tile::pin(output_);
    tile::pin(weights_);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kKeyBlocks; ++i) {
      ptx::wgmma_by_rows<T>(output_, weights_[i].pairs, values + i * kBlockSize * tile::kRowPieces,
                            accumulate || i > 0);
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void await_output(unsigned step) {
    pipeline_.value_buffers.wait(step);  // keeps ptxas from moving the wait ahead of the softmax
    ptx::wgmma_wait<0>();
    tile::pin(output_);
    pipeline_.value_buffers.release(step);
  }

  const DenseAttentionCall& call_;
  DensePipeline<Shape>& pipeline_;
  int warp_;
  int warpgroup_;

  int tasks_ = 0;
  int first_key_ = 0;  // of the current tile
  int end_key_ = 0;
  int positions_[2] = {};
  T* destination_ = nullptr;
  attention::RunningSoftmax softmax_;
  Block scores_[kKeyBlocks] = {};
  Fragment weights_[kKeyBlocks] = {};
  Block output_[Shape::kValueDim / kBlockSize] = {};
};

template <class T, class Shape>
__global__ void __launch_bounds__(kThreads, 1)
    dense_hopper(const __grid_constant__ DenseParams params) {
  extern __shared__ __align__(1024) uint4 shared[];
  auto& pipeline = *reinterpret_cast<DensePipeline<Shape>*>(shared);
  if (threadIdx.x == 0) pipeline.init();
  __syncthreads();
  wait_for_earlier_kernels();
  const int warp = tile::warp_id();
  if (warp >= kDenseWarps) {
    ptx::shrink_registers<kProducerRegisters>();
    if (warp == kDenseWarps) {
      DenseProducer<Shape>(params, pipeline).run();
    } else {
      zero_padding<Shape>(params.call,
                          static_cast<int>(blockIdx.x) * kSpareWarps + warp - kDenseWarps - 1,
                          static_cast<int>(gridDim.x) * kSpareWarps);
    }
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    DenseConsumer<T, Shape>(params.call, pipeline, warp).run();
  }
}

DenseParams describe(const DenseAttentionCall& call, int tile_keys) {
  const auto queries = [&](const Rows& rows, int dim) {
    return attention::describe_rows(rows.data, dim, {call.sequences.rows, rows.token_stride},
                                    {call.heads, rows.group_stride}, {}, kTileSize);
  };
  const auto contexts = [&](const Rows& rows, int heads, int dim) {
    const int capacity = call.sequences.capacity;
    return attention::describe_rows(
        rows.data, dim, {capacity, rows.token_stride}, {heads, rows.group_stride},
        {call.sequences.count, capacity * rows.token_stride}, tile_keys);
  };
  return {queries(call.q, call.dim),
          queries(call.q_rotary, call.rotary),
          contexts(call.keys, call.heads, call.dim),
          contexts(call.key_rotary, 1, call.rotary),
          contexts(call.values, call.heads, call.value_dim),
          call};
}

}  // namespace

void load_dense_hopper() {
  for_each_dense_instance([]<class T, class Shape>(DenseInstance<T, Shape>) {
    load(dense_hopper<T, Shape>, sizeof(DensePipeline<Shape>));
  });
}

void launch_dense_hopper(const Step& step, const Gpu& gpu, const DenseAttentionCall& call) {
  if (step.planning) return;
  const std::int64_t blocks =
      std::min<std::int64_t>(most_row_tiles(call.sequences) * call.heads, gpu.multiprocessors);
  with_dense_instance(call, [&]<class T, class Shape>(DenseInstance<T, Shape>) {
    launch(step, gpu, dense_hopper<T, Shape>, {blocks, kThreads, sizeof(DensePipeline<Shape>)},
           describe(call, DensePipeline<Shape>::kKeys));
  });
}

}  // namespace attnkit::cuda::latent
