#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <string_view>
#include <vector>

namespace attnkit::python {

/// Reads an array or any ordered collection of integers within int32. Errors call it `name`.
std::vector<std::int64_t> integer_list(std::string_view name, nanobind::handle values);

}  // namespace attnkit::python
