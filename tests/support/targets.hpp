// The back ends that tests run on. A test's name ends in its target's, so for example
// --gtest_filter='*/cuda:*/cuda_portable' selects the GPU tests.
#pragma once

#include <gtest/gtest.h>

#include <ostream>
#include <string>
#include <string_view>
#include <vector>

#include "attnkit/context.hpp"

namespace attnkit::test {

struct Target {
  std::string name;
  DeviceKind kind = DeviceKind::kCpu;
  bool portable = false;
};

inline void PrintTo(const Target& target, std::ostream* out) { *out << target.name; }

/// reference, cpu, cpu_portable, cuda and cuda_portable.
std::vector<Target> all_targets();

/// One context for each target, kept for the whole process.
Context& context_of(const Target& target);
Context& reference_context();

/// For SetUp. Skips the test if the target is a GPU that is absent, unless ATTNKIT_REQUIRE_GPU=1
/// makes that a failure.
void skip_if_absent(const Target& target);

class TargetTest : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override { skip_if_absent(GetParam()); }
  static Context& context() { return context_of(GetParam()); }
};

#define ATTNKIT_ON_EVERY_TARGET(suite)                                                 \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(::attnkit::test::all_targets()), \
                           testing::PrintToStringParamName())

/// The kernels of the latest call, and why any declined it.
std::string describe_kernels(const Context& context);
bool ran_kernel(const Context& context, std::string_view name_part);
/// Whether the context is the `cuda` target's, on a GPU that should get the Hopper kernels.
bool runs_hopper_kernels(Context& context);

}  // namespace attnkit::test
