// The keyword arguments of one call, read by name into the library's structs.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string_view>
#include <vector>

#include "arrays.hpp"

namespace attnkit::python {

/// An argument that is absent or None keeps the default of its field.
class Arguments {
 public:
  explicit Arguments(std::string_view operation);

  /// `values` must outlive this object. If their names are `trusted`, it drops those that are None.
  void add(const nanobind::dict& values, bool trusted = false);
  bool has(std::string_view name) const;

  Tensor input(std::string_view name);
  Tensor output(std::string_view name);
  std::optional<std::int64_t> integer(std::string_view name);
  void read(std::string_view name, float& field);
  void read(std::string_view name, bool& field);
  /// `words` name the enumerators, in their order.
  template <class Enum>
  void read(std::string_view name, Enum& field, std::initializer_list<std::string_view> words) {
    if (const std::optional<int> index = word(name, words)) field = static_cast<Enum>(*index);
  }

  /// Raises a TypeError for an argument that nothing has read.
  void check_all_read() const;
  /// The first tensor on a GPU, if there is one. The library checks the others against its device.
  const Array& leading() const { return leading_; }

 private:
  struct Entry {
    std::string_view name;
    nanobind::handle value;
  };

  nanobind::handle take(std::string_view name);
  Array array(std::string_view name);
  std::optional<int> word(std::string_view name, std::initializer_list<std::string_view> words);
  [[noreturn]] void refuse(std::string_view name, std::string_view expected,
                           nanobind::handle value) const;

  std::string_view operation_;
  std::vector<Entry> entries_;  // those not yet read
  Array leading_;
};

}  // namespace attnkit::python
