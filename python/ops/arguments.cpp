#include "arguments.hpp"

#include <algorithm>
#include <string>

#include "core/fail.hpp"

namespace attnkit::python {

namespace nb = nanobind;

Arguments::Arguments(std::string_view operation) : operation_(operation) {
  constexpr int kUsualEntries = 40;
  entries_.reserve(kUsualEntries);
}

void Arguments::add(const nb::dict& values, bool trusted) {
  Py_ssize_t position = 0;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  while (PyDict_Next(values.ptr(), &position, &key, &value) != 0) {
    if (trusted && value == Py_None) continue;
    Py_ssize_t size = 0;
    const char* name = PyUnicode_AsUTF8AndSize(key, &size);
    if (name == nullptr) throw nb::python_error();
    entries_.push_back({{name, static_cast<std::size_t>(size)}, value});
  }
}

bool Arguments::has(std::string_view name) const {
  return std::ranges::any_of(
      entries_, [&](const Entry& entry) { return entry.name == name && !entry.value.is_none(); });
}

nb::handle Arguments::take(std::string_view name) {
  for (Entry& entry : entries_) {
    // Most names differ in their size or their first letter, which takes no call to tell.
    if (entry.name.size() != name.size() || entry.name[0] != name[0] || entry.name != name)
      continue;
    const nb::handle value = entry.value;
    entry = entries_.back();
    entries_.pop_back();
    return value.is_none() ? nb::handle() : value;
  }
  return {};
}

Array Arguments::array(std::string_view name) {
  const nb::handle value = take(name);
  if (!value.is_valid()) return {};
  try {
    const Array array = view_array(name, value);
    if (leading_.tensor.device() == Device{}) leading_ = array;
    return array;
  } catch (const Error& error) {
    fail(error.kind(), operation_, ": ", error.what());
  }
}

Tensor Arguments::input(std::string_view name) { return array(name).tensor; }

Tensor Arguments::output(std::string_view name) {
  const Array result = array(name);
  require(result.writable, operation_, ": ", name, " is written, but the array is read-only");
  return result.tensor;
}

std::optional<std::int64_t> Arguments::integer(std::string_view name) {
  const nb::handle value = take(name);
  if (!value.is_valid()) return std::nullopt;
  std::int64_t result = 0;
  if (nb::isinstance<nb::bool_>(value) || !nb::try_cast(value, result)) {
    refuse(name, "an integer of 64 bits", value);
  }
  return result;
}

void Arguments::read(std::string_view name, float& field) {
  const nb::handle value = take(name);
  if (value.is_valid() && !nb::try_cast(value, field)) refuse(name, "a number", value);
}

void Arguments::read(std::string_view name, bool& field) {
  const nb::handle value = take(name);
  if (value.is_valid() && !nb::try_cast(value, field)) refuse(name, "True or False", value);
}

std::optional<int> Arguments::word(std::string_view name,
                                   std::initializer_list<std::string_view> words) {
  const nb::handle value = take(name);
  if (!value.is_valid()) return std::nullopt;
  if (nb::isinstance<nb::str>(value)) {
    const char* text = nb::borrow<nb::str>(value).c_str();
    if (text == nullptr) throw nb::python_error();
    const auto* found = std::ranges::find(words, text);
    if (found != words.end()) return static_cast<int>(found - words.begin());
  }
  std::string expected;
  for (const std::string_view word : words) {
    expected += concat(expected.empty() ? "'" : " or '", word, "'");
  }
  refuse(name, expected, value);
}

void Arguments::refuse(std::string_view name, std::string_view expected, nb::handle value) const {
  fail(ErrorKind::kInvalidArgument, operation_, ": ", name, " must be ", expected, ", got ",
       nb::repr(value).c_str());
}

void Arguments::check_all_read() const {
  if (entries_.empty()) return;
  throw nb::type_error(
      concat(operation_, "() got an unexpected argument '", entries_.front().name, "'").c_str());
}

}  // namespace attnkit::python
