#pragma once

#include <cstdint>
#include <memory>

#include "attnkit/parallel.hpp"
#include "core/parallel_calls.hpp"
#include "core/step.hpp"

namespace attnkit {

/// What several ranks need besides a Backend's operations, under the same rules. The defaults serve
/// CPU memory, and a back end with other memory also derives from this.
class ParallelBackend {
 public:
  virtual ~ParallelBackend();

  virtual void copy(Step& step, const CopyCall& call);
  /// Runs the job at each index below `count`, in any order.
  virtual void run_job(Step& step, std::int64_t count, const Job& job);
  virtual void chain_states(Step& step, const ChainCall& call);

  /// The defaults of these refuse the call.
  virtual std::shared_ptr<Communicator> start_nccl(Context& context, Communicator& peers,
                                                   Timeout timeout);
  virtual std::shared_ptr<Communicator> adopt_nccl(void* nccl_comm);
};

ParallelBackend& parallel_backend(Backend& backend);

}  // namespace attnkit
