#pragma once

#include <nanobind/nanobind.h>

namespace attnkit {

/// Communicators, ranks and pieces.
void bind_parallel(nanobind::module_& module);

}  // namespace attnkit
