#pragma once

#include <nanobind/nanobind.h>

namespace attnkit {

/// A layer's most common call on the CPU, with its checks and views.
void bind_plain_call(nanobind::module_& module);

}  // namespace attnkit
