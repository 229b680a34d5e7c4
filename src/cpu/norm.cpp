// The gated RMS norm. A task is one token.
#include "cpu/dispatch.hpp"
#include "cpu/kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/norm.cpp"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "cpu/norm-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {
namespace {

// Less than this is not worth handing to another thread.
constexpr int kGrainElements = 16384;

void run_norm(const Threads& threads, const NormCall& call) {
  const GatedNorm norm(call.norm, call.dim);
  const int grain = ceil_div(kGrainElements, call.heads * call.dim);
  threads.parallel_for(call.rows, grain, [&](std::int64_t token, int /*thread*/) {
    HWY_ALIGN std::array<float, kMaxHeadDim> x;
    for (int head = 0; head < call.heads; ++head) {
      load_row(row_of(call.input, token, head), call.dim, x.data(), round_up(call.dim, kLanes));
      norm.apply(x.data(), static_cast<int>(token), head);
      store_row(x.data(), call.dim, row_of(call.output, token, head));
    }
  });
}

}  // namespace
}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attnkit::cpu {

void gated_norm(const Machine& machine, Step& step, const NormCall& call) {
  step.log.ran("cpu_gated_norm");
  if (!step.planning) ATTNKIT_FOR_TARGET(machine.target, run_norm)(machine.threads, call);
}

}  // namespace attnkit::cpu
#endif
