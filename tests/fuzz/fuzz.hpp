// What the fuzz targets share. A reader may refuse its input with attnkit::Error; any other
// exception, a sanitizer's report or a broken promise is a finding.
#pragma once

#include <stdexcept>

#include "attnkit/error.hpp"

namespace attnkit::fuzz {

inline void promise(bool holds, const char* what) {
  if (!holds) throw std::logic_error(what);
}

template <class Work>
void may_refuse(const Work& work) {
  try {
    work();
  } catch (const Error& error) {
    promise(*error.what() != '\0', "an error has a message");
  }
}

}  // namespace attnkit::fuzz
