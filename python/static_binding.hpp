#pragma once

#include <nanobind/nanobind.h>

namespace attnkit {

/// The static layer, its manager and lookahead decoding.
void bind_static(nanobind::module_& module);

}  // namespace attnkit
