// Runs a suite on each instruction set of this processor, which the public options cannot all name.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cctype>
#include <string>

#include "core/context_state.hpp"
#include "cpu/kernels.hpp"

namespace attnkit::test {

inline Context context_on(cpu::Target target, int threads) {
  Context context(Device{DeviceKind::kCpu});
  detail::ContextState::of(context).backend = cpu::make_backend({target, cpu::Threads(threads)});
  return context;
}

/// As a test's name may hold it.
inline std::string short_name(cpu::Target target) {
  std::string text = cpu::name_of(target);
  std::erase_if(text, [](unsigned char letter) { return std::isalnum(letter) == 0; });
  return text;
}

class InstructionSetTest : public testing::TestWithParam<cpu::Target> {
 public:
  static std::string name(const testing::TestParamInfo<cpu::Target>& info) {
    return short_name(info.param);
  }

 protected:
  static Context context(int threads = 1) { return context_on(GetParam(), threads); }
};

#define ATTNKIT_ON_EVERY_INSTRUCTION_SET(suite)                                             \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(::attnkit::cpu::supported_targets()), \
                           ::attnkit::test::InstructionSetTest::name)

}  // namespace attnkit::test
