#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "attnkit/attention.hpp"
#include "support/staging.hpp"
#include "support/targets.hpp"

namespace attnkit::test {

inline std::vector<Tensor*> tensors_of(ops::PagedAttentionArgs& a) {
  return {&a.q,          &a.cache.keys, &a.cache.values, &a.bias.coefficients, &a.bias.profiles,
          &a.bias.table, &a.output,     &a.log_sum_exp};
}

inline std::vector<Tensor*> tensors_of(ops::InklingPrepareArgs& a) {
  return {&a.q,
          &a.k,
          &a.v,
          &a.r,
          &a.k_filter,
          &a.v_filter,
          &a.q_norm,
          &a.k_norm,
          &a.scaling.factors,
          &a.k_history,
          &a.v_history,
          &a.cache.keys,
          &a.cache.values,
          &a.q_output,
          &a.r_output};
}

inline void call_op(Context& context, const Batch& batch, const ops::PagedAttentionArgs& args) {
  ops::paged_attention(context, batch, args);
}

inline void call_op(Context& context, const Batch& batch, const ops::InklingPrepareArgs& args) {
  ops::inkling_prepare(context, batch, args);
}

/// One call's arguments on the CPU, their twins on a device, and exactly the workspace that the
/// call asks for, full of NaN and between guards.
template <class Args>
class StagedCall {
 public:
  explicit StagedCall(Context& context)
      : context_(context), staging_(context), workspace_staging_(context) {}
  StagedCall(const StagedCall&) = delete;
  StagedCall& operator=(const StagedCall&) = delete;
  ~StagedCall() { context_.use_workspace(nullptr, 0); }

  void upload() {
    staging_.upload();
    device_batch = batch;
    device_args = args;
    Batch& b = device_batch;
    std::vector<Tensor*> tensors = tensors_of(device_args);
    tensors.insert(tensors.end(),
                   {&b.offsets, &b.context_lengths, &b.kv_pages.pages, &b.kv_pages.token_slots,
                    &b.conv_pages.pages, &b.conv_pages.token_slots});
    for (Tensor* tensor : tensors) *tensor = staging_.on_device(*tensor);

    const std::size_t bytes = ops::workspace_bytes(context_, device_batch, device_args);
    workspace_staging_.clear();
    workspace_ =
        workspace_staging_.allocate("workspace", DType::kBool, {static_cast<std::int64_t>(bytes)});
    workspace_staging_.upload();
    context_.use_workspace(workspace_staging_.on_device(workspace_).data(), bytes);
  }

  void launch() { call_op(context_, device_batch, device_args); }

  /// Fails if anything changed but `written`.
  void download() {
    const std::string kernels = describe_kernels(context_);
    ASSERT_NO_THROW(context_.synchronize()) << kernels;
    EXPECT_TRUE(staging_.download(written)) << kernels;
    EXPECT_TRUE(workspace_staging_.download({workspace_})) << kernels;
  }

  void run() {
    upload();
    launch();
    download();
  }

  /// How many floats the call has left in its workspace.
  std::ptrdiff_t floats_in_workspace() const {
    const std::span floats(static_cast<const float*>(workspace_.data()),
                           workspace_.numel() / sizeof(float));
    return std::ranges::count_if(floats, [](float value) { return !std::isnan(value); });
  }

  Batch batch;
  Args args;
  std::vector<Tensor> written;
  Batch device_batch;
  Args device_args;

 protected:
  Context& context_;
  Staging staging_;

 private:
  Staging workspace_staging_;
  Tensor workspace_;
};

enum class Where : std::uint8_t { kEverywhere, kGpu };

/// Registers `suite`.name/target for each case, on each target that it is for.
template <class Rig, class Case>
bool register_cases(const char* suite, const std::vector<Case>& cases) {
  class CaseTest : public testing::Test {
   public:
    CaseTest(const Case& c, const Target& target) : case_(c), target_(target) {}
    void SetUp() override { skip_if_absent(target_); }
    void TestBody() override {
      Rig rig(context_of(target_));
      rig.stage(case_);
      rig.run();
      rig.check();
    }

   private:
    Case case_;
    Target target_;
  };
  for (const Target& target : all_targets()) {
    for (const Case& c : cases) {
      if (c.where == Where::kGpu && target.kind != DeviceKind::kCuda) continue;
      testing::RegisterTest(suite, (c.name + "/" + target.name).c_str(), nullptr, nullptr, __FILE__,
                            __LINE__, [c, target] { return new CaseTest(c, target); });
    }
  }
  return true;
}

}  // namespace attnkit::test
