#pragma once

#include <nanobind/nanobind.h>

namespace attnkit {

/// The public operations, which python/attnkit/ops declares.
void bind_operations(nanobind::module_& module);

}  // namespace attnkit
