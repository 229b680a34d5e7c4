#pragma once

#include <nanobind/nanobind.h>

namespace attnkit {

/// What runs a layer's calls on Python's arrays.
void bind_runner(nanobind::module_& module);

}  // namespace attnkit
