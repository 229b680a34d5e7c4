#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace attnkit {

enum class ErrorKind : std::uint8_t {
  kInvalidArgument,  // a wrong shape, type, stride, index, name or setting
  kUnsupported,      // a valid request that this build or device cannot serve
  kFile,             // a file that is missing, unreadable or malformed
  kDevice,           // out of memory, or a failure that the driver reported
};

/// What every attnkit call throws. Arguments are checked before any state is written.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  ~Error() override;

  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

}  // namespace attnkit
