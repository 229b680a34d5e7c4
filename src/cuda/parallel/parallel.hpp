#pragma once

#include "core/parallel_backend.hpp"
#include "cuda/gpu.hpp"

namespace attnkit::cuda {

/// parallel.cu has its kernels, and nccl.cpp its communicators.
class CudaParallelBackend : public ParallelBackend {
 public:
  /// The device must be current.
  CudaParallelBackend(int index, const Gpu& gpu);

  void copy(Step& step, const CopyCall& call) override;
  void run_job(Step& step, std::int64_t count, const Job& job) override;
  void chain_states(Step& step, const ChainCall& call) override;
  std::shared_ptr<Communicator> start_nccl(Context& context, Communicator& peers,
                                           Timeout timeout) override;
  std::shared_ptr<Communicator> adopt_nccl(void* nccl_comm) override;

 private:
  int device_index_;
  Gpu launch_gpu_;
};

}  // namespace attnkit::cuda
