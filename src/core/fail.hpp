#pragma once

#include <cstdint>
#include <ostream>
#include <sstream>
#include <string>

#include "attnkit/error.hpp"
#include "attnkit/tensor.hpp"

namespace attnkit {

inline std::ostream& operator<<(std::ostream& out, DType dtype) { return out << to_string(dtype); }
inline std::ostream& operator<<(std::ostream& out, Device device) {
  return out << to_string(device);
}
inline std::ostream& operator<<(std::ostream& out, const Dims& dims) {
  return out << to_string(dims);
}

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(ErrorKind kind, const Parts&... parts) {
  throw Error(kind, concat(parts...));
}

/// Throws kInvalidArgument. The message is only built on failure.
template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) fail(ErrorKind::kInvalidArgument, parts...);
}

inline std::int64_t checked_product(std::int64_t a, std::int64_t b) {
  std::int64_t product = 0;
  require(!__builtin_mul_overflow(a, b, &product), "size ", a, " x ", b, " overflows 64 bits");
  return product;
}

}  // namespace attnkit
