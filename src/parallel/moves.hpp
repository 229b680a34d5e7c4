// Moves data within a step: on the device, and between ranks. While planning, nothing moves.
// Tensors have at most four axes, the last of them contiguous.
#pragma once

#include <cstdint>
#include <utility>

#include "attnkit/parallel.hpp"
#include "core/parallel_calls.hpp"
#include "core/step.hpp"

namespace attnkit::parallel {

/// While it lives, operations take a batch's contents on trust. Lists that the step itself writes
/// do not exist while it plans, so the caller's, which they come from, must be checked before.
class DerivedLists {
 public:
  explicit DerivedLists(Step& step)
      : step_(step),
        had_data_(std::exchange(step.has_data, false)),
        copies_(std::exchange(step.host_copies, nullptr)) {
    step.has_data = !step.planning;
  }
  DerivedLists(const DerivedLists&) = delete;
  DerivedLists& operator=(const DerivedLists&) = delete;
  ~DerivedLists() {
    step_.has_data = had_data_;
    step_.host_copies = copies_;
  }

 private:
  Step& step_;
  bool had_data_;
  HostCopies* copies_;
};

inline std::int32_t* ints(const Tensor& list) { return static_cast<std::int32_t*>(list.data()); }

void copy(Step& step, const Tensor& to, const Tensor& from);
/// For int32 and floating types.
void fill(Step& step, const Tensor& to, double value);
/// to[g, m, i] = from[m, picks[g, i]], unless that is negative.
void pick(Step& step, const Tensor& to, const Tensor& from, const Tensor& picks);
/// to[i] = from[picks[i]], likewise, for lists and matrices.
void pick_rows(Step& step, const Tensor& to, const Tensor& from, const Tensor& picks);
/// The same elements under a new axis, along which they repeat.
Tensor repeated(const Tensor& tensor, int axis, std::int64_t times = 1);

/// [tokens, heads, dim], whose heads follow each other, as a matrix.
Tensor joined_heads(const Tensor& rows);

void run_job(Step& step, std::int64_t count, const Job& job);

/// It takes room for a contiguous copy of the matrix, whether or not it needs one.
void all_reduce(Step& step, Context& context, Communicator& group, const Tensor& rows);
/// Every rank's `own`, which is contiguous, in the workspace.
Tensor all_gather(Step& step, Context& context, Communicator& group, const Tensor& own);

}  // namespace attnkit::parallel
