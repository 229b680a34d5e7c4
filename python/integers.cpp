#include "integers.hpp"

#include "core/fail.hpp"

namespace attnkit::python {
namespace {

namespace nb = nanobind;

[[noreturn]] void refuse(std::string_view name, nb::handle values) {
  fail(ErrorKind::kInvalidArgument, name, " must be a list of integers, got ",
       nb::repr(values).c_str());
}

nb::object in_order(std::string_view name, nb::handle values) {
  if (nb::isinstance<nb::list>(values) || nb::isinstance<nb::tuple>(values)) {
    return nb::borrow(values);
  }
  if (nb::hasattr(values, "tolist")) return values.attr("tolist")();
  const nb::module_ kinds = nb::module_::import_("collections.abc");
  if (nb::isinstance(values, nb::make_tuple(kinds.attr("Mapping"), kinds.attr("Set")))) {
    refuse(name, values);
  }
  return nb::borrow(values);
}

std::int64_t integer(std::string_view name, nb::handle item) {
  const nb::object index = nb::steal(PyNumber_Index(item.ptr()));
  if (!index.is_valid()) throw nb::python_error();
  int overflow = 0;
  const std::int64_t value = PyLong_AsLongLongAndOverflow(index.ptr(), &overflow);
  if (overflow != 0 || value < -INT32_MAX || value > INT32_MAX) {
    fail(ErrorKind::kInvalidArgument, name, " holds ", nb::repr(index).c_str(),
         ", which is out of range");
  }
  return value;
}

}  // namespace

std::vector<std::int64_t> integer_list(std::string_view name, nb::handle values) {
  std::vector<std::int64_t> result;
  try {
    for (const nb::handle item : in_order(name, values)) result.push_back(integer(name, item));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
    refuse(name, values);
  }
  return result;
}

}  // namespace attnkit::python
