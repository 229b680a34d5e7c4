// The CUDA back end: it makes its device current, chooses kernels and runs them.
#include "core/backend.hpp"

#include <algorithm>
#include <optional>
#include <utility>

#include "cuda/attention/attention.hpp"
#include "cuda/choice.hpp"
#include "cuda/chunked/chunked.hpp"
#include "cuda/device.hpp"
#include "cuda/indexed_copy.hpp"
#include "cuda/kernels.hpp"
#include "cuda/linear.hpp"
#include "cuda/parallel/parallel.hpp"
#include "cuda/recording.hpp"
#include "cuda/recurrent/routes.hpp"
#include "cuda/sparse_backend.hpp"
#include "cuda/status.hpp"
#include "cuda/upload.hpp"

namespace attnkit::cuda {
namespace {

class CudaBackend final : public Backend, public CudaParallelBackend {
 public:
  /// The device must be current.
  CudaBackend(int index, Hardware hardware)
      : CudaParallelBackend(index, hardware.gpu),
        index_(index),
        hardware_(std::move(hardware)),
        projector_(gpu()),
        sparse_(make_sparse_backend(index, gpu())) {
    load_conv_kernels();
    load_norm_kernels();
    load_indexed_copy();
    load_upload_kernels();
    load_recurrent_kernels();
    load_grouped_kernels();
    load_general_recurrent_kernel();
    load_deferred_kernels();
    load_pool_kernels();
    load_chunked_kernels(gpu());
    load_attention_kernels(gpu());
  }

  Device device() const override { return {DeviceKind::kCuda, index_}; }

  std::string description() const override {
    return concat(hardware_.name, ", sm_", gpu().compute_capability, ", ", gpu().multiprocessors,
                  " SMs, ", hardware_.memory_bytes >> 20, " MiB, ",
                  gpu().hopper() ? "Hopper" : "portable", " kernels");
  }

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    const DeviceGuard guard(index_);
    std::shared_ptr<void> memory = allocate_on(index_, bytes);
    check(cudaMemsetAsync(memory.get(), 0, bytes, setup_stream_.get()), "clear memory");
    synchronize(setup_stream_.get());
    return memory;
  }

  void copy_bytes(void* to, const void* from, std::size_t bytes, void* stream) override {
    const DeviceGuard guard(index_);
    copy_and_wait(to, from, bytes, static_cast<cudaStream_t>(stream));
  }

  void synchronize(void* stream) override {
    const DeviceGuard guard(index_);
    check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "finish the stream's work");
  }

  void upload(const Step& step, std::int32_t* to, std::span<const std::int32_t> values) override {
    const DeviceGuard guard(index_);
    run_upload(step, gpu(), to, values);
  }

  bool is_capturing(void* stream) override {
    const DeviceGuard guard(index_);
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "query the stream");
    return status != cudaStreamCaptureStatusNone;
  }

  std::unique_ptr<Recording> record(std::function<void(void*)> work) override {
    return record_graph(index_, work);
  }

  std::unique_ptr<PackedMatrix> pack(std::span<const Tensor> blocks, DType activations) override {
    const DeviceGuard guard(index_);
    return upload_matrix(index_, blocks, activations, setup_stream_.get());
  }

  std::unique_ptr<PackedMatrix> pack_heads(std::span<const Tensor> heads,
                                           DType activations) override {
    const DeviceGuard guard(index_);
    return upload_matrix(index_, heads, activations, setup_stream_.get(), std::ssize(heads));
  }

  void head_linear(Step& step, const HeadLinearCall& call) override {
    const DeviceGuard guard(index_);
    projector_.run(step, call);
  }

  void linear(Step& step, const LinearCall& call) override {
    const DeviceGuard guard(index_);
    projector_.run(step, call);
  }

  void causal_conv(Step& step, const ConvCall& call) override {
    const DeviceGuard guard(index_);
    run_conv(step, gpu(), call, choose_conv(call, step.log));
  }

  void gated_norm(Step& step, const NormCall& call) override {
    const DeviceGuard guard(index_);
    run_norm(step, gpu(), call, choose_norm(call, step.log));
  }

  void delta_rule(Step& step, const DeltaRuleCall& call) override {
    const DeviceGuard guard(index_);
    const char* refusal = chunked_declines(gpu(), call);
    // The workspace must also serve a pool that the recurrent kernel is slow on.
    if (refusal == nullptr && !step.planning) refusal = chunks_are_slower(gpu(), call);
    run_rule(step, gpu(), call, choose_rule(call, refusal, step.log));
  }

  void delta_mixer(Step& step, const MixerCall& call) override {
    const DeviceGuard guard(index_);
    const std::optional<MixerRoute> route =
        choose_mixer(gpu(), call, chunked_declines(gpu(), call), step.log);
    if (!route) {
      Backend::delta_mixer(step, call);
      return;
    }
    run_mixer(step, gpu(), call, *route);
  }

  void commit(Step& step, const CommitCall& call) override {
    const DeviceGuard guard(index_);
    step.log.ran("cuda.commit");
    run_commit(step, gpu(), call);
  }

  void fold(Step& step, const FoldCall& call) override {
    const DeviceGuard guard(index_);
    step.log.ran("cuda.fold");
    run_fold(step, gpu(), call);
  }

  void indexed_copy(Step& step, const IndexedCopyCall& call) override {
    const DeviceGuard guard(index_);
    run_indexed_copy(step, gpu(), call);
  }

  void inkling_prepare(Step& step, const InklingPrepareCall& call) override {
    const DeviceGuard guard(index_);
    run_inkling_prepare(step, gpu(), call);
  }

  void paged_attention(Step& step, const PagedAttentionCall& call) override {
    const DeviceGuard guard(index_);
    run_paged_attention(step, gpu(), call);
  }

  void rotate(Step& step, const RotateCall& call) override {
    const DeviceGuard guard(index_);
    run_rotate(step, gpu(), call);
  }

  void masked_attention(Step& step, const MaskedAttentionCall& call) override {
    const DeviceGuard guard(index_);
    run_masked_attention(step, gpu(), call);
  }

  SparseBackend& sparse() override { return *sparse_; }

 private:
  const Gpu& gpu() const { return hardware_.gpu; }

  int index_;
  Hardware hardware_;
  Projector projector_;
  std::unique_ptr<SparseBackend> sparse_;
  // Clearing memory and uploading weights need not wait for the caller's streams.
  Stream setup_stream_ = make_stream(cudaStreamNonBlocking);
};

}  // namespace
}  // namespace attnkit::cuda

extern "C" int attnkit_cuda_device_count() { return attnkit::cuda::count_devices(); }

extern "C" attnkit::Backend* attnkit_cuda_make_backend(int index,
                                                       const attnkit::ContextOptions* options) {
  namespace cuda = attnkit::cuda;
  cuda::Hardware hardware = cuda::query_hardware(index);
  cuda::require_supported(hardware.gpu, hardware.name);
  const cuda::DeviceGuard guard(index);
  // Code that was compiled for an older GPU lacks the waits that Hopper's launches rely on.
  hardware.gpu.portable = options->portable || cuda::compiled_capability() < 90;
  if (options->portable) {
    // That of compute capability 8.6, 8.9 and 12.0, so that any GPU makes their choices.
    constexpr std::size_t kLeastSharedBytes = 99 * 1024;
    hardware.gpu.shared_bytes_per_block =
        std::min(hardware.gpu.shared_bytes_per_block, kLeastSharedBytes);
  }
  hardware.gpu.batch_invariant = options->batch_invariant;
  return new cuda::CudaBackend(index, std::move(hardware));
}
