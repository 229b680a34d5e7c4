#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

namespace attnkit {

/// A whole file, mapped read-only. Copies share the mapping.
class MappedFile {
 public:
  /// Throws kFile if it is missing, unreadable, empty or a Git LFS pointer.
  explicit MappedFile(const std::filesystem::path& path);

  std::string_view bytes() const { return bytes_; }

 private:
  std::shared_ptr<void> mapping_;
  std::string_view bytes_;
};

}  // namespace attnkit
