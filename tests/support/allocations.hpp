#pragma once

#include <cstdint>

namespace attnkit::test {

/// How often the process has called operator new. A program that asks adds allocations.cpp, which
/// replaces that operator, to its own sources.
std::int64_t allocations();

}  // namespace attnkit::test
