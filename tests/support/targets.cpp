#include "support/targets.hpp"

#include <algorithm>
#include <cstdlib>
#include <map>

#include "attnkit/error.hpp"
#include "core/context_state.hpp"

namespace attnkit::test {

std::vector<Target> all_targets() {
  return {{"reference", DeviceKind::kReference},
          {"cpu", DeviceKind::kCpu},
          {"cpu_portable", DeviceKind::kCpu, true},
          {"cuda", DeviceKind::kCuda},
          {"cuda_portable", DeviceKind::kCuda, true}};
}

Context& context_of(const Target& target) {
  // Never destroyed: the GPU driver may be gone by the time static objects are.
  static auto* contexts = new std::map<std::string, Context>();
  const ContextOptions options{.portable = target.portable};
  return contexts->try_emplace(target.name, Device{target.kind}, options).first->second;
}

Context& reference_context() { return context_of(all_targets().front()); }

void skip_if_absent(const Target& target) {
  if (target.kind != DeviceKind::kCuda) return;
  try {
    context_of(target);
  } catch (const Error& error) {
    const char* required = std::getenv("ATTNKIT_REQUIRE_GPU");
    if (required != nullptr && std::string_view(required) == "1") FAIL() << error.what();
    GTEST_SKIP() << error.what();
  }
}

std::string describe_kernels(const Context& context) {
  std::string text = "kernels:";
  for (const KernelChoice& choice : context.last_kernels()) {
    text += std::string(" ") + choice.kernel;
    if (choice.declined_because != nullptr) {
      text += std::string(" (declined: ") + choice.declined_because + ")";
    }
  }
  return text;
}

bool runs_hopper_kernels(Context& context) {
  if (context.device().kind != DeviceKind::kCuda) return false;
  const char* forced = std::getenv("ATTNKIT_PORTABLE");
  return &context == &context_of({"cuda", DeviceKind::kCuda}) &&
         (forced == nullptr || std::string_view(forced) != "1") &&
         backend_of(context).description().find("sm_90,") != std::string::npos;
}

bool ran_kernel(const Context& context, std::string_view name_part) {
  return std::ranges::any_of(context.last_kernels(), [&](const KernelChoice& choice) {
    return choice.declined_because == nullptr &&
           std::string_view(choice.kernel).find(name_part) != std::string_view::npos;
  });
}

}  // namespace attnkit::test
